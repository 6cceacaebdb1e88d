"""Faults that look like drift in each answer, and limits that have nothing to hold."""

import pytest

from tests.gate.test_earned import MESSAGES, again, assert_is, call, run


def text(digest, *, tokens=40, finish="end_turn", **more):
    choice = {"token_ids": None, "showed": "c", "tool_calls": [], "finish_reason": finish}
    choice |= {"digest": f"key-{digest}", "output_tokens": tokens}
    counts = {"ids_complete": False, "count_source": "usage", "output_tokens": tokens}
    return {**MESSAGES, **counts, "choice": choice, **more}


@pytest.mark.parametrize(("tokens", "words"), [(60, "a quarter longer"), (28, "a fifth shorter")])
def test_greedy_answers_may_not_stray_one_way_in_length(compare, tokens, words):
    candidate = again(lambda n: text(n) if n % 3 else text(-n - 1, tokens=tokens))
    assert_is(compare(run(text), candidate), "fail", f"40 of 120 answers are at least {words}")


def test_they_may_stray_both_ways(compare):
    candidate = again(lambda n: text(n) if n % 3 else text(-n - 1, tokens=60 if n % 2 else 28))
    assert compare(run(text), candidate)["verdict"] == "pass"


@pytest.mark.parametrize(("finish", "verdict"), [("end_turn", "fail"), ("max_tokens", "pass")])
def test_other_text_in_as_many_tokens_is_drift_only_at_a_limit(compare, finish, verdict):
    baseline = run(lambda n: text(n, finish=finish))
    assert compare(baseline, again(lambda n: text(-n - 1, finish=finish)))["verdict"] == verdict


def test_one_tools_arguments_cannot_hide_among_the_others(compare):
    def calls(fault):
        return lambda n: call("read", digest=n) if n % 3 else call("edit", digest=f"{n}{fault}")

    result = compare(run(calls("")), again(calls("x")))
    assert_is(result, "fail", "40 of 40 answers call `edit` in as many tokens")
    assert any("40 of 120 answers' arguments" in line for line in result["coverage"]["not_judged"])


def test_a_turn_that_now_calls_is_seen_where_the_finish_reason_hides_it(compare):
    def calling(number):
        own = text(number, finish="completed")
        return own | {"choice": own["choice"] | call(digest=f"call {number}")["choice"]}

    baseline = run(lambda n: calling(n) if n % 8 else text(n, finish="completed"))
    assert_is(compare(baseline, again(calling)), "fail", "15 of 120 answers call a tool where")


@pytest.mark.parametrize("tokens", [0, 1])
def test_lost_usage_is_called_that_and_not_short_answers(compare, tokens):
    lost = {"tokens": tokens, "count_source": "chunks", "usage_missing": True}
    result = compare(run(text), again(lambda n: text(n, **lost)))
    assert result["verdict"] == "fail"
    assert ["lack their usage" in reason for reason in result["reasons"]] == [True]


@pytest.mark.parametrize("table", ["limits", "tenants.chat"])
def test_a_limit_that_nothing_can_be_held_to_earns_no_pass(compare, table):
    sides = [side(lambda n: {"stream": False, "tenant": "chat"}) for side in (run, again)]
    assert_is(compare(*sides, gate=f"{table}.gap_p99_s = 0.1"), "unknown", "limit gap_p99_s")
    assert compare(*sides, gate=f"{table}.duration_p99_s = 99")["verdict"] == "pass"


def test_no_change_is_found_where_speed_is_not_judged(compare):
    labels = {"labels": {"replay_load": "speed=0.5"}, "tpot_s": 0.005}
    result = compare(run(), again(lambda n: labels))
    assert_is(result, "unknown", "speed is not judged")
    changes = [one for tier in result["tiers"].values() for one in tier["changes"].values()]
    assert {one["finding"] for one in changes} == {"unknown"}
