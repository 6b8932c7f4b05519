// The sources, each with its partitions.

import { controlColumns } from "./controls.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import {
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

const PARTITIONS_SHOWN_MAX = 24;

export async function sourcesPage(signal) {
  const rows = await records(
    "SELECT * FROM system.sources ORDER BY name, lag DESC, partition",
    signal,
  );
  const sources = [...Map.groupBy(rows, ({ name }) => name).values()].map((partitions) => ({
    ...partitions[0],
    partitions: partitions.filter(({ partition }) => partition !== null),
    isUnanswered: partitions.some(({ partition, lag }) => partition !== null && lag === null),
    lag: total(partitions.map(({ lag }) => lag)),
  }));
  const columns = [
    column("Source", ({ name }) => h("strong", {}, name)),
    column("Into", ({ table_name }) => tableLink(table_name)),
    column("State", workBadge),
    column("Node", ({ node }) => node ?? "–"),
    figure("Partitions", ({ partitions }) => count(partitions.length || null)),
    figure("Lag", ({ lag }) => count(lag)),
    ...controlColumns("SOURCE"),
  ];
  return [
    heading("Sources", "Lag is the number of offsets, or of files, that wait to be read."),
    sources.length === 0
      ? noneYet(
          "sources",
          "CREATE SOURCE orders_in INTO orders FROM KAFKA\n  WITH (brokers = 'localhost:9092', topic = 'orders')",
        )
      : list(sources, columns, details),
  ];
}

/** A sum without one of its parts would look better than the truth. */
const total = (lags) =>
  lags.includes(null) ? null : lags.reduce((sum, lag) => sum + BigInt(lag), 0n);

function details({ error, unknown_fields, partitions }) {
  const unknown = Object.entries(JSON.parse(unknown_fields) ?? {}).map(
    ([name, times]) => `${name} (${count(times)})`,
  );
  const behind = partitions.filter(({ lag }) => Number(lag) > 0);
  const lags = behind
    .slice(0, PARTITIONS_SHOWN_MAX)
    .map(({ partition, lag, next_offset }) =>
      h(
        "span",
        { class: "tag", title: `Next offset ${count(next_offset)}` },
        `${partition}: ${count(lag)}`,
      ),
    );
  const parts = [
    errorText(error),
    lags.length > 0 && h("p", { class: "muted tags" }, "Lag by partition, greatest first:", lags),
    unknown.length > 0 && h("p", { class: "muted" }, `Unknown fields: ${unknown.join(", ")}`),
  ].filter(Boolean);
  return parts.length > 0 && parts;
}
