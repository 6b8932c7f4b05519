from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert


@pytest.fixture
def engine(db):
    db.execute(
        """CREATE TABLE "Order lines" (region TEXT, id BIGINT, paid DECIMAL(12,2) DEFAULT 0,
        at TIMESTAMPTZ, tags TEXT[], PRIMARY KEY (id, region))"""
    )
    db.execute(
        'CREATE VIEW totals AS SELECT region, sum(paid) AS paid FROM "Order lines" GROUP BY 1'
    )
    engine = sa.create_engine("postgresql+psycopg://")
    yield engine
    engine.dispose()


def test_reflection_finds_tables_views_columns_and_keys(engine):
    inspector = sa.inspect(engine)
    assert (inspector.get_table_names(), inspector.get_view_names()) == (
        ["Order lines"],
        ["totals"],
    )
    assert inspector.has_table("totals") and not inspector.has_table("missing")
    assert "public" in inspector.get_schema_names()
    assert "GROUP BY" in inspector.get_view_definition("totals")
    metadata = sa.MetaData()
    metadata.reflect(engine, views=True)
    lines = metadata.tables["Order lines"]
    assert [(c.name, c.type.compile(engine.dialect), c.nullable) for c in lines.columns] == [
        ("region", "TEXT", False),
        ("id", "BIGINT", False),
        ("paid", "NUMERIC(12, 2)", True),
        ("at", "TIMESTAMP WITH TIME ZONE", True),
        ("tags", "TEXT[]", True),
    ]
    assert [c.name for c in lines.primary_key] == ["id", "region"]
    assert lines.c.paid.server_default.arg.text == "0.00"
    assert not lines.indexes and not lines.foreign_keys
    assert metadata.tables["totals"].columns.keys() == ["region", "paid"]


def test_a_reflected_table_takes_upserts_and_pandas_reads_it(engine):
    lines = sa.Table("Order lines", sa.MetaData(), autoload_with=engine)
    new = insert(lines)
    upsert = new.on_conflict_do_update(
        index_elements=["id", "region"], set_={c: new.excluded[c] for c in ["paid", "at", "tags"]}
    )
    at = datetime(2026, 3, 4, tzinfo=UTC)
    row = {"region": "north", "at": at, "tags": ["a"]}
    with engine.begin() as connection:
        connection.execute(upsert, [row | {"id": n % 2, "paid": Decimal(n)} for n in range(4)])
    frame = pd.read_sql_table("Order lines", engine).sort_values("id")
    assert frame.to_dict("records") == [row | {"id": 0, "paid": 2}, row | {"id": 1, "paid": 3}]
    totals = pd.read_sql(
        sa.text("SELECT * FROM totals WHERE paid > :least"), engine, params={"least": 1}
    )
    assert totals.values.tolist() == [["north", 5]]


def test_pandas_makes_a_table_of_a_frame(engine):
    frame = pd.DataFrame(
        {
            "n": [1, 2],
            "x": [0.5, None],
            "text": ["a", "é"],
            "flag": [True, False],
            "at": pd.to_datetime(["2026-03-04 05:06", "1999-12-31 00:00"]),
        }
    )
    for _ in range(2):
        frame.to_sql("frame", engine, index=False, if_exists="replace")
        frame.to_sql("indexed_frame", engine, if_exists="replace")
    back = pd.read_sql("SELECT * FROM frame ORDER BY n", engine)
    pd.testing.assert_frame_equal(back, frame, check_dtype=False)
