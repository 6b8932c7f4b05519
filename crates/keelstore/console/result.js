// Reads a result of `/v1/sql`: `{"columns":[…],"rows":[[…],…]}`.
//
// `JSON.parse` would round a BIGINT past 2^53, and could not read the start of a result that is too
// large to hold. So the rows are cut up here, and every cell is null or the text the server wrote.

const BYTES_MAX = 8 << 20;

export const isNumber = ({ type }) =>
  /^(SMALLINT|INT|BIGINT|REAL|DOUBLE PRECISION|DECIMAL(\(.*\))?)$/.test(type);
export const isTime = ({ type }) => /^(DATE|TIMESTAMP|TIMESTAMPTZ)$/.test(type);

/** Gives `{columns, rows, isCut}`. Leaving the rest unread stops the query. */
export async function readResult(response, rowsMax) {
  const text = await readStart(response.body);
  const columnsStart = text.indexOf("[");
  const columnsEnd = valueEnd(text, columnsStart);
  const columns = JSON.parse(text.slice(columnsStart, columnsEnd));
  const rows = [];
  let at = text.indexOf("[", columnsEnd) + 1;
  while (text[at] === "[" && rows.length < rowsMax) {
    const end = valueEnd(text, at);
    if (end === text.length) break;
    rows.push(readRow(text, at, columns));
    at = text[end] === "," ? end + 1 : end;
  }
  return { columns, rows, isCut: text[at] !== "]" };
}

async function readStart(body) {
  const reader = body.getReader();
  const decoder = new TextDecoder();
  let text = "";
  for (let bytes = 0; bytes < BYTES_MAX;) {
    const { done, value } = await reader.read();
    if (done) return text;
    bytes += value.length;
    text += decoder.decode(value, { stream: true });
  }
  await reader.cancel();
  return text;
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
