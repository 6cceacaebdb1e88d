"""Blame where a larger batch decodes more slowly, by intervention."""

import itertools

import numpy as np
import pytest
from pytest import approx

from everytoken.explain import accounts
from everytoken.explain.evidence import evidence_of
from everytoken.explain.explanation import explain
from everytoken.explain.words import seconds
from tests.explain.asking import caused, told
from tests.explain.scheduler import EPOCH, TOKEN_S, Sent, serve
from tests.explain.test_backlog import LOADS, blame_s, flow, time_s

PACES = {"linear": lambda n: 0.008 + 0.004 * n, "root": lambda n: 0.012 * max(1, n) ** 0.5}
LINEAR = PACES["linear"]


def chats(seed=0, until=20):
    return flow("chat", seed, during=(0, until), every_s=0.7, prompt=20, output=70)


def long(at, prompt=15_000, *, tenant="batch", output=2):
    return Sent(f"{tenant}-{at}", at, prompt, output, tenant=tenant)


def bunched_s(requests):
    return sum(c.seconds for each in requests for c in each.culprits if c.cause == "bunching")


CASES = {
    "large steps": lambda: (chats(1), [long(3), long(12)], {}),
    "a threshold, so none queues": lambda: (chats(2), [long(3), long(12)], {"threshold": 1024}),
    "small steps": lambda: (chats(3), [long(3, 2500)], {"budget": 16}),
    "a backlog": lambda: (chats(4), [long(3, 30_000)], {"slots": 6}),
}


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize("case", CASES)
def test_a_tenant_is_blamed_for_the_slower_batches_that_its_delays_leave(case, pace):
    victims, batch, settings = CASES[case]()
    alone_s = time_s(serve(victims, pace_s=PACES[pace], **settings), "chat")
    traces = serve(victims + batch, pace_s=PACES[pace], **settings)
    saved_s = time_s(traces, "chat") - alone_s
    found, _ = told(traces)
    assert blame_s(found, culprit="batch", victim="chat") == approx(saved_s, rel=0.1)
    assert bunched_s(each for each in found.requests if each.tenant == "chat") > 0.1 * saved_s
    listed_s = sum(blame_s(found, culprit="batch", victim=each) for each in ("chat", "batch"))
    assert caused(found)["batch"] == approx(listed_s, rel=0.01)


def test_a_burst_of_answers_is_blamed_for_the_full_batches_that_outlast_it():
    """No prompt is to blame. What the chats lost by sharing its steps is no blame."""
    victims, batch, settings = LOADS["cache, by a burst"](0)
    alone, both = (
        told(serve(sent, pace_s=LINEAR, **settings))[1] for sent in (victims, victims + batch)
    )
    gone = max(each.times[-1] for each in batch)
    later = [each.id for each in victims if each.times[0] > gone]
    slower_s = sum(
        both[name].parts["decode"] + bunched_s([both[name]]) - alone[name].parts["decode"]
        for name in later
    )
    owed = [c for name in later for c in both[name].culprits if c.cause == "bunching"]
    assert sum(c.seconds for c in owed if c.tenant == "batch") == approx(slower_s, rel=0.2)


def test_an_engine_that_is_slow_for_a_while_does_not_seem_slowed_by_its_batch():
    steps = itertools.count()
    sent = [*chats(until=30), long(2), long(14, 20_000)]
    found, _ = told(serve(sent, pace_s=lambda _: 0.06 if 400 < next(steps) < 600 else 0.02))
    assert bunched_s(found.requests) < 0.01 * caused(found)["batch"]


def test_each_of_two_tenants_is_blamed_for_its_own_bunch():
    others = {"a": long(3, 20_000, tenant="a"), "b": long(16, 6000, tenant="b")}
    traces = serve([*chats(until=24), *others.values()], pace_s=LINEAR)
    found, _ = told(traces)
    for name, other in ("ab", "ba"):
        without_s = time_s(serve([*chats(until=24), others[other]], pace_s=LINEAR), "chat")
        saved_s = time_s(traces, "chat") - without_s
        assert blame_s(found, culprit=name, victim="chat") == approx(saved_s, rel=0.1)


