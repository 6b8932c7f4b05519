"""The pages that show the server's state."""

import json
import os
import re
import signal
import socket
from pathlib import Path
from urllib.request import Request, urlopen

import psycopg
import pytest
from driver import MARKUP, Console, Server
from playwright.sync_api import Route, expect
from proxy import FreezingProxy

# States that pass too quickly in a real cluster.
CLUSTER = {
    "system.nodes": """(VALUES ('n1', 'live', '0.1.0', '10.0.0.1:7490', 3),
        ('n2', 'draining', '0.1.0', '10.0.0.2:7490', 2), ('n3', 'dead', '0.1.0', NULL, 1))
        AS t (name, state, version, address, replicas)""",
    "system.replicas": """(VALUES ('orders', 0, 'n1', 'serving', 9, false, NULL),
        ('orders', 1, 'n1', 'loading', NULL, false, 'the store is away'),
        ('orders', 1, 'n2', 'serving', 9, true, NULL), ('orders', 0, 'n3', 'dead', 7, false, NULL),
        ('visits', 0, 'n1', 'serving', 2, false, NULL),
        ('visits', 1, 'n2', 'serving', 2, false, NULL))
        AS t (table_name, shard, node, state, position, leaving, error)""",
}


def test_a_table_shows_its_rules_size_and_rate(console: Console, demo: Server) -> None:
    page = console.page
    console.open(demo, "#/tables")
    expect(console.row("orders").get_by_role("cell").nth(5)).to_have_text(re.compile("^[1-9]"))
    console.look("tables")
    page.get_by_role("link", name="orders").click()
    expect(console.row("BIGINT")).to_contain_text("KEY")
    expect(console.row("VERSION").first.get_by_role("cell").first).to_have_text("ts")
    expect(console.row("paid")).to_contain_text("SUM")
    expect(console.row("status")).to_contain_text("LAST_NON_NULL")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"Size[\d.]+ [KM]iB"))
    expect(page.locator("#page pre")).to_contain_text("version = 'ts'")
    console.look("table")
    page.get_by_role("link", name="Query it").click()
    expect(console.editor).to_contain_text("SELECT * FROM orders LIMIT 100")


def test_a_rate_is_the_average_over_batches(console: Console, server: Server) -> None:
    page = console.page
    server.sql("CREATE SCHEMA depot")
    server.sql('CREATE TABLE depot."Batched" (n INT)')
    page.clock.install(time=0)
    page.clock.pause_at(1)
    console.open(server, "#/tables")
    cells = console.row("depot.Batched").get_by_role("cell")
    line = cells.locator("path").last
    expect(cells.nth(4)).to_have_text("0")
    drawn = ""
    for second in range(1, 8):
        if second % 3 == 1:
            server.sql('INSERT INTO depot."Batched" SELECT 1 FROM generate_series(1, 300)')
        page.clock.run_for(1000)
        expect(line).not_to_have_attribute("d", drawn)
        drawn = line.get_attribute("d")
        if second > 3:
            expect(cells.nth(5)).to_have_text("100")
    page.get_by_role("link", name="depot.Batched").click()
    page.get_by_role("link", name="Query it").click()
    expect(console.editor).to_contain_text('FROM depot."Batched"')


def test_rejects_come_newest_first_in_pages_and_whole(console: Console, server: Server) -> None:
    page = console.page
    origins = page.locator("td.origin p")
    long = "x" * 3000 + MARKUP
    server.sql("CREATE TABLE picky (n INT)")

    def write(cells: list[str]) -> None:
        body = "\n".join(["n", *cells]).encode()
        url = f"{server.url}/v1/tables/picky/rows?on_error=skip"
        urlopen(Request(url, body, {"Content-Type": "text/csv"})).close()

    write(["bad"] * 249 + [long])
    console.open(server, "#/rejects/picky")
    expect(origins).to_have_text([f"write, record {n}" for n in range(250, 150, -1)])
    console.button("Show all").click()
    expect(page.locator("#value-text")).to_have_value(re.compile(re.escape(long)))
    page.keyboard.press("Escape")
    for newest in [150, 50]:
        page.get_by_role("link", name="Older").click()
        numbers = range(newest, max(newest - 100, 0), -1)
        expect(origins).to_have_text([f"write, record {n}" for n in numbers])
        write(["later"])
    expect(page.get_by_role("link", name="Older")).to_have_count(0)
    page.get_by_role("link", name="Newer").click()
    expect(origins.first).to_have_text("write, record 150")


