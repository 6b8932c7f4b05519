"""The page of past statements."""

import re
from contextlib import suppress

from driver import MARKUP, Console, Server
from playwright.sync_api import expect


def test_filters_order_and_pages(console: Console, server: Server) -> None:
    page = console.page
    texts = page.locator("td.statement pre")
    field = page.get_by_role("searchbox", name="Filter")
    server.sql("SELECT max(value) AS logged_slow FROM generate_series(1, 30000000)")
    with suppress(AssertionError):
        server.sql(f'SELECT logged_bad FROM "{MARKUP}\'%"')
    for n in range(60):
        server.sql(f"SELECT 'hidden' AS logged_{n}")
    quick = [f"SELECT ? AS logged_{n}" for n in reversed(range(60))]

    console.open(server)
    console.go("Statements")
    page.get_by_role("link", name="Past").click()
    # The list is drawn again in the middle of the word, which must lose neither focus nor keys.
    field.press_sequentially("LOG")
    expect(page).to_have_url(re.compile("text=LOG&"))
    page.keyboard.type("GED_")
    next_link = page.get_by_role("link", name="Next")
    expect(next_link).to_have_attribute("href", re.compile("text=LOGGED_&"))
    expect(texts).to_have_text(quick[:50])
    console.look("past")
    server.sql("SELECT 1 AS logged_later")
    next_link.click()
    expect(texts).to_have_text([*quick[50:], re.compile("logged_bad"), re.compile("logged_slow")])
    expect(field).to_have_value("LOGGED_")
    expect(next_link).to_have_count(0)

    page.get_by_label("Order").select_option(label="Slowest first")
    expect(texts.first).to_contain_text("logged_slow")
    expect(page.get_by_role("link", name="Previous")).to_have_count(0)
    page.get_by_label("Only failed").check()
    expect(texts).to_have_text([re.compile(re.escape(MARKUP))])
    expect(page.locator("#page tbody .error")).to_contain_text("42P01")
    console.look("past-failed")
    page.reload()
    expect(page.get_by_label("Only failed")).to_be_checked()
    expect(page.get_by_label("Order")).to_have_value("slowest")

    # Neither a quote nor a wildcard means anything in the filter.
    field.fill("logged%bad")
    expect(page.get_by_text("no such statements")).to_be_visible()
    field.fill(">'%")
    expect(texts).to_have_count(1)
    assert not any("logged" in it.lower() for it in console.statements)

    # Seen from two hours later, the statement is in the last day but not in the last hour.
    [[later]] = server.sql("SELECT now() + INTERVAL '2 hours'")
    for span, count in [("day", 1), ("hour", 0), ("all", 1)]:
        page.goto(f"{server.url}/#/past/?text=logged_slow&span={span}&until={later}")
        expect(page.get_by_label("Time span")).to_have_value(span)
        expect(texts).to_have_count(count)


def test_the_consoles_own_queries_are_left_out(console: Console, server: Server) -> None:
    page = console.page
    console.open(server)
    console.run("SELECT 1 AS typed_here")
    page.goto(f"{server.url}/#/past/?text=keelstore+console")
    expect(console.row("typed_here")).to_contain_text("keelstore console · on local")
    expect(console.row("console background")).to_have_count(0)
    page.get_by_label("With background queries").check()
    expect(console.row("information_schema.columns").first).to_contain_text("console background")


def test_a_plan_asks_for_the_values_that_the_log_lacks(console: Console, server: Server) -> None:
    page = console.page
    dialog = page.get_by_role("dialog", name="Plan")
    server.sql("CREATE TABLE planned (k INT PRIMARY KEY, n INT)")
    server.sql("SELECT sum(n) FROM planned")
    server.sql("SELECT k FROM planned WHERE n > 5 AND n < 9")
    console.open(server, "#/past/?text=planned")
    expect(console.row("CREATE TABLE planned").get_by_role("button")).to_have_count(0)
    console.row("sum(n)").get_by_role("button", name="Plan").click()
    expect(dialog.locator(".operator").last).to_contain_text("planned")
    page.keyboard.press("Escape")

    console.row("n > ?").get_by_role("button", name="Plan").click()
    expect(dialog.get_by_role("status")).to_contain_text("Fill in each ?")
    assert sum(it.startswith("EXPLAIN") for it in console.statements) == 1
    console.expected_failures = ["400"]
    page.keyboard.type("71")
    console.button("Draw").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Fill in each ?")
    page.keyboard.type("93")
    console.button("Draw").click()
    expect(dialog.locator(".plan")).to_contain_text(re.compile("71.*93"))
    expect(dialog.get_by_role("alert")).to_have_count(0)
    console.look("past-plan")
    dialog.get_by_role("textbox").fill("ANALYZE SELECT 1")
    console.button("Draw").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Only a query")
    page.keyboard.press("Escape")

    console.row("n > ?").get_by_role("link", name="Edit").click()
    expect(console.editor).to_have_text("SELECT k FROM planned WHERE n > ? AND n < ?;")
    assert not any(it.startswith("SELECT k") for it in console.statements)
