from playwright.async_api import expect

ROWS = "#requests tbody tr"
TOKENS = "#tokens .token"


async def show(page, admin, shown):
    admin.inspector.ended(shown)
    await page.goto(admin.url)
    await page.locator(ROWS).first.click()
    await expect(page.locator("#request-id")).to_have_text(shown.id)


async def drag(page, span, since, until):
    """Across the chart of latency, which shows `span`, between the margins that it keeps."""
    box = await page.locator("#time-chart").bounding_box()
    left, width, y = box["x"] + 58, box["width"] - 72, box["y"] + 80
    await page.mouse.move(left + width * (since - span[0]) / (span[1] - span[0]), y)
    await page.mouse.down()
    await page.mouse.move(left + width * (until - span[0]) / (span[1] - span[0]), y)
    await page.mouse.up()


async def point_at_steps(page, share):
    box = await page.locator("#time-chart").bounding_box()
    await page.mouse.move(
        box["x"] + 58 + (box["width"] - 72) * share, box["y"] + box["height"] - 45
    )


async def is_cut(locator):
    return await locator.evaluate("node => node.scrollWidth > node.clientWidth")
