// Guesses how to chart a result: which columns label the rows, and which are measured.

import { isNumber, isTime } from "./result.js";

export const NONE = -1;

const CALENDAR_PART =
  /(^|(?<!per)_)(second|minute|hour|day|dow|week|month|quarter|year)(_of_\w+)?$|^(extract|date_part)\b/i;

export const isContinuous = (column) => isTime(column) || isNumber(column);

/** The indexes of the numbers that are amounts. The others, such as an hour, label their rows. */
export function measures({ columns, rows }) {
  const numbers = [...columns.keys()].filter((at) => isNumber(columns[at]));
  const amounts = numbers.filter((at) => !CALENDAR_PART.test(columns[at].name));
  if (amounts.length === 0) return numbers.slice(-1);
  if (amounts.length < numbers.length || amounts.length === 1) return amounts;
  // A query lists what it groups by first. So the first number is a label if it is whole, and the
  // other labels either follow it or fail to tell the rows apart.
  const [first] = numbers;
  const others = [...columns.keys()].filter((at) => !numbers.includes(at));
  const distinct = (ats) => new Set(rows.map((row) => JSON.stringify(ats.map((at) => row[at]))));
  const isWhole = rows.every((row) => Number.isInteger(Number(row[first])));
  const isBeforeLabel = others.some((at) => first < at && at < numbers.at(-1));
  const isNeeded =
    distinct(others).size < rows.length &&
    distinct([first]).size < rows.length &&
    distinct([...others, first]).size === rows.length;
  return others.length === 0 || (isWhole && (isBeforeLabel || isNeeded))
    ? amounts.slice(1)
    : amounts;
}

/** Gives `{kind, x, y, split}`. A time or a number goes along, and another label makes the series. */
export function guessChoice(result) {
  const { columns } = result;
  const amounts = measures(result);
  const labels = [...columns.keys()].filter((at) => !amounts.includes(at));
  const find = (isFit) => labels.find((at) => isFit(columns[at], at));
  const x = find(isTime) ?? find(isNumber) ?? labels[0] ?? 0;
  const split =
    find(({ type }, at) => at !== x && ["TEXT", "BOOLEAN"].includes(type)) ??
    find((column, at) => at !== x && isNumber(column));
  if (split !== undefined) return { kind: "stacked", x, y: amounts[0] ?? NONE, split };
  return { kind: isContinuous(columns[x]) ? "lines" : "bars", x, y: NONE, split: NONE };
}
