"""The editor, the grid, the chart and live refresh."""

from urllib.parse import quote

from driver import MARKUP, Console, Server
from playwright.sync_api import expect

# Headless Chromium has no hidden tabs. A request from one is an error, which fails the test.
SET_HIDDEN = """(value) => {
    window.realFetch ??= fetch;
    window.fetch = value ? () => console.error("a request from a hidden tab") : realFetch;
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_the_demo_opens_onto_a_live_chart(console: Console, demo: Server) -> None:
    console.open(demo)
    expect(console.button("Live")).to_have_attribute("aria-pressed", "true")
    first = console.chart()
    assert "placed" in first["series"]
    console.wait_until(lambda: console.chart() != first)
    console.look("demo")


def test_values_show_exactly_and_markup_stays_text(console: Console, server: Server) -> None:
    page = console.page
    console.open(server)
    console.look("empty")
    console.run("""SELECT 9007199254740993 AS big, -9223372036854775807 AS least, 1.50 AS price,
        [9007199254740993] AS list, '{"n":[9007199254740993,"],"]}'::json AS json,
        NULL::text AS nothing, 'a "b" \\ ], é😀' AS words""")
    big = "9007199254740993"
    numbers = [big, "-9223372036854775807", "1.50", f"[{big}]", f'{{"n":[{big},"],"]}}']
    expect(console.cells).to_have_text([*numbers, "NULL", 'a "b" \\ ], é😀'])
    console.look("grid")

    server.sql(f'CREATE TABLE marked ("{MARKUP}" TEXT, n INT)')
    server.sql(f"INSERT INTO marked VALUES ('{MARKUP}', 2), ('plain', 3)")
    console.run(f'SELECT "{MARKUP}", n FROM marked ORDER BY n')
    expect(console.cells).to_have_text([MARKUP, "2", "plain", "3"])
    expect(page.locator("#grid thead")).to_contain_text(MARKUP)
    console.cells.first.dblclick()
    expect(page.locator("#value-text")).to_have_value(MARKUP)
    console.look("value")
    page.keyboard.press("Escape")
    console.button("Chart").click()
    assert console.chart()["labels"] == [MARKUP, "plain"]
    assert console.chart()["series"] == {"n": [2, 3]}
    console.look("bars")

    console.expected_failures = ["400"]
    console.run(f"SELECT '{MARKUP}'::int")
    expect(console.error).to_contain_text(MARKUP[:20])
    console.look("error")
    console.button("History").click()
    expect(page.locator("#history code").first).to_have_text(f"SELECT '{MARKUP}'::int")
    console.look("history")


def test_a_chart_follows_the_choices(console: Console, server: Server) -> None:
    console.open(server)
    console.button("Chart").click()
    console.run("""SELECT to_timestamp(value * 3600) AS hour, value AS n, value % 5 AS rest
        FROM generate_series(1, 60)""")
    assert list(console.chart()["series"]) == ["n", "rest"]
    console.look("lines")
    console.page.locator("[name=y]").select_option(label="n")
    console.page.locator("[name=split]").select_option(label="n")
    assert len(console.chart()["series"]) == 8
    expect(console.page.locator("#chart-note")).to_have_text("Only the first 8 series are drawn.")

    console.run("""SELECT make_date(2026, value::int, 1) AS month, value AS n
        FROM generate_series(1, 12)""")
    console.page.locator("[name=kind]").select_option(label="bars")
    assert console.chart()["ticks"][:2] == ["2026-01-01", "2026-03-01"]
    console.look("months")
    for nothing_to_draw in ["SELECT now(), 1 WHERE false", "SELECT 'a'", "SELECT 1, 'NaN'::real"]:
        console.run(nothing_to_draw)
        expect(console.page.locator("#grid")).to_be_visible()
        console.button("Chart").click()
        assert console.chart()["series"] == {}


def test_a_script_runs_by_cursor_or_by_selection(console: Console, server: Server) -> None:
    console.open(server)
    console.write("SELECT ';' /* ; /* ; */ ; */, $x$;$x$, E'\\';' AS \";\"; -- ;\nSELECT 2;")
    console.editor.press("ControlOrMeta+Enter")
    expect(console.cells).to_have_text(["2"])
    console.editor.press("ArrowUp")
    console.editor.press("End")
    console.editor.press("ControlOrMeta+Enter")
    expect(console.cells).to_have_text([";", ";", "';"])

    console.expected_failures = ["400"]
    console.run("CREATE TABLE steps (n INT); SELECT 1 / 0; INSERT INTO steps VALUES (1)")
    expect(console.error).to_contain_text("Statement 2 of 3")
    assert server.sql("SELECT count(*) FROM steps") == [[0]]


def test_a_huge_result_is_cut_and_a_long_query_stops(console: Console, server: Server) -> None:
    page = console.page
    console.open(server)
    console.run("SELECT value FROM generate_series(1, 1000000000000)")
    expect(page.locator("#cut")).to_contain_text("10,000 rows")
    console.look("cut")
    page.locator("#grid").press("ControlOrMeta+End")
    expect(page.locator("#current-cell")).to_have_text("10000")
    console.run("SELECT repeat('x', 1000000) FROM generate_series(1, 20)")
    expect(page.locator("#cut")).to_contain_text("after 8 rows")

    running = "SELECT count(*) FROM system.queries WHERE sql LIKE 'SELECT max(value)%'"
    console.write("SELECT max(value) FROM generate_series(1, 1000000000000)")
    console.button("Run").click()
    console.wait_until(lambda: server.sql(running) == [[1]])
    console.button("Stop").click()
    expect(console.error).to_have_text("Stopped.")
    console.wait_until(lambda: server.sql(running) == [[0]])


def test_live_refresh_repeats_only_a_query_in_sight(console: Console, server: Server) -> None:
    page = console.page
    count, insert = "SELECT count(*) FROM ticks", "INSERT INTO ticks VALUES (1)"
    server.sql("CREATE TABLE ticks (n INT)")
    page.clock.install()
    console.open(server)
    console.run(count)
    console.button("Live").click()
    console.write(insert)
    server.sql(insert)
    expect(console.cells).to_have_text(["1"])

    page.evaluate(SET_HIDDEN, True)
    page.clock.run_for(10_000)
    server.sql(insert)
    page.evaluate(SET_HIDDEN, False)
    expect(console.cells).to_have_text(["2"])

    console.run(f"/* SELECT */ {insert}")
    expect(console.button("Live")).to_be_disabled()
    page.clock.run_for(10_000)
    assert server.sql(count) == [[3]]


def test_links_and_history_run_nothing_and_keep_no_password(
    console: Console, server: Server
) -> None:
    page = console.page
    insert = "INSERT INTO once VALUES (1)"
    server.sql("CREATE TABLE once (n INT)")
    console.open(server, f"#/query/{quote(insert)}")
    expect(console.editor).to_contain_text(insert)
    assert insert not in console.statements
    console.run(insert)
    page.reload()
    expect(console.editor).to_contain_text(insert)
    console.run(
        "SELECT 1 AS password, 'password=open-sesame'; SELECT 'http://ana:open-sesame@localhost'"
    )
    assert "open-sesame" not in console.stored()
    console.button("History").click()
    expect(page.locator("#history code")).to_have_text([insert])
    page.keyboard.press("Enter")
    expect(console.editor).to_contain_text(insert)
    assert console.statements.count(insert) == 1
