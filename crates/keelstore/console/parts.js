// What the pages are made of.

import { h } from "./dom.js";
import { count } from "./format.js";
import { isAdmin } from "./server.js";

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

/** An empty list of `things`. Others than an admin may not see them all, nor run the example. */
export const noneYet = (things, example) =>
  isAdmin
    ? empty(`There are no ${things} yet.`, example)
    : empty(`There are no ${things} that you may see.`);

/** Links to the pages around one of `size` items. `found` is above `size` if there is a next one. */
export function pager([before, after], { skip, size, found }, address) {
  const link = (label, skip) => h("a", { class: "button", href: address(skip) }, label);
  return (
    (skip > 0 || found > size) &&
    h(
      "nav",
      { class: "tags muted", "aria-label": "More" },
      skip > 0 && link(before, Math.max(skip - size, 0)),
      found > size && link(after, skip + size),
      found > 0 && `${count(skip + 1)} to ${count(skip + Math.min(found, size))}`,
    )
  );
}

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
