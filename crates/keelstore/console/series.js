// Turns rows into what a chart draws. A choice names columns by index: `{kind, x, y, split}`, where
// a `y` of NONE stands for every column of amounts.

import { NONE, isContinuous, measures } from "./guess.js";
import { counted } from "./format.js";
import { isTime } from "./result.js";

export const SERIES_MAX = 8;
const CATEGORIES_MAX = 100;
const POINTS_MAX = 2000;

/**
 * Gives `xs`; `series`, a map from each name to a map from x to y; and `notes` on what was done.
 * Along times or numbers, the rows with a NULL have the last x, which is also given as `nullX`.
 */
export function toSeries({ columns, rows }, { x, y, split }) {
  const ys = y === NONE ? measures({ columns, rows }).filter((at) => at !== x) : [y];
  const isScale = isContinuous(columns[x]);
  const xsMax = isScale ? POINTS_MAX : CATEGORIES_MAX;
  const readX = isTime(columns[x]) ? Date.parse : isScale ? parseFloat : (cell) => cell ?? "NULL";
  // Two columns can have one name.
  const isRepeated = (at) => columns.findIndex(({ name }) => name === columns[at].name) < at;
  const names = columns.map(({ name }, at) => (isRepeated(at) ? `${name} (${at + 1})` : name));
  const nameOf = (row, at) => {
    if (split === NONE) return names[at];
    return (row[split] ?? "NULL") + (ys.length > 1 ? `: ${names[at]}` : "");
  };

  const [xs, series, notes] = [new Set(), new Map(), new Set()];
  let undrawable = 0;
  for (const row of rows) {
    const position = isScale && row[x] === null ? null : readX(row[x]);
    if (isScale && position !== null && !Number.isFinite(position)) {
      undrawable++;
      continue;
    }
    if (!xs.has(position) && xs.size === xsMax) {
      notes.add(`Only the first ${xsMax} values of ${names[x]} are drawn.`);
      continue;
    }
    xs.add(position);
    for (const at of ys) {
      const [name, value] = [nameOf(row, at), parseFloat(row[at])];
      if (!Number.isFinite(value)) {
        if (row[at] !== null) undrawable++;
        continue;
      }
      if (!series.has(name) && series.size === SERIES_MAX) {
        notes.add(`Only the first ${SERIES_MAX} series are drawn.`);
        continue;
      }
      const points = series.get(name) ?? new Map();
      if (points.has(position)) notes.add("Rows that fall on one point are added up.");
      series.set(name, points.set(position, (points.get(position) ?? 0) + value));
    }
  }
  if (ys.length === 0) notes.add("A chart needs a column of numbers, and another to go along.");
  if (undrawable > 0)
    notes.add(`Not drawn: ${counted(undrawable, "value")} with no place on an axis, such as NaN.`);
  if (!isScale) return { xs: [...xs], series, notes: [...notes] };
  const hasNull = xs.delete(null);
  const sorted = [...xs].sort((a, b) => a - b);
  if (!hasNull) return { xs: sorted, series, notes: [...notes] };
  const nullX = placeApart(sorted);
  for (const points of series.values()) {
    if (points.has(null)) points.set(nullX, points.get(null)).delete(null);
  }
  notes.add(`Rows whose ${names[x]} is NULL are at the right.`);
  return { xs: [...sorted, nullX], nullX, series, notes: [...notes] };
}

/** A position after the ascending `xs`, far enough from them to have a label of its own. */
function placeApart(xs) {
  if (xs.length < 2) return (xs[0] ?? 0) + 1;
  const span = xs.at(-1) - xs[0];
  return xs.at(-1) + span / Math.min(xs.length - 1, 5);
}
