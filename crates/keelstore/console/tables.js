// The list of tables, and the page of one.

import { h } from "./dom.js";
import { bytes, count, rate } from "./format.js";
import { readTables, sparkline } from "./ingest.js";
import { column, empty, errorText, figure, heading, href, list, tableLink } from "./parts.js";
import { isAdmin, records } from "./server.js";
import { quoteName, quoteNameIfNeeded } from "./statements.js";

const RULES = {
  LAST_NON_NULL: "the newest value that is not NULL",
  LAST: "the newest value given, a NULL included",
  FIRST: "the oldest value that is not NULL",
  SUM: "the sum of the values",
  MIN: "the least value",
  MAX: "the greatest value",
  UNION: "the distinct elements of all arrays",
  APPEND: "all arrays, joined in log order",
  HLL: "the union of the sketches",
  OVERWRITE: "the value of the newest event",
};

export async function tablesPage(signal, name) {
  const tables = await readTables(signal);
  if (!name) return overview(tables);
  const table = tables.find((table) => table.name === name);
  return table ? details(table, signal) : [heading(name), empty("There is no such table.")];
}

function overview(tables) {
  const columns = [
    column("Table", ({ name }) => tableLink(name)),
    figure("Rows", ({ rows }) => count(rows)),
    figure("Size", (table) => bytes(table.bytes)),
    figure("Key index", ({ index_bytes }) => bytes(index_bytes)),
    figure("Events", ({ events }) => count(events)),
    figure("Events a second", ({ rates }) => rate(rates.at(-1))),
    column("Trend", ({ rates }) => sparkline(rates), "trend"),
  ];
  return [
    heading("Tables", "Their sizes, and how fast events came in over the last minute."),
    tables.length === 0
      ? empty(
          "There are no tables yet.",
          "CREATE TABLE visits (page TEXT PRIMARY KEY, views BIGINT MERGE SUM)",
        )
      : list(tables, columns, ({ error }) => errorText(error)),
  ];
}

async function details(table, signal) {
  const { name, rates } = table;
  // The system tables join a schema and a table with a dot, which either name may also contain.
  const [found] = await records(
    `SELECT table_schema, table_name FROM information_schema.tables
     WHERE $1 = CASE table_schema WHEN 'public' THEN '' ELSE table_schema || '.' END || table_name`,
    signal,
    name,
  );
  const path = !found || found.table_schema === "public" ? [name] : Object.values(found);
  const [columns, [{ statement }]] = await Promise.all([
    records("SELECT * FROM system.columns WHERE table_name = $1 ORDER BY position", signal, name),
    records(`SHOW CREATE TABLE ${path.map(quoteName).join(".")}`, signal),
  ]);
  const select = `SELECT * FROM ${path.map(quoteNameIfNeeded).join(".")} LIMIT 100`;
  return [
    heading(
      name,
      `${count(table.events)} events so far, up to position ${count(table.position)} of its log.`,
      isAdmin && h("a", { class: "button", href: href("rejects", name) }, "Its rejects"),
      h("a", { class: "button primary", href: href("query", select) }, "Query it"),
    ),
    errorText(table.error),
    h(
      "dl",
      { class: "figures" },
      tile("Rows", count(table.rows)),
      tile("Size", bytes(table.bytes)),
      tile("Key index", bytes(table.index_bytes)),
      tile("Dropped events", count(table.dropped_events)),
      tile("Events a second", rate(rates.at(-1)), sparkline(rates)),
    ),
    h("h2", {}, "Columns"),
    list(columns, [
      column("Column", ({ name }) => name, "code"),
      column(
        "Type",
        ({ type, nullable }) => (nullable === "true" ? type : `${type} NOT NULL`),
        "code",
      ),
      column("Default", (column) => column.default, "code"),
      column("Merge rule", rule),
      column(
        "Holds",
        ({ is_version, merge }) =>
          is_version === "true" ? "the version, which orders the events of a key" : RULES[merge],
        "muted",
      ),
    ]),
    h("h2", {}, "Definition"),
    h("pre", { class: "card" }, statement),
  ];
}

function rule({ is_key, is_version, merge }) {
  if (is_version === "true") return h("span", { class: "tag key" }, "VERSION");
  if (is_key === "true") return h("span", { class: "tag key" }, "KEY");
  return merge && h("span", { class: "tag" }, merge);
}

const tile = (title, ...value) =>
  h("div", { class: "card" }, h("dt", {}, title), h("dd", {}, value));
