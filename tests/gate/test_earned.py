"""A pass covers every request of the baseline, in every group, pair by pair."""

import pytest

from everytoken.store.replayed import mark_of
from tests.support.runs import traffic, words, write

MESSAGES = {"endpoint": "/v1/messages"}
BROKEN = {"outcome": "engine_error"}
GROUPS = {
    "/v1/messages, streamed": MESSAGES,
    "/v1/chat/completions, not streamed": {"stream": False},
    "tenant small": {"tenant": "small"},
    "small, 0-4K": {"model": "small"},
}


def run(own=lambda number: {}, *, count=120, is_replay=False, **more):
    """`own` may give `choice`, whose keys go into the first choice."""

    def each(number):
        ids = {"id": f"again-{number}", "replay_of": f"request-{number}", "capture": "full"}
        return {"temperature": 0, **(ids if is_replay else {}), **own(number)}

    rows = traffic(count, seed=int(is_replay), each=each, **more)
    for row in rows:
        extra = row.pop("choice", {})
        for choice in row["choices"]:
            choice |= extra
    return rows


def again(own=lambda number: {}, **more):
    return run(own, is_replay=True, **more)


def group(settings, **more):
    """Twenty of 400."""
    return lambda number: {"tenant": "large", **({} if number % 20 else settings | more)}


def call(name="read", *, valid=True, digest="a"):
    choice = {"token_ids": None, "showed": "t", "tool_calls": [{"name": name, "valid": valid}]}
    return {**MESSAGES, "ids_complete": False, "choice": choice | {"digest": f"key-{digest}"}}


def assert_is(result, verdict, words):
    assert result["verdict"] == verdict, result["summary"]
    assert any(words in reason for reason in result["reasons"]), result["reasons"]


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.slow
def test_a_small_group_cannot_die_unseen(compare, name):
    own, gate = GROUPS[name], "limits.completion_drop = 0.1"
    baseline = run(group(own), count=400)
    assert_is(compare(baseline, again(group(own, **BROKEN), count=400), gate=gate), "fail", name)
    unsent = [row for at, row in enumerate(again(group(own), count=400)) if at % 20]
    result = compare(baseline, unsent)
    assert_is(result, "unknown", f"{name}: the candidate has 0 of the baseline's 20")
    counts = [result["coverage"][key] for key in ("requests", "sent", "answered", "compared")]
    assert counts == [400, 380, 380, 380]


def test_a_group_that_came_all_at_once_has_its_own_blocks(compare):
    def burst(**more):
        return lambda number: {"tenant": "burst", **more} if number < 50 else {"tenant": "rest"}

    result = compare(run(burst(), count=400), again(burst(tpot_s=0.028), count=400))
    assert_is(result, "fail", "tenant burst: TPOT P50")


def test_what_broke_is_not_cancelled_by_what_was_mended(compare):
    refused = {"outcome": "client_error", "status": 400}
    result = compare(
        run(lambda n: {} if n % 5 else refused), again(lambda n: BROKEN if n % 5 == 1 else {})
    )
    assert_is(result, "fail", "24 of 96 requests did not complete that the baseline had")


def test_tools_are_judged_without_token_ids(compare):
    def calls(shift=0, **more):
        return lambda n: call(("read", "edit")[(n + shift) % 2], digest=f"{n}.{shift}", **more)

    baseline = run(calls())
    assert "all 120 answers match" in compare(baseline, again(calls()))["summary"]
    assert_is(compare(baseline, again(calls(shift=1))), "fail", "120 of 120 answers call other")
    assert_is(compare(baseline, again(calls(valid=False))), "fail", "with an invalid call")


def test_sampled_calls_may_differ_but_not_more_than_chance_makes_them(compare):
    sampled = {"temperature": 1}

    def calls(tool_of):
        return lambda n: call("abc"[tool_of(n) % 3], digest=f"{n}.{tool_of(n)}") | sampled

    baseline = run(calls(lambda n: n))
    assert compare(baseline, again(calls(lambda n: n + (n % 5 < 2))))["verdict"] == "pass"
    assert_is(compare(baseline, again(calls(lambda n: n + 1))), "fail", "answers call other tools")


