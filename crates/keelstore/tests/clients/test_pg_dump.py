import os
import subprocess
from pathlib import Path

import psycopg
import pytest

REAL = os.environ["REAL_POSTGRESQL"]
DEFINITIONS = r"""
CREATE SCHEMA "My shop";
CREATE TYPE "My shop".state AS ENUM ('new', 'it''s paid');
CREATE TABLE "My shop".orders (
    id SERIAL PRIMARY KEY, state "My shop".state DEFAULT 'new', code CHAR(3),
    name VARCHAR(9) NOT NULL,
    tags TEXT[] DEFAULT '{a,"b c"}', prices DECIMAL(5,2)[] DEFAULT '{1.5}', n NUMERIC, doc JSONB,
    bytes BYTEA DEFAULT '\x01', at TIMESTAMPTZ(3) DEFAULT now(), opens TIME, took INTERVAL);
CREATE TABLE log (n BIGINT GENERATED ALWAYS AS IDENTITY, token UUID DEFAULT gen_random_uuid(),
    x REAL);
CREATE VIEW "My shop".paid AS SELECT id, n FROM "My shop".orders WHERE state > 'new';
CREATE VIEW all_paid AS SELECT sum(paid.n) AS total FROM "My shop".paid, log -- A comment ends it.
;
CREATE MATERIALIZED VIEW live AS SELECT x, count(*) FROM log GROUP BY x;
CREATE MATERIALIZED VIEW stored AS SELECT n FROM log ORDER BY n LIMIT 1;
COMMENT ON COLUMN log.x IS 'It''s real';
"""
ROWS = r"""
INSERT INTO "My shop".orders (name, state, code, n, doc, opens, took) VALUES
    (E'a\tb\\', 'it''s paid', 'x', 1.50, '{"b": 1, "a": null}', '09:30', '1 mon 2 days'),
    ('é', DEFAULT, NULL, NULL, NULL, NULL, NULL);
INSERT INTO log (x) VALUES ('NaN'), (0.1);
REFRESH MATERIALIZED VIEW live;
REFRESH MATERIALIZED VIEW stored;
"""
COLUMNS = """SELECT attrelid::regclass::text, attname, format_type(atttypid, atttypmod), attnotnull,
        atthasdef, attidentity, col_description(attrelid, attnum)
    FROM pg_attribute WHERE attrelid IN ('"My shop".orders'::regclass, 'log'::regclass)
    AND attnum > 0"""
KEYS = "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 'orders_pkey'"
NEW_ROW = (
    """INSERT INTO "My shop".orders (name) VALUES ('z') RETURNING id, state, tags, prices, bytes"""
)


@pytest.fixture
def both():
    with psycopg.connect(autocommit=True) as ours, psycopg.connect(REAL, autocommit=True) as real:
        for db in (ours, real):
            db.execute("SET TIME ZONE 'UTC'")
        yield ours, real
        for db in (ours, real):
            db.execute('DROP SCHEMA "My shop" CASCADE; DROP TABLE log CASCADE')


def copy(source, target, *options):
    dump = subprocess.check_output([os.environ["PG_DUMP"], "--dbname", source, *options])
    subprocess.run([os.environ["PSQL"], "-Xqv", "ON_ERROR_STOP=1", target], input=dump, check=True)


def assert_alike(both, *queries):
    for query in queries:
        ours, real = (sorted(map(str, db.execute(query).fetchall())) for db in both)
        assert ours == real != []


def assert_same_rows(both):
    tables = ('"My shop".orders', "log", "all_paid", "live", "stored")
    assert_alike(both, COLUMNS, KEYS, *(f"SELECT * FROM {name}" for name in tables), NEW_ROW)


def test_a_dump_loads_into_postgresql(both):
    both[0].execute(DEFINITIONS + ROWS)
    copy("keelstore", REAL, "--no-owner")
    assert_same_rows(both)


def test_an_archive_of_chosen_tables_loads_too(both, tmp_path):
    both[0].execute(DEFINITIONS + ROWS)
    program, archive = Path(os.environ["PG_DUMP"]), tmp_path / "dump"
    subprocess.run([program, "-dkeelstore", "-Fc", "-f", archive, "-t", "log"], check=True)
    subprocess.run([program.with_name("pg_restore"), "-d", REAL, "-eO", archive], check=True)
    both[1].execute('CREATE SCHEMA "My shop"')
    assert_alike(both, "SELECT * FROM log")


def test_the_catalog_holds_still_for_a_dump(both):
    for db in both:
        db.execute('CREATE SCHEMA "My shop"')
        with psycopg.connect(db.info.dsn, autocommit=True) as dump:
            count = "SELECT count(*) FROM pg_class WHERE relname = 'log'"
            dump.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            assert dump.execute(count).fetchone() == (0,)
            db.execute("CREATE TABLE log (n INT)")
            assert dump.execute(count).fetchone() == (0,)
            dump.execute("COMMIT")
            assert dump.execute(count).fetchone() == (1,)


def test_postgresqls_definitions_make_the_tables(both):
    both[1].execute(DEFINITIONS)
    copy(REAL, "keelstore", "--schema-only")
    assert_alike(both, COLUMNS, KEYS, NEW_ROW)


def test_postgresqls_rows_load_too(both):
    both[1].execute(DEFINITIONS + ROWS)
    copy(REAL, "keelstore")
    assert_same_rows(both)
