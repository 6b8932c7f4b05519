// The map of shards: a row for each table, a column for each node.

import { h } from "./dom.js";
import { count, counted } from "./format.js";
import { badge, column, errorText, heading, list, noneYet, tableLink, tone } from "./parts.js";
import { records } from "./server.js";

export async function shardsPage(signal) {
  const [nodes, replicas] = await Promise.all([
    records("SELECT * FROM system.nodes ORDER BY name", signal),
    records("SELECT * FROM system.replicas ORDER BY table_name, shard, node", signal),
  ]);
  const tables = [...Map.groupBy(replicas, ({ table_name }) => table_name)].map(
    ([name, replicas]) => ({ name, replicas }),
  );
  // A replica can outlast its node's record, and a user with only grants sees no such record.
  const names = new Set([...nodes.map(({ name }) => name), ...replicas.map(({ node }) => node)]);
  const columns = [...names].map((name) =>
    column(
      name,
      ({ replicas }) =>
        h("div", { class: "shards" }, replicas.filter(({ node }) => node === name).map(chip)),
      "node",
    ),
  );
  return [
    heading("Shards", "Which node holds a replica of which shard."),
    nodes.length > 0 && h("div", { class: "nodes" }, nodes.map(nodeCard)),
    tables.length === 0
      ? noneYet("tables")
      : [
          list(
            tables,
            [column("Table", ({ name }) => tableLink(name), "origin"), ...columns],
            problems,
          ),
          h(
            "p",
            { class: "tags muted" },
            ["serving", "loading", "leaving", "dead"].map((state) =>
              h("span", { class: "tags" }, h("span", { class: shardClass(state) }, "0"), state),
            ),
          ),
        ],
  ];
}

const nodeCard = ({ name, state, version, address, replicas }) =>
  h(
    "div",
    { class: "card" },
    h("p", {}, h("strong", {}, name), badge(state)),
    h(
      "p",
      { class: "muted" },
      [counted(replicas, "replica"), version, address].filter(Boolean).join(" · "),
    ),
  );

const shardClass = (state) => `shard ${state} ${tone(state)}`;

function chip({ shard, state, leaving, position }) {
  const shown = leaving === "true" && state === "serving" ? "leaving" : state;
  const label = `Shard ${shard}, ${shown}`;
  const title = `${label}, at position ${count(position)}`;
  return h("span", { class: shardClass(shown), role: "img", "aria-label": label, title }, shard);
}

function problems({ replicas }) {
  // One cause, such as an outage of the store, stops many replicas.
  const byError = Map.groupBy(
    replicas.filter(({ error }) => error),
    ({ error }) => error,
  );
  const lines = [...byError].map(([error, stopped]) => {
    const places = stopped.map(({ shard, node }) => `${shard} on ${node}`);
    return `${places.length > 1 ? "Shards" : "Shard"} ${places.join(", ")}: ${error}`;
  });
  return errorText(lines.join("\n"));
}
