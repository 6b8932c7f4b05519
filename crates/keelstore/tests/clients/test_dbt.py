import json
import os
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path


def test_a_project_builds_twice_and_documents_itself(db, tmp_path):
    project = shutil.copytree(Path(__file__).parent / "dbt", tmp_path / "project")

    def dbt(*args):
        program = os.environ["DBT"]
        done = subprocess.run([program, *args], cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def rows(sql):
        return db.execute(f"{sql} ORDER BY 1, 2").fetchall()

    db.execute(
        """CREATE TABLE sales (
            id INT PRIMARY KEY, region INT, paid DECIMAL(9,2), updated_at TIMESTAMP);
        INSERT INTO sales VALUES
            (1, 1, 10, '2024-01-01'), (2, 1, 20, '2024-01-01'), (3, 2, 30, '2024-01-01')"""
    )
    dbt("build")
    db.execute(
        """UPDATE sales SET paid = 25, updated_at = '2024-02-01' WHERE id = 2;
        INSERT INTO sales VALUES (4, 2, 40, '2024-02-01');
        DELETE FROM sales WHERE id = 1"""
    )
    dbt("build")
    dbt("docs", "generate")

    assert rows("SELECT id, paid FROM analytics.big_sales") == [(2, 25), (3, 30), (4, 40)]
    assert rows("SELECT region, sales, paid FROM analytics.totals") == [
        ("North", 1, Decimal(25)),
        ("South, far", 2, Decimal(70)),
    ]
    assert rows("SELECT * FROM analytics.best_region") == [(2, 70)]
    for model in ("replaced", "merged"):
        assert rows(f"SELECT id, paid FROM analytics.{model}") == [
            (1, 10),
            (2, 25),
            (3, 30),
            (4, 40),
        ]
    later = [(2, 20, False), (2, 25, True), (3, 30, True), (4, 40, True)]
    for snapshot, keeps_deleted in (("by_time", False), ("by_value", True)):
        versions = rows(f"SELECT id, paid, dbt_valid_to IS NULL FROM analytics.{snapshot}")
        assert versions == [(1, 10, keeps_deleted), *later]
    catalog = json.loads((project / "target/catalog.json").read_text())
    sales = catalog["nodes"]["model.shop.sales"]
    assert (len(catalog["nodes"]), len(catalog["sources"])) == (10, 1)
    assert sales["metadata"]["comment"] == "Each sale, with its region's tax"
    assert sales["columns"]["id"] == {
        "name": "id",
        "index": 1,
        "type": "integer",
        "comment": "The sale's number",
    }
    # A view of a rebuilt model becomes a table.
    model = project / "models/big_sales.sql"
    model.write_text("{{ config(materialized='table') }}" + model.read_text())
    dbt("run")
    dbt("run", "--full-refresh", "--select", "live_totals+")
    db.execute("DELETE FROM sales WHERE id = 4")
    if os.environ["PGUSER"] == "postgres":
        db.execute("REFRESH MATERIALIZED VIEW analytics.live_totals")
    else:
        kinds = [("analytics.best_region", "refreshed"), ("analytics.live_totals", "live")]
        assert rows("SELECT name, kind FROM system.materialized_views") == kinds
    assert rows("SELECT * FROM analytics.live_totals") == [(1, 25), (2, 30)]
    assert rows("SELECT id, paid FROM analytics.big_sales") == [(2, 25), (3, 30), (4, 40)]
    assert ("analytics", "big_sales") in rows("SELECT schemaname, tablename FROM pg_tables")
    db.execute("DROP SCHEMA analytics CASCADE")
