"""The intervals must cover the truth: noise is not a gain, and a gain is not noise."""

from pathlib import Path

import numpy as np
import pytest

from everytoken.judge.bootstrap import latency_changes, throughput_change
from everytoken.judge.report import figures_of
from everytoken.judge.runs.run import ROW, Run
from tests.judge.runs import tiered

TRIALS = 100


def noisy_run(random, work_s, *, noise=0.1, batch=1, paired=True):
    """Each `batch` of requests in a row shares its noise."""
    count = len(work_s)
    rows = np.zeros(count, ROW)
    factors = np.repeat(random.lognormal(0, noise, count // batch), batch)
    rows["duration_s"] = rows["ttft_s"] = work_s * factors
    rows["started_s"] = np.arange(count) * 1000.0
    rows["output_tokens"] = 100
    rows["prompt"] = np.arange(1, count + 1) * paired
    return Run(Path("run"), "traces", rows)


def changes(*runs):
    figures = tuple(map(figures_of, runs))
    throughput = throughput_change(runs, figures, seed=0)[0]
    return {"tokens_per_s": throughput, **latency_changes(runs, figures, "ttft")}


@pytest.mark.parametrize(
    ("count", "settings", "most"),
    [(10, {}, 10), (50, {}, 10), (50, {"paired": False}, 10), (120, {"batch": 4}, 15)],
)
def test_noise_is_seldom_called_a_change(count, settings, most):
    random = np.random.default_rng(1)
    called = 0
    for _ in range(TRIALS):
        work_s = random.uniform(1, 3, count)
        runs = tuple(noisy_run(random, work_s, **settings) for _ in range(2))
        called += throughput_change(runs, tuple(map(figures_of, runs)), 0)[0].finding != "noise"
    assert called <= most


def test_pairing_finds_a_small_gain_among_prompts_that_differ_widely():
    random = np.random.default_rng(2)
    work_s = random.uniform(1, 30, 50)
    for paired, finding in ((True, "better"), (False, "noise")):
        runs = (noisy_run(random, work_s * s, noise=0.005, paired=paired) for s in (1, 0.97))
        found = changes(*runs)
        assert found["tokens_per_s"].finding == found["ttft_p50_s"].finding == finding


def test_a_large_run_has_the_interval_that_theory_gives():
    random, count = np.random.default_rng(3), 50_000
    found = changes(*(noisy_run(random, np.ones(count)) for _ in range(2)))
    low, high = found["tokens_per_s"].interval
    assert high - low == pytest.approx(2 * 1.96 * 0.1 * np.sqrt(2 / count), rel=0.15)


@pytest.mark.parametrize(
    ("count", "p50", "p99"),
    [(7, "unknown", "unknown"), (8, "worse", "unknown"), (100, *["worse"] * 2)],
)
def test_few_requests_give_no_finding(compare, count, p50, p99):
    found = compare(tiered(count), tiered(count, ttft_s=1.2))["tiers"]["4-8K"]["changes"]
    assert (found["ttft_p50_s"]["finding"], found["ttft_p99_s"]["finding"]) == (p50, p99)


def test_the_same_runs_give_the_same_interval():
    random = np.random.default_rng(4)
    runs = [noisy_run(random, np.ones(30)) for _ in range(2)]
    assert changes(*runs) == changes(*runs)