def test_older_traces_pass_and_say_what_was_not_judged(compare):
    old = {**MESSAGES, "ids_complete": False, "choice": {"token_ids": None}}
    result = compare(run(lambda n: old), again(lambda n: old))
    assert (result["verdict"], result["coverage"]["compared"]) == ("pass", 0)
    unjudged = " ".join(result["coverage"]["not_judged"])
    assert "120 of 120 answers' words" in unjudged and "120 of 120 answers' tool calls" in unjudged


def test_digests_under_two_secrets_are_not_compared(compare):
    def digests(key):
        return lambda n: call() | {"choice": call()["choice"] | {"digest": f"{key}-{n}"}}

    result = compare(run(digests("one")), again(digests("two")))
    assert (result["verdict"], result["coverage"]["compared"]) == ("pass", 0)
    assert "EVERYTOKEN_SECRET" in result["coverage"]["not_judged"][0]


def test_the_same_text_in_other_tokens_is_no_change(compare):
    def said(*last):
        return lambda n: {"ids": [*words(n), *last], "choice": {"digest": f"key-{n}"}}

    assert "all 120 answers match" in compare(run(said(7)), again(said(8, 9)))["summary"]


@pytest.mark.parametrize("shown", [{}, {"choice": {"digest": "key-the same for all"}}])
def test_anothers_answer_at_temperature_0_is_called_unrelated(compare, shown):
    result = compare(run(**shown), again(lambda n: {"ids": words((n + 1) % 120)}, **shown))
    assert_is(result, "fail", "its answers to other prompts")
    assert "are unrelated" in result["summary"] and "drift" not in result["summary"]


def test_a_few_answers_of_other_users_do_not_pass(compare):
    candidate = again(lambda n: {} if n % 25 else {"ids": words(n + 1)}, count=200)
    assert_is(compare(run(count=200), candidate), "unknown", "8 of 200 answers are unrelated")


@pytest.mark.parametrize("load", ["speed=0.5", "concurrency=2"])
def test_a_lighter_load_than_the_recordings_earns_no_pass(compare, load):
    result = compare(run(gap_s=0.1), again(gap_s=0.1, labels={"replay_load": load}))
    assert_is(result, "unknown", f"the replay ran at --{load.replace('=', ' ')}, against")


def test_a_prompt_that_was_cut_short_fails(compare):
    result = compare(run(prompt_tokens=900), again(lambda n: {"prompt_tokens": 900 - n % 2 * 400}))
    assert_is(result, "fail", "60 of 120 prompts were cut short, as from 900 tokens to 500")


def test_a_shape_that_ends_early_fails_and_is_not_called_slower(compare):
    result = compare(run(), again(lambda n: {"capture": "shape", "ids": [1, 2, 3]}))
    assert_is(result, "fail", "ended before the length that was asked for")
    assert "slower" not in result["summary"]


def stalled(stall_s):
    """The same TPOT, with this much of it in one gap."""

    def own(number):
        step_s = (29 * 0.04 - stall_s) / 29
        times_s = [0.2 + at * step_s + stall_s * (at > 9) for at in range(30)]
        return {"tpot_s": 0.04, "choice": {"chunk_at_us": [round(s * 1e6) for s in times_s]}}

    return own


def test_long_gaps_are_judged_and_can_be_limited(compare):
    assert_is(compare(run(stalled(0)), again(stalled(1))), "fail", "Longest gap P50 is 1.01 s")
    for gate, cause in (
        ("limits.gap_p99_s = 0.06", "Longest gap P99 is 1.01 s, over the limit of 60"),
        ("limits = {slo_gap_s = 0.06, slo_share = 0.99}", "0.0% of requests are within the SLO"),
    ):
        assert_is(compare(run(stalled(1)), again(stalled(1)), gate=gate), "fail", cause)
        assert compare(run(stalled(1)), again(stalled(0)), gate=gate)["verdict"] == "pass"


