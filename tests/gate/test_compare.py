import math

import pytest
from pytest import approx

from tests.support.command import everytoken
from tests.support.runs import PROMPT_TOKENS, bench, failure, tiered, trace, write, write_bench


def verdicts(result):
    return [tier["verdict"] for tier in result["tiers"].values()]


def warned(result, words):
    return any(words in warning for warning in result["warnings"])


def test_no_change_scores_60(contest):
    result = contest(tiered(100), tiered(100))
    assert (result["verdict"], result["score"], result["warnings"]) == ("pass", approx(60), [])
    scores = {name: tier["score"] for name, tier in result["tiers"].items()}
    assert scores == approx({"4-8K": 12, "8-16K": 30, "16-32K": 18})


def test_a_gain_scores_by_the_formula(contest):
    result = contest(tiered(), tiered(changes={"8-16K": {"ttft_s": 0.5, "tpot_s": 0.05}}))
    assert result["score"] == approx(12 + 50 * (0.6 + 0.4 * (1 - math.exp(-1.3))) + 18)
    assert result["tiers"]["8-16K"]["changes"]["tokens_per_s"]["finding"] == "better"


def test_the_official_check_value(contest, tmp_path):
    def run(name, *rates):
        changes = {t: {"output_throughput": r} for t, r in zip(PROMPT_TOKENS, rates, strict=True)}
        return write_bench(tmp_path / name, changes, detailed=False)

    result = contest(run("official", 12.966, 10.037, 5.771), run("ours", 12.95, 10.03, 5.75))
    assert result["score"] == approx(59.9119, abs=0.001)


@pytest.mark.parametrize(("ttft_s", "verdict"), [(0.45, "pass"), (0.451, "fail")])
def test_ttft_over_the_limit_zeroes_its_tier_alone(contest, ttft_s, verdict):
    result = contest(tiered(ttft_s=0.3), tiered(ttft_s=0.3, changes={"8-16K": {"ttft_s": ttft_s}}))
    assert verdicts(result) == ["pass", verdict, "pass"]
    if verdict == "fail":
        assert result["score"] == approx(30)
        assert result["reasons"] == [
            "8-16K: TTFT P99 is 451.0 ms, over the limit of 450.0 ms "
            "(1.5 times the baseline's 300.0 ms)"
        ]


def test_tpot_over_the_limit_zeroes_every_tier(contest):
    result = contest(tiered(), tiered(changes={"16-32K": {"tpot_s": 0.151}}))
    assert (verdicts(result), result["score"]) == (["fail"] * 3, 0)
    assert "TPOT P99 is 151.0 ms" in result["reasons"][0]


def test_tpot_is_pooled_and_not_judged_by_tier(contest):
    baseline = tiered(changes={"4-8K": {"tpot_s": 0.02}})
    assert contest(baseline, tiered())["verdict"] == "pass"


@pytest.mark.parametrize(("failures", "verdict"), [(1, "pass"), (2, "fail")])
def test_completion_may_drop_by_one_percent(contest, failures, verdict):
    # The failures have no length of their own, and take that of the baseline's same prompt.
    candidate = tiered(100)
    candidate[100 : 100 + failures] = [failure(100 + n, started_at=0) for n in range(failures)]
    assert verdicts(contest(tiered(100), candidate)) == ["pass", verdict, "pass"]


def test_a_failure_of_an_unknown_prompt_counts_against_its_neighbours_tier(contest):
    result = contest(tiered(), [*tiered(), failure(99)])
    assert verdicts(result) == ["pass", "pass", "fail"]
    assert warned(result, "nearest in time")


def test_a_missing_tier_fails(contest):
    result = contest(tiered(), tiered()[:20])
    assert (result["reasons"], result["score"]) == (
        ["16-32K: missing from the candidate"],
        approx(42),
    )


def test_requests_outside_the_gate_cannot_pass_it(contest):
    result = contest(tiered(prompt_tokens=100), tiered(prompt_tokens=100))
    assert verdicts(result) == ["fail"] * 3
    assert warned(result, "30 of the candidate's requests are in no tier")


def test_all_failed_traces_fail(contest):
    result = contest(tiered(), [failure(n) for n in range(30)])
    assert (verdicts(result), result["score"]) == (["fail"] * 3, 0)


@pytest.mark.parametrize("detailed", [True, False])
def test_all_failed_bench_results_fail_and_are_no_baseline(contest, tmp_path, detailed):
    good = write_bench(tmp_path / "good", detailed=detailed)
    bad = write_bench(tmp_path / "bad", failed=10, detailed=detailed)
    result = contest(good, bad)
    assert (verdicts(result), result["score"]) == (["fail"] * 3, 0)
    everytoken("compare", bad, good).refused("no request completed")
    everytoken("compare", bad, bad).refused("no request completed")


