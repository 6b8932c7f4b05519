// The list of tables, and the page of one.

import { h } from "./dom.js";
import { bytes, count, rate } from "./format.js";
import { readTables, sparkline } from "./ingest.js";
import {
  column,
  empty,
  errorText,
  figure,
  heading,
  href,
  list,
  noneYet,
  tableLink,
} from "./parts.js";
import { isAdmin, isReader, records } from "./server.js";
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
  return table
    ? details(table, signal)
    : [heading(name), empty(`There is no such table${isReader ? "" : " that you may see"}.`)];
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
      ? noneYet("tables", "CREATE TABLE visits (page TEXT PRIMARY KEY, views BIGINT MERGE SUM)")
      : list(tables, columns, ({ error }) => errorText(error)),
  ];
}

async function details(table, signal) {
  const { name, rates } = table;
  // The system tables join a schema and a table with a dot, which either name may also contain.
  const [found] = await records(
    `SELECT nspname, relname, has_schema_privilege(n.oid, 'USAGE') AS has_usage
     FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
     WHERE relkind IN ('r', 'm')
       AND $1 = CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname`,
    signal,
    name,
  );
  const path = !found || found.nspname === "public" ? [name] : [found.nspname, found.relname];
  const quoted = path.map(quoteName).join(".");
  // Without it, the server would refuse whatever names the table, and audit each refusal.
  const hasUsage = found?.has_usage !== "false";
  const [columns, definition] = await Promise.all([
    records(
      `SELECT *, $2::boolean AND has_column_privilege($3::text, name, 'SELECT') AS is_readable
       FROM system.columns WHERE table_name = $1 ORDER BY position`,
      signal,
      name,
      hasUsage,
      quoted,
    ),
    hasUsage ? records(`SHOW CREATE TABLE ${quoted}`, signal) : [],
  ]);
  const readable = columns.filter(({ is_readable }) => is_readable === "true");
  const names =
    readable.length < columns.length ? readable.map(({ name }) => quoteNameIfNeeded(name)) : ["*"];
  const select = `SELECT ${names.join(", ")} FROM ${path.map(quoteNameIfNeeded).join(".")} LIMIT 100`;
  return [
    heading(
      name,
      `${count(table.events)} events so far, up to position ${count(table.position)} of its log.`,
      isAdmin && h("a", { class: "button", href: href("rejects", name) }, "Its rejects"),
      readable.length > 0 &&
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
      column("Holds", holds, "muted"),
    ]),
    definition.length > 0 && [
      h("h2", {}, "Definition"),
      h("pre", { class: "card" }, definition.map(({ statement }) => statement).join(";\n")),
    ],
  ];
}

function holds({ is_readable, is_version, merge }) {
  if (is_readable !== "true") return "values that you may not read";
  return is_version === "true" ? "the version, which orders the events of a key" : RULES[merge];
}

function rule({ is_key, is_version, merge }) {
  if (is_version === "true") return h("span", { class: "tag key" }, "VERSION");
  if (is_key === "true") return h("span", { class: "tag key" }, "KEY");
  return merge && h("span", { class: "tag" }, merge);
}

const tile = (title, ...value) =>
  h("div", { class: "card" }, h("dt", {}, title), h("dd", {}, value));
