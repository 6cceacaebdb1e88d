"""The page as an operator uses it when something is wrong."""

from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from everytoken.inspector.app import Inspector
from everytoken.meter.record import Record
from tests.explain.scheduler import Sent, serve, streams
from tests.inspector.browsing import ROWS, TOKENS, show
from tests.inspector.fakes import VOCABULARY, Open, choice, record, token

pytestmark = pytest.mark.slow

STALLS = "#figures div:has-text('Stalls') dd"


async def open_request(page, admin, shown):
    admin.inspector.ended(shown)
    await page.goto(f"{admin.url}#request={shown.id}")
    await expect(page.locator("#request-id")).to_have_text(shown.id)


async def test_the_culprit_is_one_click_away(page, admin):
    for trace in serve([*streams(tenant="b"), Sent("long", 3, 20_000, tenant="a")]):
        admin.inspector.ended(trace)
    await page.goto(f"{admin.url}#request=stream-1")
    await expect(page.locator("#verdict")).to_contain_text("4.0 s stalled behind long (a)")
    await expect(page.locator("#part-list .stalled")).to_have_text("stalled ~4.00 s")
    await expect(page.locator("#lanes li")).to_have_count(4)
    await expect(page.locator("#lanes .culprit")).to_have_text(["longacaused 4.00 s"])
    await page.locator("#verdict a").click()
    await expect(page.locator("#verdict")).to_contain_text("long (a) took 4.2 s")
    await page.select_option("#tenant", "a")
    await expect(page.locator(ROWS)).to_have_count(1)
    await expect(page.locator(f"{ROWS}.selected")).to_have_count(1)


async def test_the_first_page_the_engines_state_and_each_failure(page, admin):
    admin.engine.is_up, admin.engine.trouble = False, "connection refused"
    await page.goto(admin.url)
    await expect(page.locator("#status")).to_have_text("Engine down")
    await expect(page.locator("#notice")).to_contain_text("connection refused")
    await expect(page.locator("#command")).to_contain_text("curl -N http://127.0.0.1:8000/v1/chat")
    await expect(page.locator("#command")).to_contain_text('"model":"m"')

    admin.engine.is_up = True
    admin.inspector.ended(record("fine"))
    admin.inspector.ended(record("old", outcome="timeout"))
    admin.inspector.ended(record("cut", outcome="truncated", error="cut_off"))
    await expect(page.locator("#status")).to_have_text("Live")
    await page.select_option("#outcome", "not ok")
    await expect(page.locator(ROWS)).to_have_count(2)
    await page.locator(ROWS, has_text="truncated").click()
    await expect(page.locator("#notes")).to_contain_text("connection broke")
    for status, words in ((400, "too long"), (404, "does not know the model")):
        refused = record(status, outcome="client_error", error="engine_refused", status=status)
        await open_request(page, admin, refused)
        await expect(page.locator("#notes")).to_contain_text(words)


