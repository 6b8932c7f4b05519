// Turns rows into what a chart draws. A choice names columns by index: `{kind, x, y, split}`, where
// a `y` of NONE stands for every column of numbers.

import { isNumber, isTime } from "./result.js";

export const NONE = -1;
export const SERIES_MAX = 8;
const CATEGORIES_MAX = 100;
const POINTS_MAX = 2000;

/** Time goes along the chart if there is any, and a column of text beside it makes the series. */
export function guessChoice(columns) {
  const x = [columns.findIndex(isTime), columns.findIndex((it) => !isNumber(it)), 0].find(
    (index) => index !== NONE,
  );
  const split = columns.findIndex(({ type }, at) => at !== x && ["TEXT", "BOOLEAN"].includes(type));
  if (split !== NONE) return { kind: "stacked", x, y: columns.findIndex(isNumber), split };
  return { kind: isContinuous(columns[x]) ? "lines" : "bars", x, y: NONE, split };
}

const isContinuous = (column) => isTime(column) || isNumber(column);

/** Gives `xs`; `series`, a map from each name to a map from x to y; and `notes` on what was done. */
export function toSeries({ columns, rows }, { x, y, split }) {
  const ys =
    y === NONE ? [...columns.keys()].filter((at) => at !== x && isNumber(columns[at])) : [y];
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
  for (const row of rows) {
    const position = readX(row[x]);
    if (isScale && !Number.isFinite(position)) continue;
    if (!xs.has(position) && xs.size === xsMax) {
      notes.add(`Only the first ${xsMax} values of ${names[x]} are drawn.`);
      continue;
    }
    xs.add(position);
    for (const at of ys) {
      const [name, value] = [nameOf(row, at), parseFloat(row[at])];
      if (!Number.isFinite(value)) continue;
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
  return { xs: isScale ? [...xs].sort((a, b) => a - b) : [...xs], series, notes: [...notes] };
}
