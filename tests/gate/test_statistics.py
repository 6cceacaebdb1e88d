"""Seeded simulations: noise is seldom called a change, and a change is seldom called noise.

`python -m benchmarks.gate_statistics` runs the same model for longer, and prints the rates.
"""

import math
from collections import Counter

import numpy as np
import pytest

from everytoken.gate.changes import Latencies, Rate
from everytoken.gate.matching import match
from everytoken.gate.noise import Blocks, chance_of_counts
from everytoken.gate.part import Part
from everytoken.store.stats import time_shares
from tests.gate.days import two_days
from tests.gate.services import LOADS, finding_of, judge, scaled, two_runs
from tests.support.runs import tiered


def ways_of(load):
    return ("prompts", "nothing") if load.clients else ("arrivals", "prompts", "nothing")


def is_found(part, name, percent):
    """Whether the interval leaves out 0, without the cost of finding its ends."""
    chance = part.latencies(name).chance_of_rise(percent)
    before, after = part.percentiles(name, percent)
    return chance < 0.025 if after > before else chance > 0.975


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADS)
def test_equal_services_give_each_finding_about_5_times_in_100(name):
    random, load, found = np.random.default_rng(1), LOADS[name], Counter()
    ways = ways_of(load) * (100 // len(ways_of(load)))
    for same in ways:
        part = Part(*match(*two_runs(random, load, same=same)).both)
        found["throughput"] += finding_of(part, "tokens_per_s") != "noise"
        for latency in ("ttft", "tpot"):
            found.update((latency, p) for p in (50, 99) if is_found(part, latency, p))
    assert max(found.values()) <= 0.13 * len(ways), found  # 5 in 100, and this test's own noise
    assert 0.015 <= found.total() / 5 / len(ways) <= 0.075, found


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADS)
def test_equal_services_fail_at_most_5_times_in_100(name):
    random, load = np.random.default_rng(2), LOADS[name]
    ways = ways_of(load) * (30 // len(ways_of(load)))
    runs = (two_runs(random, load, same=same, most_tokens=12_000) for same in ways)
    verdicts = Counter(judge(*pair)[0] for pair in runs)
    assert verdicts["fail"] <= 1 and verdicts["pass"] >= 26, verdicts


@pytest.mark.slow
@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize("traffic", ["chat", "agents"])
def test_equal_days_mostly_pass_and_a_slower_one_fails(traffic, is_paired):
    random = np.random.default_rng(12)
    verdicts = Counter(judge(*two_days(random, traffic, is_paired=is_paired))[0] for _ in range(20))
    # Twenty trials stray by a few. The benchmark has the rates.
    assert verdicts["fail"] <= 1 and verdicts["pass"] >= (17 if is_paired else 15), verdicts
    assert judge(*two_days(random, traffic, is_paired=is_paired, slowdown=1.5))[0] == "fail"


@pytest.mark.slow
def test_a_noisy_p99_alone_seldom_fails():
    random, verdicts, over = np.random.default_rng(3), Counter(), 0
    for _ in range(100):
        runs = two_runs(random, LOADS["serial"], same="prompts", count=150)
        stalls = np.where(random.random((2, 150)) < 0.015, 10, 1)
        runs = [scaled(run, "ttft_s", own) for run, own in zip(runs, stalls, strict=True)]
        verdict, whole = judge(*runs)
        before, after = whole.percentiles("ttft", 99)
        verdicts[verdict] += 1
        over += after > 1.5 * before
    assert over >= 20 and verdicts["fail"] <= 5, (over, verdicts)


@pytest.mark.slow
def test_a_slowdown_of_10_percent_is_found_8_times_in_10():
    random, found = np.random.default_rng(4), Counter()
    for _ in range(50):
        verdict, whole = judge(*two_runs(random, LOADS["serial"], same="prompts", slowdown=1.1))
        found[verdict] += 1
        found["throughput"] += finding_of(whole, "tokens_per_s") == "worse"
        found.update(name for name in ("ttft", "tpot") if is_found(whole, name, 50))
    assert min(found[key] for key in ("fail", "throughput", "ttft", "tpot")) >= 40, found


@pytest.mark.parametrize("name", LOADS)
@pytest.mark.slow
def test_a_slowdown_of_30_percent_fails_under_every_load(name):
    random = np.random.default_rng(5)
    for same in ways_of(LOADS[name]) * 3:
        assert judge(*two_runs(random, LOADS[name], same=same, slowdown=1.3))[0] == "fail"


@pytest.mark.slow
def test_a_tail_of_3_in_100_that_is_ten_times_slower_never_passes():
    random, verdicts = np.random.default_rng(10), Counter()
    for _ in range(20):
        baseline, candidate = two_runs(random, LOADS["serial"], same="prompts")
        is_slow = np.isin(np.arange(300), random.choice(300, 9, replace=False))
        candidate = scaled(candidate, "ttft_s", np.where(is_slow, 10, 1))
        verdicts[judge(baseline, candidate)[0]] += 1
    assert verdicts["fail"] >= 7 and not verdicts["pass"], verdicts


def test_a_gross_slowdown_fails_though_it_grows_with_each_turn():
    random = np.random.default_rng(11)
    baseline, candidate = two_runs(random, LOADS["serial"], same="prompts", count=40)
    candidate = scaled(baseline, "ttft_s", np.geomspace(1.02, 20, 40))
    assert judge(baseline, candidate)[0] == "fail"


def test_a_candidate_that_slows_down_halfway_is_not_excused_as_drift():
    baseline, candidate = two_runs(np.random.default_rng(6), LOADS["serial"], same="prompts")
    candidate = scaled(candidate, "tpot_s", np.repeat([1, 2], 150))
    assert judge(baseline, candidate)[0] == "fail"


def test_the_interval_covers_the_true_change():
    random, covered = np.random.default_rng(7), Counter()
    for _ in range(40):
        part = Part(*match(*two_runs(random, LOADS["serial"], same="prompts", slowdown=1.2)).both)
        for percent in (50, 99):
            change = part.latency_change("ttft", percent)
            covered[percent] += change.interval[0] <= 0.2 <= change.interval[1]
            assert change.interval[0] <= change.change + 1e-12 <= change.interval[1] + 2e-12
            assert (change.finding == "worse") == is_found(part, "ttft", percent)
    assert min(covered.values()) >= 35, covered


def test_pairing_finds_a_small_gain_among_prompts_that_differ_widely():
    random = np.random.default_rng(8)
    work_s, keys = random.uniform(1, 30, 50), np.arange(1, 51)
    before, after = (work_s * scale * random.lognormal(0, 0.005, 50) for scale in (1, 0.97))
    order = random.permutation(50)
    for others, finding in ((keys, "better"), (keys + 50, "noise")):
        latencies = Latencies(Blocks(keys, others[order]), (before, after[order]))
        assert latencies.change(50).finding == finding


def test_a_large_run_has_the_interval_that_theory_gives():
    random, count = np.random.default_rng(9), 50_000
    blocks, tokens = Blocks(np.arange(count), np.arange(count) + count), np.ones(count)
    costs = tuple(random.lognormal(0, 0.1, (2, count)))
    low, high = Rate(blocks, amounts=(tokens, tokens), costs=costs).change(1, 1).interval
    assert high - low == pytest.approx(2 * 1.96 * 0.1 * np.sqrt(2 / count), rel=0.25)


def test_fishers_test_is_exact():
    assert chance_of_counts((0, 4), (4, 4)) == pytest.approx(1 / math.comb(8, 4))
    assert chance_of_counts((1, 4), (3, 4)) == pytest.approx(17 / 70)
    assert chance_of_counts((3, 4), (1, 4)) == 1


def test_shares_of_time_sum_to_the_busy_time():
    starts_s, durations_s = np.array([0.0, 1, 10, 10]), np.array([2.0, 2, 1, 0])
    assert time_shares(starts_s, durations_s).tolist() == [1.5, 1.5, 1, 0]


@pytest.mark.parametrize(
    ("count", "p50", "p99"),
    [(7, "unknown", "unknown"), (8, "worse", "unknown"), (100, "worse", "worse")],
)
def test_few_requests_give_no_finding(compare, count, p50, p99):
    found = compare(tiered(count), tiered(count, ttft_s=1.2))["tiers"]["4-8K"]["changes"]
    assert (found["ttft_p50_s"]["finding"], found["ttft_p99_s"]["finding"]) == (p50, p99)
