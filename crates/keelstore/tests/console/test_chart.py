"""What a chart makes of awkward rows and small windows."""

from driver import Console, Server
from playwright.sync_api import expect

CHART = """async () => (await import("./console/libraries.js")).Chart.getChart("chart")"""


def test_the_demo_gives_way_to_the_user(console: Console, demo: Server) -> None:
    console.open(demo)
    console.chart()
    console.type("SELECT 'words'")
    console.page.keyboard.press("Control+Enter")
    expect(console.cells).to_have_text(["words"])
    expect(console.cells).to_be_visible()
    console.page.reload()
    expect(console.editor).to_have_text("SELECT 'words'")
    expect(console.button("Live")).to_have_attribute("aria-pressed", "false")


def test_nulls_small_values_and_hours(console: Console, server: Server) -> None:
    page = console.page
    console.open(server)
    console.button("Chart").click()
    console.run("""SELECT t::timestamptz AS seen, v FROM (VALUES ('2026-03-04 10:00', 0.0004),
        ('2026-03-04 11:00', 0.0002), (NULL, 0.0003)) AS r (t, v)""")
    assert console.chart()["ticks"] == ["10:00", "11:00", "NULL"]
    assert console.chart()["series"] == {"v": [0.0004, 0.0002, 0.0003]}
    texts = page.evaluate_handle(CHART).evaluate("""({ tooltip, scales }) => {
        tooltip.setActiveElements([{ datasetIndex: 0, index: 0 }], {});
        return [scales.x.options.title.text, ...tooltip.title, ...tooltip.body[0].lines];
    }""")
    assert texts == ["seen, UTC", "2026-03-04 10:00:00 UTC", "v: 0.0004"]
    console.look("nulls")

    rows = "(VALUES (9, 'a', 1), (9, 'b', 2), (10, 'a', 3), (10, 'b', 4)) AS r (h, s, n)"
    for columns in ["h AS hour, s, n", "h, s, n", "s, h, n"]:
        console.run(f"SELECT {columns} FROM {rows}")
        assert console.chart()["labels"] == [9, 10]
        assert console.chart()["series"] == {"a": [1, 3], "b": [2, 4]}
    console.run("SELECT * FROM (VALUES (1, 'NaN'::real), (2, 5)) AS r (x, y)")
    expect(page.locator("#chart-note")).to_contain_text("Not drawn: 1 value")


def test_bars_show_in_a_small_window(console: Console, server: Server) -> None:
    page = console.page
    console.open(server)
    console.button("Chart").click()
    console.run("SELECT * FROM (VALUES (0, 'a', 1), (1, 'a', 2), (9000, 'a', 3)) AS r (x, s, n)")
    chart = page.evaluate_handle(CHART)
    for width, height in [(380, 600), (1000, 360)]:
        page.set_viewport_size({"width": width, "height": height})
        expect(page.locator("#chart")).to_be_in_viewport(ratio=0.9)
        page.wait_for_function(
            """(chart) => chart.width === chart.canvas.parentElement.clientWidth
                && chart.getDatasetMeta(0).data.every((it) => it.width >= 1 && it.height > 20)""",
            arg=chart,
        )
