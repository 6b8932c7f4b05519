"""The console for a user who has no built-in role, and only grants."""

from driver import Console, Server
from playwright.sync_api import expect

SETUP = """CREATE USER seller PASSWORD 'x'
    CREATE TABLE deals (id INT PRIMARY KEY, seller TEXT, "Net price" INT, margin INT)
    INSERT INTO deals VALUES (1, 'seller', 10, 3), (2, 'rival', 20, 4)
    GRANT SELECT (id, "Net price") ON deals TO seller
    ALTER TABLE deals ENABLE ROW LEVEL SECURITY
    CREATE POLICY own ON deals USING (seller = current_user)
    CREATE TABLE inbox (n INT)
    GRANT INSERT ON inbox TO seller
    CREATE SCHEMA closed
    CREATE TABLE closed.shelf (n INT)
    GRANT SELECT ON closed.shelf TO seller
    CREATE TABLE payroll (n INT)
    CREATE MATERIALIZED VIEW headcount AS SELECT count(*) FROM payroll
    GRANT SELECT ON headcount TO seller"""


def test_every_link_works_and_nothing_is_refused(console: Console, guarded: Server) -> None:
    page = console.page
    title = page.get_by_role("heading", level=1)
    for sql in SETUP.splitlines():
        guarded.sql(sql)
    console.open(Server(guarded.url, ("seller", "x")))
    links = page.get_by_role("navigation", name="Pages").get_by_role("link").all_text_contents()
    assert {"Rejects", "New table"}.isdisjoint(links)
    for name in links[1:]:
        console.go(name)
        expect(title).to_have_text(name)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator("#page .empty pre")).to_have_count(0)
    console.go("Sinks")
    expect(page.locator("#page .empty")).to_have_text("There are no sinks that you may see.")
    console.go("Views")
    expect(console.row("headcount")).to_contain_text("live, on payroll")
    expect(console.row("headcount").get_by_role("link")).to_have_count(0)

    console.go("Tables")
    expect(page.locator("#page td a")).to_have_text(["closed.shelf", "deals", "inbox"])
    for name in ["closed.shelf", "inbox", "deals"]:
        console.go("Tables")
        page.get_by_role("link", name=name).click()
        expect(title).to_have_text(name)
        expect(page.locator("#page a")).to_have_text(["Query it"] if name == "deals" else [])
    expect(console.row("margin")).to_contain_text("you may not read")
    expect(page.locator("#page pre")).to_contain_text("CREATE POLICY own")
    console.look("granted-table")
    page.get_by_role("link", name="Query it").click()
    expect(console.editor).to_be_focused()
    page.keyboard.press("ControlOrMeta+Enter")
    expect(console.cells).to_have_text(["1", "10"])

    page.goto(f"{guarded.url}/#/past")
    expect(page.locator("td.statement pre")).to_have_text(
        ['SELECT id, "Net price" FROM deals LIMIT ?']
    )
    audited = guarded.sql("SELECT DISTINCT event FROM system.audit_log WHERE user_name = 'seller'")
    assert audited == [["login"]]

    console.button("Log out").click()
    console.log_in(*guarded.login)
    expect(console.row("FROM deals LIMIT")).to_contain_text("seller · keelstore console")
    guarded.sql("DROP TABLE payroll CASCADE")
