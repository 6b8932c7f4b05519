"""Compares the answers to the queries of PostgreSQL's own regression tests.

    python regression.py PATH/TO/src/test/regress [FILE…]

PostgreSQL runs each file, in databases that this makes. Keelstore gets a copy of each
table that a query names, and then the query. Every answer that differs is printed, and with
SHOW_REFUSED=1 every refusal.
"""

import os
import re
import sys
from collections import Counter
from pathlib import Path

import psycopg
from pair import Pair, ask, have_same_rows, is_ordered

FILES = """boolean char varchar text int2 int4 int8 float4 float8 numeric uuid strings date time
    timestamp timestamptz interval horology json jsonb arrays rowtypes regex case expressions select
    select_distinct select_distinct_on select_having select_implicit subselect union join aggregates
    groupingsets window with limit tsrf""".split()  # noqa: SIM905
PIECE = re.compile(
    r"""--[^\n]*|/\*.*?\*/|^\\[^\n]*|\b[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|"[^"]*"|(\$\w*\$).*?\1|;|\w+|.""",
    re.DOTALL | re.MULTILINE,
)
QUERY = re.compile(r"[(\s]*(select|values|table|with)\b", re.IGNORECASE)
# These change rows, or have no one answer.
UNFIT = re.compile(
    r"\b(insert|update|delete|into|random|now|current_time\w*|localtime\w*|clock_timestamp|nextval"
    r"|currval|set_config|gen_random_uuid|pg_\w*(?<!pg_typeof)|information_schema)\b",
    re.IGNORECASE,
)
HELD = re.compile(
    r"(boolean|smallint|integer|bigint|real|double precision|text|bytea|uuid|date|jsonb?"
    r"|timestamp with(out)? time zone|numeric\(([12]?\d|3[0-8]),\d+\))(\[\])?"
)
COLUMNS = """SELECT quote_ident(attname), format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
RELATIONS = """SELECT relname FROM pg_class WHERE relkind IN ('r', 'v', 'p', 'm') AND oid > 16383
    AND pg_table_is_visible(oid) AND relname = ANY (%s)"""


def statements(path):
    pieces = []
    for match in PIECE.finditer(path.read_text(encoding="utf-8")):
        if match[0] == ";":
            yield "".join(pieces).strip()
            pieces = []
        elif not match[0].startswith(("--", "/*", "\\")):
            pieces.append(match[0])


class Run:
    def __init__(self, folder):
        self.folder, self.pair, self.counts = folder, Pair(), Counter()
        self.server, self.copied = self.pair.reference, {}
        # That of a time zone, which stands for those of the queries after it.
        self.refusal = None
        self.open("regression_base", "template0")
        self.run_file("test_setup", is_compared=False)

    def open(self, name, template):
        if self.pair.reference is not self.server:
            self.pair.reference.close()
        self.server.execute(f"DROP DATABASE IF EXISTS {name}")
        self.server.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        self.pair.reference = psycopg.connect(
            os.environ["REFERENCE_URL"], dbname=name, autocommit=True
        )
        self.pair.run("SET TIME ZONE 'America/Los_Angeles'; SET statement_timeout = '30s'")

    def load(self, sql):
        """A COPY from a file that psql would have named by a variable."""
        table = sql.split()[1]
        name = {
            "onek": "onek",
            "tenk1": "tenk",
            "aggtest": "agg",
            "testjsonb": "jsonb",
            "array_op_test": "array",
        }
        path = self.folder / "data" / f"{name.get(table.lower(), table.lower())}.data"
        if path.exists():
            with self.pair.reference.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                copy.write(path.read_bytes())

    def mirror(self, table):
        """Whether Keelstore now has the table's rows."""
        reference, ours = self.pair.reference, self.pair.ours
        columns = reference.execute(COLUMNS, [f'"{table}"']).fetchall()
        columns = [
            (name, re.sub(r"^(name|character varying(\(\d+\))?)", "text", kind))
            for name, kind in columns
        ]
        if not columns or not all(HELD.fullmatch(kind) for _, kind in columns):
            return False
        try:
            with (
                reference.transaction(),
                reference.cursor().copy(f'COPY (SELECT * FROM "{table}") TO STDOUT') as copy,
            ):
                rows = b"".join(copy)
            if self.copied.get(table) != (columns, rows):
                self.copied.pop(table, None)
                ours.execute(f'DROP TABLE IF EXISTS "{table}"')
                ours.execute(f'CREATE TABLE "{table}" ({", ".join(map(" ".join, columns))})')
                with ours.cursor().copy(f'COPY "{table}" FROM STDIN') as copy:
                    copy.write(rows)
                self.copied[table] = (columns, rows)
        except psycopg.Error:
            return False
        return True

    def compare(self, name, sql):
        reference = self.pair.reference
        expected = ask(reference, sql)
        if expected.state or UNFIT.search(sql):
            return
        named = reference.execute(RELATIONS, [re.findall(r"\w+", sql.lower())]).fetchall()
        if not all(self.mirror(table) for (table,) in named):
            return
        got = self.refusal or ask(self.pair.ours, sql)
        if got.state:
            verdict = "refused"
        elif have_same_rows(expected, got, is_ordered(sql)):
            verdict = "same"
        else:
            verdict = "in another order" if have_same_rows(expected, got, False) else "different"
        self.counts[verdict] += 1
        if verdict != "same" and (verdict != "refused" or os.environ.get("SHOW_REFUSED")):
            print(
                f"{verdict} in {name}: {' '.join(sql.split())}",
                f"\n  PostgreSQL: {expected}\n  Keelstore:  {got}",
                flush=True,
            )

    def run_file(self, name, is_compared=True):
        for sql in statements(self.folder / "sql" / f"{name}.sql"):
            if re.match(r"copy \w+ from :", sql, re.IGNORECASE):
                self.load(sql)
            elif QUERY.match(sql) and is_compared:
                self.compare(name, sql)
            elif re.match(r"(re)?set (local )?time ?zone", sql, re.IGNORECASE):
                expected, got = self.pair.ask(re.sub(r"(?i)\blocal ", "", sql))
                self.refusal = self.refusal if expected.state else got if got.state else None
            elif not re.match(r"(re)?set|copy|explain", sql, re.IGNORECASE):
                ask(self.pair.reference, sql)
                if re.match(r"rollback|abort", sql, re.IGNORECASE):
                    (zone,) = ask(self.pair.reference, "SHOW timezone").rows or [("UTC",)]
                    ask(self.pair.ours, f"SET TIME ZONE '{zone[0]}'")


if __name__ == "__main__":
    run = Run(Path(sys.argv[1]))
    for name in sys.argv[2:] or FILES:
        run.open("regression_file", "regression_base")
        run.run_file(name)
    total = run.counts.total()
    print(
        ", ".join(
            f"{count} {verdict} ({count / total:.1%})"
            for verdict, count in run.counts.most_common()
        )
    )
