// The tables that are copies of another deployment's.

import { controlColumns } from "./controls.js";
import { h } from "./dom.js";
import { count, counted, duration } from "./format.js";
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

export async function replicationsPage(signal) {
  const replications = await records("SELECT * FROM system.replications ORDER BY name", signal);
  const columns = [
    column("Replication", ({ name }) => h("strong", {}, name)),
    column("From", ({ source_table, source_url }) => [
      source_table,
      h("p", { class: "muted" }, source_url),
    ]),
    column("Into", ({ table_name }) => tableLink(table_name)),
    column("State", workBadge),
    column("Node", ({ node }) => node ?? "–"),
    figure("Source position", ({ source_position }) => count(source_position)),
    figure("Lag", ({ lag_seconds }) => duration(lag_seconds)),
    ...controlColumns("REPLICATION"),
  ];
  return [
    heading("Replications", "Tables that are copies of those in another deployment."),
    replications.length === 0
      ? noneYet(
          "replications",
          "CREATE REPLICATION orders_copy INTO orders FROM 'http://primary:7480'",
        )
      : list(replications, columns, details),
  ];
}

function details({ error, splits, splits_done, fresh_copies, fresh_copy_cause }) {
  const parts = [
    errorText(error),
    splits &&
      h(
        "label",
        { class: "muted tags" },
        h("progress", { value: splits_done, max: splits }),
        `${count(splits_done)} of ${counted(splits, "split")}`,
      ),
    fresh_copy_cause &&
      h(
        "p",
        { class: "muted" },
        `Copied afresh ${counted(fresh_copies, "time")}. The last cause: ${fresh_copy_cause}`,
      ),
  ].filter(Boolean);
  return parts.length > 0 && parts;
}
