"""Real results from a DCU, against the figures published with them."""

import json

import pytest
from pytest import approx

from tests.support.command import PUBLISHED, everytoken, needs_published

pytestmark = needs_published
STOCK, TUNED, FAILED = (PUBLISHED / "dcu-runs" / name for name in ("stock", "tuned", "all-failed"))


def test_tuned_passes_against_stock(compare, contest):
    result = contest(STOCK, TUNED)
    assert (result["verdict"], result["score"]) == ("pass", approx(69.57, abs=0.005))
    assert result["summary"] == (
        "Within every limit; all 150 requests sent, answered and compared; 24% faster; "
        "53 of 150 answers drift; accuracy not measured"
    )
    assert compare(STOCK, TUNED)["verdict"] == "pass"
    tpot = result["tpot"]["p99_s"]
    assert (tpot["candidate"], tpot["baseline"]) == approx((0.0704, 0.0718), abs=5e-5)


def test_stock_breaks_the_ttft_limit_in_the_longer_tiers(compare, contest):
    tiers = compare(TUNED, STOCK)["tiers"]
    assert all("ttft_p50_s" in tiers[name]["broken"] for name in ("8-16K", "16-32K"))
    reasons = contest(TUNED, STOCK)["reasons"]
    assert [reason.split(" P99")[0] for reason in reasons] == ["8-16K: TTFT", "16-32K: TTFT"]


def test_all_failed_fails(contest):
    result = contest(STOCK, FAILED)
    assert (result["verdict"], result["score"]) == ("fail", 0)


@pytest.mark.parametrize("run", [STOCK, TUNED])
def test_the_figures_are_those_that_the_benchmark_printed(run):
    tiers = everytoken("report", run, "--json").json["tiers"]
    assert list(tiers) == ["4-8K", "8-16K", "16-32K"]
    for name, tier in tiers.items():
        printed = json.loads((run / f"{name}.json").read_text())
        assert tier["tokens_per_s"] == approx(printed["output_throughput"])
        for metric in ("ttft", "tpot", "itl"):
            expected_s = printed[f"p99_{metric}_ms"] / 1000
            assert tier[f"{metric}_s"]["p99"] == approx(expected_s, rel=1e-3)
