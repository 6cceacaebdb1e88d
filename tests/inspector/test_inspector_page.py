from pathlib import Path

import httpx
import msgspec
import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from everytoken.inspector.app import Inspector
from everytoken.meter.record import Record
from tests.inspector.browsing import ROWS, TOKENS, show
from tests.inspector.fakes import MARKUP, Open, choice, record, token

pytestmark = pytest.mark.slow


async def test_a_request_is_followed_live_from_open_to_ended(page, admin):
    await page.goto(admin.url)
    await expect(page.get_by_text("No requests yet")).to_be_visible()

    request = Open(record("a/b #1", choice([token(" Hello")])))
    admin.inspector.opened(request, [])
    await page.locator(ROWS, has_text="open").click()
    await expect(page.locator(TOKENS)).to_have_text(["Hello"])
    request.so_far = record("a/b #1")
    await expect(page.locator(TOKENS)).to_have_text(["Hello", "world"])

    admin.inspector.ended(request.so_far)
    await expect(page.locator(f"{ROWS} .outcome")).to_have_text(["ok"])
    async with page.expect_download() as download:
        await page.get_by_text("Save as trace").click()
    saved = Path(await (await download.value).path()).read_bytes()
    assert msgspec.json.decode(saved, type=Record) == request.so_far


async def test_the_page_pauses_and_outlives_its_proxy(page, admin):
    await show(page, admin, record("old"))
    await page.get_by_role("button", name="Pause").click()
    await expect(page.locator("#status")).to_have_text("Paused")
    admin.inspector = Inspector(admin.engine.client)
    admin.inspector.ended(record("new", outcome="timeout"))
    await page.get_by_role("button", name="Resume").click()
    await expect(page.locator(f"{ROWS} .outcome")).to_have_text(["timeout"])
    admin.server.should_exit = True
    await expect(page.locator("#status")).to_have_text("Proxy unreachable")


async def test_stalls_silent_tokens_and_the_start_of_the_answer_are_shown(page, admin):
    words = ["<think>", " hmm", "</think>", " Hello", " world"]
    ids = [*map(token, words), *"好".encode(), token("<|im_end|>")]
    at_ms = [100, 120, 140, 160, 900, 920, 940, 960, 980]
    await show(page, admin, record("a", choice(ids, "srsccsscs", at_ms)))
    await expect(page.locator(TOKENS)).to_have_text([*words, "", "", "好", "<|im_end|>"])
    silent = ["<think>", "</think>", "", "", "<|im_end|>"]
    await expect(page.locator(f"{TOKENS}.silent")).to_have_text(silent)
    await expect(page.locator(".pause")).to_have_text(["stall 740 ms"])
    await expect(page.locator(".pause + .token")).to_have_text("world")
    await expect(page.locator(".boundary")).to_have_text("The answer begins at 160 ms")
    await expect(page.locator(".boundary + .token")).to_have_text("Hello")

    await page.locator("#chart").hover()
    await expect(page.locator("#readout")).to_contain_text("after a stall of 740 ms")
    await expect(page.locator(".marked")).to_have_text("world")
    box = await page.locator("#chart").bounding_box()
    await page.mouse.down()
    await page.mouse.move(box["x"] + 1, box["y"] + 100)
    await page.mouse.up()
    await expect(page.locator(TOKENS)).to_have_text(words[:4])
    await page.get_by_role("button", name="Show all").click()
    await expect(page.locator(TOKENS)).to_have_count(9)


async def test_requests_that_share_an_id_are_told_apart(page, admin):
    admin.inspector.ended(record("same", choice([65]), started_at=1_700_000_000.1234567))
    await show(page, admin, record("same", choice([66]), started_at=1_700_000_001.0))
    await expect(page.locator(TOKENS)).to_have_text(["B"])
    await page.locator(ROWS).last.click()
    await expect(page.locator(TOKENS)).to_have_text(["A"])
    await expect(page.locator(f"{ROWS}.selected")).to_have_count(1)
    await page.goto(f"{admin.url}#request=same")
    await expect(page.locator(TOKENS)).to_have_text(["B"])


async def test_markup_stays_text(page, admin):
    ids = [token(MARKUP), token("\u202e")]
    await show(page, admin, record(MARKUP, choice(ids), model=MARKUP, endpoint=MARKUP))
    await expect(page.locator(TOKENS)).to_have_text([MARKUP, "\\u{202e}"])
    await expect(page.locator("main img, main script")).to_have_count(0)
    assert await page.title() == "everytoken inspector"


async def test_long_outputs_come_in_pages_for_each_choice(page, admin):
    long = choice([65] * 2000 + [66] * 30_000)
    await show(page, admin, record("a", long, choice([67], index=1)))
    await expect(page.locator(TOKENS).last).to_have_text("A")
    await page.get_by_role("button", name="Later").click()
    await expect(page.locator("#page-range")).to_have_text("Tokens 2,001 to 4,000 of 32,000")
    await expect(page.locator(TOKENS).first).to_have_text("B")
    await page.select_option("#choice", label="Choice 1")
    await expect(page.locator(TOKENS)).to_have_text(["C"])


async def test_what_is_missing_is_explained(page, admin):
    admin.engine.reply = httpx.Response(404)
    await show(page, admin, record("no-names", choice([65, 66]), held_back_s=2.0))
    await expect(page.locator("#notes")).to_contain_text("/detokenize with 404")
    await expect(page.locator("#notes")).to_contain_text("held this stream back for 2.00 s")
    await expect(page.locator(TOKENS)).to_have_text(["65", "66"])

    admin.engine.reply = None
    untimed = replace(choice([65]), chunk_at_us=[], chunk_tokens=[], chunk_kinds="")
    cases = [
        (record("no-ids", replace(choice([65]), token_ids=None)), ["·"], "so there is no text"),
        (record("plain", stream=False, choices=[untimed]), ["A"], "Not streamed"),
        (record("failed", choices=[], outcome="engine_error", misses=2), [], "2 events"),
    ]
    for shown, tokens, note in cases:
        admin.inspector.ended(shown)
        await page.goto(f"{admin.url}#request={shown.id}")
        await expect(page.locator("#notes")).to_contain_text(note)
        await expect(page.locator(TOKENS)).to_have_text(tokens)
    await page.goto(f"{admin.url}#request=forgotten")
    await expect(page.locator("#placeholder")).to_contain_text("does not hold")