@pytest.mark.parametrize(("tokens", "share"), [(5, 0.75), (500, 1), (None, 1)])
def test_an_abandoned_request_that_was_overdue_counts_against_the_slo(compare, tokens, share):
    left = {"outcome": "cancelled", "stream": False, "duration_s": 30, "engine_tokens": tokens}
    left |= {"ttft_s": None, "output_tokens": 0, "choices": []}
    rows = run(lambda number: {} if number % 4 else left, count=80)
    result = compare(
        rows, rows, gate="limits = {slo_ttft_s = 2, slo_tpot_s = 0.2, slo_share = 0.5}"
    )
    shares = [one["within_slo"]["candidate"] for one in result["groups"] if one["within_slo"]]
    assert shares == [share]


def test_a_trade_between_tenants_can_be_approved(compare):
    def before(number):
        late = {"ttft_s": 3.0} if number % 16 < 6 else {}
        return {"tenant": "chat", **late} if number % 2 else {"tenant": "batch", "ttft_s": 2.0}

    def after(number):
        return {"tenant": "chat"} if number % 2 else {"tenant": "batch", "ttft_s": 5.0}

    batch = "tenants.batch = {ttft_p50_ratio = 3, ttft_p99_ratio = 3}\n"
    chat = "tenants.chat = {slo_ttft_s = 1, slo_share = 0.99}\n"
    baseline, candidate = run(before, count=160), again(after, count=160)
    assert_is(compare(baseline, candidate), "fail", "tenant batch: TTFT P50")
    result = compare(baseline, candidate, gate=batch + chat)
    shares = {one["name"]: one["within_slo"] for one in result["groups"] if one["within_slo"]}
    assert result["verdict"] == "pass"
    assert list(shares.values()) == [{"baseline": 0.625, "candidate": 1}]
    unchanged = compare(baseline, again(before, count=160), gate=chat)
    assert_is(unchanged, "fail", "62.5% of requests are within the SLO")
    misspelt = compare(baseline, again(before, count=160), gate="tenants.chta.ttft_p99_s = 1")
    assert_is(misspelt, "unknown", "the tenant chta")


def test_a_replay_that_lacked_the_cache_hits_is_not_called_slower(compare):
    cold = {"capture": "shape", "labels": {"replay_unlike": "cache"}, "ttft_s": 0.8}
    result = compare(run(), again(lambda n: cold))
    assert_is(result, "unknown", "may have had cache hits that this replay cannot give")
    assert "speed not compared" in result["summary"]


def test_the_load_of_four_engines_on_one_is_said(compare, tmp_path):
    cause = "the load of 4 engines went to 1 engine"
    plan = {"kind": "plan", "made_at": 2e9, "recorded_replicas": 4, "unlike": [cause]}
    folder = write(tmp_path / "replay" / "traces.jsonl", again(slowdown=3)).parent
    write(folder / "replay.plan", [plan, {"kind": "ending"}])
    result = compare(run(), folder)
    assert_is(result, "unknown", cause)
    assert "slower" not in result["summary"]


def test_what_a_finished_replay_has_lost_was_sent(compare, tmp_path):
    rows = again()
    folder = write(tmp_path / "replay" / "traces.jsonl", rows).parent
    text = (folder / "traces.jsonl").read_text()
    (folder / "traces.jsonl").write_text(text[:-50])
    chosen = {"kind": "chosen", "requests": [mark_of(row["replay_of"]) for row in rows]}
    write(folder / "replay.plan", [{"kind": "plan", "made_at": 2e9}, chosen, {"kind": "ending"}])
    coverage = compare(run(), folder)["coverage"]
    assert [coverage[key] for key in ("sent", "answered", "not_sent")] == [120, 119, []]
    assert "1 more requests of the candidate: their traces are gone" in coverage["not_judged"]


def test_a_name_with_brackets_keeps_the_reason_in_the_headline(compare):
    def models(**more):
        return lambda n: {"model": "Qwen3.5-27B (FP8)", **more} if n % 2 else {}

    summary = compare(run(models()), again(models(**BROKEN)))["summary"]
    assert summary.startswith("Fails (Qwen3.5-27B (FP8), 0-4K: 60 of 60 requests did not complete")


def test_a_pass_with_a_figure_past_its_limit_says_so(compare):
    result = compare(run(), again(lambda n: {"ttft_s": 0.5} if n in (7, 70) else {}))
    assert result["summary"].startswith("Within every limit, allowing for noise")
    assert any("TTFT P99 is 4" in line and "could be noise" in line for line in result["warnings"])
