"""`e2e/differential.rs` starts the servers. A file of `cases` has a statement on each line."""

import os
from pathlib import Path

import psycopg
import pytest
from generate import compare
from pair import Pair, ask
from psycopg.pq import DiagnosticField

HERE = Path(__file__).parent
QUERIES_PER_SEED = 250


def statements(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("--")]


@pytest.fixture(scope="module")
def pair():
    pair = Pair()
    pair.run(
        "DROP TABLE IF EXISTS customers; DROP TABLE IF EXISTS orders; DROP TABLE IF EXISTS events"
    )
    pair.run((HERE / "shop.sql").read_text(encoding="utf-8"))
    pair.ours.execute("FLUSH TABLE orders")
    pair.run("UPDATE orders SET qty = qty WHERE id % 3 = 0")
    return pair


@pytest.mark.parametrize("path", sorted(HERE.glob("cases/*.sql")), ids=lambda path: path.stem)
def test_cases(pair, path):
    differences = [pair.difference(sql) for sql in statements(path)]
    pair.run("SET TIME ZONE 'UTC'")
    assert not any(differences), "\n".join(filter(None, differences))


@pytest.mark.parametrize("line", statements(HERE / "refused.sql"))
def test_what_is_not_implemented_is_refused_by_name(pair, line):
    sql, name = line.rsplit(" -- ", 1)
    assert not ask(pair.reference, sql).state
    answer = ask(pair.ours, sql)
    assert answer.state == "0A000" and name in answer.message, answer


@pytest.mark.parametrize("seed", [int(seed) for seed in os.environ["SEEDS"].split()])
def test_generated_queries(pair, seed):
    differences = compare(pair, seed, QUERIES_PER_SEED)
    assert not differences, "\n".join(differences)


def on_both(pair, look):
    expected, got = look(pair.reference), look(pair.ours)
    assert got == expected
    return got


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM orders WHERE id = ANY($1) AND amount > $2 LIMIT $3 OFFSET $4",
        "SELECT placed_at + $1, left(note, $2), $3::date FROM orders WHERE (qty, due) > ($4, $5)",
        "SELECT id FROM orders WHERE status IN ($1, $2) AND $3 AND weight BETWEEN $4 AND $5",
        "INSERT INTO orders (id, amount, items) VALUES ($1, $2, $3)",
        "UPDATE orders SET qty = qty + $1, due = $2 WHERE id = $3",
        "SELECT id FROM customers WHERE profile @> $1 AND now() - signed_up > ALL($2)",
    ],
)
def test_parameters_are_described_alike(pair, sql):
    def described(connection):
        connection.pgconn.prepare(b"", sql.encode())
        result = connection.pgconn.describe_prepared(b"")
        return [result.param_type(index) for index in range(result.nparams)]

    assert len(on_both(pair, described)) == sql.count("$")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 'é',\n  missing FROM orders",
        "SELECT 1; SELECT 'é' FROM missing",
        "SELECT id FROM orders WHERE qty = 1 OR missing(id)",
        "DELETE FROM orders; SELECT 1 ) 2",
        "SELECT sum(qty), 1 + qty FROM orders GROUP BY status",
        "SELECT id FROM orders WHERE",
        "INSERT INTO missing VALUES (1)",
        "INSERT INTO orders (id, missing) VALUES (1, 2)",
        "UPDATE orders SET missing = 1",
        "CREATE VIEW v AS SELECT missing FROM orders",
        "CREATE VIEW v AS SELECT id,\n  missing FROM orders",
    ],
)
def test_an_error_has_its_position_and_a_syntax_error_runs_nothing(pair, sql):
    def position(connection):
        return connection.pgconn.exec_(sql.encode()).error_field(DiagnosticField.STATEMENT_POSITION)

    assert on_both(pair, position)
    assert ask(pair.ours, "SELECT count(*) FROM orders").rows == [("16",)]


def test_writes_read_times_in_the_zone_that_the_client_connected_with(pair):
    def written(url):
        with psycopg.connect(url, autocommit=True, options="-c TimeZone=Asia/Tokyo") as connection:
            connection.execute(
                "CREATE TABLE times (id INT PRIMARY KEY, tz TIMESTAMPTZ, ts TIMESTAMP)"
            )
            connection.execute("INSERT INTO times VALUES (1, '2024-01-01', '2024-01-01 10:00+05')")
            with connection.cursor().copy("COPY times FROM STDIN") as copy:
                copy.write("2\t2024-01-01 00:00\t2024-01-01 10:00+05\n")
            connection.execute("DELETE FROM times WHERE id NOT IN (SELECT qty FROM orders)")
            connection.execute("SET TIME ZONE 'UTC'; RESET timezone")
            rows = ask(connection, "SELECT * FROM times ORDER BY id").rows
            connection.execute("DROP TABLE times")
            return rows

    assert written(os.environ["KEELSTORE_PG_URL"]) == written(os.environ["REFERENCE_URL"]) != []


def test_a_default_of_now_is_the_time_on_the_writers_clock(pair):
    pair.ours.execute(
        """CREATE TABLE clocks (id INT PRIMARY KEY, n INT, at TIMESTAMPTZ DEFAULT now(),
        clock TIMESTAMP DEFAULT now(), day DATE DEFAULT current_date) WITH (upsert = 'partial')"""
    )
    # At any hour, one of the first two has another date than Greenwich.
    zones = ["Pacific/Kiritimati", "Pacific/Pago_Pago", "Asia/Kolkata"]
    for id, zone in enumerate(zones):
        pair.ours.execute(f"SET TIME ZONE '{zone}'")
        pair.ours.execute(f"INSERT INTO clocks (id) VALUES ({id})")
        with pair.ours.cursor().copy("COPY clocks (id) FROM STDIN") as copy:
            copy.write(f"{id + 10}\n")
    with pair.ours.transaction():
        for id, zone in enumerate(zones):
            pair.ours.execute(f"SET TIME ZONE '{zone}'")
            pair.ours.execute(f"INSERT INTO clocks (id) VALUES ({id + 20})")
    pair.run("SET TIME ZONE 'UTC'")
    pair.ours.execute("INSERT INTO clocks (id, n) SELECT id, 1 FROM clocks")
    for id, zone in enumerate(zones):
        local = f"at AT TIME ZONE '{zone}'"
        right = f"clock = {local} AND day = ({local})::DATE AND now() - at BETWEEN '0' AND '1h'"
        answer = ask(pair.ours, f"SELECT {right} FROM clocks WHERE id % 10 = {id}")
        assert answer.rows == [("t",)] * 3, zone
    pair.ours.execute("DROP TABLE clocks")
