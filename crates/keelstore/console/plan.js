// Draws the text of a plan, in which each operator's inputs are indented under it, as a tree.

import { h } from "./dom.js";

export const drawPlan = (text) => h("div", { class: "plan" }, branches(parse(text)));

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
