// A new table that follows a Kafka topic. See `create.js` for what an origin provides.

import { PREVIEW_ROWS, createAndFill, createTable } from "./new-table.js";
import { execute } from "./server.js";
import { quoteName, quoteText } from "./statements.js";

/** A table needs a column before its source can add any. */
const PLACEHOLDER = { name: "console_placeholder", type: "INT" };

export const fromTopic = {
  label: "A Kafka topic",
  nameLabel: "Table",
  fields: [
    { name: "brokers", label: "Brokers", placeholder: "localhost:9092" },
    { name: "topic", label: "Topic, with JSON records", placeholder: "orders" },
  ],

  /** Only a source can read a topic, so a paused one is made for the moment, with its own table. */
  async preview({ brokers, topic }, signal) {
    const options = `brokers = ${quoteText(brokers.trim())}, topic = ${quoteText(topic.trim())}`;
    const scratch = `console_preview_${crypto.getRandomValues(new Uint32Array(1))}`;
    await execute(createTable(scratch, [PLACEHOLDER]));
    try {
      await execute(createSource(scratch, `${options}, paused = true`));
      const sql = `PREVIEW SOURCE ${sourceOf(scratch)} LIMIT ${PREVIEW_ROWS}`;
      return { name: topic.trim(), options, ...readPreview(await execute(sql, { signal })) };
    } finally {
      await execute(`DROP TABLE ${scratch} CASCADE PURGE`);
    }
  },

  script: (table, { columns, options }) =>
    `${createTable(table, declared(columns))};\n` +
    `-- The source adds the other columns, and widens them when a value needs it.\n` +
    `${createSource(table, options)};`,

  async create(table, { columns, options }) {
    await createAndFill(table, createTable(table, declared(columns)), () =>
      execute(createSource(table, options)),
    );
    return "#/sources";
  },
};

const sourceOf = (table) => quoteName(`${table}_in`);

const createSource = (table, options) =>
  `CREATE SOURCE ${sourceOf(table)} INTO ${quoteName(table)} FROM KAFKA\n  WITH (${options})`;

function readPreview({ columns, rows }) {
  const isField = (_, at) =>
    !["_origin", "_op", "_error", PLACEHOLDER.name].includes(columns[at].name);
  const errors = rows.filter((row) => row.at(-1) !== null).map((row) => `${row[0]}: ${row.at(-1)}`);
  if (!columns.some(isField)) {
    throw new Error(errors[0] ?? "The topic has no records to take the columns from.");
  }
  return {
    columns: columns.filter(isField),
    rows: rows.filter((row) => row.at(-1) === null).map((row) => row.filter(isField)),
    note: "These are the first records of the topic.",
    warning: errors.length > 0 && `The source will stop at a bad record, in ${errors[0]}`,
  };
}

/** A declared column is never widened, so a type that was guessed from a few records is not declared. */
function declared(columns) {
  const chosen = columns.filter(({ isKey, isRetyped }) => isKey || isRetyped);
  if (chosen.length > 0) return chosen;
  // A declared DECIMAL would round a later value with more places.
  const exact = columns.find(({ type }) => !type.startsWith("DECIMAL"));
  return [exact ?? { ...columns[0], type: "DOUBLE PRECISION" }];
}
