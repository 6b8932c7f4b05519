"""Typing in the editor, running what was typed, and what the browser keeps of it."""

import csv
from urllib.parse import quote

from driver import Console, Server
from playwright.sync_api import expect

ENDLESS = "SELECT min(value) FROM generate_series(1, 1000000000000)"


def test_enter_starts_a_line_unless_a_completion_was_chosen(console: Console, demo: Server) -> None:
    page, keys = console.page, console.page.keyboard
    with page.expect_request_finished(lambda it: it.url.endswith("/v1/sql")):
        console.open(demo, "#/query/SELECT")
    console.type("SELECT id FROM orders")
    console.wait_for_completions()
    keys.type("\nLIMIT 5")
    assert console.script() == "SELECT id FROM orders\nLIMIT 5"
    console.type("SEL")
    keys.press("Backspace")
    console.wait_for_completions()
    keys.press("ArrowDown")
    chosen = page.locator(".cm-tooltip [aria-selected] .cm-completionLabel").inner_text()
    keys.press("Enter")
    assert console.script() == chosen


def test_a_double_click_or_a_held_key_writes_once(console: Console, server: Server) -> None:
    keys = console.page.keyboard
    insert = "INSERT INTO pressed VALUES (1)"
    server.sql("CREATE TABLE pressed (n INT)")
    console.open(server)
    console.type(insert)

    def expect_writes(count: int) -> None:
        console.wait_until(lambda: server.sql("SELECT count(*) FROM pressed") == [[count]])
        expect(console.summary).to_contain_text("Done")

    console.button("Run").hover()
    for clicks in [1, 2]:
        console.page.mouse.down(click_count=clicks)
        console.page.mouse.up(click_count=clicks)
        expect_writes(1)
    for count, held in [(2, ["Enter"]), (3, ["Control", "Enter"])]:
        for key in [*held, "Enter"]:
            keys.down(key)
            if key == "Enter":
                expect_writes(count)
        for key in held:
            keys.up(key)
    assert console.statements.count(insert) == 3

    # The focus is still on Run.
    console.write(ENDLESS)
    console.button("Run").dblclick()
    expect(console.button("Stop")).to_be_focused()
    keys.press("Escape")
    expect(console.error).to_have_text("Stopped.")


def test_the_keys_work_after_a_click_on_run(console: Console, server: Server) -> None:
    keys = console.page.keyboard
    console.open(server)
    console.type("SELECT 'first';\nSELECT 'second'")
    console.button("Run").click()
    expect(console.cells).to_have_text(["second"])
    keys.press("Escape")
    expect(console.page.locator("#grid")).to_be_focused()
    keys.press("ControlOrMeta+Enter")
    console.wait_until(lambda: console.statements.count("SELECT 'second'") == 2)


def test_the_words_of_grants_are_completed(console: Console, server: Server) -> None:
    with console.page.expect_request_finished(lambda it: it.url.endswith("/v1/sql")):
        console.open(server)
    for word in ["GRANT", "REVOKE", "POLICY"]:
        console.type(word[:4].lower())
        expect(console.page.get_by_role("option", name=word, exact=True)).to_be_visible()


def test_a_line_runs_whole_and_errors_name_the_editors_line(
    console: Console, server: Server
) -> None:
    page, keys = console.page, console.page.keyboard
    console.open(server)
    console.type("SELECT 1;\nSELECT 2; SELECT 3")
    console.button("Run").click()
    expect(console.summary).to_contain_text("(only line 2)")
    assert [it for it in console.statements if len(it) == 8] == ["SELECT 2", "SELECT 3"]

    console.expected_failures = ["400"]
    console.type("SELECT 1;\n\nSELECT 2,\n'😀' frm oops")
    keys.press("Control+Shift+Enter")
    expect(console.error).to_contain_text("Statement 2 of 2: Line 4, column 9: syntax error")
    expect(console.error).not_to_contain_text("Line: 2")
    expect(page.locator(".cm-line.failed .fault")).to_have_text("oops")
    console.look("marked-error")
    console.type("SELECT 1; SELECT nope")
    expect(page.locator(".cm-line.failed")).to_have_count(0)
    console.button("Run all").click()
    expect(console.error).to_contain_text("Line 1, column 18")


def test_a_reload_loses_only_the_secrets(console: Console, server: Server) -> None:
    kept = [
        "-- reset a password\nSELECT password, 'password' FROM people WHERE name = 'ana'",
        "GRANT SELECT (password) ON people TO team;\nSELECT 'postgres://ana@db/shop'",
    ]
    secrets = [
        "ALTER USER ana PASSWORD/**/'sesame'",
        "CREATE USER ana PASSWORD sesame",
        "CREATE ROLE team WITH LOGIN PASSWORD 'sesame'",
        "ALTER ROLE team PASSWORD sesame",
        "ALTER SOURCE s SET (\"kafka.sasl.oauthbearer.client.secret\" = 'sesame')",
        "ALTER SINK s SET (catalog_token = $$sesame$$)",
        "ALTER MIRROR m SET (url = 'postgres://ana:a/sesame@db/shop')",
        "INSERT INTO people (name, password) VALUES ('ana', 'sesame')",
        "-- CREATE USER bo PASSWORD 'sesame'\nSELECT 2",
    ]
    console.open(server)
    console.write(";\n".join([kept[0], *secrets, kept[1], ""]))
    console.page.keyboard.type("CREATE USER cy PASSWORD 'sesame")
    assert "sesame" not in console.stored()
    console.page.reload()
    expect(console.editor).to_contain_text("Left out")
    assert all(it in console.script() for it in [*kept, "SELECT 2"])


def test_a_link_keeps_slashes_and_comments(console: Console, server: Server) -> None:
    console.open(server)
    console.type("SELECT 'mine'")
    for link, cell in [
        ("SELECT 6/2 AS n", "3"),
        ("SELECT 'a?%' AS s", "a?%"),
        (quote("SELECT 4 -- four"), "4"),
        (quote("SELECT 5; -- five"), "5"),
    ]:
        console.page.goto(f"{server.url}/#/query/{link}")
        expect(console.page).to_have_url(f"{server.url}/#/query")
        console.page.keyboard.press("Control+Enter")
        expect(console.cells).to_have_text([cell])
    assert console.script().startswith("SELECT 5; -- five\n\nSELECT 4; -- four\n\n")


def test_a_download_has_every_row_and_no_formula(console: Console, server: Server) -> None:
    def download() -> list[list[str]]:
        with console.page.expect_download() as saved:
            console.button("Download").click()
        with open(saved.value.path(), encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    console.open(server)
    console.run("""SELECT '=1+1' AS "@a", ' -x' AS b, -9007199254740993 AS c, NULL AS d,
        E'é,"\\n' AS e""")
    assert download() == [
        ["'@a", "b", "c", "d", "e"],
        ["'=1+1", "' -x", "-9007199254740993", "", 'é,"\n'],
    ]
    console.run("SELECT value, repeat('é', 20) FROM generate_series(1, 25000) ORDER BY 1")
    assert download()[1:] == [[str(n), "é" * 20] for n in range(1, 25001)]
