// Reads the records of a CSV or JSON file, to guess its columns. The server reads it again to load it.

const DELIMITERS = [",", "\t", ";", "|"];

/**
 * Gives `{mediaType, options, records}`. Each record is a list of `[field, {text, kind}]` without the
 * NULLs' values, where `kind` is "cell" for CSV, and else "string", "scalar" or "nested".
 */
export function parseFile(name, text) {
  if (/\.(json|ndjson|jsonl)$/i.test(name) || (!/\.[ct]sv$/i.test(name) && /^\s*[[{]/.test(text))) {
    return parseJson(text);
  }
  const width = (delimiter) => csvRows(text, delimiter).next().value?.length ?? 0;
  const delimiter = DELIMITERS.reduce((best, it) => (width(it) > width(best) ? it : best));
  const options = { delimiter: delimiter === "\t" ? "tab" : delimiter };
  return { mediaType: "text/csv", options, records: csvRecords(text, delimiter) };
}

function* csvRecords(text, delimiter) {
  const rows = csvRows(text, delimiter);
  const header = rows.next().value;
  for (const cells of rows) {
    if (cells.slice(header.length).some(Boolean)) {
      throw new Error("A line has more cells than the first one, which must be the header.");
    }
    yield header.flatMap((field, at) => {
      const text = cells[at] ?? null;
      return field?.trim() ? [[field, text === null ? null : { text, kind: "cell" }]] : [];
    });
  }
}

/** The rows that are not blank. An empty cell without quotes is null. */
function* csvRows(text, delimiter) {
  const cell = new RegExp(
    `"([^"]*(?:""[^"]*)*)"(?=[${delimiter}\r\n]|$)|[^${delimiter}\r\n]*`,
    "y",
  );
  let cells = [];
  for (let at = 0; at <= text.length; at = cell.lastIndex + 1) {
    cell.lastIndex = at;
    const [plain, quoted] = cell.exec(text);
    cells.push(quoted?.replaceAll('""', '"') ?? (plain || null));
    if (text[cell.lastIndex] === delimiter) continue;
    if (cells.some(Boolean)) yield cells;
    cells = [];
  }
}

function parseJson(text) {
  let whole;
  try {
    whole = parseExactly(text);
  } catch (error) {
    if (/^\s*\[/.test(text)) throw new Error(`The file is not valid JSON: ${error.message}`);
    return { mediaType: "application/x-ndjson", options: {}, records: jsonLines(text) };
  }
  return { mediaType: "application/json", options: {}, records: [whole].flat().map(jsonRecord) };
}

function* jsonLines(text) {
  for (const [index, line] of text.split("\n").entries()) {
    try {
      if (line.trim()) yield jsonRecord(parseExactly(line));
    } catch {
      throw new Error(`Line ${index + 1} is not a JSON object.`);
    }
  }
}

/** A number with the digits that the file has, which a float would round. */
class Digits {
  constructor(text) {
    this.text = text;
  }

  toJSON() {
    return JSON.rawJSON?.(this.text) ?? Number(this.text);
  }
}

const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" ? new Digits(context?.source ?? String(value)) : value,
  );

function jsonRecord(object) {
  if (object === null || Object.getPrototypeOf(object) !== Object.prototype) {
    throw new Error("Each record must be a JSON object.");
  }
  return Object.entries(object).map(([field, value]) => [field, jsonValue(value)]);
}

function jsonValue(value) {
  if (value === null) return null;
  if (typeof value === "string") return { text: value, kind: "string" };
  if (value instanceof Digits) return { text: value.text, kind: "scalar" };
  return { text: JSON.stringify(value), kind: typeof value === "boolean" ? "scalar" : "nested" };
}