def test_sources_rejects_and_shards_show_markup_as_text(console: Console, guarded: Server) -> None:
    page = console.page
    folder = Path(os.environ["CONSOLE_FILES"], "marked")
    folder.mkdir()
    records = [{"id": 1, MARKUP: 1, "<b data-injected>": 1}, {"id": 2, MARKUP: MARKUP}]
    (folder / "a.ndjson").write_text("\n".join(map(json.dumps, records)))
    guarded.sql(f'CREATE TABLE "{MARKUP}" (id INT PRIMARY KEY, "{MARKUP}" INT MERGE MAX)')
    for name, on_error in [("skipping", "skip"), ("stopping", "stop")]:
        guarded.sql(f"""CREATE SOURCE {name} INTO "{MARKUP}" FROM FILES
            WITH (url = 'marked/', on_error = '{on_error}', unknown_fields = 'ignore')""")

    console.open(guarded, "#/sources")
    expect(console.row("skipping")).to_contain_text("Unknown fields: <b data-injected> (1)")
    expect(console.row("skipping").get_by_role("cell").nth(5)).to_have_text("0")
    expect(console.row("stopping").locator(".badge")).to_have_text("failed")
    expect(console.row("stopping").locator(".error")).to_contain_text(MARKUP)
    console.look("sources")
    remedy = console.row("stopping").locator(".error").inner_text().split("such records: ")[1]

    console.go("Rejects")
    expect(console.row("a.ndjson").locator(".reason")).to_contain_text("is not a valid INT")
    expect(console.row("a.ndjson").locator("pre")).to_contain_text(MARKUP)
    console.look("rejects")

    console.go("Shards")
    expect(page.locator(".nodes")).to_contain_text("local")
    expect(console.row(MARKUP).get_by_role("img", name="serving")).to_have_text(list("0123"))
    console.look("shards")

    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(console.row(MARKUP)).to_contain_text("MAX")
    console.look("marked-table")
    page.get_by_role("link", name="Its rejects").click()
    expect(console.row("a.ndjson")).to_be_visible()

    console.go("Query")
    console.write(remedy)
    console.button("Run").click()
    expect(console.summary).to_contain_text("Statement 2 of 2: Done")
    console.wait_until(lambda: guarded.sql("SELECT count(*) FROM system.rejects") == [[2]])


def test_a_source_shows_its_outage(console: Console, server: Server) -> None:
    # A port that is bound and does not listen refuses every connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.sql("CREATE TABLE clicks (n INT)")
        server.sql(f"""CREATE SOURCE clicks_in INTO clicks FROM KAFKA
            WITH (brokers = '127.0.0.1:{closed.getsockname()[1]}', topic = 'clicks')""")
        console.open(server, "#/sources")
        expect(console.row("clicks_in").locator(".badge")).to_have_text("retrying")
        expect(console.row("clicks_in").locator(".error")).to_be_visible()
        console.look("outage")
        server.sql("DROP SOURCE clicks_in")


def test_a_replication_shows_its_lag_and_its_failure(
    console: Console, server: Server, guarded: Server, request: pytest.FixtureRequest
) -> None:
    server.sql("CREATE TABLE stock (id INT PRIMARY KEY)")
    server.sql("INSERT INTO stock VALUES (1)")
    proxy = FreezingProxy(server.url)
    request.addfinalizer(proxy.close)
    guarded.sql(f'CREATE REPLICATION "stock\'""copy" INTO stock FROM \'{proxy.url}\'')
    console.open(guarded, "#/replications")
    row = console.row(proxy.url)
    console.pause_and_resume(row)
    expect(row.locator(".badge")).to_have_text("running")
    expect(row.get_by_role("cell").nth(6)).to_have_text(re.compile(r"\d m?s$"))
    proxy.flowing.clear()
    expect(row.locator(".badge")).to_have_text("behind", timeout=20_000)
    console.expect_state_and_lag_in_small_windows(row)
    proxy.flowing.set()
    server.sql("DROP TABLE stock")
    expect(row.locator(".badge")).to_have_text("failed")
    expect(row.locator(".error")).to_contain_text("stock")
    console.look("replications")


