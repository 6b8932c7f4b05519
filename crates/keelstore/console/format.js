// Figures as people read them. Each takes a number or a cell's text, and shows null as a dash.

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const count = orDash((value) => BigInt(value).toLocaleString("en"));

export const counted = (value, noun) => `${count(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;

export const rate = orDash((value) =>
  value.toLocaleString(
    "en",
    value < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 },
  ),
);

/** With every digit that a float holds, however small the value is. */
export const amount = orDash((value) => {
  const isExtreme = value !== 0 && (Math.abs(value) < 1e-9 || Math.abs(value) >= 1e21);
  const notation = isExtreme ? "scientific" : "standard";
  return value.toLocaleString("en", { maximumSignificantDigits: 15, notation });
});

export const bytes = orDash((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${(value / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${units[power]}`;
});

export const duration = orDash((value) => {
  const seconds = Number(value);
  if (seconds > 0 && seconds < 0.001) return `${(seconds * 1000).toFixed(2)} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} days`;
});

/** An RFC 3339 time in UTC, to the second. */
export const time = orDash((value) => value.slice(0, 19).replace("T", " "));

export const clip = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
