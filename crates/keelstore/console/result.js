// Reads a result of `/v1/sql`: `{"columns":[…],"rows":[[…],…]}`.
//
// `JSON.parse` would round a BIGINT past 2^53, and could not read the start of a result that is too
// large to hold. So the rows are cut up here, and every cell is null or the text the server wrote.

const BYTES_MAX = 8 << 20;
const BATCH_CHARS = 256 << 10;

export const isNumber = ({ type }) =>
  /^(SMALLINT|INT|BIGINT|REAL|DOUBLE PRECISION|DECIMAL(\(.*\))?)$/.test(type);
export const isTime = ({ type }) => /^(DATE|TIMESTAMP|TIMESTAMPTZ)$/.test(type);

/** Gives `{columns, rows, isCut}`, with as many rows as the console can hold. */
export async function readResult(response, rowsMax) {
  const rows = [];
  for await (const { columns, rows: more, bytes, isLast } of readBatches(response, BYTES_MAX)) {
    for (const row of more) rows.push(row);
    const isCut = rows.length > rowsMax || (!isLast && bytes >= BYTES_MAX);
    if (isCut || isLast) return { columns, rows: rows.slice(0, rowsMax), isCut };
  }
}

/** Yields `{columns, rows, bytes, isLast}` as they arrive. Leaving the rest unread stops the query. */
export async function* readBatches(response, bytesMax = Infinity) {
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let [text, columns, bytes] = ["", null, 0];
  try {
    for (let isLast = false; !isLast && bytes < bytesMax;) {
      // A long row is scanned again at each try, so each try has at least twice the text.
      const wanted = Math.max(2 * text.length, BATCH_CHARS);
      while (!isLast && bytes < bytesMax && text.length < wanted) {
        const { done, value } = await reader.read();
        isLast = done;
        bytes += value?.length ?? 0;
        text += decoder.decode(value, { stream: !done });
      }
      let at = 0;
      if (!columns) {
        const start = text.indexOf("[");
        const end = valueEnd(text, start);
        at = text.indexOf("[", end) + 1;
        if (at === 0) continue;
        columns = JSON.parse(text.slice(start, end));
      }
      const rows = [];
      while (text[at] === "[") {
        const end = valueEnd(text, at);
        if (end === text.length) break;
        rows.push(readRow(text, at, columns));
        at = text[end] === "," ? end + 1 : end;
      }
      text = text.slice(at);
      if (isLast && text[0] !== "]") break;
      yield { columns, rows, bytes, isLast };
      if (isLast) return;
    }
    throw new Error("The result is not complete.");
  } finally {
    reader.cancel().catch(() => {});
  }
}

function readRow(text, at, columns) {
  return columns.map(({ type }) => {
    const start = at + 1;
    at = valueEnd(text, start);
    const json = text.slice(start, at);
    if (json === "null") return null;
    return json[0] === '"' && type !== "JSON" ? JSON.parse(json) : json;
  });
}

/** Where the comma or bracket after the value at `start` is, or else the end of the text. */
function valueEnd(text, start) {
  let depth = 0;
  let isInString = false;
  for (let at = start; at < text.length; at++) {
    const char = text[at];
    if (isInString) {
      if (char === "\\") at++;
      else isInString = char !== '"';
    } else if (char === '"') isInString = true;
    else if (depth === 0 && (char === "," || char === "]")) return at;
    else if (char === "[" || char === "{") depth++;
    else if (char === "]" || char === "}") depth--;
  }
  return text.length;
}
