// The query page. A statement runs when the user asks. Only live refresh runs one again, and only
// one that reads: the one whose result is shown, whatever the editor holds by then.

import { createChart } from "./chart.js";
import { byId, patch, say } from "./dom.js";
import { createEditor } from "./editor.js";
import { count, counted, duration } from "./format.js";
import { createGrid } from "./grid.js";
import { createHistory } from "./history.js";
import { COLUMNS_QUERY } from "./language.js";
import { poll, sleep } from "./poll.js";
import { Failure, execute, records } from "./server.js";
import { mayHoldSecret, onlyReads } from "./statements.js";
import { tabStore } from "./storage.js";

/** Codes after which nobody knows whether a write was applied. */
const UNANSWERED = ["unreachable", "broken", "stopped"];

export function createQueryPage(user) {
  const views = { grid: createGrid(), chart: createChart() };
  const history = createHistory(user, (sql) => editor.offer(sql));
  const editor = createEditor(byId("editor"), {
    script: tabStore.get(`script.${user}`) ?? "",
    onChange: (script) => tabStore.set(`script.${user}`, mayHoldSecret(script) ? "" : script),
    onRun: () => run(editor.chosen()),
    onEscape: () => (running ? running.abort() : focusResult()),
  });
  let view = "grid";
  let shown = null; // {sql, result}
  let isLive = false;
  let running = null; // Stops the user's statements.
  let refreshing = null; // Stops live refresh.

  /** Runs statements in turn, up to the first that fails, and shows the last result. */
  async function run(statements) {
    if (running || statements.length === 0) return;
    running = new AbortController();
    keepFresh();
    say(byId("query-error"), null);
    byId("no-result").hidden = true;
    patch(byId("run"), "Stop");
    for (const [index, sql] of statements.entries()) {
      const place = statements.length > 1 ? `Statement ${index + 1} of ${statements.length}: ` : "";
      patch(byId("summary"), `${place}Running…`);
      history.add(sql);
      try {
        const { result, summary } = await timed(sql, running.signal);
        shown = { sql, result };
        patch(byId("summary"), place + summary);
      } catch (error) {
        shown = null;
        patch(byId("summary"));
        say(byId("query-error"), place + explain(error, sql));
        break;
      }
    }
    running = null;
    patch(byId("run"), "Run");
    draw(false);
    keepFresh();
    if (!statements.every(onlyReads)) loadColumns();
  }

  /** Starts or ends live refresh, to suit the page's state. */
  async function keepFresh() {
    refreshing?.abort();
    const isWrite = shown !== null && !onlyReads(shown.sql);
    if (isWrite) isLive = false;
    byId("live").disabled = isWrite;
    byId("live").title = isWrite ? "Only a query can be live" : "";
    byId("live").ariaPressed = isLive;
    // A screen reader would otherwise speak at every refresh.
    byId("summary").ariaLive = isLive ? "off" : "polite";
    if (!isLive || !shown || running || byId("query").hidden) return;
    const { signal } = (refreshing = new AbortController());
    const { sql } = shown;
    const intervalMs = Number(byId("interval").value);
    await sleep(intervalMs);
    poll(() => refresh(sql, signal), intervalMs, signal);
  }

  async function refresh(sql, signal) {
    try {
      const { result, summary } = await timed(sql, signal);
      shown = { sql, result };
      patch(byId("summary"), summary);
      say(byId("query-error"), null);
      draw(true);
    } catch (error) {
      if (signal.aborted) return;
      say(byId("query-error"), error.message);
      if (!error.isPassing) setLive(false);
    }
  }

  function draw(isRefresh) {
    const result = shown?.result;
    const hasColumns = result?.columns.length > 0;
    for (const name of Object.keys(views)) {
      byId(`show-${name}`).ariaPressed = name === view;
      byId(`${name}-view`).hidden = name !== view || !hasColumns;
    }
    const cut =
      result?.isCut &&
      `The result is too large for the console, which stopped reading after ${counted(result.rows.length, "row")}.`;
    say(byId("cut"), cut);
    if (hasColumns) views[view].show(result, isRefresh);
  }

  function setView(name) {
    view = name;
    draw(false);
  }

  function setLive(isOn) {
    isLive = isOn;
    keepFresh();
  }

  const focusResult = () => byId(byId("grid-view").hidden ? "result" : "grid").focus();

  // Without the names the editor only completes less, and a server that is down shows elsewhere.
  const loadColumns = () => records(COLUMNS_QUERY).then(editor.setColumns, () => {});

  byId("run").addEventListener("click", () => (running ? running.abort() : run(editor.chosen())));
  byId("live").addEventListener("click", () => setLive(!isLive));
  byId("interval").addEventListener("change", keepFresh);
  byId("show-grid").addEventListener("click", () => setView("grid"));
  byId("show-chart").addEventListener("click", () => setView("chart"));

  return {
    /** A link's statement is only put in the editor: anyone can have made the link. */
    enter(sql) {
      if (sql) editor.offer(sql);
      editor.focus();
      keepFresh();
      loadColumns();
    },

    leave: () => refreshing?.abort(),

    showDemo(sql) {
      editor.offer(sql);
      setView("chart");
      isLive = true;
      run([sql]);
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

function explain(error, sql) {
  const { code, message } =
    error.name === "AbortError" ? new Failure("stopped", "Stopped.") : error;
  const isInDoubt = UNANSWERED.includes(code) && !onlyReads(sql);
  return isInDoubt ? `${message} The statement may have been applied all the same.` : message;
}