def test_sharing_steps_earns_next_to_no_blame_though_it_slows_them():
    wide = [Sent(f"wide-{n}", 3, 1, 200, tenant="batch") for n in range(8)]
    traces = serve(chats() + wide, pace_s=LINEAR)
    saved_s = time_s(traces, "chat") - time_s(serve(chats(), pace_s=LINEAR), "chat")
    assert sum(caused(told(traces)[0]).values()) < 0.03 * saved_s


def test_those_that_would_have_shared_their_steps_anyway_lose_only_the_stall():
    together = [Sent(f"chat-{n}", 0, 20, 100 + 50 * n, tenant="chat") for n in range(5)]
    found, _ = told(serve([*together, long(1)], pace_s=LINEAR))
    assert blame_s(found, culprit="batch", victim="chat") == approx(5 * 15_000 * TOKEN_S, rel=0.01)


def test_the_bunch_after_a_freeze_is_not_blamed_on_a_prompt():
    sent = [*chats(), long(1, 500)]
    calm, frozen = (told(serve(sent, pace_s=LINEAR, hang=(6.5, s)))[0] for s in (0, 4))
    slower_s = frozen.parts["decode"] - calm.parts["decode"]
    assert slower_s > 5 and bunched_s(frozen.requests) < 0.03 * slower_s
    assert caused(frozen)["batch"] == approx(caused(calm)["batch"], abs=0.01)


def test_a_request_that_bunched_the_others_is_not_its_own_culprit():
    found, by_id = told(serve([*chats(), own := long(3, output=100)], pace_s=LINEAR))
    assert {each.tenant for each in by_id[own.id].culprits} == {"chat"}
    assert by_id[own.id].parts["stalled"] < 0.1
    queued = by_id[next(each.id for each in chats() if each.at > 3.1)]
    assert queued.summary.endswith("behind it again")
    to_chat_s = blame_s(found, culprit="batch", victim="chat")
    assert caused(found)["batch"] == approx(to_chat_s, abs=0.03)


def test_an_incident_parts_the_wait_behind_a_prompt_from_the_slower_batch_after_it():
    found, _ = told(serve([*chats(), long(3, 25_000)], pace_s=LINEAR))
    first = found.incidents[0]
    assert first.later_s == approx(bunched_s(found.requests), rel=0.02) and first.later_s > 5
    assert f"lost {seconds(first.delay_s - first.later_s)} behind" in first.summary
    assert f"that followed cost {seconds(first.later_s)} more" in first.summary


def test_bunching_is_placed_where_the_batch_was_larger_and_not_over_a_whole_answer():
    lasting = Sent("lasting", 13, 20, 1200, tenant="chat")
    sent = [lasting, *chats(until=13), long(8, 25_000)]
    _, by_id = told(serve(sent, pace_s=LINEAR))
    (bunching,) = (each for each in by_id["lasting"].culprits if each.cause == "bunching")
    ((since, until, _),) = bunching.spans
    assert 0 < since < until < max(each.times[-1] for each in sent[1:]) - lasting.at + 0.1
    assert until - since < by_id["lasting"].duration_s / 2


def test_one_that_came_after_the_culprit_left_blames_it_however_it_is_asked(monkeypatch):
    sent = [*chats(), culprit := long(3, 25_000)]
    traces = serve(sent, pace_s=LINEAR, threshold=1024)
    found, by_id = told(traces)
    late = next(each for each in sent if each.at > culprit.times[-1])
    first = by_id[late.id].culprits[0]
    assert (first.id, first.cause, first.part) == (culprit.id, "bunching", "stalled")
    assert "into a larger, slower batch" in by_id[late.id].summary
    assert by_id[late.id].parts["stalled"] == approx(first.seconds, abs=0.05)
    assert found.incidents[0].delay_s == approx(caused(found)["batch"], rel=0.01)

    evidence = evidence_of(traces, traces.steps)
    assert accounts.backlog_until(evidence, len(sent) - 1) >= EPOCH + late.at
    alone = explain(evidence, np.array([each is late for each in sent]), slowest=1)
    assert alone.requests[0].culprits == by_id[late.id].culprits
    assert caused(alone)["batch"] == approx(first.seconds, abs=0.001)
    monkeypatch.setattr(accounts, "_MOST_TOLD", 7)
    assert caused(told(traces)[0]) == approx(caused(found), abs=0.01)
