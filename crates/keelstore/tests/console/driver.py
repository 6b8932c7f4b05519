"""A server as the tests reach it, and the console as a user does."""

import base64
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import ConsoleMessage, Locator, Page, Request, expect

# Taken for markup, this makes an element that the `console` fixture looks for, and a request.
MARKUP = "<img data-injected src=x onerror=alert(1)>"


@dataclass
class Server:
    url: str
    login: tuple[str, str] | None = None

    def sql(self, sql: str) -> list[list]:
        headers = {"Content-Type": "application/json"}
        if self.login:
            token = base64.b64encode(":".join(self.login).encode()).decode()
            headers["Authorization"] = f"Basic {token}"
        request = urllib.request.Request(
            f"{self.url}/v1/sql", json.dumps({"sql": sql}).encode(), headers
        )
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)["rows"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{sql}: {error.read().decode()}") from None


class Console:
    def __init__(self, page: Page):
        self.page = page
        self.origin = ""
        self.faults: list[str] = []
        # Chromium logs each request that fails. A test names the failures that it brings about.
        self.expected_failures: list[str] = []
        self.statements: list[str] = []
        self.editor = page.get_by_role("textbox", name="SQL")
        self.cells = page.locator("#grid td")
        self.summary = page.locator("#summary")
        self.error = page.locator("#query-error")
        page.on("console", self._on_message)
        page.on("request", self._on_request)
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))
        page.add_init_script("""addEventListener("securitypolicyviolation",
            (event) => console.error(`the policy forbids ${event.blockedURI}`))""")

    def _on_message(self, message: ConsoleMessage) -> None:
        is_expected = message.text.startswith("Failed to load resource") and any(
            failure in message.text for failure in self.expected_failures
        )
        if message.type == "error" and not is_expected:
            self.faults.append(f"{message.text} ({message.location['url']})")

    def _on_request(self, request: Request) -> None:
        if not request.url.startswith((f"{self.origin}/", "data:")):
            self.faults.append(f"a request to {request.url}")
        elif request.url.endswith("/v1/sql"):
            self.statements.append(request.post_data_json["sql"])

    def open(self, server: Server, route: str = "") -> None:
        self.origin = server.url
        self.page.goto(f"{server.url}/{route}")
        if server.login:
            self.log_in(*server.login)
        expect(self.page.get_by_role("navigation", name="Pages")).to_be_visible()

    def log_in(self, user: str, password: str) -> None:
        self.page.get_by_label("User").fill(user)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def go(self, name: str) -> None:
        self.page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def row(self, text: str) -> Locator:
        """An item of a page's list, with the details under it."""
        return self.page.locator("#page tbody", has_text=text)

    def pause_and_resume(self, row: Locator) -> None:
        row.get_by_role("button", name="Pause").click()
        expect(row.locator(".badge")).to_have_text("paused")
        row.get_by_role("button", name="Resume").click()
        expect(row.get_by_role("button", name="Pause")).to_be_visible()

    def expect_state_and_lag_in_small_windows(self, row: Locator) -> None:
        """A short window may scroll down to the row, but no window may have to scroll sideways."""
        for width, height in [(360, 640), (1000, 360), (1280, 720)]:
            self.page.set_viewport_size({"width": width, "height": height})
            row.evaluate(
                "(it) => it.closest('main').scrollBy(0, it.getBoundingClientRect().y - 150)"
            )
            for part in [".badge", "[data-title=Lag]"]:
                expect(row.locator(part)).to_be_in_viewport(ratio=0.99)

    def write(self, script: str) -> None:
        self.editor.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(script)

    def type(self, script: str) -> None:
        """Replaces the script, key by key."""
        self.editor.press("ControlOrMeta+a")
        self.editor.press("Delete")
        self.page.keyboard.type(script)

    def script(self) -> str:
        return "\n".join(self.editor.locator(".cm-line").all_text_contents())

    def wait_for_completions(self) -> None:
        expect(self.page.locator(".cm-tooltip [aria-selected]")).to_be_visible()
        # The editor ignores keys just after the list opens, lest it take one that was on its way.
        self.page.wait_for_timeout(150)

    def run(self, script: str) -> None:
        """Runs every statement of the script, and waits for the end."""
        self.write(script)
        self.editor.press("ControlOrMeta+a")
        self.editor.press("ControlOrMeta+Enter")
        expect(self.button("Run")).to_be_visible()

    def chart(self) -> dict:
        """What is drawn: `labels`, `ticks`, and the values of each of the `series` by its name."""
        expect(self.page.locator("#chart")).to_be_visible()
        return self.page.evaluate("""async () => {
            const { Chart } = await import("./console/libraries.js");
            const { data: { labels, datasets }, scales } = Chart.getChart("chart");
            const series = Object.fromEntries(datasets.map((it) => [it.label, it.data]));
            return { labels, series, ticks: scales.x.ticks.map((it) => it.label) };
        }""")

    def wait_until(self, holds: Callable[[], bool]) -> None:
        for _ in range(600):
            if holds():
                return
            self.page.wait_for_timeout(50)
        raise AssertionError("what the test waited for never came about")

    def stored(self) -> str:
        return self.page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")

    def look(self, name: str) -> None:
        """Checks that no text became markup, and saves screenshots if they are wanted."""
        assert self.page.locator("[data-injected]").count() == 0
        if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
            for scheme, width in [("dark", 1280), ("light", 420), ("light", 1280)]:
                self.page.emulate_media(color_scheme=scheme)
                self.page.set_viewport_size({"width": width, "height": 720})
                self.page.wait_for_timeout(100)
                self.page.screenshot(path=Path(folder, f"{name}-{scheme}-{width}.png"))
