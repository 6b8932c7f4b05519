// Each table's average ingest rate, from the differences of `system.tables.events`.

import { h } from "./dom.js";
import { records } from "./server.js";

const RATES_KEPT = 60;
const WINDOW_MS = 60_000;
/** After a longer pause, as on another page, the rates start afresh. */
const GAP_MS_MAX = 30_000;
/** Over less, one batch more or fewer would look like a change of rate. */
const SPAN_MS_MIN = 1000;

let samples = new Map(); // A table's name → {counts: [{at, events}], rates}

/** The rows of `system.tables`, each with its recent `rates` in events a second, oldest first. */
export async function readTables(signal) {
  const tables = await records("SELECT * FROM system.tables ORDER BY name", signal);
  const at = performance.now();
  samples = new Map(
    tables.map(({ name, events }) => [name, advance(samples.get(name), at, events)]),
  );
  return tables.map((table) => ({ ...table, rates: samples.get(table.name)?.rates ?? [] }));
}

function advance(last, at, text) {
  if (!text) return null;
  const events = BigInt(text);
  const newest = last?.counts.at(-1);
  // The count goes back when another table takes the name.
  if (!last || events < newest.events || at - newest.at > GAP_MS_MAX) {
    return { counts: [{ at, events }], rates: [] };
  }
  if (at - newest.at < SPAN_MS_MIN) return last;
  const counts = [...last.counts.filter((count) => at - count.at <= WINDOW_MS), { at, events }];
  return { counts, rates: [...last.rates, average(counts)].slice(-RATES_KEPT) };
}

/** While batches keep coming, it measures from one to another, so that it does not swing between. */
function average(counts) {
  const between = (from, to) => (Number(to.events - from.events) * 1000) / (to.at - from.at);
  const batches = counts.filter(({ events }, at) => at > 0 && events > counts[at - 1].events);
  if (batches.length >= 2) {
    const [first, last] = [batches[0], batches.at(-1)];
    const gapMs = (last.at - first.at) / (batches.length - 1);
    if (counts.at(-1).at - last.at <= 2 * gapMs) return between(first, last);
  }
  return between(counts[0], counts.at(-1));
}

export function sparkline(rates) {
  const top = Math.max(...rates, 1) * 1.1;
  const points = (rates.length === 1 ? [rates[0], rates[0]] : rates).map(
    (rate, index, all) => `${index / (all.length - 1)} ${1 - rate / top}`,
  );
  const line = `M${points.join("L")}`;
  return h(
    "svg",
    { class: "sparkline", viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true },
    points.length > 0 && [h("path", { class: "area", d: `${line}V1H0Z` }), h("path", { d: line })],
  );
}
