// Each table's ingest rate, from the differences of `system.tables.events`.

import { h } from "./dom.js";
import { records } from "./server.js";

const RATES_KEPT = 60;
/** After a longer pause, as on another page, the rates start afresh. */
const GAP_MS_MAX = 30_000;
/** Over less, one batch more or fewer would look like a change of rate. */
const SPAN_MS_MIN = 1000;

let samples = new Map(); // A table's name → {at, events, rates}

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
  // The count goes back when another table takes the name.
  if (!last || events < last.events || at - last.at > GAP_MS_MAX) return { at, events, rates: [] };
  if (at - last.at < SPAN_MS_MIN) return last;
  const rate = (Number(events - last.events) * 1000) / (at - last.at);
  return { at, events, rates: [...last.rates, rate].slice(-RATES_KEPT) };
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
