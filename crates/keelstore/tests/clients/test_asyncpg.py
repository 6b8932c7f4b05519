import asyncio
import io
import json
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

import asyncpg
import pytest

COLUMNS = (
    "id INT PRIMARY KEY, tags TEXT[], doc JSONB, took INTERVAL, at TIMESTAMPTZ, n NUMERIC, t TIME"
)
AT = datetime(2024, 3, 1, 12, tzinfo=UTC)
ROWS = [
    (id, ["a", f"t{id}"], f'{{"n": {id}}}', timedelta(id, 5), AT, Decimal("1.50"), time(id))
    for id in range(1, 11)
]


@pytest.fixture
def run(db):
    """Runs a coroutine with a pool that has the default settings."""
    db.execute(f"CREATE TABLE t ({COLUMNS})")

    async def with_pool(work):
        async with asyncpg.create_pool() as pool:
            await pool.executemany("INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7)", ROWS)
            await work(pool)

    return lambda work: asyncio.run(with_pool(work))


def test_values_and_parameters(run):
    async def work(pool):
        assert [tuple(row) for row in await pool.fetch("SELECT * FROM t ORDER BY id")] == ROWS
        query = "SELECT array_agg(id ORDER BY id) FROM t WHERE "
        assert await pool.fetchval(query + "id = ANY($1)", [2, 4, 99]) == [2, 4]
        assert await pool.fetchval(query + "tags && $1", ["t3"]) == [3]
        assert await pool.fetchval(query + "doc @> $1", '{"n": 5}') == [5]
        assert await pool.fetchval(query + "took > $1", timedelta(9)) == [9, 10]
        assert await pool.fetchval("SELECT $1::UUID[] || $2::UUID[]", [], []) == []
        assert await pool.fetchval("SELECT $1::NUMERIC[]", [Decimal("1.0")]) == [Decimal("1.0")]
        page = await pool.fetch("SELECT id FROM t ORDER BY id LIMIT $1 OFFSET $2", 2, 3)
        assert [row["id"] for row in page] == [4, 5]
        update = "UPDATE t SET took = took + $1 WHERE id = $2 RETURNING took"
        assert await pool.fetchval(update, timedelta(hours=1), 1) == timedelta(1, 3605)

    run(work)


def test_a_pool_resets_its_connections(run):
    async def work(pool):
        async def use(number):
            async with pool.acquire() as connection:
                assert not await connection.fetchval("SELECT current_setting('app.id', true)")
                await connection.execute("SELECT set_config('app.id', $1, false)", str(number))
                return await connection.fetchval("SELECT current_setting('app.id')::INT")

        assert await asyncio.gather(*map(use, range(30))) == list(range(30))

    run(work)


def test_json_copy_and_cursors(run):
    async def work(pool):
        async with pool.acquire() as connection:
            await connection.execute("TRUNCATE t")
            assert await connection.copy_records_to_table("t", records=ROWS) == "COPY 10"
            output = io.BytesIO()
            query = "SELECT id, took FROM t WHERE id = $1"
            await connection.copy_from_query(query, 2, output=output, format="csv")
            assert output.getvalue() == b"2,2 days 00:00:05\n"
            async with connection.transaction():
                cursor = connection.cursor("SELECT id FROM t ORDER BY id", prefetch=3)
                assert [row["id"] async for row in cursor] == list(range(1, 11))
                cursor = await connection.cursor("SELECT id FROM t ORDER BY id")
                await cursor.forward(4)
                assert (await cursor.fetchrow())["id"] == 5
            await connection.set_type_codec(
                "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
            )
            assert await connection.fetchval("SELECT doc FROM t WHERE doc = $1", {"n": 7}) == {
                "n": 7
            }

    run(work)


def test_an_enum_takes_labels_as_parameters(run):
    async def work(pool):
        await pool.execute("CREATE TYPE mood AS ENUM ('sad', 'ok'); ALTER TABLE t ADD m mood")
        await pool.execute("SET ROLE NONE; UPDATE t SET m = 'ok' WHERE id = 2")
        assert await pool.fetchval("SELECT id FROM t WHERE m = ANY($1)", ["ok", "sad"]) == 2
        assert await pool.fetchval("SELECT id FROM t WHERE m > $1", "sad") == 2
        await pool.execute("DROP TYPE mood CASCADE")

    run(work)
