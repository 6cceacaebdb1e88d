"""The page's view of a period."""

import re

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from everytoken.explain import words
from tests.explain.asking import told
from tests.explain.scheduler import EPOCH, write
from tests.inspector.browsing import ROWS, drag, is_cut, point_at_steps
from tests.inspector.fakes import (
    MARKUP,
    Open,
    both_needed,
    record,
    saved_run,
    tell_all,
    two_incidents,
)

pytestmark = pytest.mark.slow

PAIRS = "#pairs li"


@pytest.mark.parametrize("source", ["live", "saved"])
async def test_dragging_gives_who_hurt_whom_and_the_view_is_a_link(page, admin, tmp_path, source):
    traces = two_incidents()
    tell_all(admin.inspector, traces)
    with saved_run(write(tmp_path, traces, traces.steps)) as run:
        admin.saved = run if source == "saved" else None
        await page.goto(admin.url)
        await expect(page.locator("#period-range")).to_have_text("2027-01-15 13:30:00 to 13:30:18")
        await expect(page.locator(PAIRS).first).to_have_text(re.compile(r"a → b12\.\d\d s"))
        await expect(page.locator("#incidents li")).to_have_count(2)
        await expect(page.locator("#method")).to_have_text("Blame is from the engine's own steps.")

        ends = [each.started_at + each.duration_s for each in traces]
        await drag(page, (EPOCH, max(ends)), EPOCH + 11, EPOCH + 15)
        await page.select_option("#order", "ttft")
        for _ in ("as it was made", "from its link"):
            await expect(page.locator(PAIRS).first).to_have_text(
                re.compile(r"c → b(5\.9|6\.0)\d s")
            )
            await expect(page.locator("#pairs")).not_to_contain_text("a →")
            await expect(page.locator(ROWS)).to_have_count(1)
            await expect(page.locator("#tiers-window")).to_contain_text("1 ended request")
            await expect(page.locator("#order")).to_have_value("ttft")
            await expect(page.locator("#since")).to_have_value(re.compile("2027-01-15 13:30:1[01]"))
            await point_at_steps(page, 0.35)
            await expect(page.locator("#time-readout")).to_contain_text("tokens of other (c)")
            await page.reload()

        await page.locator("#culprits a").first.click()
        await expect(page.locator("#cost")).to_contain_text(re.compile(r"other requests [56]\."))
        await expect(page.locator("#lanes .victim")).to_have_count(3)
        await page.get_by_text("← Latency over time").click()
        await expect(page.locator(ROWS)).to_have_count(1)
        await page.locator("#time-chart").press("Escape")
        await expect(page.locator(ROWS)).to_have_count(5)
        await page.locator("#incidents a").first.click()
        await expect(page.locator("#incidents li")).to_have_text([re.compile(r"behind long \(a\)")])
        await page.go_back()
        await expect(page.locator("#incidents li")).to_have_count(2)


async def test_blame_that_exceeds_the_wait_says_why(page, admin):
    traces = both_needed()
    tell_all(admin.inspector, traces)
    await page.goto(admin.url)
    await expect(page.locator("#method")).to_contain_text(words.JOINT)
    victim = max(
        told(traces)[0].requests,
        key=lambda each: sum(c.seconds for c in each.culprits) - each.duration_s,
    )
    await page.goto(f"{admin.url}#request={victim.id}")
    await expect(page.locator("#lanes-note")).to_contain_text(words.JOINT)


async def test_days_zones_typed_times_pages_and_a_new_inspect(page, admin, tmp_path):
    day_s = 86_400
    days = [record(f"r{n}", started_at=EPOCH + n // 150 * day_s + n % 150) for n in range(300)]
    with saved_run(write(tmp_path / "a", days)) as admin.saved:
        await page.goto(f"{admin.url}#until=noon")
        await expect(page.locator("#mistakes")).to_contain_text("“until” is not a time")
        covered = "2027-01-15 13:30:00 to 2027-01-16 13:32:29"
        await expect(page.locator("#period-range")).to_have_text(covered)
        await expect(page.locator("#requests th").first).to_have_text(re.compile("Asia/[CK]"))
        await page.get_by_label("Next page").click()
        await expect(page.locator("#list-range")).to_have_text("201 to 300 of 300")
        await expect(page.locator(ROWS).last).to_contain_text("2027-01-15 13:30:00")

        for text in ("13:3", "2027-02-30", "25:00"):
            await page.fill("#since", text)
            await expect(page.locator("#mistakes")).to_contain_text(f"“{text}” is not a time")
        await page.fill("#since", "")
        await page.locator("#since").press_sequentially("13:31:10")
        await page.fill("#until", "13:32")
        await expect(page.locator("#mistakes")).to_be_hidden()
        await expect(page.locator("#list-range")).to_have_text("50 requests")
        await expect(page.locator("#since")).to_have_value("2027-01-16 13:31:10")
        await expect(page.locator("#held")).to_contain_text(covered)
        await page.fill("#search", " chatcmpl-r0")
        await expect(page.locator("#list-note")).to_contain_text("the search finds 1")
        await page.get_by_text("Clear filters").click()
        await page.goto(f"{admin.url}#request=%20chatcmpl-r0")
        await expect(page.locator("#request-id")).to_have_text("r0")

        with saved_run(write(tmp_path / "b", [record("new")])) as admin.saved:
            await expect(page.locator("#notice")).to_contain_text("started again")
            await expect(page.locator(ROWS)).to_have_count(1)
            await expect(page.locator("#placeholder")).to_contain_text("do not hold")


async def test_names_stay_text_and_no_figure_is_cut_at_any_width(page, admin):
    names = {"a": "\u202ea\n", "b": "support-chat-eu", "c": MARKUP}
    names["b"] += "-production-platform-team"
    traces = two_incidents(labels={"replica": "\u202e\x1b"})
    traces[:] = [replace(t, id=f"{t.id}-{'f' * 60}", tenant=names[t.tenant]) for t in traces]
    tell_all(admin.inspector, traces)
    admin.inspector.ended(record("x", outcome="engine_error", duration_s=0.0011, started_at=EPOCH))
    admin.inspector.opened(Open(record("open", started_at=EPOCH)), [])
    await page.goto(admin.url)
    await expect(page.locator(PAIRS).first).to_contain_text(
        "\\u{202e}a↵ → support-chat-eu-production"
    )
    await expect(page.locator(PAIRS).nth(1)).to_contain_text(MARKUP)
    await page.locator("#culprits a").first.click()
    await expect(page.locator("#lanes .victim")).to_have_count(3)
    shown = await page.evaluate(
        "document.body.textContent + [...document.querySelectorAll('[title]')].map(n => n.title)"
    )
    assert "\u202e" not in shown and "\x1b" not in shown
    await expect(page.locator("main img, main script")).to_have_count(0)

    for width in (1440, 1160, 800, 645, 390):
        await page.set_viewport_size({"width": width, "height": 900})
        for whole in ("html", "#list .scroll", "#overview .card", "#lanes .victim .tenant"):
            assert not await is_cut(page.locator(whole).first), (width, whole)
        assert await is_cut(page.locator("#lanes .victim .id").first)

    pulses = "document.getAnimations().length"
    assert await page.evaluate(pulses) > 0
    await page.route("**/api/**", lambda route: route.abort())
    await expect(page.locator("#status")).to_have_text("Proxy unreachable")
    assert await page.evaluate(pulses) == 0
