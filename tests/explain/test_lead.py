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
