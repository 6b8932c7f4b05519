// The newest rejected records, of all tables or of one.

import { showText } from "./dialogs.js";
import { h } from "./dom.js";
import { clip, count, time } from "./format.js";
import { column, empty, heading, href, list, pager, tableLink } from "./parts.js";
import { isAdmin, records } from "./server.js";

const SHOWN_MAX = 100;
const TEXT_CHARS_MAX = 1000;
/** The records of a batch have one time, so their origins order them, with numbers padded to sort. */
const ORIGIN_ORDER = String.raw`regexp_replace(
  regexp_replace(origin, '(\d+)', '${"0".repeat(19)}\1', 'g'), '0*(\d{20})', '\1', 'g')`;
const END_OF_TIME = "9999-01-01T00:00:00Z";

/** Older pages count `skip` records back from the time `until`, so new rejects do not shift them. */
export async function rejectsPage(signal, table, options) {
  const skip = Math.max(parseInt(options.get("skip")) || 0, 0);
  const top = heading("Rejects", "Records that a table could not take, kept for 7 days.");
  if (!isAdmin) return [top, empty("Only an admin may see rejects.")];

  const [totals, found] = await Promise.all([
    records("SELECT table_name, count(*) AS n FROM system.rejects GROUP BY 1 ORDER BY 1", signal),
    records(
      `SELECT table_name, origin, "at", left(error, ${TEXT_CHARS_MAX + 1}) AS error,
         left(record, ${TEXT_CHARS_MAX + 1}) AS record
       FROM system.rejects WHERE $1 IN ('', table_name) AND "at" <= $2::timestamptz
       ORDER BY "at" DESC, ${ORIGIN_ORDER} DESC, table_name LIMIT ${SHOWN_MAX + 1} OFFSET ${skip}`,
      signal,
      table,
      options.get("until") ?? END_OF_TIME,
    ),
  ]);
  const rejects = found.slice(0, SHOWN_MAX);
  const until = options.get("until") ?? rejects[0]?.at;
  const address = (skip) =>
    href("rejects", table) + (skip > 0 ? `?${new URLSearchParams({ until, skip })}` : "");
  const filter = (name, label, n) =>
    h(
      "a",
      { class: "button", href: href("rejects", name), "aria-current": name === table },
      label,
      h("small", {}, count(n)),
    );
  const all = totals.reduce((sum, { n }) => sum + Number(n), 0);
  const columns = [
    column("Time, UTC", ({ at }) => time(at), "time"),
    column(
      "Table and origin",
      ({ table_name, origin }) => [tableLink(table_name), h("p", { class: "muted" }, origin)],
      "origin",
    ),
    column("Reason and record", ({ table_name, origin, at, error, record }) => [
      h("p", { class: "reason" }, clip(error, TEXT_CHARS_MAX)),
      h("pre", { class: "muted" }, clip(record ?? "", TEXT_CHARS_MAX)),
      [error, record].some((text) => text?.length > TEXT_CHARS_MAX) &&
        h(
          "button",
          { "data-action": "showReject", "data-key": JSON.stringify([table_name, origin, at]) },
          "Show all",
        ),
    ]),
  ];
  return [
    top,
    all > 0 &&
      h(
        "nav",
        { class: "tags", "aria-label": "Tables with rejects" },
        filter("", "All", all),
        totals.map(({ table_name, n }) => filter(table_name, table_name, n)),
      ),
    rejects.length === 0
      ? empty(table ? `${table} has no rejects.` : "There are no rejects.")
      : list(rejects, columns),
    pager(["Newer", "Older"], { skip, size: SHOWN_MAX, found: found.length }, address),
  ];
}

export async function showReject({ key }, signal) {
  const [reject] = await records(
    `SELECT origin, error, record FROM system.rejects
     WHERE table_name = $1 AND origin = $2 AND "at" = $3::timestamptz LIMIT 1`,
    signal,
    ...JSON.parse(key),
  );
  if (!reject) throw new Error("That record is no longer kept.");
  showText(reject.origin, `${reject.error}\n\n${reject.record ?? ""}`);
}
