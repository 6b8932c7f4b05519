// A new table from a file on the user's machine. See `create.js` for what an origin provides.

import { bytes, counted } from "./format.js";
import { inferColumns } from "./infer.js";
import { PREVIEW_ROWS, createAndFill, createTable } from "./new-table.js";
import { parseFile } from "./parse-file.js";
import { href } from "./parts.js";
import { writeRows } from "./server.js";

/** All of a file is read for its types, and the page stands still meanwhile. */
const FILE_BYTES_MAX = 32 << 20;
const OTHERWISE = "Load it with: keelstore load --create TABLE FILE";

export const fromFile = {
  label: "A file",
  nameLabel: "Table",
  fields: [
    { name: "file", label: "CSV, JSON or NDJSON. You can drop it on this page.", type: "file" },
  ],

  async preview({ file }) {
    if (file.size > FILE_BYTES_MAX) {
      throw new Error(`The file is larger than ${bytes(FILE_BYTES_MAX)}. ${OTHERWISE}`);
    }
    const body = await file.arrayBuffer();
    const { records, ...format } = parseFile(file.name, decode(body));
    const { columns, rows, count } = inferColumns(records, PREVIEW_ROWS);
    if (columns.length === 0) throw new Error("The file has no records.");
    const name = file.name.replace(/\.[^.]*$/, "");
    return {
      name,
      columns,
      rows,
      note: `The file has ${counted(count, "record")}.`,
      body,
      ...format,
    };
  },

  script: (table, { columns }) =>
    `${createTable(table, columns)};\n-- The file is then sent to the table, as one write.`,

  async create(table, { columns, body, mediaType, options }) {
    await createAndFill(table, createTable(table, columns), () =>
      writeRows(table, body, mediaType, options),
    );
    return href("tables", table);
  },
};

function decode(body) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(body);
    if (!text.includes("\0")) return text;
  } catch {
    // The message below says it better.
  }
  throw new Error(`The file is not text in UTF-8. ${OTHERWISE}`);
}
