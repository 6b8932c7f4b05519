// Every request to the server. The password is held in this module's memory, and nowhere else.

import { byId } from "./dom.js";
import { poll } from "./poll.js";
import { readResult } from "./result.js";

const ROWS_MAX = 10_000;
const HEARTBEAT_MS = 3000;
const PATIENCE_MS = 10_000;

/** `code` is one of docs/http.md, or `unreachable`, or `broken` for a result that ended early. */
export class Failure extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  /** Whether the same request may work in a moment. */
  get isPassing() {
    return ["unreachable", "broken", "busy", "unavailable", "exhausted"].includes(this.code);
  }
}

let authorization = null;
let refusal = null;

/** Keeps asking whether the server is there. Gives its first answer: `{version, login, demo}`. */
export function connect() {
  return new Promise((resolve) => {
    poll(async () => {
      const start = await fetch("console/start.json", {
        cache: "no-store",
        credentials: "omit",
        signal: AbortSignal.timeout(PATIENCE_MS),
      })
        .then((response) => (response.ok ? response.json() : null))
        .catch(() => null);
      byId("down").hidden = start !== null;
      if (start) resolve(start);
    }, HEARTBEAT_MS);
  });
}

export async function logIn(user, password) {
  const bytes = new TextEncoder().encode(`${user}:${password}`);
  const attempt = `Basic ${btoa(String.fromCharCode(...bytes))}`;
  await (await post({ sql: "SELECT 1" }, attempt)).text();
  authorization = attempt;
}

/** Runs one statement, and gives `{columns, rows, isCut}`. Aborting `signal` stops it. */
export async function execute(sql, { params, signal, rowsMax = ROWS_MAX } = {}) {
  // Each wrong password slows the user's next login, so a refused one is not sent again.
  if (refusal) throw refusal;
  try {
    return await readResult(await post({ sql, params }, authorization, signal), rowsMax);
  } catch (error) {
    signal?.throwIfAborted();
    if (error.code === "unauthenticated") {
      refusal = error;
      byId("refused").hidden = false;
    }
    if (error instanceof Failure) throw error;
    throw new Failure("broken", "The result broke off: the query failed, or the server stopped.");
  }
}

/** The rows of one of the console's own queries, each as an object. */
export async function records(sql, signal, ...params) {
  const { columns, rows, isCut } = await execute(sql, { params, signal, rowsMax: Infinity });
  if (isCut) throw new Failure("too_large", "There is too much to show here. Ask for it in SQL.");
  return rows.map((row) => Object.fromEntries(columns.map(({ name }, at) => [name, row[at]])));
}

async function post(body, authorization, signal) {
  const response = await fetch("v1/sql", {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(authorization && { authorization }) },
    body: JSON.stringify(body),
    // Otherwise the browser answers a 401 with a prompt of its own.
    credentials: "omit",
    signal,
  }).catch(() => {
    signal?.throwIfAborted();
    byId("down").hidden = false;
    throw new Failure("unreachable", "The server does not answer.");
  });
  byId("down").hidden = true;
  if (response.ok) return response;
  // A proxy's errors are not in our form.
  const { error } = await response.json().catch(() => ({}));
  throw new Failure(
    error?.code ?? "unreachable",
    error?.message ?? `The answer was HTTP ${response.status}.`,
  );
}
