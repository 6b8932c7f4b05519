// Every request to the server. The password is held in this module's memory, and nowhere else.

import { byId } from "./dom.js";
import { poll } from "./poll.js";
import { readBatches, readResult } from "./result.js";

const ROWS_MAX = 10_000;
const HEARTBEAT_MS = 3000;
const PATIENCE_MS = 10_000;

/** The query log's `application_name` for what the user asked for, and for what fills a page. */
const APPLICATION = "keelstore console";
export const BACKGROUND_APPLICATION = "keelstore console background";

/** `code` is one of docs/http.md, or `unreachable`, or `broken` for a result that ended early. */
export class Failure extends Error {
  constructor(code, message, position) {
    super(message);
    this.code = code;
    this.position = position;
  }

  /** Whether the banner above every page already says this. */
  get hasBanner() {
    return ["unreachable", "unauthenticated"].includes(this.code);
  }

  /** Whether a write may have been applied in spite of this. */
  get isInDoubt() {
    return ["unreachable", "broken", "stopped", "outcome_unknown"].includes(this.code);
  }

  /** Whether the same request may work in a moment. */
  get isPassing() {
    return ["unreachable", "broken", "busy", "unavailable", "exhausted"].includes(this.code);
  }
}

let authorization = null;
let refusal = null;

/** Whether the user is an admin, as everyone is while authentication is off. */
export let isAdmin = true;
/** Whether the user has a built-in role, and so may read every table. Others have only grants. */
export let isReader = true;
// Unlike MEMBER, USAGE leaves out a role that would take a SET ROLE.
const ROLES_QUERY = "SELECT pg_has_role('admin', 'USAGE'), pg_has_role('reader', 'USAGE')";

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
  const response = await postSql({ sql: ROLES_QUERY, isBackground: true }, attempt);
  [[isAdmin, isReader]] = (await response.json()).rows;
  authorization = attempt;
}

/** Runs one statement, and gives `{columns, rows, isCut}`. Aborting `signal` stops it. */
export async function execute(sql, { params, signal, isBackground, rowsMax = ROWS_MAX } = {}) {
  try {
    const response = await postSql({ sql, params, isBackground }, authorization, signal);
    return await readResult(response, rowsMax);
  } catch (error) {
    throw asFailure(error, signal);
  }
}

/** Runs a query, and yields all of its result, as batches of `{columns, rows}`. */
export async function* stream(sql, signal) {
  try {
    yield* readBatches(await postSql({ sql }, authorization, signal));
  } catch (error) {
    throw asFailure(error, signal);
  }
}

/** Writes the records of `body` to a table, all or none. `options` are those of docs/input.md. */
export async function writeRows(table, body, mediaType, options) {
  const path = `v1/tables/${encodeURIComponent(table)}/rows?${new URLSearchParams(options)}`;
  try {
    await (await post(path, mediaType, body, authorization)).text();
  } catch (error) {
    throw asFailure(error);
  }
}

function asFailure(error, signal) {
  if (signal?.aborted) return new Failure("stopped", "Stopped.");
  if (error.code === "unauthenticated") {
    refusal = error;
    byId("refused").hidden = false;
  }
  if (error instanceof Failure) return error;
  return new Failure("broken", "The result broke off: the query failed, or the server stopped.");
}

/** The rows of one of the console's own queries, each as an object. */
export async function records(sql, signal, ...params) {
  const options = { params, signal, isBackground: true, rowsMax: Infinity };
  const { columns, rows, isCut } = await execute(sql, options);
  if (isCut) throw new Failure("too_large", "There is too much to show here. Ask for it in SQL.");
  return rows.map((row) => Object.fromEntries(columns.map(({ name }, at) => [name, row[at]])));
}

function postSql({ sql, params, isBackground }, authorization, signal) {
  const settings = { application_name: isBackground ? BACKGROUND_APPLICATION : APPLICATION };
  const body = JSON.stringify({ sql, params, settings });
  return post("v1/sql", "application/json", body, authorization, signal);
}

async function post(path, type, body, authorization, signal) {
  // Each wrong password slows the user's next login, so a refused one is not sent again.
  if (refusal) throw refusal;
  const response = await fetch(path, {
    method: "POST",
    headers: { "Content-Type": type, ...(authorization && { authorization }) },
    body,
    // Otherwise the browser answers a 401 with a prompt of its own.
    credentials: "omit",
    signal,
  }).catch(() => {
    signal?.throwIfAborted();
    byId("down").hidden = false;
    throw new Failure("unreachable", "The request got no answer.");
  });
  byId("down").hidden = true;
  if (response.ok) return response;
  // A proxy's errors are not in our form.
  const { error } = await response.json().catch(() => ({}));
  if (error?.code) throw new Failure(error.code, error.message, error.position);
  const isDown = response.status >= 500;
  byId("down").hidden = !isDown;
  throw new Failure(isDown ? "unreachable" : "invalid", `The answer was HTTP ${response.status}.`);
}
