"""A Rust test starts the servers, and names them in the variables `CONSOLE_…`.

With `CONSOLE_SCREENSHOTS=DIR` the tests also save what they see.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing

import pytest
from broker import Broker
from driver import Console, Server
from playwright.sync_api import Browser, expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "the console's tests need `chromium` on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def console(browser: Browser) -> Iterator[Console]:
    """A browser with nothing stored. The test fails if the page does anything that it must not."""
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        console = Console(context.new_page())
        yield console
        assert console.page.locator("[data-injected]").count() == 0
        assert console.faults == []


@pytest.fixture(scope="session", autouse=True)
def broker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Broker]:
    with closing(Broker(tmp_path_factory.mktemp("kafka"))) as broker:
        yield broker


@pytest.fixture(scope="session")
def server() -> Server:
    return Server(os.environ["CONSOLE_OPEN"])


@pytest.fixture(scope="session")
def guarded() -> Server:
    login = (os.environ["KEELSTORE_USER"], os.environ["KEELSTORE_PASSWORD"])
    return Server(os.environ["CONSOLE_GUARDED"], login)


@pytest.fixture(scope="session")
def demo() -> Server:
    return Server(os.environ["CONSOLE_DEMO"])


@pytest.fixture(scope="session")
def cluster() -> Server:
    """The node n1, of a cluster that also has n2 and n3."""
    return Server(os.environ["CONSOLE_CLUSTER"])
