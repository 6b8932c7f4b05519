"""Statements of our own that use the features that Grafana, Metabase and DBeaver rely on."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg
import pytest


@pytest.fixture
def rows(db):
    db.execute(
        """CREATE SCHEMA plant;
        CREATE TYPE plant.state AS ENUM ('on', 'off');
        CREATE TABLE plant.readings (
            id SERIAL PRIMARY KEY, at TIMESTAMPTZ, value FLOAT8, state plant.state,
            site VARCHAR(9));
        COMMENT ON COLUMN plant.readings.value IS 'In kelvin';
        CREATE VIEW plant.newest AS SELECT max(at) AS at FROM plant.readings;
        INSERT INTO plant.readings (at, value)
            VALUES ('2024-03-01 14:00Z', 1), ('2024-03-01 14:04Z', 3), ('2024-03-01 16:00Z', 5)"""
    )
    yield lambda sql: db.execute(sql).fetchall()
    db.execute("DROP SCHEMA plant CASCADE")


def test_grafana(db, rows):
    assert rows("SELECT current_setting('server_version_num')::int / 10000 >= 15") == [(True,)]
    assert rows("SELECT extversion FROM pg_extension WHERE extname = 'timescaledb'") == []
    db.execute("SET search_path = plant, public")
    on_path = """SELECT CASE WHEN trim(s[i]) = '"$user"' THEN user ELSE trim(s[i]) END
        FROM generate_series(array_lower(string_to_array(current_setting('search_path'), ','), 1),
                array_upper(string_to_array(current_setting('search_path'), ','), 1)) AS i,
            string_to_array(current_setting('search_path'), ',') s"""
    assert rows(
        f"""SELECT quote_ident(table_name) FROM information_schema.tables
        WHERE quote_ident(table_schema) IN ({on_path}) ORDER BY 1"""
    ) == [("newest",), ("readings",)]
    assert rows(
        """SELECT quote_ident(column_name), data_type FROM information_schema.columns
        WHERE CASE WHEN array_length(parse_ident('plant.newest'), 1) = 2
            THEN table_schema = (parse_ident('plant.newest'))[1]
                AND table_name = (parse_ident('plant.newest'))[2] END"""
    ) == [("at", "timestamp with time zone")]
    assert rows(
        """SELECT floor(extract(epoch FROM at) / 300) * 300 AS "time", avg(value) FROM readings
        WHERE at BETWEEN '2024-03-01T23:00:00+09:00' AND '2024-03-01T15:00:00.5Z' GROUP BY 1"""
    ) == [(1709301600, 2)]


def test_metabase(db, rows):
    assert rows(
        """SELECT c.relname, CASE c.relkind WHEN 'r' THEN 'TABLE' WHEN 'v' THEN 'VIEW' END,
            d.description, stat.relid IS NOT NULL
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON c.relnamespace = n.oid
            LEFT JOIN pg_catalog.pg_description d
                ON c.oid = d.objoid AND d.objsubid = 0 AND d.classoid = 'pg_class'::regclass
            LEFT JOIN pg_stat_user_tables stat
                ON n.nspname = stat.schemaname AND c.relname = stat.relname
        WHERE n.nspname !~ '^pg_' AND n.nspname = 'plant' AND c.relkind IN ('r', 'p', 'v', 'f', 'm')
        ORDER BY 1"""
    ) == [("newest", "VIEW", None, False), ("readings", "TABLE", None, True)]
    assert rows(
        """SELECT name FROM (SELECT schemaname, tablename FROM pg_catalog.pg_tables
            UNION SELECT schemaname, viewname FROM pg_catalog.pg_views
            UNION SELECT schemaname, matviewname FROM pg_catalog.pg_matviews) t (schema, name)
        WHERE schema = 'plant' AND pg_catalog.has_schema_privilege(current_user, schema, 'usage')
            AND pg_catalog.has_any_column_privilege(
                current_user, '"' || schema || '"."' || name || '"', 'select')
        ORDER BY 1"""
    ) == [("newest",), ("readings",)]
    assert rows(
        """SELECT c.column_name, c.udt_name, pk.column_name IS NOT NULL,
            col_description(CAST(CAST(format('%I.%I', c.table_schema, c.table_name) AS regclass)
                AS oid), c.ordinal_position),
            coalesce(c.column_default LIKE '%nextval(%' OR c.is_identity <> 'NO', false)
        FROM information_schema.columns c LEFT JOIN (
            SELECT tc.table_schema, tc.table_name, kc.column_name
            FROM information_schema.table_constraints tc JOIN information_schema.key_column_usage kc
                USING (constraint_name, table_schema, table_name)
            WHERE tc.constraint_type = 'PRIMARY KEY') pk USING (table_schema, table_name,
            column_name)
        WHERE c.table_name = 'readings' AND c.ordinal_position IN (1, 3, 4)
        ORDER BY c.ordinal_position"""
    ) == [
        ("id", "int4", True, None, True),
        ("value", "float8", False, "In kelvin", False),
        ("state", "state", False, None, False),
    ]
    assert rows(
        """SELECT nspname, typname FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
        WHERE t.oid IN (SELECT DISTINCT enumtypid FROM pg_enum)"""
    ) == [("plant", "state")]
    db.execute("SET SESSION TIMEZONE TO 'Asia/Tokyo'")
    assert rows(
        """-- A comment comes first.
        SELECT DATE_TRUNC('day', "plant"."readings"."at") AS "at", COUNT(*) FROM "plant"."readings"
        WHERE "plant"."readings"."at" < CAST(NOW() + INTERVAL '1 day' AS date)
        GROUP BY DATE_TRUNC('day', "plant"."readings"."at")
        ORDER BY DATE_TRUNC('day', "plant"."readings"."at") ASC"""
    ) == [(datetime(2024, 2, 29, 15, tzinfo=UTC), 2), (datetime(2024, 3, 1, 15, tzinfo=UTC), 1)]


def test_dbeaver(db, rows):
    db.execute("SET application_name = 'DBeaver'; SET extra_float_digits = 3")
    assert rows("SELECT current_schema(), session_user = current_user") == [("public", True)]
    assert (
        len(rows("SELECT db.oid, db.* FROM pg_database db WHERE datname = current_database()")) == 1
    )
    assert (
        rows("SELECT * FROM pg_settings WHERE name = 'standard_conforming_strings'")[0][1] == "on"
    )
    assert "select" in rows("SELECT string_agg(word, ',') FROM pg_catalog.pg_get_keywords()")[0][0]
    assert rows(
        """SELECT t.typname, c.relkind, format_type(nullif(t.typbasetype, 0), t.typtypmod)
        FROM pg_catalog.pg_type t LEFT JOIN pg_catalog.pg_type et ON et.oid = t.typelem
            LEFT JOIN pg_catalog.pg_class c ON c.oid = t.typrelid
        WHERE t.typnamespace = 'plant'::regnamespace AND t.typtype = 'e'"""
    ) == [("state", None, None)]
    assert rows(
        """SELECT c.relname, pg_catalog.pg_get_expr(c.relpartbound, c.oid),
            pg_catalog.pg_get_partkeydef(c.oid), pg_catalog.pg_total_relation_size(c.oid) > 0
        FROM pg_catalog.pg_class c WHERE c.relnamespace = 'plant'::regnamespace
            AND c.relkind NOT IN ('i', 'I', 'c', 'S') ORDER BY 1"""
    ) == [("newest", None, None, False), ("readings", None, None, True)]
    assert rows(
        """SELECT a.attname, pg_catalog.pg_get_expr(ad.adbin, ad.adrelid, true),
        dep.objid IS NOT NULL
        FROM pg_catalog.pg_attribute a
            LEFT JOIN pg_catalog.pg_attrdef ad ON a.attrelid = ad.adrelid AND a.attnum = ad.adnum
            LEFT JOIN pg_depend dep ON dep.refobjid = a.attrelid AND dep.deptype = 'i'
                AND dep.refobjsubid = a.attnum AND dep.classid = dep.refclassid
        WHERE NOT a.attisdropped AND a.attrelid = 'plant.readings'::regclass AND a.attnum = 1"""
    ) == [("id", "nextval('plant.readings_id_seq'::regclass)", False)]


def test_superset_and_dbt_stop_a_query(db):
    with psycopg.connect(autocommit=True) as other, ThreadPoolExecutor() as pool:
        (pid,) = other.execute("SELECT pg_backend_pid()").fetchone()
        many = "generate_series(1, 100000)"
        running = pool.submit(other.execute, f"SELECT max(a # b) FROM {many} a, {many} b")
        own = f"FROM pg_stat_activity WHERE pid = '{pid}' AND state = 'active'"
        while not db.execute(f"SELECT pg_terminate_backend(pid) {own}").fetchall():
            assert not running.done(), running.result()
        assert isinstance(running.exception(), psycopg.OperationalError)
        with pytest.raises(psycopg.OperationalError):
            other.execute("SELECT 1")
