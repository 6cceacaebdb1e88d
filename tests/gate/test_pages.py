from html.parser import HTMLParser

import pytest

from tests.support.command import everytoken
from tests.support.runs import bench, failure, tiered, trace, write, write_bench

MARKUP = "<script src=//x></script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text.strip())

    def assert_sound(self):
        """It loads nothing, and every point has a place."""
        assert "script" not in self.tags and not any("url(" in text for text in self.texts)
        assert [value for name, value in self.attributes if name in ("src", "href")] == ["data:,"]
        places = " ".join(value for name, value in self.attributes if name in ("d", "x", "style"))
        assert "nan" not in places and "inf" not in places


def page(tmp_path, *arguments):
    assert everytoken(*arguments, "--html", tmp_path / "page.html").out
    result = Page(tmp_path / "page.html")
    result.assert_sound()
    return result


def test_a_report_has_its_figures_and_plots(tmp_path):
    found = page(tmp_path, "report", write(tmp_path / "run.jsonl", tiered(model=MARKUP)))
    assert found.tags.count("svg") == 11  # 7 are trends, since it lasted for 8 hours
    assert {"30 of 30 requests", "5.50", "100.0 ms"} <= set(found.texts)
    assert any(MARKUP in text for text in found.texts)


def test_a_verdict_has_its_reasons_and_shows_model_output_as_text(tmp_path):
    changes = {"4-8K": {"ttft_s": 2, "generated_texts": [MARKUP] * 10}}
    runs = write_bench(tmp_path / "a"), write_bench(tmp_path / "b", changes)
    found = page(tmp_path, "compare", *runs, "--gate=contest")
    assert {"FAIL", "48.00", MARKUP} <= set(found.texts)
    assert any(text.startswith("4-8K: TTFT P99 is 2.02 s") for text in found.texts)


@pytest.mark.parametrize(
    "rows",
    [
        [trace(0, tokens=1, ttft_s=0.0)],
        [trace(0, ttft_s=1e-6), trace(1, ttft_s=1e5, tpot_s=0.0)],
        [trace(0, stream=False, choices=[]) | {"ttft_s": None}],
        [failure(0)],
        [bench(6000, failed=10)],
        [bench(6000, detailed=False)],
        [bench(6000, start_times=[])],
    ],
)
@pytest.mark.slow
def test_thin_runs_have_pages_too(tmp_path, rows):
    run = write(tmp_path / "run.jsonl", rows)
    assert "Throughput" in page(tmp_path, "report", run).texts
    baseline = write(tmp_path / "a.jsonl", tiered())
    assert {"FAIL", "UNKNOWN"} & set(page(tmp_path, "compare", baseline, run).texts)


def test_a_large_runs_page_stays_small(tmp_path):
    page(tmp_path, "report", write(tmp_path / "run.jsonl", tiered(4000, tokens=2)))
    assert (tmp_path / "page.html").stat().st_size < 150_000


def test_a_page_never_replaces_a_measurement(tmp_path):
    run = write(tmp_path / "run.jsonl", tiered())
    before = run.read_bytes()
    everytoken("report", run, "--html", run).refused("end it in .html")
    assert run.read_bytes() == before
    everytoken("report", run, "--html", tmp_path).refused("cannot write")


def test_a_page_replaces_no_input_under_any_name(tmp_path):
    run = write(tmp_path / "run.txt", tiered())
    (gate := tmp_path / "gate.toml").write_text("")
    (link := tmp_path / "link.html").symlink_to(run)
    for target in (run, link, gate):
        everytoken("compare", run, run, "--gate", gate, "--html", target).refused("the inputs")
    everytoken("report", run, "--html", link).refused("the inputs")
    assert everytoken("report", run).code == 0 and not gate.read_text()
