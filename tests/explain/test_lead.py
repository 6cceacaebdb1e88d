"""Without steps, a tenant that surely leads is the one that steps would name."""

import random

import pytest

from tests.explain.asking import LONG, LONG_S, caused, explained
from tests.explain.scheduler import Sent, serve, streams

HIDING = {
    "streamed": lambda at: {},
    "unstreamed": lambda at: {"stream": False},
    "cancelled": lambda at: {"leaves_at": at + LONG_S * 0.6},
}


def scene(seed, hiding):
    """Long prompts, and another tenant's short ones that come with them or soon after."""
    choose = random.Random(seed)
    sent = streams(choose.choice([0, 1, 3]), output=450, tenant="chat")
    for at in (3, 9):
        sent.append(Sent(f"long-{at}", at, LONG, tenant="batch", **hiding(at)))
        late = at + choose.choice([-0.002, 0.002, 0.05, 0.5])
        how = choose.choice(list(HIDING.values()))(late)
        sent.append(Sent(f"short-{at}", late, choose.choice([50, 600]), 60, tenant="chat", **how))
    budget = choose.choice([256, 2048, 8192])
    return serve(sent, budget=budget, reports_cached=choose.random() < 0.5)


@pytest.mark.parametrize("hiding", HIDING)
def test_the_victim_never_leads_for_sure_and_is_never_given_a_replica(hiding):
    for seed in range(10):
        traces = scene(seed, HIDING[hiding])
        assert explained(traces, traces.steps)[0].tenants[0].tenant == "batch"
        found, _ = explained(traces)
        assert found.tenants[0].tenant == "batch" or not found.is_lead_sure, seed
        assert not any(each.startswith("chat caused") for each in found.next_steps), seed


def test_a_lone_tenant_does_not_lead_for_sure_beside_waits_that_no_trace_explains():
    bypassed = Sent("long", 3, LONG, tag=0)
    sent = [*streams(tenant="chat"), bypassed, Sent("short", 3.5, 600, tenant="chat")]
    found, _ = explained(serve(sent))
    assert caused(found) and not found.is_lead_sure


def test_nobody_leads_for_sure_where_nobody_could_be_blamed():
    sent = [*streams(tenant="chat"), Sent("long", 3, LONG, tag=0), Sent("idle", 20, tenant="b")]
    found, _ = explained(serve(sent))
    assert not caused(found) and not found.is_lead_sure


def test_a_cancelled_prompt_and_an_unstreamed_one_that_came_with_it_are_not_told_apart():
    long = Sent("long", 3, LONG, tenant="batch", **HIDING["cancelled"](3))
    twin = Sent("twin", 3.002, 3000, 300, tenant="chat", stream=False)
    found, _ = explained(serve([*streams(tenant="idle"), long, twin], budget=256))
    assert not found.is_lead_sure and "replica" not in str(found.next_steps)
    assert "before its length was told" in str(found.cannot_tell)


def turns_beside_prompts(seed, **settings):
    """An agent's long turns, nearly all cached, come with shorter prompts that are not."""
    choose = random.Random(seed)
    sent = streams(choose.choice([1, 3]), tenant="chat")
    for at in (2, 6):
        tokens, late = choose.choice([2000, 5000]), at + choose.choice([-0.002, 0.002, 0.01, 0.3])
        sent.append(Sent(f"cold-{at}", at, tokens, tenant="batch", stream=choose.random() < 0.5))
        turn = Sent(f"turn-{at}", late, 3 * tokens, cached=3 * tokens - 64, tenant="agent")
        sent.append(turn)
    return serve(sent, budget=choose.choice([256, 2048, 8192]), **settings)


@pytest.mark.parametrize("seed", range(12))
def test_a_prompt_that_may_have_been_cached_never_leads_for_sure(seed):
    found, _ = explained(turns_beside_prompts(seed))
    if found.is_lead_sure:
        assert found.tenants[0].tenant == "batch"
    else:
        assert "--ask-usage" in str(found.cannot_tell) and "replica" not in str(found.next_steps)
    found, _ = explained(turns_beside_prompts(seed, reports_cached=True))
    assert found.tenants[0].tenant == "batch" and "--ask-usage" not in str(found.cannot_tell)


def test_unknown_cache_hits_leave_the_lead_of_a_prompt_that_was_read_alone():
    sent = [*streams(tenant="chat"), Sent("long", 3, LONG, tenant="batch")]
    found, _ = explained(serve([*sent, Sent("short", 3.5, 600, tenant="chat")]))
    assert found.is_lead_sure and not found.cannot_tell
