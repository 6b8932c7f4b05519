// New tables that mirror a PostgreSQL database. See `create.js` for what an origin provides.

import { execute } from "./server.js";
import { quoteName, quoteText } from "./statements.js";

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

  /** The server cannot list a database's tables without mirroring it, so this only reads the URL. */
  async preview({ url, password, tables }) {
    const [, scheme, user, ownPassword, host, database, query] =
      url.trim().match(/^(postgres(?:ql)?:\/\/)([^:@/]+)(:.*)?@([^@/]+)\/([^@/?]+)(\?.*)?$/) ?? [];
    if (!scheme) throw new Error("The URL must look like postgres://user@host:5432/database.");
    const which = tables.trim() ? `the tables ${tables.trim()}` : "every table";
    return {
      name: database,
      note: `The mirror logs in to ${host} as ${user}, makes a replication slot in ${database}, copies ${which}, and follows the changes.`,
      options: { url: url.trim(), password, tables: tables.trim() },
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
