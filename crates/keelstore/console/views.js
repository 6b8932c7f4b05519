// The materialized views, with their kinds, sizes and errors.

import { h } from "./dom.js";
import { bytes, time } from "./format.js";
import { badge, column, errorText, figure, heading, list, noneYet, tableLink } from "./parts.js";
import { records } from "./server.js";

// A grant on a view does not let its user see the view's table.
const VIEWS = `SELECT *, table_name IN (SELECT table_name FROM system.columns) AS sees_table
  FROM system.materialized_views ORDER BY name`;

export async function viewsPage(signal) {
  const views = await records(VIEWS, signal);
  const columns = [
    column("View", ({ name }) => h("strong", {}, name)),
    column("Kind", ({ kind, table_name, sees_table, refresh }) =>
      kind === "live"
        ? ["live, on ", sees_table === "true" ? tableLink(table_name) : table_name]
        : `refreshed ${refresh ? `every ${refresh}` : "by hand"}`,
    ),
    column("State", ({ state }) => badge(state)),
    figure("Size", (view) => bytes(view.bytes)),
    column("Last refresh, UTC", ({ kind, last_refresh }) =>
      kind === "live" ? "at every write" : time(last_refresh),
    ),
  ];
  return [
    heading("Views", "Materialized views: results that are kept, so that reading them is quick."),
    views.length === 0
      ? noneYet(
          "materialized views",
          "CREATE MATERIALIZED VIEW by_status AS\n  SELECT status, count(*) FROM orders GROUP BY status",
        )
      : list(views, columns, details),
  ];
}

const details = ({ error, reason, definition }) =>
  [
    errorText(error),
    reason && h("p", { class: "muted" }, `It is not live because ${reason}.`),
    h("pre", {}, definition),
  ].filter(Boolean);
