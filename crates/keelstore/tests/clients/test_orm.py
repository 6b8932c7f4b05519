"""SQLAlchemy's ORM."""

import enum
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class State(enum.Enum):
    placed = 1
    delivered = 2


class Sale(Base):
    __tablename__ = "sales"
    __table_args__ = ({"schema": "shop", "comment": "What was sold"},)
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(20))
    state: Mapped[State] = mapped_column(default=State.placed)
    paid: Mapped[Decimal]
    at: Mapped[datetime] = mapped_column(sa.DateTime(timezone=True), server_default=sa.func.now())
    attrs: Mapped[dict] = mapped_column(JSONB, default={})


@pytest.fixture(params=["psycopg", "psycopg2"])
def session(db, request):
    db.execute("CREATE SCHEMA shop")
    engine = sa.create_engine(f"postgresql+{request.param}://")
    Base.metadata.create_all(engine)
    at = datetime(2024, 3, 1, 2, tzinfo=UTC)
    with Session(engine) as session:
        session.add_all(
            Sale(name=f"s{n}", paid=n, at=at + timedelta(hours=n), attrs={"n": n})
            for n in range(1, 6)
        )
        session.commit()
        yield session
    Base.metadata.drop_all(engine)
    engine.dispose()
    db.execute("DROP SCHEMA shop")


def test_add_and_then_query(session):
    session.add(sale := Sale(name="new", paid=Decimal("0.125"), state=State.delivered))
    assert session.scalars(sa.select(Sale).where(Sale.state > State.placed)).one() is sale
    assert sale.id == 6 and abs(sale.at - datetime.now(UTC)) < timedelta(hours=1)
    sale.name = "renamed"
    session.delete(session.get(Sale, 1))
    assert session.scalar(sa.select(sa.func.sum(Sale.paid))) == Decimal("14.125")
    session.rollback()
    assert session.scalar(sa.select(sa.func.count()).select_from(Sale)) == 5


def test_json_local_days_and_streaming(session):
    ids = sa.select(Sale.id).order_by(Sale.id)
    assert session.scalars(ids.where(Sale.attrs["n"].as_integer() > 3)).all() == [4, 5]
    assert session.scalars(ids.where(Sale.attrs.contains({"n": 2}))).all() == [2]
    day = sa.cast(sa.func.timezone("America/New_York", Sale.at), sa.Date).label("day")
    days = session.execute(sa.select(day, sa.func.count()).group_by("day").order_by("day"))
    assert days.all() == [(date(2024, 2, 29), 2), (date(2024, 3, 1), 3)]
    assert list(session.scalars(ids.execution_options(yield_per=2))) == [1, 2, 3, 4, 5]


def test_reflection(session):
    table = sa.Table("sales", sa.MetaData(), schema="shop", autoload_with=session.bind)
    assert [column.type.compile(session.bind.dialect) for column in table.columns] == [
        "INTEGER",
        "VARCHAR(20)",
        "state",
        "NUMERIC",
        "TIMESTAMP WITH TIME ZONE",
        "JSONB",
    ]
    assert table.c.state.type.enums == ["placed", "delivered"]
    assert table.c.id.autoincrement is True and table.comment == "What was sold"