async def test_a_stall_is_what_explain_calls_one(page, admin):
    bursts = [100 + 60 * (n // 3) for n in range(120)]
    for name, at_ms, stalls in [
        ("three", [100, 120, 3120], "1"),
        ("twice the pace", [100 * n + 110 * (n > 20) + 90 * (n > 30) for n in range(40)], "1"),
        ("a slower pace", [50 * n + 100 * max(0, n - 30) for n in range(45)], "0"),
        ("slow-bursts", [5 * ms for ms in bursts], "0"),
    ]:
        timed = choice([65] * len(at_ms), at_ms=at_ms)
        await open_request(page, admin, record(name, timed, instance=name))
        await expect(page.locator(STALLS)).to_have_text(stalls)

    hung = record("hung", replace(choice([65] * 30), finish_reason=None), duration_s=9.68)
    admin.inspector.opened(Open(hung), [])
    await page.goto(f"{admin.url}#request=hung")
    await expect(page.locator(".pause")).to_have_text(["stall 9.00 s so far"])
    admin.inspector.ended(replace(hung, outcome="timeout"))
    await expect(page.locator(".pause")).to_have_text(["stall 9.00 s until the end"])
    await expect(page.locator(STALLS)).to_have_text("1")
    await expect(page.locator("#verdict")).to_contain_text("9.0 s unexplained")

    for name, after_s in (("long", 0), ("victim", 1)):
        unread = record(name, choices=[], ttft_s=None, output_tokens=0, duration_s=9 - after_s)
        admin.inspector.opened(Open(replace(unread, started_at=1.8e9 + after_s)), [])
    await page.goto(f"{admin.url}#request=victim")
    await expect(page.locator("#verdict")).to_contain_text("probably for the prefill of long")
    await expect(page.locator("#why")).not_to_contain_text("unexplained")


async def test_characters_stay_whole(page, admin):
    text = "好🙂é" * 12
    ids = list(text.encode())
    straddling = [*"好".encode()[:2], len(VOCABULARY) - 1, *"好".encode()[1:]]
    timed = choice(ids)
    untimed = replace(timed, chunk_at_us=[], chunk_tokens=[], chunk_kinds="")
    pairs = replace(choice(ids[::2]), chunk_tokens=[2] * (len(ids) // 2), token_ids=ids)
    for shown, expected in [
        (record("unstreamed", stream=False, choices=[untimed]), text),
        (record("pairs", pairs), text),
        (record("straddling", choice(straddling)), "好好"),
        (record("cut", choice([65, *ids[:2]])), "A\ufffd"),
        (record("streamed", timed), text),
    ]:
        await open_request(page, admin, shown)
        await expect(page.locator("#tokens")).to_have_text(expected)
    for _ in range(2):
        await page.get_by_role("button", name="Zoom in").click()
        zoomed = await page.locator("#tokens").text_content()
        assert zoomed and zoomed != text and zoomed in text
    await page.get_by_role("button", name="Show all").click()
    await page.get_by_label("Plain text").check()
    await expect(page.locator("#text")).to_have_text(text)
    await expect(page.locator("#text")).to_be_visible()


async def test_the_keyboard_alone(page, admin):
    at_ms = [100 + 20 * n + 900 * (n >= 40) for n in range(90)]
    for n in range(150):
        admin.inspector.ended(record(n, choice([65] * 90, at_ms=at_ms), started_at=1.7e9 + n))
    moving = Open(record("moving", started_at=1.7e9 + 100.5))
    admin.inspector.opened(moving, [])
    await page.goto(admin.url)
    await expect(page.locator(ROWS)).to_have_count(151)

    async def tab_to(selector, most):
        for _ in range(most):
            await page.keyboard.press("Tab")
            if await page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"{selector} is more than {most} Tabs away")

    await tab_to("#requests a", 10)
    admin.inspector.ended(moving.so_far)
    await expect(page.locator(ROWS).first).to_contain_text("ok")
    await expect(page.locator("#requests a[href*=moving]")).to_be_focused()
    await page.keyboard.press("ArrowDown")
    await page.keyboard.press("Enter")
    await expect(page.locator("#request-id")).to_have_text("100")
    await tab_to("#download", 3)
    await tab_to("#chart", 5)
    await page.keyboard.press("s")
    await expect(page.locator("#readout")).to_contain_text("after a stall of 920 ms")
    await page.keyboard.press("ArrowRight")
    await expect(page.locator("#readout")).to_contain_text("Token 42 · id 65")
    await page.keyboard.press("+")
    await expect(page.locator(TOKENS)).to_have_count(25)
    await page.keyboard.press("Escape")
    await expect(page.locator(TOKENS)).to_have_count(90)
    await tab_to("#tokens", 2)
    for key in "+++":  # into the middle of the stall, where there is no token
        await page.keyboard.press(key)
    await expect(page.locator(TOKENS)).to_have_count(0)
    await page.keyboard.press("Escape")
    await expect(page.locator(TOKENS)).to_have_count(90)
    await expect(page.locator("#tokens")).to_be_focused()


async def test_a_proxy_that_restarts_freezes_or_stops(page, admin):
    shown = record("a/b+c")
    await show(page, admin, shown)
    admin.inspector = Inspector(admin.engine.client)
    admin.inspector.ended(record("new"))
    await expect(page.locator("#notice")).to_contain_text("The proxy restarted")
    await expect(page.locator("#requests a[href*=new]")).to_be_visible()
    async with page.expect_download() as download:
        await page.get_by_text("Save as trace").click()
    file = await download.value
    assert file.suggested_filename == "a_b+c.jsonl"
    assert msgspec.json.decode(Path(await file.path()).read_bytes(), type=Record) == shown

    admin.thawed.clear()
    await expect(page.locator("#status")).to_have_text("Proxy unreachable", timeout=20_000)
    admin.thawed.set()
    admin.server.should_exit = True
    await page.route("**/api/**", lambda route: route.abort())
    await page.locator(ROWS).click()
    await expect(page.locator("#placeholder")).to_contain_text("Cannot show new")
    await expect(page.locator("#request")).to_be_hidden()


async def test_another_tokenizer_names_new_requests_and_is_noted_on_old_ones(page, admin):
    await open_request(page, admin, record("old", choice([65])))
    await expect(page.locator(TOKENS)).to_have_text(["A"])
    admin.engine.vocabulary = [each.lower() for each in VOCABULARY]
    admin.engine.metrics = "\nprocess_start_time_seconds 1700000100.0\n"
    await open_request(page, admin, record("new", choice([65]), started_at=1_700_000_200.0))
    await expect(page.locator(TOKENS)).to_have_text(["a"])
    await expect(page.locator("#notes")).to_be_hidden()
    await page.goto(f"{admin.url}#request=old")
    await expect(page.locator("#notes")).to_contain_text("The engine has restarted since")


async def test_a_pasted_id_opens_and_marks_its_row(page, admin):
    for name in ("a+b", "50%", "a&b=c"):
        await open_request(page, admin, record(name))
        await expect(page.locator(f"{ROWS}.selected")).to_have_attribute("title", name)


async def test_a_small_window_shows_the_request_that_was_chosen(page, admin):
    for n in range(30):
        admin.inspector.ended(record(n))
    await page.set_viewport_size({"width": 960, "height": 700})
    await show(page, admin, record("chosen", started_at=1.8e9))
    await expect(page.locator("#figures")).to_be_in_viewport(ratio=1)


async def test_a_long_answer_is_followed_until_the_user_looks_elsewhere(page, admin):
    def answer(tokens):
        return record("long", choice([token(" Hello")] * tokens))

    request = Open(answer(1200))
    admin.inspector.opened(request, [])
    await page.goto(f"{admin.url}#request=long")
    await expect(page.locator("#verdict")).to_contain_text("so far")
    request.so_far = answer(2600)
    last = page.locator('[data-position="2599"]')
    await expect(last).to_have_text("Hello")
    await expect(last).to_be_in_viewport()

    await last.select_text()
    request.so_far = answer(2700)
    await expect(page.locator(TOKENS)).to_have_count(700)
    assert (await page.evaluate("String(getSelection())")).strip() == "Hello"

    await page.locator("#chart").click()
    await expect(page.locator("#page-range")).to_contain_text("Tokens 1 to 2,000")
    await expect(page.locator(".marked")).to_be_in_viewport()
