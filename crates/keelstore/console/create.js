// The form that makes a table. The user previews an origin, adjusts the columns, and sees the SQL.
//
// An origin has the `fields` to ask for, and three functions. `preview` turns their values into a
// draft: `{name, note, warning}`, with `columns` and `rows` or else a `listing` to show, and whatever
// else the other two need. `script` gives the SQL for a draft. `create` runs it, and gives the address
// of the page to go to.

import { h, onPress, patch, say } from "./dom.js";
import { clip } from "./format.js";
import { fromFile } from "./from-file.js";
import { fromPostgres } from "./from-postgres.js";
import { fromTopic } from "./from-topic.js";
import { empty, heading, href } from "./parts.js";
import { isAdmin } from "./server.js";

const ORIGINS = new Map([
  ["file", fromFile],
  ["topic", fromTopic],
  ["postgres", fromPostgres],
]);
const TYPES = [
  "TEXT",
  "BIGINT",
  "DOUBLE PRECISION",
  "BOOLEAN",
  "DATE",
  "TIMESTAMPTZ",
  "UUID",
  "JSON",
];
const CELL_CHARS_MAX = 60;

export function createPage(signal, argument) {
  const top = heading("New table", "Nothing is kept until you press Create.");
  if (!isAdmin) return [top, empty("Only an admin may create tables.")];
  const chosen = ORIGINS.get(argument) ?? fromFile;
  const links = [...ORIGINS].map(([key, origin]) =>
    h(
      "a",
      { class: "button", href: href("new", key), "aria-current": origin === chosen },
      origin.label,
    ),
  );
  return [top, h("nav", { class: "tags", "aria-label": "Origins" }, links), forms(chosen, signal)];
}

function forms(origin, signal) {
  const form = h("form", { class: "fields" }, origin.fields.map(field), h("button", {}, "Preview"));
  const status = h("p", { class: "muted", role: "status", hidden: "" });
  const error = h("p", { class: "error", role: "alert", hidden: "" });
  const details = h("div", { class: "draft" });
  const all = h("fieldset", { class: "draft" }, form, details, status, error);

  /** Locks the forms while `task` runs, and shows its failure. */
  async function attempt(doing, task) {
    if (all.disabled) return;
    const focused = document.activeElement;
    all.disabled = true;
    say(error, null);
    say(status, doing);
    await task().catch((failure) => say(error, failure.message));
    say(status, null);
    all.disabled = false;
    if (signal.aborted) return;
    if (error.hidden) details.querySelector("input")?.focus();
    else focused.focus();
    if (!error.hidden) error.scrollIntoView({ block: "nearest" });
  }

  function create(name, draft) {
    attempt("Creating…", async () => {
      const address = await origin.create(name, draft);
      if (!signal.aborted) location.hash = address;
    });
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(form));
    attempt("Reading…", async () => {
      details.replaceChildren();
      details.append(...draftForm(origin, await origin.preview(values, signal), create));
    });
  });
  // A draft must not outlive the values that it was made from.
  form.addEventListener("input", ({ target }) => {
    details.replaceChildren();
    say(error, null);
    if (target.files?.length > 0) form.requestSubmit();
  });
  const picker = form.elements.file;
  if (picker) {
    addEventListener("dragover", (event) => event.preventDefault(), { signal });
    const take = (event) => {
      const { files } = event.dataTransfer;
      if (files.length === 0) return;
      event.preventDefault();
      if (all.disabled) return;
      if (files.length > 1) return say(error, "Drop one file at a time.");
      picker.files = files;
      form.requestSubmit();
    };
    addEventListener("drop", take, { signal });
  }
  return all;
}

const field = ({ label, isOptional, ...attributes }) =>
  h(
    "label",
    {},
    label,
    h("input", { autocomplete: "off", spellcheck: "false", required: !isOptional, ...attributes }),
  );

function draftForm(origin, draft, create) {
  const value = draft.name.toLowerCase().replace(/[^\p{L}\d]+/gu, "_");
  const label = field({ label: origin.nameLabel, value });
  const name = () => label.control.value.trim();
  const sql = h("pre", { class: "card", "aria-label": "SQL" });
  const button = h("button", { class: "primary" }, "Create");
  const showSql = () => {
    patch(sql, origin.script(name(), draft));
    button.disabled = name() === "";
  };
  label.addEventListener("input", showSql);
  onPress(button, () => create(name(), draft));
  showSql();
  return [
    h("div", { class: "fields" }, label),
    h("p", { class: "muted" }, draft.note),
    draft.warning && h("p", { class: "note" }, draft.warning),
    draft.columns && previewTable(draft, showSql),
    draft.listing,
    sql,
    h("p", {}, button),
  ].filter(Boolean);
}

/** The first rows, under controls that change the draft's columns. */
function previewTable({ columns, rows }, onChange) {
  const heads = columns.map((column) => {
    const { name, type: guessed } = column;
    const options = [...new Set([guessed, ...TYPES])].map((type) => h("option", {}, type));
    const type = h("select", { "aria-label": `Type of ${name}` }, options);
    const key = h("input", { type: "checkbox", "aria-label": `${name} is in the key` });
    const head = h(
      "th",
      {},
      h("p", {}, clip(name, CELL_CHARS_MAX)),
      type,
      h("label", {}, key, "Key"),
    );
    head.addEventListener("change", () => {
      Object.assign(column, {
        type: type.value,
        isKey: key.checked,
        isRetyped: type.value !== guessed,
      });
      onChange();
    });
    return head;
  });
  const cell = (text) =>
    h("td", { class: text === null && "muted" }, clip(text ?? "NULL", CELL_CHARS_MAX));
  const lines = rows.map((row) => h("tr", {}, row.map(cell)));
  const table = h("table", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, lines));
  return h("div", { class: "preview" }, table);
}
