import shutil

import pytest
from playwright.async_api import async_playwright, expect


@pytest.fixture
async def page():
    """A Chromium tab. The test fails if a script throws, or anything comes from another host."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        tab = await browser.new_page(viewport={"width": 1440, "height": 900})
        tab.set_default_timeout(60_000)
        errors, urls = [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: urls.append(request.url))
        yield tab
        await browser.close()
    assert errors == []
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []
