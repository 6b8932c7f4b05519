"""Reads the tables of Iceberg sinks with Spark. `spark-test` starts it."""

import datetime as dt
import os
import re
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

from pyspark.sql import SparkSession

UUID = "f0e1d2c3-0000-4000-8000-000000000001"
WIDE = "-1234567890123456789012345678.0123456789"
# Each type, a value as SQL's text, and that value as Spark gives it.
VALUES: list[tuple[str, str, object]] = [
    ("BOOLEAN", "true", True),
    ("SMALLINT", "-32768", -32768),
    ("INT", "2147483647", 2**31 - 1),
    ("BIGINT", "-9223372036854775808", -(2**63)),
    ("REAL", "1.5", 1.5),
    ("DOUBLE PRECISION", "-1e300", -1e300),
    ("DECIMAL(4,2)", "-1.28", Decimal("-1.28")),
    ("DECIMAL(18,3)", "128", Decimal(128)),
    ("DECIMAL(38,10)", WIDE, Decimal(WIDE)),
    ("NUMERIC", "1.500", "1.500"),
    ("TEXT", "é" * 100, "é" * 100),
    ("VARCHAR(3)", "abc", "abc"),
    ("CHAR(3)", "abc", "abc"),
    ("mood", "happy", "happy"),
    ("BYTEA", r"\x00ff", b"\x00\xff"),
    ("UUID", UUID, UUID),
    ("DATE", "1969-12-31", dt.date(1969, 12, 31)),
    ("TIMESTAMP", "2026-03-04 09:00:00.000001", dt.datetime(2026, 3, 4, 9, 0, 0, 1)),
    ("TIMESTAMPTZ", "2026-03-04 10:00+01", dt.datetime(2026, 3, 4, 9)),
    ("TIME", "24:00", "24:00:00"),
    ("INTERVAL", "1 month 2 days", "1 mon 2 days"),
    ("JSON", '{"a":  1}', '{"a":  1}'),
    ("JSONB", '{"a":  1}', '{"a": 1}'),
    ("SMALLINT[]", "{1,NULL}", [1, None]),
    ("TEXT[]", '{a,""}', ["a", ""]),
    ("UUID[]", f"{{{UUID}}}", [UUID]),
]


def check(spark: SparkSession, client: list[str], files: Path, version: int) -> None:
    table = f"format{version}"
    values = {f"c{nth}": value for nth, (_, _, value) in enumerate(VALUES)}
    rows = {n: {"id": n, "n": n} | values for n in range(1, 1001)}
    rows[0] = dict.fromkeys(rows[1]) | {"id": 0}

    def expect_after(*statements: str) -> None:
        for statement in (*statements, "FLUSH SINK $t"):
            command = [*client, "-c", statement.replace("$t", table)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        found = spark.read.format("iceberg").load(str(files / table)).collect()
        for row, key in zip(sorted(found, key=lambda row: row["id"]), sorted(rows), strict=True):
            assert row.asDict() == rows[key], f"{statements}: Spark has {row}, not {rows[key]}"

    columns = ", ".join(f"c{nth} {type_}" for nth, (type_, _, _) in enumerate(VALUES))
    literals = ", ".join(f"'{text}'::{type_}" for type_, text, _ in VALUES)
    expect_after(
        f"CREATE TABLE $t (id INT PRIMARY KEY, n INT, {columns})",
        f"INSERT INTO $t SELECT i, i, {literals} FROM generate_series(1, 1000) i",
        "INSERT INTO $t (id) VALUES (0)",
        f"CREATE SINK $t FROM $t INTO ICEBERG WITH (url = '$t', format_version = {version})",
    )
    # The second time, the files have deletes already.
    for key in (10, 20):
        rows[key]["n"] = -1
        del rows[key + 1]
        expect_after(
            f"UPDATE $t SET n = -1 WHERE id = {key}", f"DELETE FROM $t WHERE id = {key + 1}"
        )
    for row in rows.values():
        row |= {"renamed": row.pop("n"), "c0": None}
    expect_after("ALTER TABLE $t RENAME n TO renamed, DROP c0, ADD c0 TEXT")
    for row in rows.values():
        row |= {"c2": row["c2"] and str(row["c2"]), "added": 7}
    expect_after("ALTER TABLE $t ALTER c2 TYPE TEXT, ADD added INT DEFAULT 7")
    keys = f"CREATE TABLE keys{version} AS SELECT md5(i::TEXT)::UUID id FROM range(1000) r(i)"
    expect_after(
        keys,
        f"CREATE SINK keys FROM keys{version} INTO ICEBERG WITH (url = 'keys{version}')",
        "FLUSH SINK keys",
        "DROP SINK keys",
    )
    by_key = spark.read.format("iceberg").load(str(files / f"keys{version}"))
    for row in by_key.head(4):
        assert by_key.where(f"id = '{row.id}'").count() == 1, f"Spark does not find {row.id}"
    print(f"Spark reads the expected rows in format {version}")


def main(binary: str, jars: str, folder: Path) -> None:
    files = folder / "files"
    files.mkdir()
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.extraClassPath": f"{jars}/*",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.sql.catalog.default_iceberg": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.default_iceberg.type": "hadoop",
        "spark.sql.catalog.default_iceberg.warehouse": str(files),
        "spark.sql.catalog.default_iceberg.cache-enabled": "false",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    ports = [f"--{name}=127.0.0.1:0" for name in ("http", "pg", "flight")]
    serve = [binary, "serve", f"--data={folder}/data", f"--files={files}", *ports]
    with subprocess.Popen(serve, env={}, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            matches = (re.search(r"listening on (http://[\d.:]+)", line) for line in server.stderr)
            url = next(match[1] for match in matches if match)
            client = [binary, "sql", "--url", url]
            subprocess.run([*client, "-c", "CREATE TYPE mood AS ENUM ('happy')"], check=True)
            with (
                SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark
            ):
                for version in (2, 3):
                    check(spark, client, files, version)
        finally:
            server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], sys.argv[2], Path(temporary))
