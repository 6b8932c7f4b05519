// Finds the passwords and keys in SQL, which the browser must not store.

import { split, tokens } from "./statements.js";

const NAME = String.raw`(?:password|secret|token|credential|ssl\.key\.pem)`;
const HAS_NAME = new RegExp(NAME, "i");
const IS_NAME = new RegExp(`${NAME}"?$`, "i");
const IS_STRING = /^(e?'|\$\w*\$)/i;
/** These are searched for in the plain text, so that they are also found in a comment. */
const PATTERNS = [
  new RegExp(String.raw`${NAME}"?(\s*=\s*|\s+)(e?'|\$\w*\$)`, "i"),
  new RegExp(String.raw`[?&'\s]${NAME}=[^\s$]`, "i"),
  /:\/\/[^\s'/:@]*:([^'\n]|'')*@/,
  /PRIVATE KEY-----/,
];
const LEFT_OUT = "/* Left out, because it held a secret. */";

const matchesPattern = (text) => PATTERNS.some((pattern) => pattern.test(text));

/** Whether a statement gives the value of a secret. Only naming one, as a column, does not count. */
export function holdsSecret(sql) {
  if (matchesPattern(sql)) return true;
  if (!HAS_NAME.test(sql)) return false;
  const words = [...tokens(sql)].map(({ from, to }) => sql.slice(from, to));
  // In a definition, a value without its quotes is a mistake, but still a secret.
  const definesLogin = /^(create|alter) (user|role|source|mirror|sink|replication)\b/i.test(
    words.slice(0, 2).join(" "),
  );
  const isInsert = /^(insert|merge)$/i.test(words[0]);
  return words.some((word, at) => {
    if (IS_STRING.test(word) || !IS_NAME.test(word)) return false;
    if (isInsert) return words.slice(at).some((later) => IS_STRING.test(later));
    const value = words[words[at + 1] === "=" ? at + 2 : at + 1];
    return value !== undefined && (definesLogin || IS_STRING.test(value));
  });
}

/** The script, with a comment in place of each statement or comment that holds a secret. */
export function withoutSecrets(script) {
  if (!HAS_NAME.test(script) && !matchesPattern(script)) return script;
  const comments = (text) =>
    matchesPattern(text) ? text.replace(/[^\s;](.*\S)?/s, LEFT_OUT) : text;
  let [kept, end] = ["", 0];
  for (const { from, to, sql } of split(script)) {
    kept += comments(script.slice(end, from)) + (holdsSecret(sql) ? LEFT_OUT : sql);
    end = to;
  }
  return kept + comments(script.slice(end));
}
