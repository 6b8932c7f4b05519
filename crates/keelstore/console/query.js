// The query page. A statement runs when the user asks. Only live refresh runs one again, and only
// one that reads: the one whose result is shown, whatever the editor holds by then.

import { createChart } from "./chart.js";
import { byId, onPress, patch, say } from "./dom.js";
import { download } from "./download.js";
import { createEditor } from "./editor.js";
import { count, counted, duration } from "./format.js";
import { createGrid } from "./grid.js";
import { createHistory } from "./history.js";
import { COLUMNS_QUERY } from "./language.js";
import { poll, sleep } from "./poll.js";
import { withoutSecrets } from "./secrets.js";
import { execute, records, stream } from "./server.js";
import { onlyReads, split } from "./statements.js";
import { tabStore } from "./storage.js";

export function createQueryPage(user) {
  const views = { grid: createGrid(), chart: createChart() };
  const history = createHistory(user, offer);
  const editor = createEditor(byId("editor"), {
    script: tabStore.get(`script.${user}`) ?? "",
    onChange: (script) => tabStore.set(`script.${user}`, withoutSecrets(script)),
    onEscape: escape,
  });
  let view = "grid";
  let isViewForced = false; // The user chose the view for this very result.
  let shown = null; // {statement, result}
  let isLive = false;
  let running = null; // Stops the user's statements.
  let refreshing = null; // Stops live refresh.

  /** Runs `task`, which Stop can abort, unless another is running. */
  async function whileRunning(task) {
    if (running) return;
    running = new AbortController();
    keepFresh();
    clearError();
    patch(byId("run"), "Stop");
    try {
      await task(running.signal);
    } finally {
      running = null;
      patch(byId("run"), "Run");
      keepFresh();
    }
  }

  /** Runs statements in turn, up to the first that fails, and shows the last result. */
  function run(statements) {
    if (statements.length === 0) return;
    whileRunning(async (signal) => {
      byId("no-result").hidden = true;
      const scope = describeScope(statements);
      for (const [index, statement] of statements.entries()) {
        const { sql } = statement;
        const place =
          statements.length > 1 ? `Statement ${index + 1} of ${statements.length}: ` : "";
        patch(byId("summary"), `${place}Running…`);
        history.add(sql);
        try {
          const { result, summary } = await timed(sql, signal);
          shown = { statement, result };
          patch(byId("summary"), place + summary + scope);
        } catch (error) {
          shown = null;
          patch(byId("summary"));
          say(byId("query-error"), place + explain(error, statement));
          break;
        }
      }
      isViewForced = false;
      draw(false);
      if (!statements.every(({ sql }) => onlyReads(sql))) loadColumns();
    });
  }

  /** "Done" alone would suggest that the whole script has run. */
  function describeScope(statements) {
    if (statements.length >= editor.all().length) return "";
    const [first, last] = [statements[0].from, statements.at(-1).to].map(editor.lineAt);
    return first === last ? ` (only line ${first})` : ` (only lines ${first} to ${last})`;
  }

  /** Marks the error in the editor, and gives its message with the editor's line. */
  function explain({ code, message, position, isInDoubt }, statement) {
    if (isInDoubt && !onlyReads(statement.sql)) {
      return `${message} The statement may have been applied all the same.`;
    }
    if (code === "unauthenticated") return "The statement was not run.";
    const place = !isInDoubt && editor.markError(statement, position);
    if (!place || !position) return message;
    const own = ` at Line: ${position.line}, Column: ${position.column}`;
    return `Line ${place.line}, column ${place.column}: ${message.replace(own, "")}`;
  }

  function clearError() {
    say(byId("query-error"), null);
    editor.clearError();
  }

  /** The console holds only the start of a result that was cut, so its query runs again. */
  function save() {
    whileRunning(async (signal) => {
      const { statement, result } = shown;
      patch(byId("summary"), "Downloading…");
      try {
        const rows = await download(result.isCut ? stream(statement.sql, signal) : [result]);
        patch(byId("summary"), `Downloaded ${counted(rows, "row")}`);
      } catch (error) {
        patch(byId("summary"));
        say(byId("query-error"), `Nothing was downloaded. ${error.message}`);
      }
    });
  }

  /** Starts or ends live refresh, to suit the page's state. */
  async function keepFresh() {
    refreshing?.abort();
    const isWrite = shown !== null && !onlyReads(shown.statement.sql);
    if (isWrite) isLive = false;
    byId("live").disabled = isWrite;
    byId("live").title = isWrite ? "Only a query can be live" : "";
    byId("live").ariaPressed = isLive;
    // A screen reader would otherwise speak at every refresh.
    byId("summary").ariaLive = isLive ? "off" : "polite";
    if (!isLive || !shown || running || byId("query").hidden) return;
    const { signal } = (refreshing = new AbortController());
    const { statement } = shown;
    const intervalMs = Number(byId("interval").value);
    await sleep(intervalMs);
    poll(() => refresh(statement, signal), intervalMs, signal);
  }

  async function refresh(statement, signal) {
    try {
      const { result, summary } = await timed(statement.sql, signal);
      if (signal.aborted) return;
      shown = { statement, result };
      patch(byId("summary"), summary);
      clearError();
      draw(true);
    } catch (error) {
      if (signal.aborted) return;
      if (!error.isPassing) setLive(false);
      say(byId("query-error"), !error.hasBanner && explain(error, statement));
    }
  }

  function draw(isRefresh) {
    const result = shown?.result;
    const hasColumns = result?.columns.length > 0;
    const isBlank = view === "chart" && hasColumns && !isViewForced && !views.chart.canDraw(result);
    const visible = isBlank ? "grid" : view;
    for (const name of Object.keys(views)) {
      byId(`show-${name}`).ariaPressed = name === visible;
      byId(`${name}-view`).hidden = name !== visible || !hasColumns;
    }
    byId("download").disabled = !hasColumns || (result.isCut && !onlyReads(shown.statement.sql));
    const cut =
      result?.isCut &&
      `The result is too large for the console, which stopped reading after ${counted(result.rows.length, "row")}.`;
    say(byId("cut"), cut);
    if (hasColumns) views[visible].show(result, isRefresh);
  }

  function offer(sql) {
    clearError();
    editor.offer(sql);
  }

  function setView(name) {
    view = name;
    isViewForced = true;
    draw(false);
  }

  function setLive(isOn) {
    isLive = isOn;
    // An error beside a result is that of a refresh, which nothing else would take away.
    if (shown) clearError();
    keepFresh();
  }

  function escape() {
    if (running) running.abort();
    else byId(byId("grid-view").hidden ? "result" : "grid").focus();
  }

  // Without the names the editor only completes less, and a server that is down shows elsewhere.
  const loadColumns = () => records(COLUMNS_QUERY).then(editor.setColumns, () => {});

  // These keys work wherever the focus is, as after a click on Run.
  document.addEventListener("keydown", (event) => {
    if (byId("query").hidden || document.querySelector("dialog[open]")) return;
    if (event.key === "Escape" && !event.defaultPrevented) escape();
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    if (!event.repeat) run(event.shiftKey ? editor.all() : editor.chosen());
  });
  onPress(byId("run"), () => (running ? running.abort() : run(editor.chosen())));
  onPress(byId("run-all"), () => run(editor.all()));
  onPress(byId("download"), save);
  byId("live").addEventListener("click", () => setLive(!isLive));
  byId("interval").addEventListener("change", keepFresh);
  byId("show-grid").addEventListener("click", () => setView("grid"));
  byId("show-chart").addEventListener("click", () => setView("chart"));

  return {
    /** A link's statement is only put in the editor: anyone can have made the link. */
    enter(sql) {
      if (sql) offer(sql);
      editor.focus();
      keepFresh();
      loadColumns();
    },

    leave: () => refreshing?.abort(),

    /** Does nothing once the user has a script of their own. */
    showDemo(sql) {
      if (editor.all().some((statement) => statement.sql !== split(sql)[0].sql)) return;
      editor.offer(sql);
      setView("chart");
      isLive = true;
      run(editor.all());
    },
  };
}

async function timed(sql, signal) {
  const start = performance.now();
  const result = await execute(sql, { signal });
  const took = duration((performance.now() - start) / 1000);
  const { columns, rows, isCut } = result;
  const isReceipt = !onlyReads(sql) && columns.length <= 1;
  const what = isReceipt
    ? "Done"
    : isCut
      ? `First ${count(rows.length)} rows`
      : counted(rows.length, "row");
  return { result, summary: `${what} in ${took}` };
}
