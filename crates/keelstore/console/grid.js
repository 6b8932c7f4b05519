// A result as rows, a page at a time. The table holds the focus, and names its current cell.

import { showText } from "./dialogs.js";
import { byId, h, patch } from "./dom.js";
import { clip, count } from "./format.js";
import { isNumber } from "./result.js";

const PAGE_ROWS_MAX = 200;
const PAGE_CELLS_MAX = 5000;
const CELL_CHARS_MAX = 200;
const VALUE_CHARS_MAX = 200_000;
/** A result of so few rows, as a plan is, shows values of many lines whole. */
const FEW_ROWS = 5;
const FEW_ROWS_CELL_CHARS_MAX = 10_000;

export function createGrid() {
  const table = byId("grid");
  let result = { columns: [], rows: [] };
  let [row, column] = [0, 0];

  const pageRows = () =>
    clamp(Math.floor(PAGE_CELLS_MAX / result.columns.length), 1, PAGE_ROWS_MAX);
  const pageStart = () => row - (row % pageRows());

  function draw() {
    const { columns, rows } = result;
    const start = pageStart();
    const page = rows.slice(start, start + pageRows());
    const classes = columns.map((column) => (isNumber(column) ? "number" : null));
    const heads = columns.map(({ name, type }, at) =>
      h("th", { class: classes[at] }, clip(name, CELL_CHARS_MAX), h("small", {}, type)),
    );
    const lines = page.map((cells, index) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, count(start + index + 1)),
        cells.map((value, at) => h("td", { class: classes[at] }, shown(value, rows.length))),
      ),
    );
    patch(
      table,
      h("thead", {}, h("tr", {}, h("th", { "aria-label": "Row" }), heads)),
      h("tbody", {}, lines),
    );
    byId("pager").hidden = page.length === rows.length;
    patch(
      byId("pager-rows"),
      `${count(start + 1)} to ${count(start + page.length)} of ${count(rows.length)}`,
    );
    byId("previous").ariaDisabled = start === 0;
    byId("next").ariaDisabled = start + page.length === rows.length;
    markCell();
  }

  function markCell() {
    byId("current-cell")?.removeAttribute("id");
    const cell = table.tBodies[0].rows[row - pageStart()]?.cells[column + 1];
    if (cell) cell.id = "current-cell";
    table.setAttribute("aria-activedescendant", cell?.id ?? "");
  }

  function place(toRow, toColumn) {
    row = clamp(toRow, 0, result.rows.length - 1);
    column = clamp(toColumn, 0, result.columns.length - 1);
  }

  function move(toRow, toColumn) {
    const start = pageStart();
    place(toRow, toColumn);
    if (pageStart() === start) markCell();
    else draw();
    byId("current-cell")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function showValue() {
    if (result.rows.length === 0) return;
    showText(
      result.columns[column].name,
      clip(result.rows[row][column] ?? "NULL", VALUE_CHARS_MAX),
    );
  }

  table.addEventListener("keydown", (event) => {
    const isFar = event.ctrlKey || event.metaKey;
    const action = {
      ArrowUp: () => move(row - 1, column),
      ArrowDown: () => move(row + 1, column),
      ArrowLeft: () => move(row, column - 1),
      ArrowRight: () => move(row, column + 1),
      PageUp: () => move(row - 20, column),
      PageDown: () => move(row + 20, column),
      Home: () => move(isFar ? 0 : row, 0),
      End: () => move(isFar ? Infinity : row, Infinity),
      Enter: showValue,
    }[event.key];
    if (!action || event.altKey || (isFar && event.key === "Enter")) return;
    event.preventDefault();
    action();
  });
  table.addEventListener("click", ({ target }) => {
    const cell = target.closest("td");
    if (cell) move(pageStart() + cell.parentElement.sectionRowIndex, cell.cellIndex - 1);
  });
  table.addEventListener("dblclick", ({ target }) => target.closest("td") && showValue());
  document.addEventListener("copy", (event) => {
    const hasSelection = !getSelection().isCollapsed && table.contains(getSelection().anchorNode);
    if (document.activeElement !== table || hasSelection) return;
    event.clipboardData.setData("text/plain", result.rows[row]?.[column] ?? "");
    event.preventDefault();
  });
  byId("previous").addEventListener("click", () => move(pageStart() - pageRows(), column));
  byId("next").addEventListener("click", () => move(pageStart() + pageRows(), column));

  return {
    /** A refresh keeps the user's place. */
    show(next, isRefresh) {
      result = next;
      place(isRefresh ? row : 0, isRefresh ? column : 0);
      draw();
      if (!isRefresh) table.parentElement.scrollTo(0, 0);
    },
  };
}

function shown(value, rowCount) {
  if (value === null) return h("span", { class: "null" }, "NULL");
  const isWhole = rowCount <= FEW_ROWS && value.includes("\n");
  if (isWhole) return clip(value, FEW_ROWS_CELL_CHARS_MAX);
  return clip(value, CELL_CHARS_MAX).replaceAll("\n", "↵");
}

const clamp = (value, least, greatest) => Math.max(least, Math.min(value, greatest));