def test_a_mirror_shows_its_lag_and_why_a_table_is_left_out(
    console: Console, server: Server
) -> None:
    url = os.environ["CONSOLE_UPSTREAM"]
    with psycopg.connect(url, autocommit=True) as source:
        source.execute("CREATE TABLE kept (id INT PRIMARY KEY, name TEXT)")
        source.execute('CREATE TABLE "<b>keyless</b>" (a INT)')
    console.open(server, "#/mirrors")
    expect(console.page.locator(".empty.card")).to_contain_text("CREATE MIRROR")
    console.go("New table")
    console.page.get_by_role("link", name="PostgreSQL").click()
    console.expected_failures = ["400"]
    console.page.get_by_label("URL").press_sequentially(f"{url}_missing\n")
    expect(console.page.get_by_role("alert")).to_contain_text("shop_missing")
    expect(console.button("Create")).to_have_count(0)
    # The preview must not depend on the name that the form suggests.
    server.sql("CREATE SCHEMA shop")
    server.sql("CREATE TABLE shop.kept (n INT)")
    console.page.get_by_label("URL").fill(url)
    console.page.locator("#page").get_by_label("Password").press_sequentially("it's sesame\n")
    expect(console.row("public.kept").get_by_role("cell")).to_have_text(
        ["public.kept", "id INT, name TEXT", "id"]
    )
    expect(console.row("<b>keyless</b>").locator(".error")).to_contain_text("REPLICA IDENTITY")
    expect(console.page.locator("#page .note")).to_have_text("1 table cannot be followed.")
    assert server.sql("SELECT name FROM system.mirrors") == []
    with psycopg.connect(url) as source:
        assert source.execute("SELECT * FROM pg_replication_slots").fetchall() == []
    expect(console.page.get_by_label("Schema")).to_be_focused()
    console.page.get_by_label("Schema").fill("upstream")
    sql = console.page.locator("#page").get_by_label("SQL", exact=True)
    expect(sql).to_contain_text(f"url = '{url}', password = '…'")
    console.look("new-mirror")
    console.button("Create").click()
    row = console.row(url)
    expect(row.locator(".badge")).to_have_text("running")
    expect(row.get_by_role("cell").nth(5)).to_have_text(re.compile(r"\d m?s$"))
    expect(row.get_by_role("cell").nth(6)).to_have_text(re.compile(r"\d \w*B$"))
    expect(console.row("upstream.kept").locator(".badge")).to_have_text("following")
    left_out = console.row("upstream.<b>keyless</b>").locator(".error")
    expect(left_out).to_contain_text('"<b>keyless</b>" REPLICA IDENTITY FULL')
    console.look("mirrors")
    console.pause_and_resume(row)
    server.sql("DROP MIRROR upstream CASCADE")
    server.sql("DROP SCHEMA shop CASCADE")


def test_a_sink_shows_its_position_and_its_error(console: Console, guarded: Server) -> None:
    console.open(guarded, "#/sinks")
    expect(console.page.locator(".empty.card")).to_contain_text("CREATE SINK")
    guarded.sql("CREATE TABLE sunk AS SELECT 1 AS a")
    guarded.sql("CREATE SINK lake FROM sunk INTO ICEBERG WITH (url = '<b>ice')")
    row = console.row("<b>ice")
    expect(row.locator(".badge")).to_have_text("running")
    expect(row).to_contain_text(".metadata.json")
    console.pause_and_resume(row)
    Path(os.environ["CONSOLE_FILES"], "<b>ice/metadata/v99.metadata.json").write_text("damaged")
    guarded.sql("ALTER SINK lake SET (interval = '1 second')")
    expect(row.locator(".error")).to_contain_text("not JSON")
    console.look("sinks")
    guarded.sql("DROP TABLE sunk CASCADE")


