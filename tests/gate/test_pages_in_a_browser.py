"""The pages as a reader gets them: in Chromium, on a phone's width, and printed."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.command import everytoken
from tests.support.runs import tiered, traffic, write, write_bench, write_tokenizer

pytestmark = pytest.mark.slow

A4_PIXELS = 718  # within default margins
# Every element that is cut off by the window or by a box that scrolls.
CLIPPED = """() => [...document.querySelectorAll('td, th, h1, li, dd, p, svg')].filter(e => {
  const box = e.getBoundingClientRect(), frame = e.closest('.scroll') ?? document.documentElement;
  return box.width && box.right > Math.min(frame.getBoundingClientRect().right, innerWidth) + 1;
}).map(e => e.textContent)"""


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        running = playwright.chromium.launch(executable_path=chromium)
        yield running
        running.close()


@pytest.fixture
def show(browser, tmp_path):
    """Runs a command, with files for its lists of traces, and opens its page."""
    tab = browser.new_page(viewport={"width": 1280, "height": 800})
    tab.set_default_timeout(120_000)

    def run(*arguments):
        words = [
            write(tmp_path / f"run-{place}.jsonl", word) if isinstance(word, list) else word
            for place, word in enumerate(arguments)
        ]
        ran = everytoken(*words, "--html", tmp_path / "page.html")
        assert ran.out, ran.err
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    yield run
    tab.close()


def outage(number):
    return {"outcome": "engine_error", "error": "engine_unreachable"} if number >= 80 else {}


def drift(number):
    return {"ids": [1, 2, 3, 4 + (number < 53)]}


def test_the_sentence_comes_first_and_a_doubtful_pass_is_not_green(show):
    def tone(tab):
        return tab.locator(".verdict strong").evaluate("e => getComputedStyle(e).backgroundColor")

    green = tone(show("compare", tiered(), tiered()))
    tab = show("compare", tiered(), tiered(ttft_s=1.28, tpot_s=0.128), "--gate=contest")
    assert tab.inner_text("main").startswith(
        "Within the limits of contest, but service would fail it; "
        "all 30 requests sent, answered and compared; 28% slower; "
        "all 30 answers match; accuracy not measured."
    )
    assert tone(tab) != green
    assert "m · 2023-11-1" in tab.inner_text(".facts")


def test_every_changed_answer_can_be_read(show, tmp_path):
    runs = traffic(ids=[1, 2, 3, 4]), traffic(each=drift)
    tab = show("compare", *runs, "--tokenizer", write_tokenizer(tmp_path))
    assert tab.locator(".answer:visible").count() == 5
    tab.emulate_media(media="print")
    assert tab.locator(".answer:visible").count() == 53
    tab.emulate_media(media="screen")
    tab.locator("summary").press("Enter")
    assert tab.locator(".answer:visible").count() == 53
    first = tab.locator(".answer").first
    assert first.locator(".text").all_inner_texts() == ["w1 w2 w3 w4", "w1 w2 w3 w5"]
    assert first.locator("mark").all_inner_texts() == ["w4", "w5"]
    assert first.locator("code").all_inner_texts() == ["request-0"] * 2


def test_runs_without_ids_say_so(show):
    tab = show("compare", traffic(), traffic(ids_complete=False))
    assert "120 of 120 answers' words: a run has neither" in tab.inner_text("#not-judged")


def test_the_broken_figure_and_the_tier_that_rose_are_marked(show):
    tab = show(
        "compare", tiered(), tiered(changes={"8-16K": {"tpot_s": 0.15001}}), "--gate=contest"
    )
    assert "150.01 ms, over the limit of 150.00 ms" in tab.inner_text(".verdict")
    marked = tab.locator("section:has(h2:text-is('SLA')) tr:has(td.bad:not(.left))")
    assert marked.locator("td").first.inner_text() == "8-16K" and marked.count() == 1


def test_an_outage_shows_in_the_plots_with_its_cause(show):
    tab = show("report", traffic(gap_s=1, each=outage))
    assert "engine_error (engine_unreachable, HTTP 503)" in tab.inner_text("main")
    for title in ("TTFT over the run", "Output tokens per second"):
        plot = tab.locator(f"svg[aria-label='{title}']")
        whole, failed = plot.bounding_box(), plot.locator("path.failed").bounding_box()
        assert failed["x"] + failed["width"] > whole["x"] + 0.75 * whole["width"]
    end = plot.locator("path.line").evaluate("e => e.getPointAtLength(e.getTotalLength()).y")
    zero = plot.locator("path.grid").first.evaluate("e => e.getPointAtLength(0).y")
    assert end == pytest.approx(zero)


def test_a_report_has_its_p99s_and_terms_at_hand(show):
    tab = show("report", tiered(4))  # too short for a trend, which would come first
    assert tab.locator("th:text-is('P99')").bounding_box()["y"] < 800
    assert "m · 2023-11-1" in tab.inner_text("header")
    assert "inter-token latency: each gap" in tab.inner_text("footer")


def test_a_stand_in_is_marked(show, tmp_path):
    text = show("report", write_bench(tmp_path / "run", detailed=False)).inner_text("main")
    assert "all*" in text and "A stand-in" in text and "Percentiles are exact" not in text


@pytest.mark.parametrize("command", ["report", "compare"])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(show, command):
    def each(number):
        model = "organisation/a-model-with-a-long-name-70B-Instruct-FP8" if number % 2 else "m"
        return {"model": model, **outage(number), **drift(number)}

    baseline = traffic(each=lambda number: {"model": each(number)["model"], "ids": [1, 2, 3, 4]})
    more = (baseline,) if command == "compare" else ("--by", "model")
    tab = show(command, *more, traffic(slowdown=1.3, each=each))
    for media, width in (("screen", 390), ("screen", 870), ("print", A4_PIXELS)):
        tab.emulate_media(media=media)
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate(CLIPPED) == [], (media, width)


def test_a_print_with_default_settings_keeps_every_colour(show):
    tab = show("compare", tiered(), tiered(ttft_s=2))
    tab.emulate_media(color_scheme="dark")
    # Asking for backgrounds changes nothing only if legends, bars and the verdict print anyway.
    assert len(tab.pdf(format="A4")) == len(tab.pdf(format="A4", print_background=True))
    tab.emulate_media(media="print")
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
