"""Making tables, and steering what feeds them and what runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from broker import Broker
from driver import MARKUP, Console, Server
from playwright.sync_api import expect

DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def test_a_table_from_a_file(console: Console, server: Server) -> None:
    page = console.page
    sql, error = page.locator("#page").get_by_label("SQL"), page.get_by_role("alert")
    console.expected_failures = ["400"]
    console.open(server, "#/new")
    for name, text, message in [
        ("a.parquet", "PAR1\0", "keelstore load --create"),
        ("a.csv", "a,b\n", "no records"),
        ("a.csv", "title\n1,2", "must be the header"),
        ("a.ndjson", '{"a":1}\n[', "Line 2"),
    ]:
        page.evaluate(DROP, [name, text])
        expect(error).to_contain_text(message)

    lines = ['ID;Unit Price;zip;"a""); --"', f'1;9.5;007;"{MARKUP}"', '2;0.125;;"x;\ny"']
    page.evaluate(DROP, ["Price list.csv", "\r\n".join(lines)])
    expect(page.get_by_label("Table", exact=True)).to_have_value("price_list")
    expect(page.locator(".preview td").nth(3)).to_have_text(MARKUP)
    page.keyboard.press("End")
    page.keyboard.type('/"1?')
    page.get_by_label("id is in the key").check()
    page.get_by_label("Type of unit_price").select_option("BIGINT")
    console.button("Create").click()
    expect(error).to_contain_text("9.5")
    page.get_by_label("Type of unit_price").select_option("DECIMAL(18,3)")
    console.look("new-file")
    shown = sql.inner_text()
    assert 'PRIMARY KEY ("id")' in shown
    console.button("Create").dblclick()
    expect(page.get_by_role("heading", level=1)).to_have_text('price_list/"1?')
    assert console.statements.count(shown.split(";\n")[0]) == 1
    assert server.sql('SELECT * FROM "price_list/""1?" ORDER BY id') == [
        [1, "9.500", "007", MARKUP],
        [2, "0.125", None, "x;\ny"],
    ]

    console.go("New table")
    text = b'{"n":9007199254740993,"at":"2026-03-04 10:00"}\n{"n":2,"tags":[1],"ok":true}'
    file = {"name": "events.ndjson", "mimeType": "text/plain", "buffer": text}
    page.get_by_label("CSV, JSON").set_input_files(file)
    console.button("Create").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("events")
    assert server.sql("SELECT * FROM events ORDER BY n") == [
        [2, None, [1], True],
        [9007199254740993, "2026-03-04T10:00:00Z", None, None],
    ]


def test_a_table_from_a_topic_and_its_source(
    console: Console, server: Server, broker: Broker
) -> None:
    page = console.page
    broker.produce("sales", 0, json.dumps({"id": 1, "price": 1.5, "note": MARKUP}))
    console.open(server, "#/new/topic")
    page.get_by_label("Brokers").press_sequentially(broker.address)
    page.get_by_label("Topic").press_sequentially("sales\n")
    expect(page.locator(".preview td")).to_have_text(["1", "1.5", MARKUP])
    assert server.sql("SELECT name FROM system.tables WHERE name LIKE 'console%'") == []
    page.get_by_label("id is in the key").check()
    expect(page.locator("#page pre")).to_contain_text('CREATE SOURCE "sales_in" INTO "sales"')
    console.look("new-topic")
    console.button("Create").click()

    row = console.row("sales_in")
    expect(row).to_be_visible()
    console.wait_until(lambda: server.sql("SELECT count(*) FROM sales") == [[1]])
    row.get_by_role("button", name="Pause").dblclick()
    expect(row.locator(".badge")).to_have_text("paused")
    broker.produce("sales", 1, "junk", '{"id": 2, "price": 0.125}')
    broker.produce("sales", 0, '{"id": 1, "price": 1.5}')
    expect(row.locator(".tag")).to_have_text(["1: 2", "0: 1"])
    expect(row.locator("[data-title=Lag]")).to_have_text("3")
    console.expect_state_and_lag_in_small_windows(row)
    row.get_by_role("button", name="Resume").click()
    row.get_by_role("button", name="Skip").click()
    expect(page.get_by_role("dialog")).to_contain_text("SET (on_error = 'skip')")
    console.look("skip")
    console.button("Skip them").click()
    prices = "SELECT price::text FROM sales ORDER BY id"
    console.wait_until(lambda: server.sql(prices) == [["1.500"], ["0.125"]])
    with broker.frozen():
        expect(row.locator(".badge")).to_have_text("no answer")
    server.sql("DROP TABLE sales CASCADE")


def test_a_running_statement_shows_its_plan_and_is_cancelled(
    console: Console, server: Server
) -> None:
    page = console.page
    sql = f"""SELECT max(a.value + b.value), '{MARKUP}'
        FROM generate_series(1, 10) a, generate_series(1, 1000000000000) b"""
    console.open(server, "#/running")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.sql, sql)
        try:
            row = console.row(MARKUP)
            row.get_by_role("button", name="Plan").click()
            expect(page.locator("#page tbody")).to_have_count(1)
            join = page.locator(".plan li", has=page.locator("> .operator", has_text="CrossJoin"))
            expect(join.locator("> ul > li")).to_have_count(2)
            console.look("plan")
            page.keyboard.press("Escape")
            row.get_by_role("button", name="Cancel").click()
            page.keyboard.press("Escape")
            console.look("running")
            assert not any(it.startswith("CANCEL") for it in console.statements)
            row.get_by_role("button", name="Cancel").click()
            console.button("Cancel it").click()
            with pytest.raises(AssertionError, match="cancelled"):
                answer.result(30)
        finally:
            for [id] in server.sql("SELECT id FROM system.queries WHERE sql LIKE 'SELECT max%'"):
                server.sql(f"CANCEL QUERY '{id}'")
