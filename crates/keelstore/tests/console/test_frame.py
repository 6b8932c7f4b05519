"""What all pages share: the login, the themes, the keys and the server's absence."""

from driver import Console, Server
from playwright.sync_api import expect


def test_login(console: Console, guarded: Server) -> None:
    page = console.page
    password = "pässwörd:😀"
    guarded.sql(f"CREATE USER ana PASSWORD '{password}' ROLE reader")
    console.expected_failures = ["401", "403"]
    console.origin = guarded.url
    page.goto(guarded.url)
    console.log_in("ana", "wrong")
    expect(page.get_by_role("alert")).to_have_text("The user or the password is wrong.")
    console.look("login")

    console.log_in("ana", password)
    console.run("SELECT current_user")
    expect(console.cells).to_have_text(["ana"])
    assert password not in console.stored()
    console.run("CREATE TABLE forbidden (n INT)")
    expect(console.error).to_contain_text("permission denied")
    guarded.sql("CREATE TABLE readable (n INT)")
    page.goto(f"{guarded.url}/#/tables/readable")
    expect(page.get_by_role("link", name="Query it")).to_be_visible()
    expect(page.get_by_role("link", name="rejects")).to_have_count(0)
    expect(page.get_by_role("link", name="New table")).to_have_count(0)
    guarded.sql("CREATE SOURCE watched INTO readable FROM FILES WITH (url = 'no/', paused = true)")
    console.go("Sources")
    expect(console.row("watched")).to_be_visible()
    expect(console.row("watched").get_by_role("button")).to_have_count(0)
    page.goto(f"{guarded.url}/#/rejects")
    expect(page.get_by_text("Only an admin may see rejects.")).to_be_visible()

    console.button("Log out").click()
    expect(page.get_by_label("Password")).to_be_visible()
    expect(console.cells).to_have_count(0)

    console.log_in("ana", password)
    expect(page.get_by_text("Only an admin may see rejects.")).to_be_visible()
    guarded.sql("DROP USER ana")
    console.go("Tables")
    expect(page.get_by_role("alert")).to_contain_text("no longer accepts")
    console.button("Log in again").click()
    expect(page.get_by_label("Password")).to_be_visible()


def test_the_theme_follows_the_system_until_one_is_chosen(console: Console, server: Server) -> None:
    page = console.page
    light, dark = "rgb(246, 247, 248)", "rgb(17, 21, 24)"
    console.open(server)
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    console.button("Light theme").click()
    page.reload()
    expect(console.button("Dark theme")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_the_keyboard_is_enough(console: Console, server: Server) -> None:
    page, keys = console.page, console.page.keyboard
    server.sql("CREATE TABLE harbours (berths INT, town TEXT)")
    server.sql("INSERT INTO harbours VALUES (7, 'Bergen')")
    # The names to complete are the first thing that the console asks for.
    with page.expect_request_finished(lambda it: it.url.endswith("/v1/sql")):
        console.open(server)
    expect(console.editor).to_be_focused()

    def complete(start: str, name: str) -> None:
        keys.type(start)
        expect(page.get_by_role("option", selected=True).first).to_contain_text(name)
        # The editor ignores Tab just after the list opens, lest it take a key that was on its way.
        page.wait_for_timeout(100)
        keys.press("Tab")

    complete("SELECT * FROM harb", "harbours")
    complete(" ORDER BY bert", "berths")
    expect(console.editor).to_have_text("SELECT * FROM harbours ORDER BY berths")
    keys.press("ControlOrMeta+Enter")
    expect(console.cells).to_have_text(["7", "Bergen"])
    keys.press("Tab")
    expect(console.button("Run")).to_be_focused()
    keys.press("Shift+Tab")
    for key in ["Escape", "ArrowRight", "Enter"]:
        keys.press(key)
    expect(page.locator("#value-text")).to_have_value("Bergen")
    keys.press("Escape")
    keys.press("c")
    assert console.chart()["labels"] == ["Bergen"]
    keys.press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()
    console.look("keys")
    keys.press("Escape")

    for key, name in zip(
        "65432", ["Replications", "Shards", "Rejects", "Sources", "Tables"], strict=True
    ):
        keys.press(key)
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
    keys.press("Tab")
    link = page.locator("#page a").first
    expect(link).to_be_focused()
    name = link.inner_text()
    # The page's refresh must leave the focus where it is.
    page.wait_for_event("requestfinished", lambda it: it.url.endswith("/v1/sql"))
    keys.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    keys.press("1")
    expect(console.editor).to_be_focused()


def test_a_server_that_is_down_shows(console: Console, server: Server) -> None:
    page = console.page
    banner = page.locator("#down")
    console.open(server)
    console.expected_failures = ["ERR_INTERNET_DISCONNECTED"]
    page.context.set_offline(True)
    console.run("CREATE TABLE unsent (n INT)")
    expect(console.error).to_contain_text("may have been applied")
    expect(banner).to_be_visible()
    console.look("down")
    with page.expect_event("requestfailed", lambda it: it.url.endswith("/v1/sql")):
        console.go("Tables")
    expect(page.get_by_role("alert")).to_have_id("down")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_refresh_that_fails_or_hangs_shows_until_it_is_over(
    console: Console, server: Server
) -> None:
    page = console.page
    busy = {"error": {"code": "busy", "message": "too busy"}}
    page.clock.install()
    console.open(server)
    console.run("SELECT 1")
    console.expected_failures = ["429"]
    page.route("**/v1/sql", lambda route: route.fulfill(status=429, json=busy))
    console.button("Live").click()
    page.clock.run_for(1000)
    expect(console.error).to_have_text("too busy")
    console.button("Live").click()
    expect(console.error).to_be_hidden()

    held = []
    page.route("**/v1/sql", lambda route: held.append(route), times=1)
    console.go("Views")
    console.wait_until(lambda: len(held) > 0)
    page.clock.run_for(5000)
    expect(page.get_by_role("alert")).to_contain_text("slow to answer")
    held[0].continue_()
    expect(page.get_by_role("alert")).to_have_count(0)
