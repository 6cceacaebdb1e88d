from playwright.async_api import expect

ROWS = "#requests tbody tr"
TOKENS = "#tokens .token"


async def show(page, admin, shown):
    admin.inspector.ended(shown)
    await page.goto(admin.url)
    await page.locator(ROWS).first.click()
    await expect(page.locator("#request-id")).to_have_text(shown.id)
