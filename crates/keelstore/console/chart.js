// A result as a chart.

import { horizontalAxis } from "./axis.js";
import { byId, h, patch } from "./dom.js";
import { amount, clip } from "./format.js";
import { NONE, guessChoice } from "./guess.js";
import {
  BarController,
  BarElement,
  CategoryScale,
  Chart,
  Legend,
  LineController,
  LineElement,
  LinearScale,
  PointElement,
  Tooltip,
} from "./libraries.js";
import { isNumber, isTime } from "./result.js";
import { SERIES_MAX, toSeries } from "./series.js";

Chart.register(BarController, BarElement, LineController, LineElement, PointElement);
Chart.register(CategoryScale, LinearScale, Legend, Tooltip);

const LABEL_CHARS_MAX = 40;
const BAR_PIXELS_MIN = 2;

/** Bars are as wide as the smallest gap between two, which can be far less than a pixel. */
const visibleBars = {
  id: "visibleBars",
  afterDatasetUpdate(_, { meta }) {
    if (meta.type !== "bar") return;
    for (const bar of meta.data) bar.width = Math.max(bar.width, BAR_PIXELS_MIN);
  },
};

export function createChart() {
  const [canvas, form] = [byId("chart"), byId("chart-choices")];
  let chart = null;
  let result = null;
  let isChosen = false; // The user has changed what was guessed.
  // Each series keeps its colour, its place in the stack and its visibility through refreshes.
  let [slots, order] = [new Map(), []];
  const hidden = new Set();

  function offerChoices(next) {
    const { columns } = next;
    const options = (isFit) =>
      columns.map(
        (column, value) =>
          isFit(column) && h("option", { value }, clip(column.name, LABEL_CHARS_MAX)),
      );
    patch(
      form.x,
      options(() => true),
    );
    patch(form.y, h("option", { value: NONE }, "all numbers"), options(isNumber));
    patch(
      form.split,
      h("option", { value: NONE }, "nothing"),
      options(() => true),
    );
    for (const [name, value] of Object.entries(guessChoice(next))) form[name].value = value;
  }

  const hasSameColumns = (next) => JSON.stringify(next.columns) === JSON.stringify(result?.columns);
  /** The user's choices hold for as long as the columns stay the same. */
  const keepsChoices = (next) => isChosen && hasSameColumns(next);

  function forgetSeries() {
    [slots, order] = [new Map(), []];
    hidden.clear();
  }

  function arrange(names) {
    if (names.some((name) => !order.includes(name))) order = names;
    slots = new Map([...slots].filter(([name]) => order.includes(name)));
    for (const name of order.filter((name) => !slots.has(name))) {
      const taken = [...slots.values()];
      slots.set(
        name,
        [...Array(SERIES_MAX).keys()].find((slot) => !taken.includes(slot)),
      );
    }
    return order.filter((name) => names.includes(name));
  }

  function draw() {
    if (!result) return;
    const kind = form.kind.value;
    const [x, y, split] = [form.x, form.y, form.split].map(({ value }) => Number(value));
    const { xs, nullX, series, notes } = toSeries(result, { x, y, split });
    const names = arrange([...series.keys()]);
    const datasets = names.map((name) => ({
      label: name,
      data: xs.map((position) => series.get(name).get(position) ?? null),
      hidden: hidden.has(name),
      backgroundColor: colour(`series-${slots.get(name)}`),
      borderColor: colour(`series-${slots.get(name)}`),
      pointRadius: xs.map((position) =>
        series.get(name).size > 40 && position !== nullX ? 0 : 2.5,
      ),
      // No line leads to NULL.
      segment: {
        borderColor: ({ p1DataIndex }) => (xs[p1DataIndex] === nullX ? "transparent" : undefined),
      },
    }));
    const type = kind === "lines" ? "line" : "bar";
    const data = { labels: xs, datasets };
    const options = chartOptions(kind, result.columns[x], xs, nullX, (name) => {
      if (!hidden.delete(name)) hidden.add(name);
      draw();
    });
    if (chart?.config.type === type) {
      Object.assign(chart, { data, options }).update();
    } else {
      chart?.destroy();
      Chart.defaults.font.family = getComputedStyle(canvas).fontFamily;
      chart = new Chart(canvas, { type, data, options, plugins: [visibleBars] });
    }
    canvas.ariaLabel = `Chart of ${names.join(", ")} along ${result.columns[x].name}`;
    patch(byId("chart-note"), notes.join(" "));
  }

  form.addEventListener("change", ({ target }) => {
    isChosen = true;
    if (target !== form.kind) forgetSeries();
    draw();
  });
  addEventListener("themechange", draw);

  return {
    canDraw: (next) => keepsChoices(next) || toSeries(next, guessChoice(next)).series.size > 0,

    show(next, isRefresh) {
      if (!keepsChoices(next) && !(isRefresh && hasSameColumns(next))) {
        isChosen = false;
        offerChoices(next);
        forgetSeries();
      }
      result = next;
      draw();
    },
  };
}

function chartOptions(kind, column, xs, nullX, toggle) {
  const [text, line] = [colour("muted"), colour("line")];
  const stacked = kind === "stacked";
  const axis = horizontalAxis(column, xs, nullX, kind !== "lines");
  const describe = ({ dataIndex }) => {
    const x = xs[dataIndex];
    if (x === nullX) return "NULL";
    if (!isTime(column)) return clip(String(x), 200);
    const [day, time] = new Date(x).toISOString().split("T");
    return column.type === "DATE" ? day : `${day} ${time.replace(/(\.000)?Z/, "")} UTC`;
  };
  return {
    animation: false,
    locale: "en",
    maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    datasets: {
      bar: { categoryPercentage: stacked ? 0.94 : 0.8, maxBarThickness: 96 },
      line: { borderWidth: 2, spanGaps: true },
    },
    scales: {
      x: {
        ...axis,
        stacked,
        title: { ...axis.title, color: text, padding: 0 },
        border: { color: line },
        grid: { display: false },
        ticks: { ...axis.ticks, color: text, autoSkipPadding: 16 },
      },
      y: {
        stacked,
        border: { display: false },
        grid: { color: line },
        ticks: { color: text, maxTicksLimit: 7, callback: amount },
      },
    },
    plugins: {
      legend: {
        align: "end",
        labels: { color: text, boxWidth: 10, boxHeight: 10 },
        onClick: (_, { text }) => toggle(text),
      },
      tooltip: {
        boxPadding: 4,
        callbacks: {
          title: (items) => items.slice(0, 1).map(describe),
          label: ({ dataset, raw }) => `${dataset.label}: ${amount(raw)}`,
        },
        filter: ({ raw }) => raw !== null,
      },
    },
  };
}

/** A canvas cannot read the style sheet's variables. */
function colour(name) {
  const canvas = byId("chart");
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}
