// The horizontal axis of a chart, as Chart.js takes it.

import { clip } from "./format.js";
import { isNumber, isTime } from "./result.js";

const LABEL_CHARS_MAX = 40;
const TICKS_MAX = 8;
const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
const STEPS_MS = [
  ...[1, 10, 100, 500],
  ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((n) => n * unit)),
  ...[1, 3, 6, 12].map((n) => n * HOUR),
  ...[1, 2, 7, 14].map((n) => n * DAY),
];

/** For the values `xs` of `column`, which ascend if they are numbers or times. `nullX` is NULL's. */
export function horizontalAxis(column, xs, nullX, hasBars) {
  if (xs.length === 0 || !(isNumber(column) || isTime(column))) {
    return { type: "category", ticks: { callback: (index) => clip(xs[index], LABEL_CHARS_MAX) } };
  }
  // Half a bar at each end. The library's own margin follows the ticks, and would jump when live.
  const gap = xs.length === 1 ? 1 : Math.min(...xs.slice(1).map((x, at) => x - xs[at]));
  const margin = hasBars || xs.length === 1 || nullX !== undefined ? gap / 2 : 0;
  const axis = { type: "linear", offset: false, min: xs[0] - margin, max: xs.at(-1) + margin };
  const known = xs.filter((x) => x !== nullX);
  const withNull = (values) => [...values, ...xs.slice(known.length)].map((value) => ({ value }));
  const orNull = (label) => (x) => (x === nullX ? "NULL" : label(x));
  // Skipping labels that crowd could skip that of NULL.
  const autoSkip = nullX === undefined;
  if (isNumber(column)) {
    const precision = known.every(Number.isInteger) ? 0 : undefined;
    return {
      ...axis,
      afterBuildTicks: (scale) => {
        const values = scale.ticks.map(({ value }) => value);
        scale.ticks = withNull(values.filter((value) => autoSkip || value <= known.at(-1)));
      },
      ticks: { includeBounds: false, precision, autoSkip, callback: orNull(plainNumber) },
    };
  }
  const ticks = known.length <= 2 ? known : roundTimes(known[0], known.at(-1), gap);
  return {
    ...axis,
    afterBuildTicks: (scale) => (scale.ticks = withNull(ticks)),
    ticks: { callback: orNull(timeLabel(ticks)), autoSkip, maxRotation: autoSkip ? 0 : 50 },
    title: { display: true, text: clip(column.name, LABEL_CHARS_MAX) + zoneOf(column) },
  };
}

const zoneOf = ({ type }) => (type === "DATE" ? "" : ", UTC");

/** Without separators, since it may be a year or an id. */
const plainNumber = (value) => String(Number(value.toPrecision(15)));

function roundTimes(first, last, gap) {
  const least = Math.max((last - first) / TICKS_MAX, gap);
  const step = STEPS_MS.find((step) => step >= least);
  const times = [];
  if (step) {
    for (let ms = Math.ceil(first / step) * step; ms <= last; ms += step) times.push(ms);
    return times;
  }
  const months = Math.ceil(least / (31 * DAY));
  const monthsStep = [1, 2, 3, 6].find((step) => step >= months) ?? 12 * Math.round(months / 12);
  const date = new Date(first);
  date.setUTCHours(0, 0, 0, 0);
  for (date.setUTCMonth(0, 1); date <= last; date.setUTCMonth(date.getUTCMonth() + monthsStep)) {
    if (date >= first) times.push(date.getTime());
  }
  return times;
}

/** Gives the part of a time, in UTC, that tells these ticks apart. */
function timeLabel(ticks) {
  const areWhole = (unit) => ticks.every((ms) => ms % unit === 0);
  const start = areWhole(DAY) ? 0 : ticks.at(-1) - ticks[0] >= DAY ? 5 : 11;
  const end = areWhole(DAY) ? 10 : areWhole(MINUTE) ? 16 : areWhole(SECOND) ? 19 : 23;
  return (ms) => new Date(ms).toISOString().slice(start, end).replace("T", " ");
}
