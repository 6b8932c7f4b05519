// New tables that mirror a PostgreSQL database. See `create.js` for what an origin provides.

import { h } from "./dom.js";
import { counted } from "./format.js";
import { column, errorText, list } from "./parts.js";
import { execute, records } from "./server.js";
import { quoteName, quoteText } from "./statements.js";

const COLUMNS = [
  column("Table", ({ source_table }) => h("strong", {}, source_table), "origin"),
  column("Columns", ({ columns }) => h("pre", {}, columns)),
  column("Key", ({ key }) => key ?? "–", "code"),
];

export const fromPostgres = {
  label: "PostgreSQL",
  nameLabel: "Schema",
  fields: [
    { name: "url", label: "URL", placeholder: "postgres://reader@db.internal/shop" },
    // Otherwise the browser may fill in the password for Keelstore.
    {
      name: "password",
      label: "Password",
      type: "password",
      autocomplete: "new-password",
      isOptional: true,
    },
    { name: "tables", label: "Tables", placeholder: "All, or: orders, sales.*", isOptional: true },
  ],

  async preview({ url, password, tables }, signal) {
    const [, scheme, user, ownPassword, host, database, query] =
      url.trim().match(/^(postgres(?:ql)?:\/\/)([^:@/]+)(:.*)?@([^@/]+)\/([^@/?]+)(\?.*)?$/) ?? [];
    if (!scheme) throw new Error("The URL must look like postgres://user@host:5432/database.");
    const options = { url: url.trim(), password, tables: tables.trim() };
    // The user names the schema after the preview, which must not fail on a name that is taken.
    const scratch = `console_preview_${crypto.getRandomValues(new Uint32Array(1))}`;
    const found = await records(`${createMirror(scratch, options)} DRY RUN`, signal);
    const problems = found.filter(({ problem }) => problem).length;
    return {
      name: database,
      note: `The mirror logs in to ${host} as ${user}, makes a replication slot in ${database}, copies ${counted(found.length - problems, "table")}, and follows the changes.`,
      warning: problems > 0 && `${counted(problems, "table")} cannot be followed.`,
      listing: found.length > 0 && list(found, COLUMNS, ({ problem }) => errorText(problem)),
      options,
      shownOptions: {
        url: `${scheme}${user}${ownPassword ? ":…" : ""}@${host}/${database}${query ?? ""}`,
        password: password && "…",
        tables: tables.trim(),
      },
    };
  },

  script: (schema, { shownOptions }) => `${createMirror(schema, shownOptions)};`,

  async create(schema, { options }) {
    await execute(createMirror(schema, options));
    return "#/mirrors";
  },
};

function createMirror(schema, options) {
  const given = Object.entries(options).filter(([, value]) => value);
  const list = given.map(([name, value]) => `${name} = ${quoteText(value)}`).join(", ");
  return `CREATE MIRROR ${quoteName(schema)} FROM POSTGRES\n  WITH (${list})`;
}
