// The Iceberg tables and the Kafka topics that tables are delivered to.

import { controlColumns } from "./controls.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { badge, column, errorText, figure, heading, list, noneYet } from "./parts.js";
import { records } from "./server.js";

const EXAMPLE = "CREATE SINK lake FROM orders INTO ICEBERG WITH (url = 's3://lake/orders')";
const KINDS = { iceberg: "Iceberg", kafka: "Kafka" };

export async function sinksPage(signal) {
  const sinks = await records("SELECT * FROM system.sinks ORDER BY name", signal);
  const title = heading("Sinks", "Iceberg tables and Kafka topics that follow a table here.");
  if (sinks.length === 0) return [title, noneYet("sinks", EXAMPLE)];
  const columns = [
    column("Sink", ({ name }) => h("strong", {}, name)),
    column("From", ({ table_name }) => table_name ?? "–"),
    column("Into", ({ kind, target }) => [target, h("p", { class: "muted" }, KINDS[kind])]),
    column("State", ({ state }) => badge(state)),
    column("Node", ({ node }) => node ?? "–"),
    figure("Position", ({ position }) => count(position)),
    figure("Lag", ({ lag_seconds }) => duration(lag_seconds)),
    ...controlColumns("SINK"),
  ];
  return [title, list(sinks, columns, details)];
}

function details({ error, metadata_location }) {
  return errorText(error) || (metadata_location && h("p", { class: "muted" }, metadata_location));
}
