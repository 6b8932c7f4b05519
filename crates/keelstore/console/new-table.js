// What the origins of a new table share: its definition, and taking it back if it cannot be filled.

import { execute } from "./server.js";
import { quoteName } from "./statements.js";

export const PREVIEW_ROWS = 10;

/** `columns` are `{name, type, isKey}`. */
export function createTable(table, columns) {
  const lines = columns.map(({ name, type }) => `${quoteName(name)} ${type}`);
  const key = columns.filter(({ isKey }) => isKey).map(({ name }) => quoteName(name));
  if (key.length > 0) lines.push(`PRIMARY KEY (${key.join(", ")})`);
  return `CREATE TABLE ${quoteName(table)} (\n  ${lines.join(",\n  ")}\n)`;
}

/** Runs `definition` and then `fill`. If that is refused, the table goes, so the user can try again. */
export async function createAndFill(table, definition, fill) {
  await execute(definition);
  try {
    await fill();
  } catch (failure) {
    if (failure.isInDoubt) {
      throw new Error(`${failure.message} The table was created, and may have been filled.`);
    }
    // With PURGE, an earlier table of this name could no longer be undropped.
    await execute(`DROP TABLE ${quoteName(table)}`).catch(() => {
      throw new Error(`${failure.message}\nThe table was created, and is empty.`);
    });
    throw failure;
  }
}
