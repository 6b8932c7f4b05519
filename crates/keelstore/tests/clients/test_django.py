import io
import os
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models, transaction
from django.db.models import Count, F, Sum
from django.db.models.functions import TruncDate

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DATABASES={"default": DATABASE}, USE_TZ=True, TIME_ZONE="America/New_York")
django.setup()


class Sale(models.Model):
    id = models.BigAutoField(primary_key=True)
    name = models.CharField(max_length=20)
    paid = models.DecimalField(max_digits=9, decimal_places=2)
    at = models.DateTimeField()
    took = models.DurationField(null=True)
    attrs = models.JSONField(default=dict)

    class Meta:
        app_label = "shop"


@pytest.fixture
def sales(db):
    with connection.schema_editor() as editor:
        editor.create_model(Sale)
    at = datetime(2024, 3, 1, 2, tzinfo=UTC)
    made = Sale.objects.bulk_create(
        Sale(name=f"s{n}", paid=n, at=at + timedelta(hours=n), attrs={"n": n, "tags": [f"t{n}"]})
        for n in range(1, 6)
    )
    assert [sale.id for sale in made] == [1, 2, 3, 4, 5]
    yield Sale.objects.order_by("id")
    connection.close()


def ids(found):
    return list(found.values_list("id", flat=True))


def test_json_fields(sales):
    assert sales.get(id=2).attrs == {"n": 2, "tags": ["t2"]}
    assert ids(sales.filter(attrs__n__gte=4)) == [4, 5]
    assert ids(sales.filter(attrs__tags__0="t3")) == [3]
    assert ids(sales.filter(attrs__contains={"tags": ["t1"]}, attrs__has_key="n")) == [1]
    assert list(sales.order_by("-attrs__n").values_list("attrs__n", flat=True)[:2]) == [5, 4]


def test_local_days(sales):
    days = sales.values(day=TruncDate("at")).annotate(n=Count("id"), sum=Sum("paid"))
    assert list(days.order_by("day").values_list("day", "n", "sum")) == [
        (date(2024, 2, 29), 2, Decimal(3)),
        (date(2024, 3, 1), 3, Decimal(12)),
    ]
    assert ids(sales.filter(at__date=date(2024, 2, 29), at__hour=23)) == [2]


def test_streaming(sales):
    assert [sale.id for sale in sales.iterator(chunk_size=2)] == [1, 2, 3, 4, 5]
    with transaction.atomic():
        assert [sale.name for sale in sales.filter(id__gt=3).iterator()] == ["s4", "s5"]


def test_a_transaction_adds_and_then_queries(sales):
    with transaction.atomic():
        sale = Sale.objects.create(name="new", paid=9, at=datetime.now(UTC), took=timedelta(2))
        assert sales.filter(name__istartswith="NE").get().took == timedelta(2)
        sale.name = "renamed"
        sale.save()
        assert sales.filter(id__lte=2).update(paid=F("paid") * 2) == 2
        assert sales.filter(id=3).delete()[0] == 1
        assert not sales.get_or_create(name="renamed")[1]
    assert list(sales.values_list("id", "paid")) == [(1, 2), (2, 4), (4, 4), (5, 5), (6, 9)]


def test_inspectdb(sales):
    call_command("inspectdb", "shop_sale", stdout=(output := io.StringIO()))
    assert [line.strip() for line in output.getvalue().splitlines() if "models." in line] == [
        "class ShopSale(models.Model):",
        "id = models.BigAutoField(primary_key=True)",
        "name = models.CharField(max_length=20)",
        "paid = models.DecimalField(max_digits=9, decimal_places=2)",
        "at = models.DateTimeField()",
        "took = models.DurationField(blank=True, null=True)",
        "attrs = models.JSONField()",
    ]
