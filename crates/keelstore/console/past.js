// The statements that have ended, from `system.query_log`. The filters are the address's options.

import { h } from "./dom.js";
import { bytes, count, duration, time } from "./format.js";
import { column, empty, errorText, figure, href, list, pager } from "./parts.js";
import { showPlan } from "./plan.js";
import { statementsHeading } from "./running.js";
import { BACKGROUND_APPLICATION, records } from "./server.js";
import { isQuery } from "./statements.js";

const SHOWN_MAX = 50;

// The first of each is the default. Only these texts, and never an option's own, become SQL.
const ORDERS = [
  { value: "newest", label: "Newest first", sql: "started_at DESC" },
  { value: "slowest", label: "Slowest first", sql: "duration_ms DESC, started_at DESC" },
];
const SPANS = [
  { value: "hour", label: "Last hour", sql: "1 hour" },
  { value: "day", label: "Last 24 hours", sql: "24 hours" },
  { value: "week", label: "Last 7 days", sql: "7 days" },
  { value: "all", label: "All that are kept", sql: "100 years" },
];

const chosen = (choices, value) => choices.find((it) => it.value === value) ?? choices[0];

/** Later pages end at the time `until`, when the first was read, so new entries do not shift them. */
export async function pastPage(signal, _, options) {
  const [order, span] = [chosen(ORDERS, options.get("order")), chosen(SPANS, options.get("span"))];
  const skip = Math.max(parseInt(options.get("skip")) || 0, 0);
  const until = "coalesce($1::timestamptz, now())";
  const found = await records(
    `SELECT *, ${until} AS until FROM system.query_log
     WHERE started_at >= ${until} - INTERVAL '${span.sql}' AND started_at <= ${until}
       AND ($2::text = '' OR strpos(
         lower(concat_ws(' ', sql, user_name, application_name, sqlstate, error)), lower($2)) > 0)
       AND (NOT $3::boolean OR sqlstate IS NOT NULL)
       AND ($4::boolean OR application_name IS DISTINCT FROM $5::text)
     ORDER BY ${order.sql}, node, sql LIMIT ${SHOWN_MAX + 1} OFFSET ${skip}`,
    signal,
    options.get("until"),
    options.get("text")?.trim() ?? "",
    options.has("failed"),
    options.has("background"),
    BACKGROUND_APPLICATION,
  );
  const columns = [
    column("Started, UTC", ({ started_at }) => time(started_at), "time"),
    column("Statement", statement, "statement"),
    figure("Took", ({ duration_ms }) => duration(duration_ms / 1000)),
    figure("Rows", ({ rows }) => count(rows)),
    figure("Size", (entry) => bytes(entry.bytes)),
    figure("Memory", ({ memory_bytes }) => bytes(memory_bytes)),
    column("", buttons, "controls"),
  ];
  const address = (skip) => {
    const next = new URLSearchParams(options);
    for (const [name, value] of Object.entries({ skip, until: found[0]?.until })) {
      if (skip === 0) next.delete(name);
      else if (value) next.set(name, value);
    }
    return `#/past/?${next}`;
  };
  return [
    statementsHeading("past", "statements that have ended. The log has ? in place of each value."),
    h(
      "form",
      { class: "filters", role: "search" },
      h("input", {
        type: "search",
        name: "text",
        value: options.get("text"),
        "aria-label": "Filter",
        placeholder: "Statement, user, application or error",
        autocomplete: "off",
      }),
      select("order", "Order", ORDERS, order),
      select("span", "Time span", SPANS, span),
      checkbox("failed", "Only failed", options),
      checkbox("background", "With background queries", options),
      h("button", {}, "Refresh"),
    ),
    found.length === 0
      ? empty("The log has no such statements.")
      : list(found.slice(0, SHOWN_MAX), columns, ({ sqlstate, error }) =>
          errorText(sqlstate && `${sqlstate}: ${error}`),
        ),
    pager(["Previous", "Next"], { skip, size: SHOWN_MAX, found: found.length }, address),
  ];
}

const select = (name, label, choices, current) =>
  h(
    "select",
    { name, "aria-label": label },
    choices.map((it) => h("option", { value: it.value, selected: it === current }, it.label)),
  );

const checkbox = (name, label, options) =>
  h("label", {}, h("input", { type: "checkbox", name, checked: options.has(name) }), label);

const statement = ({ sql, user_name, application_name, node }) => [
  h("pre", {}, sql),
  h(
    "p",
    { class: "muted" },
    [user_name, application_name, `on ${node}`].filter(Boolean).join(" · "),
  ),
];

const buttons = ({ sql }) =>
  h(
    "span",
    { class: "tags" },
    h("a", { class: "button", href: href("query", sql) }, "Edit"),
    isQuery(sql) && h("button", { "data-action": "plan", "data-sql": sql }, "Plan"),
  );

export const pastActions = { plan: ({ sql }, signal) => showPlan(sql, signal) };
