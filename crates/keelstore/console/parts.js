// What the pages are made of.

import { h } from "./dom.js";

const TONES = {
  good: ["running", "live", "serving", "ready", "following"],
  busy: [
    "copying",
    "loading",
    "leaving",
    "draining",
    "retrying",
    "building",
    "behind",
    "catching up",
  ],
  bad: ["failed", "dead", "stopped"],
};

export const tone = (state) => Object.keys(TONES).find((it) => TONES[it].includes(state)) ?? "idle";

export const badge = (state) => h("span", { class: `badge ${tone(state)}` }, state);

/** A source, a mirror or a replication that waits out an outage is `running`, with an error. */
export const workBadge = ({ state, error }) =>
  badge(error && ["running", "copying"].includes(state) ? "retrying" : state);

export const href = (page, argument) => `#/${page}/${encodeURIComponent(argument)}`;

export const tableLink = (name) => h("a", { href: href("tables", name) }, name);

export const heading = (title, about, ...actions) =>
  h(
    "header",
    {},
    h("div", {}, h("h1", {}, title), h("p", {}, about)),
    h("span", { class: "tags" }, actions),
  );

export const errorText = (text) => text && h("p", { class: "error" }, text);

export const empty = (text, example) =>
  h("div", { class: "empty card" }, h("p", {}, text), example && h("pre", {}, example));

/** `columns` are `{title, cell, kind}`. What `below` gives for an item spans a row under it. */
export function list(items, columns, below = () => null) {
  const heads = columns.map(({ title, kind }) => h("th", { class: kind }, title));
  const bodies = items.map((item) => {
    const more = below(item);
    return h(
      "tbody",
      {},
      h(
        "tr",
        {},
        columns.map(({ cell, kind }) => h("td", { class: kind }, cell(item))),
      ),
      more ? h("tr", { class: "below" }, h("td", { colspan: columns.length }, more)) : null,
    );
  });
  return h("div", { class: "card" }, h("table", {}, h("thead", {}, h("tr", {}, heads)), bodies));
}

export const column = (title, cell, kind) => ({ title, cell, kind });
export const figure = (title, cell) => column(title, cell, "number");