def test_the_shards_of_a_cluster_follow_a_drain_and_a_crash(
    console: Console, cluster: Server
) -> None:
    page = console.page
    cells = console.row("spread").locator("td.node")
    states = page.locator(".nodes .badge")

    def expect_serving(counts: list[int]) -> None:
        """Waits for so many replicas on each node, and compares the map with the server's."""
        for at, count in enumerate(counts):
            expect(cells.nth(at).get_by_role("img", name="serving")).to_have_count(count)
        expect(cells.get_by_role("img")).to_have_count(sum(counts))
        for at in range(len(counts)):
            held = f"SELECT shard FROM system.replicas WHERE node = 'n{at + 1}' ORDER BY shard"
            shards = [str(shard) for [shard] in cluster.sql(held)]
            expect(cells.nth(at).get_by_role("img")).to_have_text(shards)

    cluster.sql("CREATE TABLE spread (k INT PRIMARY KEY) WITH (shards = 3, replicas = 2)")
    cluster.sql("INSERT INTO spread SELECT * FROM generate_series(1, 100)")
    console.open(cluster, "#/shards")
    expect(page.locator("th.node")).to_have_text(["n1", "n2", "n3"])
    expect(states).to_have_text(["live", "live", "live"])
    expect_serving([2, 2, 2])
    console.look("cluster")

    cluster.sql("ALTER NODE n2 DRAIN")
    expect(states).to_have_text(["live", "drained", "live"])
    expect_serving([3, 0, 3])

    # While n2 is drained, no node can take over the replicas of n3, so they stay on the map.
    os.kill(int(os.environ["CONSOLE_N3_PID"]), signal.SIGKILL)
    expect(states).to_have_text(["live", "drained", "dead"])
    expect(cells.nth(2).get_by_role("img", name="dead")).to_have_text(["0", "1", "2"])
    console.look("cluster-crash")
    cluster.sql("ALTER NODE n2 RESUME")
    cluster.sql("REBALANCE")
    expect_serving([3, 3, 0])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_replicas_that_load_or_leave(console: Console, server: Server) -> None:
    def stand_in(route: Route) -> None:
        body = route.request.post_data_json
        for name, rows in CLUSTER.items():
            body["sql"] = body["sql"].replace(name, rows)
        route.continue_(post_data=json.dumps(body))

    console.page.route("**/v1/sql", stand_in)
    console.open(server, "#/shards")
    orders = console.row("orders")
    for node, label in [(1, "1, loading"), (2, "1, leaving"), (3, "0, dead")]:
        expect(orders.get_by_role("cell").nth(node).get_by_label(f"Shard {label}")).to_be_visible()
    expect(orders.locator(".error")).to_have_text("Shard 1 on n1: the store is away")
    console.look("moves")


def test_views_show_their_kinds_and_errors(console: Console, guarded: Server) -> None:
    guarded.sql("CREATE TABLE viewed (id INT PRIMARY KEY, word TEXT)")
    guarded.sql(f"INSERT INTO viewed VALUES (1, '{MARKUP}')")
    guarded.sql("CREATE MATERIALIZED VIEW numbers AS SELECT sum(word::INT) FROM viewed")
    guarded.sql("CREATE MATERIALIZED VIEW first WITH (refresh = '1 hour') AS TABLE viewed LIMIT 1")
    console.open(guarded, "#/views")
    expect(console.row("numbers")).to_contain_text("live, on viewed")
    expect(console.row("numbers").get_by_role("link")).to_have_text("viewed")
    expect(console.row("numbers").locator(".badge")).to_have_text("failed")
    expect(console.row("numbers").locator(".error")).to_contain_text(MARKUP[:10])
    expect(console.row("first")).to_contain_text(re.compile(r"every 1 hour.*ready.*B20.*a LIMIT"))
    console.look("views")
    guarded.sql("CREATE SCHEMA reports")
    guarded.sql("CREATE MATERIALIZED VIEW reports.newest AS TABLE viewed LIMIT 1")
    console.go("Tables")
    console.page.get_by_role("link", name="reports.newest").click()
    expect(console.page.locator("#page pre")).to_contain_text("MATERIALIZED VIEW reports.newest")
    guarded.sql("DROP TABLE viewed CASCADE")
