import os
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from pytest import approx

from everytoken import units
from everytoken.store import gaps
from tests.support.command import everytoken
from tests.support.runs import bench, failure, tiered, trace, write, write_bench


def assert_exact(spread, samples):
    assert spread["count"] == len(samples)
    expected = [np.mean(samples), *np.percentile(samples, [50, 90, 95, 99, 100])]
    names = ("mean", "p50", "p90", "p95", "p99", "max")
    assert [spread[name] for name in names] == approx(expected, rel=1e-12)


@pytest.mark.parametrize("count", [1, 2, 7, 250])
def test_percentiles_are_numpys(report, count):
    ttfts_s, tpots_s = np.random.default_rng(count).lognormal(size=(2, count)).round(2).tolist()
    total = report([trace(n, ttft_s=ttfts_s[n], tpot_s=tpots_s[n]) for n in range(count)])["total"]
    assert_exact(total["ttft_s"], ttfts_s)
    assert_exact(total["tpot_s"], tpots_s)


def test_a_chunk_of_k_tokens_gives_k_gaps(report, monkeypatch):
    monkeypatch.setattr(gaps, "_PENDING", 62)
    monkeypatch.setattr(gaps, "_UNSORTED", 100)
    random = np.random.default_rng(0)
    rows, expected = [], []
    for number in range(40):
        gaps_us = random.integers(4_000_000, size=11)
        tokens = random.integers(1, 2 + 3 * (number % 2), size=11)
        rows.append(trace(number, prompt_tokens=1000 * number))
        chunks = {"chunk_at_us": gaps_us.cumsum().tolist(), "chunk_tokens": tokens.tolist()}
        rows[-1]["choices"][0] |= chunks
        expected += np.repeat(gaps_us[1:] / 1e6 / tokens[1:], tokens[1:]).tolist()
    assert_exact(report(rows)["total"]["itl_s"], expected)


