// Saves a result as CSV that is safe to open in a spreadsheet.

import { h } from "./dom.js";

/** Spreadsheets skip leading space, and some also take the full-width forms of these signs. */
const FORMULA = /^([\t\r\n]|\s*[=+\-@＝＋－＠])/;
const NUMBER = /^-?\d+(\.\d+)?(e[+-]?\d+)?$/i;
/** Without it, Excel does not read the file as UTF-8. */
const BYTE_ORDER_MARK = "\ufeff";
const URL_KEPT_MS = 60_000;

/** `batches` gives `{columns, rows}`. Nothing is saved unless all of them arrive. Gives the count. */
export async function download(batches) {
  const parts = [];
  let count = 0;
  for await (const { columns, rows } of batches) {
    if (parts.length === 0) parts.push(BYTE_ORDER_MARK + line(columns.map(({ name }) => name)));
    // The browser can move a blob to disk, but not a string.
    parts.push(new Blob(rows.map(line)));
    count += rows.length;
  }
  const url = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  h("a", { href: url, download: "result.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(url), URL_KEPT_MS);
  return count;
}

const line = (cells) => `${cells.map(field).join(",")}\r\n`;

function field(cell) {
  if (cell === null) return "";
  if (NUMBER.test(cell)) return cell;
  return `"${FORMULA.test(cell) ? "'" : ""}${cell.replaceAll('"', '""')}"`;
}
