"""Asks PostgreSQL and Keelstore the same thing, and says how their answers differ.

REFERENCE_URL and KEELSTORE_PG_URL name the two servers.
"""

import math
import os
import re
from dataclasses import dataclass, field

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus

FLOATS = {700, 701}
# Keelstore has one type of text, and keeps the types of `sum` that it always had.
ALIKE = [{18, 19, 25, 1042, 1043}, {1002, 1003, 1009, 1014, 1015}, {23, 26}]
SUMS = {(1700, 20), (700, 701)}


@dataclass
class Answer:
    types: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    state: str | None = None
    message: str = ""

    def __str__(self):
        return f"{self.state}: {self.message}" if self.state else f"{self.types} {self.rows}"[:600]


def ask(connection, sql):
    result = connection.pgconn.exec_(sql.encode())
    if result.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        state = result.error_field(DiagnosticField.SQLSTATE)
        assert state, f"the connection broke on: {sql}"
        message = result.error_field(DiagnosticField.MESSAGE_PRIMARY)
        return Answer(state=state.decode(), message=message.decode())
    columns = range(result.nfields)
    cells = ([result.get_value(row, column) for column in columns] for row in range(result.ntuples))
    rows = [tuple(None if cell is None else cell.decode() for cell in row) for row in cells]
    return Answer([result.ftype(column) for column in columns], rows)


def is_ordered(sql):
    """Whether it has an ORDER BY outside all parentheses."""
    outer = re.sub(r"'[^']*'", "", sql)
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return re.search(r"\border\s+by\b", outer, re.IGNORECASE) is not None


def comparable(row, types):
    """Floats are added in any order."""

    def cell(text, oid):
        if text is None:
            return (0, "")
        if oid in FLOATS and math.isfinite(float(text)):
            return (2, float(text))
        return (1, text)

    return [cell(text, oid) for text, oid in zip(row, types, strict=True)]


def are_close(expected, got, types):
    tolerances = (1e-5 if oid == 700 else 1e-9 for oid in types)
    return all(
        a == b or a[0] == b[0] == 2 and math.isclose(a[1], b[1], rel_tol=tolerance, abs_tol=1e-12)
        for a, b, tolerance in zip(expected, got, tolerances, strict=True)
    )


def have_same_rows(expected, got, in_order):
    if len(expected.types) != len(got.types) or len(expected.rows) != len(got.rows):
        return False
    both = [[comparable(row, expected.types) for row in it.rows] for it in (expected, got)]
    if not in_order:
        for rows in both:
            rows.sort(
                key=lambda row: [
                    (kind, float(f"{it:.7g}") if kind == 2 else it) for kind, it in row
                ]
            )
    return all(are_close(a, b, expected.types) for a, b in zip(*both, strict=True))


def is_enum(expected, got):
    """Keelstore sends an enum as text. In PostgreSQL it has an OID above the built-in ones."""
    return expected >= 16384 and got in (25, 1009)


def have_same_types(expected, got):
    return all(
        a == b or (a, b) in SUMS or any({a, b} <= alike for alike in ALIKE) or is_enum(a, b)
        for a, b in zip(expected.types, got.types, strict=True)
    )


class Pair:
    def __init__(self):
        urls = (os.environ[name] for name in ("REFERENCE_URL", "KEELSTORE_PG_URL"))
        self.reference, self.ours = (psycopg.connect(url, autocommit=True) for url in urls)
        self.run("SET TIME ZONE 'UTC'")
        self.reference.execute("SET jit = off")

    def run(self, sql):
        """A statement that both must take."""
        for connection in (self.reference, self.ours):
            answer = ask(connection, sql)
            assert not answer.state, f"{sql[:200]}: {answer}"

    def ask(self, sql):
        return ask(self.reference, sql), ask(self.ours, sql)

    def difference(self, sql, expected=None):
        """None if both give the same rows of the same types, or an error with the same SQLSTATE."""
        expected = expected or ask(self.reference, sql)
        # The second time, a query of a table may take a cached plan.
        is_cached = re.match(r"(?is)select.*\bfrom\b", sql) and not re.search("nextval|setval", sql)
        for _ in range(2 if is_cached else 1):
            got = ask(self.ours, sql)
            if expected.state or got.state:
                is_same = expected.state == got.state
            else:
                is_same = have_same_rows(expected, got, is_ordered(sql))
                is_same = is_same and have_same_types(expected, got)
            if not is_same:
                return f"{sql}\n  PostgreSQL: {expected}\n  Keelstore:  {got}"
        return None
