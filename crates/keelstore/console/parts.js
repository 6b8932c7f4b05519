// What the pages are made of.

import { h } from "./dom.js";

const LAG_SECONDS_MAX = 5;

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
    "no answer",
    "catching up",
  ],
  bad: ["failed", "dead", "stopped"],
};

export const tone = (state) => Object.keys(TONES).find((it) => TONES[it].includes(state)) ?? "idle";

export const badge = (state) => h("span", { class: `badge ${tone(state)}` }, state);

/**
 * The state of a source, a mirror or a replication. One that waits out an outage is `running`, with
 * an error. A frozen upstream causes no error for a long time, and shows only in the lag.
 */
export function workBadge({ state, error, lag_seconds, isUnanswered }) {
  if (error && ["running", "copying"].includes(state)) return badge("retrying");
  if (state !== "running") return badge(state);
  if (isUnanswered) return badge("no answer");
  return badge(Number(lag_seconds) > LAG_SECONDS_MAX ? "behind" : state);
}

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
        columns.map(({ title, cell, kind }) =>
          h("td", { class: kind, "data-title": title }, cell(item)),
        ),
      ),
      more ? h("tr", { class: "below" }, h("td", { colspan: columns.length }, more)) : null,
    );
  });
  return h("div", { class: "card" }, h("table", {}, h("thead", {}, h("tr", {}, heads)), bodies));
}

export const column = (title, cell, kind) => ({ title, cell, kind });
export const figure = (title, cell) => column(title, cell, "number");
