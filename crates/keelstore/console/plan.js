// Shows a query's plan. Its text, in which each operator's inputs are indented under it, is drawn
// as a tree.

import { showDialog } from "./dialogs.js";
import { h, patch, say } from "./dom.js";
import { records } from "./server.js";
import { isQuery, tokens } from "./statements.js";

/**
 * A plan depends on the query's values, so none is made up for a `?` or a `$1`. The user gives them
 * in the dialog, and can also mend a query that needed its session.
 */
export async function showPlan(sql, pageSignal) {
  const closing = new AbortController();
  const signal = AbortSignal.any([pageSignal, closing.signal]);
  const text = h("textarea", { "aria-label": "Query to plan", spellcheck: "false", rows: 4 }, sql);
  const button = h("button", {}, "Draw");
  const form = h("form", { class: "plan-query" }, text, button);
  const note = h("p", { class: "muted", role: "status" });
  const error = h("p", { class: "error", role: "alert", hidden: "" });
  const tree = h("div", { class: "plan" });
  let newest = 0;

  async function draw() {
    const [turn, query] = [++newest, text.value];
    patch(tree);
    say(error, null);
    say(note, null);
    if (!isQuery(query)) return say(error, "Only a query's plan can be drawn here.");
    say(note, "Planning…");
    try {
      const steps = await records(`EXPLAIN ${query}`, signal);
      if (turn !== newest) return;
      say(note, "As the query would run now, for you. Rows flow upwards.");
      patch(tree, branches(parse(steps.at(-1).plan)));
    } catch (failure) {
      if (turn !== newest) return;
      say(note, null);
      say(error, selectGap(text) ? `${GAP_ADVICE}\n${failure.message}` : failure.message);
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    draw();
  });
  const closed = showDialog("Plan", [form, note, error, tree]);
  if (selectGap(text)) say(note, GAP_ADVICE);
  else draw();
  await closed;
  closing.abort();
}

const GAP_ADVICE =
  "The plan depends on what this text leaves out. Fill in each ?, parameter or …, and press Draw.";

/** Selects the first place where the query lacks something, and gives whether there is one. */
function selectGap(field) {
  const gap = [...tokens(field.value)].find(({ text }) => ["?", "$", "…"].includes(text));
  if (!gap) return false;
  const [digits] = field.value.slice(gap.to).match(/^\d*/);
  field.focus();
  field.setSelectionRange(gap.from, gap.to + digits.length);
  return true;
}

function parse(text) {
  const root = { depth: -1, inputs: [] };
  const path = [root];
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const [, indent, name, details] = line.match(/^( *)([^:,]*)[:,]? ?(.*)/s);
    const operator = { depth: indent.length, name, details, inputs: [] };
    while (path.at(-1).depth >= operator.depth) path.pop();
    path.at(-1).inputs.push(operator);
    path.push(operator);
  }
  return root;
}

const branches = ({ inputs }) => inputs.length > 0 && h("ul", {}, inputs.map(branch));

const branch = (operator) =>
  h(
    "li",
    {},
    h(
      "div",
      { class: "operator" },
      h("strong", {}, operator.name.replace(/Exec$/, "")),
      h("code", {}, operator.details),
    ),
    branches(operator),
  );
