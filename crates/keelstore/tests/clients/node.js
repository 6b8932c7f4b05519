// node-postgres, in a zone that is not UTC. It sends every parameter as text with no type.
process.env.TZ = "America/New_York";
const assert = require("node:assert/strict");
const fs = require("node:fs");
const { Pool } = require("pg");

async function main() {
  const pool = new Pool({ ssl: { ca: fs.readFileSync(process.env.PGSSLROOTCERT) } });
  await pool.query(`CREATE TABLE n (k INT PRIMARY KEY, a TEXT, d DECIMAL(9,2), x DOUBLE PRECISION,
    day DATE, local TIMESTAMP, at TIMESTAMPTZ, b BYTEA, j JSON, l TEXT[], f BOOLEAN)`);
  const time = new Date(2026, 2, 4, 23, 6, 7, 123);
  const row = {
    k: 1, a: "é'\\", d: "1.50", x: 0.1, day: new Date(2026, 2, 4), local: time, at: time,
    b: Buffer.from([0, 255]), j: { a: [1, null] }, l: ['a "b"', null, ""], f: true,
  };
  const text = "INSERT INTO n VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
  const insert = (to, k) => to.query({ name: "insert", text, values: Object.values({ ...row, k }) });
  for (const { rowCount } of await Promise.all([1, 2, 3, 4].map((k) => insert(pool, k)))) {
    assert.equal(rowCount, 1);
  }
  assert.deepEqual((await pool.query("SELECT * FROM n WHERE k = $1", [1])).rows, [row]);
  const some = "SELECT k FROM n WHERE k = ANY($1) AND at <= $2 AND f = $3 ORDER BY k DESC LIMIT $4";
  assert.deepEqual((await pool.query(some, [[1, 2, 9], time, true, 1])).rows, [{ k: 2 }]);

  const client = await pool.connect();
  for (const [k, end] of [[5, "COMMIT"], [6, "ROLLBACK"]]) {
    await client.query("BEGIN");
    await insert(client, k);
    await client.query(end);
  }
  await assert.rejects(insert(client, "x"), { code: "22P02" });
  const [, { rows }] = await client.query("DELETE FROM n WHERE k < 4; SELECT k FROM n ORDER BY k");
  assert.deepEqual(rows, [{ k: 4 }, { k: 5 }]);
  client.release();
  await pool.end();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
