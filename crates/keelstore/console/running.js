// The statements that are running, each with buttons that cancel it and show its plan.

import { showDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { column, empty, figure, heading, list } from "./parts.js";
import { showPlan } from "./plan.js";
import { withoutSecrets } from "./secrets.js";
import { execute, isAdmin, records } from "./server.js";
import { isQuery, quoteText } from "./statements.js";

const RUNNING = `SELECT id, node, user_name, sql, extract(epoch FROM now() - started_at) AS seconds
  FROM system.queries ORDER BY started_at, id`;
/** The server cuts a statement at 4 KiB, on the boundary of a character. */
const WHOLE_BYTES_MAX = 4092;

export async function runningPage(signal) {
  const statements = (await records(RUNNING, signal))
    .filter(({ sql }) => sql !== RUNNING)
    .map((statement) => ({ ...statement, sql: withoutSecrets(statement.sql) }));
  const columns = [
    column("Statement", ({ sql }) => h("pre", {}, sql), "statement"),
    column("User", ({ user_name }) => user_name || "–"),
    column("Node", ({ node }) => node),
    figure("Running for", ({ seconds }) => duration(Math.max(seconds, 0))),
    column("", buttons, "controls"),
  ];
  return [
    statementsHeading("running", "running statements, the oldest first."),
    statements.length === 0 ? empty("No statement is running.") : list(statements, columns),
  ];
}

/** `current` is the page that is open: "running" or "past". */
export function statementsHeading(current, about) {
  const tab = (page, label) =>
    h("a", { class: "button", href: `#/${page}`, "aria-current": page === current }, label);
  return [
    heading("Statements", `${isAdmin ? "Every user's" : "Your"} ${about}`),
    h(
      "nav",
      { class: "tags", "aria-label": "Statements" },
      tab("running", "Running"),
      tab("past", "Past"),
    ),
  ];
}

function buttons({ id, sql }) {
  const button = (label, action) =>
    h("button", { "data-action": action, "data-id": id, "data-sql": sql }, label);
  const hasPlan = isQuery(sql) && new Blob([sql]).size <= WHOLE_BYTES_MAX;
  return h(
    "span",
    { class: "tags" },
    hasPlan && button("Plan", "plan"),
    button("Cancel", "cancel"),
  );
}

export const runningActions = {
  /** Asks first, because the list can move under the pointer. */
  async cancel({ id, sql }) {
    const content = h("pre", { class: "card" }, sql);
    if (await showDialog("Cancel this statement?", content, "Cancel it")) {
      await execute(`CANCEL QUERY ${quoteText(id)}`);
    }
  },

  plan: ({ sql }, signal) => showPlan(sql, signal),
};