def test_a_candidate_without_timings_cannot_pass_a_latency_limit(contest):
    whole = [row | {"ttft_s": None} for row in tiered(stream=False, choices=[])]
    assert "needs streamed requests" in contest(tiered(), whole)["reasons"][0]


@pytest.mark.parametrize("detailed", [(True, False), (False, True), (False, False)])
def test_summaries_give_the_verdict_of_detailed_results(contest, tmp_path, detailed):
    def judged(before, after):
        changes = {"4-8K": {"ttft_s": 0.5}, "8-16K": {"ttft_s": 2}}
        baseline = write_bench(tmp_path / "a", detailed=before)
        return contest(baseline, write_bench(tmp_path / "b", changes, detailed=after))

    exact, summary = judged(True, True), judged(*detailed)
    assert verdicts(summary) == verdicts(exact) == ["pass", "fail", "pass"]
    assert summary["score"] == approx(exact["score"])
    assert summary["score_interval"] is None and warned(summary, "--save-detailed")


def test_traces_compare_with_bench_results(contest, tmp_path):
    result = contest(write_bench(tmp_path / "bench"), tiered())
    assert result["score"] == approx(60, abs=0.2)
    assert result["outputs"] is None and warned(result, "one run is traces")


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (tiered(12), "12 requests against 10"),
        (tiered(changes={"4-8K": {"prompt_tokens": 5000}}), "5,000 mean prompt tokens"),
        (tiered(tokens=5), "5 mean output tokens against 11"),
        (tiered(started_at=0), "10.0 requests open at once against 1.0"),
        (tiered(model="other"), "the model is other against m"),
        ([row | {"prompt_hash": row["id"]} for row in tiered()], "0 of 10 prompts in common"),
    ],
)
def test_it_warns_when_the_workloads_differ(compare, candidate, words):
    assert warned(compare(tiered(), candidate), words)


def test_it_warns_of_too_few_requests_for_a_p99(compare):
    assert warned(compare(tiered(99), tiered(99)), "too few requests for a P99 in 4-8K (99)")


def test_outputs_pair_by_prompt_and_show_where_they_part(compare):
    candidate = tiered()
    candidate[3] = trace(3, ids=[0, 1, 2, 3, 99, 5, 6, 7, 8, 9, 10])
    candidate[4] = trace(4, tokens=7)
    outputs = compare(tiered(), candidate[::-1])["outputs"]
    assert (outputs["unit"], outputs["paired"], outputs["changed"]) == ("token", 30, 2)
    keys = ("candidate_request", "position", "baseline", "candidate")
    assert [[difference[key] for key in keys] for difference in outputs["differences"]] == [
        ["request-3", 4, 4, 99],
        ["request-4", 7, 7, None],
    ]


def test_traces_without_ids_claim_nothing_about_outputs(compare):
    candidate = tiered()
    for row in candidate:
        row["choices"][0]["token_ids"] = None
    assert compare(tiered(), candidate)["outputs"] is None


def test_a_baseline_that_disagrees_with_itself_is_named(compare):
    again = trace(99, ids=[5] * 11, prompt_hash=trace(0)["prompt_hash"])
    outputs = compare([again, *tiered()], tiered())["outputs"]
    assert (outputs["changed"], outputs["unsteady"]) == (0, 1)


def test_bench_outputs_pair_as_far_as_the_prompt_lengths_agree(compare, tmp_path):
    texts = ["the same answer", "the sane answer", "the same answer"]
    candidate = bench(6000, count=3, generated_texts=texts, input_lens=[6000, 6001, 7000])
    outputs = compare([bench(6000)], [candidate])["outputs"]
    assert (outputs["unit"], outputs["paired"], outputs["changed"]) == ("character", 2, 1)
    assert outputs["differences"][0]["position"] == 6


def test_the_terminal_ends_with_the_verdict_and_its_reasons(tmp_path):
    baseline = write(tmp_path / "a.jsonl", tiered())
    ran = everytoken(
        "compare", baseline, write(tmp_path / "b.jsonl", tiered()[10:]), "--gate=contest"
    )
    verdict, reason = ran.out.splitlines()[-2:]
    assert ran.code == 1 and verdict.startswith("FAIL score 48.00 (before accuracy")
    assert reason == "  4-8K: missing from the candidate"
