"""Writes TPC-H's tables and queries into a folder. Usage: generate.py SCALE FOLDER

It runs in an environment of its own, which has the requirements of this folder.
"""

import json
import sys
import sysconfig
from pathlib import Path

import duckdb

scale, folder = float(sys.argv[1]), Path(sys.argv[2])
[extension] = Path(sysconfig.get_path("purelib")).glob(
    "duckdb_extension_tpch/**/*.duckdb_extension"
)
with duckdb.connect() as connection:
    connection.execute("SET enable_progress_bar = false")
    connection.load_extension(str(extension))
    connection.execute(f"CALL dbgen(sf = {scale})")
    for (table,) in connection.execute("SHOW TABLES").fetchall():
        connection.table(table).write_parquet(str(folder / f"{table}.parquet"))
    queries = connection.execute("SELECT query FROM tpch_queries() ORDER BY query_nr").fetchall()
    (folder / "queries.json").write_text(json.dumps([query for (query,) in queries]))
