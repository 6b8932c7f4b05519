// Keelstore's SQL for the editor: its words, and the completion of tables and columns.

import { PostgreSQL, SQLDialect, ifNotIn, sql } from "./libraries.js";
import { quoteName, quoteNameIfNeeded, statementAt } from "./statements.js";

// PostgreSQL's own list has some 800 words, and would colour columns such as `name` and `state`.
const KEYWORDS = `add all alter analyze and any append as asc backup between by bypassrls cancel
  cascade case cast check column compact conflict copy create cross current_role current_user
  default delete desc disable distinct do drain drop dry else enable end except exists explain false
  files filter first flush following for force from full grant group having if ilike in inherit
  inner insert intersect into is join kafka key last last_non_null lateral left like limit login
  merge mirror nobypassrls noinherit nologin not nothing null nulls offset on or order outer over
  owned partition password pause permissive policy postgres preceding preview primary privileges
  promote purge reassign rebalance recursive rename replace replication reset restore restrictive
  resume resync revoke right role row schema security select session_user set show sink source swap
  table then to token true truncate unbounded union update usage user using vacuum values view when
  where window with`;
const TYPES = `array bigint boolean bytea date decimal double int integer interval json numeric
  precision real smallint text timestamp timestamptz uuid varchar`;

const dialect = SQLDialect.define({
  ...PostgreSQL.spec,
  keywords: KEYWORDS.split(/\s+/).join(" "),
  types: TYPES.split(/\s+/).join(" "),
});

export const COLUMNS_QUERY = `SELECT table_schema, table_name, column_name, data_type
  FROM information_schema.columns ORDER BY table_schema, table_name, ordinal_position`;

/** The editor's extensions for the rows of `COLUMNS_QUERY`. */
export function language(columns) {
  const schema = Object.create(null);
  for (const { table_schema, table_name, column_name, data_type } of columns) {
    const tables = (schema[table_schema] ??= Object.create(null));
    // The library takes a bare dot for the end of a schema's name.
    const table = (tables[table_name.replaceAll(".", "\\.")] ??= {
      self: completion(table_name, "table"),
      children: [],
    });
    table.children.push(completion(column_name, data_type));
  }
  const tables = Object.values(schema).flatMap(Object.values);
  const source = ifNotIn(["String", "QuotedIdentifier", "LineComment", "BlockComment"], (context) =>
    bareColumns(tables, context),
  );
  return [
    sql({ dialect, schema, defaultSchema: "public", upperCaseKeywords: true }),
    dialect.language.data.of({ autocomplete: source }),
  ];
}

const completion = (label, detail) => ({
  label,
  detail,
  apply: quoteNameIfNeeded(label),
  boost: 1,
});

/** The library offers columns only after a dot. These are of each table that the statement names. */
function bareColumns(tables, context) {
  const word = context.matchBefore(/[\w.]*/);
  if (word.text.includes(".") || (word.text === "" && !context.explicit)) return null;
  const text = statementAt(context.state.doc.toString(), context.pos)?.sql ?? "";
  const words = new Set(text.toLowerCase().match(/\w+/g));
  const isNamed = ({ self }) => words.has(self.label) || text.includes(quoteName(self.label));
  const options = tables.filter(isNamed).flatMap(({ children }) => children);
  return { from: word.from, options, validFor: /^\w*$/ };
}
