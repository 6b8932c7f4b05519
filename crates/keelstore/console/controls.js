// The buttons that pause and resume a source, a mirror, a sink or a replication, and that skip.

import { showDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { column } from "./parts.js";
import { execute, isAdmin } from "./server.js";
import { quoteName } from "./statements.js";

const alter = (kind, name, change) => `ALTER ${kind} ${quoteName(name)} ${change}`;

const skipping = (name) => [
  alter("SOURCE", name, "SET (on_error = 'skip')"),
  alter("SOURCE", name, "RESUME"),
];

/** The columns to add to a list of `kind`, such as "SOURCE". Only an admin has one. */
export const controlColumns = (kind) =>
  isAdmin
    ? [column("", (item) => h("span", { class: "tags" }, buttons(kind, item)), "controls")]
    : [];

function buttons(kind, { name, state, error }) {
  const button = (label, action) =>
    h("button", { "data-action": action, "data-kind": kind, "data-name": name }, label);
  if (state === "promoted" || state === "finished") return null;
  if (state !== "paused" && state !== "failed") return button("Pause", "pause");
  // The server gives this advice only where skipping helps.
  const canSkip = kind === "SOURCE" && error?.endsWith(skipping(name).join("; "));
  return [button("Resume", "resume"), canSkip && button("Skip", "skip")];
}

export const controlActions = {
  pause: ({ kind, name }) => execute(alter(kind, name, "PAUSE")),

  resume: ({ kind, name }) => execute(alter(kind, name, "RESUME")),

  async skip({ name }) {
    const statements = skipping(name);
    const content = [
      h("p", {}, "The source will skip this bad record and every later one. They go to Rejects."),
      h("pre", { class: "card" }, statements.join(";\n")),
    ];
    if (!(await showDialog(`Skip the bad records of ${name}?`, content, "Skip them"))) return;
    for (const sql of statements) await execute(sql);
  },
};