def test_gaps_are_the_same_however_the_counts_are_spelled(tmp_path, report):
    rows = [trace(0), trace(1)]
    rows[1]["choices"][0]["chunk_tokens"][5] = 2
    (compact := tmp_path / "compact.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
    itl_s = everytoken("report", compact, "--json").json["total"]["itl_s"]
    assert itl_s == report(rows)["total"]["itl_s"] and itl_s["count"] == 21
    rows[0]["choices"][0]["chunk_tokens"].pop()
    compact.write_bytes(msgspec.json.Encoder().encode_lines(rows))
    everytoken("report", compact).refused("line 1", "differ in length")


def test_a_tier_holds_its_lower_edge(report):
    sizes = (4095, 4096, 8191, 8192, 16_384, 32_768, None)
    tiers = report([trace(n, prompt_tokens=size) for n, size in enumerate(sizes)])["tiers"]
    counts = {name: tier["requests"] for name, tier in tiers.items()}
    assert counts == {"0-4K": 1, "4-8K": 2, "8-16K": 1, "16-32K": 1, "32K+": 1, "unknown": 1}


def test_throughput_divides_by_the_time_with_a_request_open(report):
    # Open from 0 to 3, and from 100 to 102.
    rows = [trace(n, started_at=start) for n, start in enumerate((1, 100, 0))]
    total = report(rows)["total"]
    assert (total["busy_s"], total["tokens_per_s"]) == approx((5, 33 / 5))
    assert total["concurrency"] == approx(6 / 5)


def test_a_failure_costs_time_and_gives_no_tokens_and_no_latency(report):
    total = report([trace(0), trace(1, ttft_s=7, outcome="truncated")])["total"]
    assert total["outcomes"] == {"ok": 1, "truncated": 1}
    assert total["tokens_per_s"] == approx(11 / 10)
    assert total["ttft_s"]["max"] == 1


def test_each_choice_gives_a_tpot_and_the_request_counts_once(report):
    row = trace(0, output_tokens=22)
    row["choices"].append(trace(0, tpot_s=0.3)["choices"][0] | {"index": 1})
    total = report([row], "--slo-tpot", 0.2)["total"]
    assert (total["requests"], total["output_tokens"], total["ttft_s"]["count"]) == (1, 22, 1)
    assert_exact(total["tpot_s"], [0.1, 0.3])
    assert total["goodput"]["missed"] == 1


def test_an_answer_that_was_not_streamed_has_no_ttft(report):
    total = report([trace(0, stream=False, choices=[]) | {"ttft_s": None}])["total"]
    assert (total["completed"], total["ttft_s"]["p99"], total["duration_s"]["p99"]) == (1, None, 2)


@pytest.mark.parametrize(
    ("row", "met", "missed"),
    [
        (trace(0), 1, 0),
        (trace(0, ttft_s=3), 0, 1),
        (trace(0, tpot_s=0.3), 0, 1),
        (trace(0, tpot_s=0.3, held_back_s=2.0), 1, 0),
        (failure(0), 0, 1),
        (failure(0, outcome="rejected", status=413), 0, 0),
        (failure(0, outcome="cancelled", status=None), 0, 0),
    ],
)
def test_goodput(report, row, met, missed):
    goodput = report([row], "--slo-ttft", 2, "--slo-tpot", 0.2)["total"]["goodput"]
    assert (goodput["met"], goodput["missed"]) == (met, missed)
    assert goodput["tokens_per_s"] == approx(met * 11 / row["duration_s"])


def test_an_unstreamed_answer_may_take_the_first_limit_and_the_second_for_each_token(tmp_path):
    whole = {"stream": False, "ttft_s": None, "choices": []}  # of 11 tokens
    rows = [trace(n) | whole | {"duration_s": took} for n, took in enumerate((3.9, 4.1, 48))]
    run, limits = write(tmp_path / "run.jsonl", rows), ("--slo-ttft", 2, "--slo-tpot", 0.2)
    goodput = everytoken("report", run, *limits, "--json").json["total"]["goodput"]
    assert (goodput["met"], goodput["missed"], goodput["unjudged"]) == (1, 2, 0)
    assert "so it needs both" in everytoken("report", run, *limits[:2]).out


def test_skip_drops_each_tiers_first_arrivals_whatever_the_order_of_lines(report):
    rows = tiered(5)
    for row in rows[0:2] + rows[5:7] + rows[10:12]:
        row["ttft_s"] = 100
    result = report(rows[::-1], "--skip", 2)
    assert (result["skipped"], result["total"]["requests"]) == (6, 9)
    assert result["total"]["ttft_s"]["max"] == 1


def test_skip_never_takes_a_failure_of_no_tier_for_a_warm_up(report):
    outcomes = report([failure(0), trace(1), trace(2)], "--skip", 1)["total"]["outcomes"]
    assert outcomes == {"ok": 1, "engine_error": 1}


def test_a_bench_file_is_one_tier_by_its_mean_prompt(tmp_path):
    result = bench(0, count=2, input_lens=[1000, 17_000])
    tiers = everytoken("report", write(tmp_path / "a.json", [result]), "--json").json["tiers"]
    assert list(tiers) == ["8-16K"]
    assert tiers["8-16K"]["tokens_per_s"] == approx(result["output_throughput"])


@pytest.mark.parametrize("detailed", [True, False])
def test_bench_failures_count_and_their_zeros_do_not(tmp_path, detailed):
    result = bench(6000, failed=6, detailed=detailed)
    total = everytoken("report", write(tmp_path / "a.json", [result]), "--json").json["total"]
    assert total["outcomes"] == {"ok": 4, "failed": 6}
    assert total["ttft_s"]["p50"] == approx(1.0015)


def test_the_table_shows_the_figures_and_no_control_character(tmp_path):
    rows = [*tiered(model="m\x1b[2J[red]"), failure(99)]
    ran = everytoken("report", write(tmp_path / "run.jsonl", rows))
    lines = [line.split() for line in ran.out.splitlines()]
    assert ["8-16K", "10", "13,000", "11", "5.50", "0.500", "0.500", "100.0%"] in lines
    assert ["all", "30", "1", "96.8%"] in lines
    assert "too few requests for a P99" in ran.out
    assert "\x1b" not in ran.out and "[red]" in ran.out


def test_a_terminal_without_unicode(tmp_path):
    run = write(tmp_path / "run.jsonl", [trace(0, model="通义")])
    command = [sys.executable, "-m", "everytoken", "report", run]
    out = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert rb"\u901a\u4e49" in out


@pytest.mark.parametrize("limit", ["0", "-1", "nan", "inf"])
def test_a_limit_must_be_above_zero(tmp_path, limit):
    everytoken("report", write_bench(tmp_path), "--slo-ttft", limit).refused("--slo-ttft")


@pytest.mark.slow
def test_the_scale_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.report_scale", "--requests", "400"]
    root = Path(__file__).parents[2]
    ran = subprocess.run([*command, "--tokens", "8"], cwd=root, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "the last 100 requests of 4,000" in ran.stdout


def fleet(tmp_path):
    """Two replicas. Tenant a has 3 requests, one of them cancelled, and an embedding."""
    embedding = failure(4, outcome="ok", status=200, endpoint="/v1/embeddings") | {
        "prompt_tokens": 7
    }
    rows = [
        trace(0, tenant="a", cached_tokens=1000, session="s"),
        trace(1, tenant="a", outcome="cancelled", tokens=5),
        trace(2, tenant="b", ttft_s=3.0, model="other"),
        trace(3, tenant="a"),
        embedding | {"tenant": "a"},
        trace(5),
    ]
    for name, own in (("x", rows[:3]), ("y", rows[3:])):
        write(tmp_path / name / "t.jsonl", [row | {"labels": {"replica": name}} for row in own])
    return tmp_path / "x", tmp_path / "y"


def test_usage_by_tenant_counts_every_token_of_every_replica(tmp_path):
    runs = fleet(tmp_path)
    report = everytoken("report", *runs, runs[0], "--by", "tenant", "--json").json
    assert report["total"]["requests"] == 5 and list(report["groups"]) == ["a", "b", ""]
    assert report["groups"]["a"]["usage"] == {
        "requests": 4,
        "prompt_tokens": 18_007,
        "cached_tokens": 1000,
        "output_tokens": 27,
        "uncounted": 1,  # it was cancelled before its cache hits were told
        "engine_s": 0,
        "untimed": 4,
        "cache_unknown": 3,
    }
    assert (report["groups"]["a"]["completed"], report["groups"]["b"]["ttft_s"]["p99"]) == (2, 3)
    lines = [
        line.split() for line in everytoken("report", *runs, "--by", "tenant").out.splitlines()
    ]
    assert ["a", "4", "18,007", "1,000+", "27", "1"] in lines


@pytest.mark.parametrize(
    ("by", "requests"),
    [
        ("model", {"m": 5, "other": 1}),
        ("session", {"": 5, "s": 1}),
        ("label:replica", {"x": 3, "y": 3}),
        ("label:absent", {"": 6}),
    ],
)
def test_other_groups(tmp_path, by, requests):
    groups = everytoken("report", *fleet(tmp_path), "--by", by, "--json").json["groups"]
    assert {name: group["usage"]["requests"] for name, group in groups.items()} == requests


def test_a_run_of_embeddings_alone_has_its_usage(tmp_path):
    run = write(tmp_path / "run.jsonl", [trace(0, endpoint="/v1/embeddings", tenant="a")])
    ran = everytoken("report", run, "--by", "tenant", "--html", tmp_path / "page.html")
    assert ran.code == 0 and "6,000" in ran.out


def test_requests_are_chosen_by_time_and_tenant(tmp_path):
    runs, since = fleet(tmp_path), "2023-11-14T22:30:00Z"  # when the second request arrived
    ran = everytoken("report", *runs, "--since", since, "--tenant", "a", "--tenant", "b")
    assert "3 requests" in ran.out and "Only requests of tenants 'a', 'b' from 2023-11-1" in ran.out
    assert everytoken("report", *runs, "--until", since, "--json").json["total"]["requests"] == 1
    everytoken("report", *runs, "--since", "1h").refused("its requests arrived from 2023-11-1")
    everytoken("report", *runs, "--by", "team").refused("label:NAME")
    everytoken("report", write_bench(tmp_path / "b"), "--tenant", "a").refused("need traces")


def test_gaps_that_were_not_observed_are_no_samples(report):
    row = trace(0)
    row["choices"][0]["gaps_observed"] = False
    assert report([row, trace(1)])["total"]["itl_s"]["count"] == 10


def test_goodput_says_how_many_it_did_not_judge(tmp_path):
    whole = [trace(n, stream=False, choices=[]) | {"ttft_s": None} for n in range(10, 110)]
    out = everytoken("report", write(tmp_path / "run.jsonl", tiered()[:10] + whole)).out
    assert "leave out 100 request(s)" in out and "too few requests for a P99 in 4-8K (10)" in out


def test_figures_have_the_digits_that_show_a_difference():
    assert (units.share(19_995 / 20_000), units.share(1e-5)) == ("99.98%", "0.001%")
    assert (units.share(1), units.share(0)) == ("100.0%", "0.0%")
    assert units.apart(3.0004, 3) == ("3.0004 s", "3.0000 s")
    assert units.apart(0.45, 0.45) == ("450.0 ms", "450.0 ms")
