import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import Engine, Gateway

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "put `chromium` on PATH, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack.callback


@pytest.fixture
def old(cleanup):
    engine = Engine()
    cleanup(engine.stop)
    return engine


@pytest.fixture
def new(cleanup):
    engine = Engine()
    cleanup(engine.stop)
    return engine


@pytest.fixture
def serve(tmp_path, cleanup, old, new):
    """Starts a gateway. In its config, `OLD` and `NEW` stand for the keys of a backend on that engine."""

    def serve(config, address="127.0.0.1:0", folder="."):
        for word, engine in ("OLD", old), ("NEW", new):
            config = config.replace(word, f'driver = "openai", url = "{engine.url}", probe_seconds = 1')
        gateway = Gateway(tmp_path / folder, config, address)
        cleanup(gateway.stop)
        return gateway

    return serve


@pytest.fixture
def new_page(browser, serve):
    """Opens pages that share no cookie. A script error, a breach of the content security policy, or a request of
    the dashboard to another origin fails the test."""
    pages, faults = [], []

    def logged(message):
        # Chromium logs every refusal by the admin API, which the page handles.
        is_refusal = message.text.startswith("Failed to load resource") and "/admin/" in message.location["url"]
        # It also asks for the tab's icon again after each change of page, when the gateway may be down.
        is_icon = "ERR_CONNECTION_" in message.text and message.location["url"].endswith("/icon.svg")
        if message.type in ("error", "warning") and not is_refusal and not is_icon:
            faults.append(f"{message.text} ({message.location['url']})")

    def new_page():
        page = browser.new_page(viewport={"width": 1280, "height": 900})

        def requested(request):
            if not request.is_navigation_request() and request.url.split("/")[2] != page.url.split("/")[2]:
                faults.append(request.url)

        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", requested)
        page.on("console", logged)
        pages.append(page)
        return page

    yield new_page
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def page(new_page):
    return new_page()
