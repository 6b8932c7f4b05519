// The PostgreSQL databases that are mirrored, and each of their tables.

import { controlColumns } from "./controls.js";
import { h } from "./dom.js";
import { bytes, count, counted, duration } from "./format.js";
import {
  badge,
  column,
  errorText,
  figure,
  heading,
  list,
  noneYet,
  tableLink,
  workBadge,
} from "./parts.js";
import { records } from "./server.js";

const EXAMPLE =
  "CREATE MIRROR shop FROM POSTGRES WITH (url = 'postgres://reader@db.internal/shop')";
// The tables that need attention come first.
const TABLES = "SELECT * FROM system.mirror_tables ORDER BY state = 'following', table_name";

export async function mirrorsPage(signal) {
  const [mirrors, tables] = await Promise.all([
    records("SELECT * FROM system.mirrors ORDER BY name", signal),
    records(TABLES, signal),
  ]);
  const title = heading("Mirrors", "PostgreSQL databases whose tables are followed here.");
  // A user with only grants sees no mirror, but may see some of its tables.
  if (mirrors.length + tables.length === 0) return [title, noneYet("mirrors", EXAMPLE)];
  const columns = [
    column("Mirror", ({ name }) => h("strong", {}, name)),
    column("From", ({ source_url, slot }) => [source_url, h("p", { class: "muted" }, slot)]),
    column("State", (mirror) =>
      workBadge({ ...mirror, isUnanswered: mirror.retained_bytes === null }),
    ),
    column("Node", ({ node }) => node ?? "–"),
    figure("Tables", ({ tables }) => count(tables)),
    figure("Lag", ({ lag_seconds }) => duration(lag_seconds)),
    figure("Log kept", ({ retained_bytes }) => bytes(retained_bytes)),
    ...controlColumns("MIRROR"),
  ];
  const tableColumns = [
    column("Table", ({ table_name, state }) =>
      state === "following" ? tableLink(table_name) : table_name,
    ),
    column("From", ({ source_table }) => source_table),
    column("State", ({ state }) => badge(state)),
    column("Omitted columns", ({ omitted_columns }) => omitted_columns ?? "–"),
  ];
  return [
    title,
    mirrors.length > 0 && list(mirrors, columns, ({ error }) => errorText(error)),
    h("h2", {}, "Tables"),
    list(tables, tableColumns, details),
  ];
}

function details({ error, resyncs, resync_cause }) {
  const copies = `Copied again ${counted(resyncs, "time")}. The last cause: ${resync_cause}`;
  return errorText(error) || (resync_cause && h("p", { class: "muted" }, copies));
}
