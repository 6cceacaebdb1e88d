import asyncio
import shutil
import socket
from types import SimpleNamespace

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from everytoken.inspector.app import Inspector
from tests.inspector.fakes import Engine


@pytest.fixture
async def page():
    """A Chromium tab. The test fails if a script throws, or anything comes from another host."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        tab = await browser.new_page(
            viewport={"width": 1440, "height": 900}, timezone_id="Asia/Kolkata"
        )
        tab.set_default_timeout(60_000)
        errors, urls = [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: urls.append(request.url))
        yield tab
        await browser.close()
    assert errors == []
    ours = ("http://127.0.0.1:", "blob:http://127.0.0.1:")
    assert [url for url in urls if not url.startswith(ours)] == []


@pytest.fixture
async def admin():
    """A live inspector on a port. Clearing `thawed` freezes it, and `saved` takes its place."""
    engine = Engine()
    inspector = Inspector(engine.client, engine=engine, url="http://127.0.0.1:8000")
    state = SimpleNamespace(engine=engine, inspector=inspector, thawed=asyncio.Event())
    state.saved = None
    state.thawed.set()

    async def app(scope, receive, send):
        await state.thawed.wait()
        await (state.saved or state.inspector).app(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        state.server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        serving = asyncio.create_task(state.server.serve([listener]))
        yield state
        state.thawed.set()
        state.server.should_exit = True
        await serving
    for each in (inspector, state.inspector):
        each.close()
