// The newest rejected records, of all tables or of one.

import { h } from "./dom.js";
import { clip, count, counted, time } from "./format.js";
import { column, empty, heading, href, list, tableLink } from "./parts.js";
import { records } from "./server.js";

const SHOWN_MAX = 100;
const TEXT_CHARS_MAX = 1000;

export async function rejectsPage(signal, table) {
  const top = heading("Rejects", "Records that a table could not take, kept for 7 days.");
  // The listing has only what the user may read.
  const readable = await records(
    "SELECT 1 FROM information_schema.tables WHERE table_schema = 'system' AND table_name = 'rejects'",
    signal,
  );
  if (readable.length === 0) return [top, empty("Only an admin may see rejects.")];

  const [totals, rejects] = await Promise.all([
    records("SELECT table_name, count(*) AS n FROM system.rejects GROUP BY 1 ORDER BY 1", signal),
    records(
      `SELECT table_name, origin, "at", left(error, ${TEXT_CHARS_MAX + 1}) AS error,
         left(record, ${TEXT_CHARS_MAX + 1}) AS record
       FROM system.rejects WHERE $1 IN ('', table_name) ORDER BY "at" DESC, origin LIMIT ${SHOWN_MAX}`,
      signal,
      table,
    ),
  ]);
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
    column("Reason and record", ({ error, record }) => [
      h("p", { class: "reason" }, clip(error, TEXT_CHARS_MAX)),
      h("pre", { class: "muted" }, clip(record ?? "", TEXT_CHARS_MAX)),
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
    rejects.length === SHOWN_MAX &&
      h(
        "p",
        { class: "muted" },
        `These are the newest ${counted(SHOWN_MAX, "reject")}. system.rejects has them all.`,
      ),
  ];
}
