// Chooses the columns for a file's records: for each field, a type that holds every value exactly.

const NUMBER = /^-?(0|[1-9]\d*)(?:\.(\d+))?(e[+-]?\d+)?$/i;
const DATE = /^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])/;
const TIME = /^[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?$/;
const DECIMAL_DIGITS_MAX = 38;
const DECIMAL_PLACES_MAX = 9;
/** This field says whether a record is a delete, and is no column. */
const OPERATION = "_op";

/** Gives `{columns, rows, count}` for the records of `parseFile`, with the first `rowsMax` rows. */
export function inferColumns(records, rowsMax) {
  const fields = new Map();
  const first = [];
  let count = 0;
  for (const record of records) {
    if (count++ < rowsMax) first.push(new Map(record));
    for (const [field, value] of record) {
      if (!fields.has(field)) fields.set(field, { types: new Set(), digits: 0, places: 0 });
      if (value) observe(fields.get(field), value);
    }
  }
  fields.delete(OPERATION);
  const names = [...fields.keys()];
  // The server matches a field to such a name, provided that only one field has it.
  const plain = names.map((name) => name.trim().toLowerCase().replaceAll(" ", "_"));
  const isPlainUnique = new Set(plain).size === plain.length;
  return {
    columns: names.map((name, at) => ({
      name: isPlainUnique ? plain[at] : name,
      type: typeOf(fields.get(name)),
    })),
    rows: first.map((record) => names.map((name) => record.get(name)?.text ?? null)),
    count,
  };
}

function observe(seen, { text, kind }) {
  const number = kind !== "string" && text.match(NUMBER);
  if (number) {
    const [, whole, fraction = "", exponent] = number;
    const isBigint = !fraction && (whole.length < 19 || BigInt(whole) < 2n ** 63n);
    seen.digits = Math.max(seen.digits, whole.length);
    seen.places = Math.max(seen.places, fraction.length);
    seen.types.add(exponent ? "DOUBLE PRECISION" : isBigint ? "BIGINT" : "DECIMAL");
  } else if (kind === "nested") seen.types.add("JSON");
  else if (kind !== "string" && /^(true|false)$/i.test(text)) seen.types.add("BOOLEAN");
  else if (DATE.test(text) && text.length === 10) seen.types.add("DATE");
  else if (DATE.test(text) && TIME.test(text.slice(10))) seen.types.add("TIMESTAMPTZ");
  else seen.types.add("TEXT");
}

function typeOf({ types, digits, places }) {
  const areAll = (...allowed) => [...types].every((type) => allowed.includes(type));
  if (types.size === 0) return "TEXT";
  if (types.has("JSON")) return "JSON";
  if (areAll("BIGINT")) return "BIGINT";
  if (areAll("BIGINT", "DECIMAL") && places <= DECIMAL_PLACES_MAX) {
    const precision = Math.max(digits + places, 18);
    return precision <= DECIMAL_DIGITS_MAX ? `DECIMAL(${precision},${places})` : "TEXT";
  }
  if (areAll("BIGINT", "DECIMAL", "DOUBLE PRECISION")) return "DOUBLE PRECISION";
  if (types.size === 1) return [...types][0];
  return areAll("DATE", "TIMESTAMPTZ") ? "TIMESTAMPTZ" : "TEXT";
}
