// What the console must know of SQL's text: where a statement ends, and what it may do.

// The start of a comment, a string or a quoted name; or else a word, or one character.
const TOKEN = /--|\/\*|[eE]'|\$(?:[\p{L}_][\p{L}\d_]*)?\$|[\p{L}_][\p{L}\d_$]*|\S/gu;

/** The statements of a script, as `{from, to, sql}`, without the comments and `;` around them. */
export function split(script) {
  const statements = [];
  let current = null;
  for (const { text, from, to } of tokens(script)) {
    if (text === ";") current = null;
    else if (current) current.to = to;
    else statements.push((current = { from, to }));
  }
  return statements.map(({ from, to }) => ({ from, to, sql: script.slice(from, to) }));
}

/** The statement at `cursor`, and those that share a line with it. */
export function statementsAt(script, cursor) {
  const statements = split(script);
  let first = statements.indexOf(statementAt(script, cursor, statements));
  if (first < 0) return [];
  let last = first;
  const joinsNext = (at) =>
    !script.slice(statements[at].to, statements[at + 1].from).includes("\n");
  while (first > 0 && joinsNext(first - 1)) first--;
  while (last + 1 < statements.length && joinsNext(last)) last++;
  return statements.slice(first, last + 1);
}

/** The statement around `cursor`, or one that ends or starts on its line, or else the one before. */
export function statementAt(script, cursor, statements = split(script)) {
  const before = statements.findLast(({ from }) => from <= cursor);
  const after = statements.find(({ from }) => from > cursor);
  if (!before || !after) return before ?? after;
  const isOneLine = (from, to) => !script.slice(from, to).includes("\n");
  return isOneLine(cursor, after.from) && !isOneLine(before.to, cursor) ? after : before;
}

/**
 * Whether a statement is safe to run unasked. Its first word is enough: the server takes one
 * statement a request, and refuses a write inside a query or under EXPLAIN.
 */
export const onlyReads = (sql) => isQuery(sql) || /^(show|explain)$/i.test(firstWord(sql));

export const isQuery = (sql) => /^(select|with|values|table)$/i.test(firstWord(sql));

function firstWord(sql) {
  for (const { text } of tokens(sql)) {
    if (text !== "(") return text;
  }
  return "";
}

export const quoteName = (name) => `"${name.replaceAll('"', '""')}"`;

export const quoteText = (text) => `'${text.replaceAll("'", "''")}'`;

export const quoteNameIfNeeded = (name) =>
  /^[a-z_][a-z\d_]*$/.test(name) && !RESERVED.test(name) ? name : quoteName(name);

const RESERVED =
  /^(all|and|as|case|default|end|from|group|in|is|limit|not|on|or|order|select|table|to|user|where)$/;

/** All but comments. Of a string or a quoted name, `text` is only the opening. */
export function* tokens(script) {
  const pattern = new RegExp(TOKEN);
  for (let match; (match = pattern.exec(script));) {
    const [text] = match;
    pattern.lastIndex = tokenEnd(script, text, pattern.lastIndex);
    if (text !== "--" && text !== "/*") yield { text, from: match.index, to: pattern.lastIndex };
  }
}

function tokenEnd(script, opening, at) {
  const past = (closing) => {
    const found = script.indexOf(closing, at);
    return found < 0 ? script.length : found + closing.length;
  };
  if (opening === "--") return past("\n");
  // A doubled quote reads as two strings side by side, which end in the same place.
  if (/^('|"|\$.*\$)$/.test(opening)) return past(opening);
  if (opening === "/*") return commentEnd(script, at);
  if (/^e'$/i.test(opening)) return escapedStringEnd(script, at);
  return at;
}

function commentEnd(script, at) {
  for (let depth = 1; depth > 0 && at < script.length;) {
    const step = script.startsWith("/*", at) ? 1 : script.startsWith("*/", at) ? -1 : 0;
    depth += step;
    at += step === 0 ? 1 : 2;
  }
  return at;
}

function escapedStringEnd(script, at) {
  for (; at < script.length; at++) {
    if (script[at] === "\\" || script.startsWith("''", at)) at++;
    else if (script[at] === "'") return at + 1;
  }
  return script.length;
}
