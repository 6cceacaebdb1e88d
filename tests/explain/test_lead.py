"""Without steps, a tenant that surely leads is the one that steps would name."""

import random
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from everytoken.store import books
from everytoken.store.orders import Warden
from tests.explain.asking import LONG, LONG_S, caused, explained
from tests.explain.scheduler import Sent, serve, streams, write
from tests.support.command import everytoken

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


def turn_and_prompt(**how):
    """A cached turn, and right behind it the prompt that makes its step long."""
    turn = Sent("turn", 3.001, 9000, cached=8900, tenant="agent")
    cold = Sent("cold", 3.003, 8000, 300, tenant="batch", **how)
    return serve([*streams(tenant="chat"), turn, cold], budget=8192)


def test_a_prompt_that_is_cancelled_early_in_a_long_step_could_have_taken_all_of_it():
    found, _ = explained(turn_and_prompt(leaves_at=3.2))
    assert found.tenants[0].tenant == "batch" or not found.is_lead_sure


@contextmanager
def still_open(run, trace):
    warden = Warden(run)
    warden.opened(SimpleNamespace(id=trace.id, facts=trace), [])
    warden.start([], on_loop=lambda call: call())
    yield
    warden.close()


@contextmanager
def lost(cause, run, trace):
    loss = books.Loss("traces", cause, 1, trace.started_at, trace.started_at)
    books.enter(run, books.Entries([loss]))
    yield


@pytest.mark.parametrize("why", [still_open, partial(lost, "purge"), partial(lost, books.KILLED)])
@pytest.mark.parametrize("later_s", [0, 1000])
def test_nobody_leads_for_sure_while_a_request_of_that_time_has_no_trace(tmp_path, why, later_s):
    traces = [replace(each, started_at=each.started_at - 1e8) for each in turn_and_prompt()]
    cold = traces.pop()
    with why(write(tmp_path, traces), replace(cold, started_at=cold.started_at + later_s)):
        found = everytoken("explain", tmp_path, "--json").json
    assert found["is_lead_sure"] == bool(later_s)
    assert ("still open or have no trace" in str(found["cannot_tell"])) == (not later_s)


@pytest.mark.parametrize("tag", [{}, {"tag": 0}])
def test_with_steps_no_tenant_leads_for_sure_beside_more_that_is_untraced_or_bypassed(tag):
    traces = turn_and_prompt(**tag)
    found, _ = explained([each for each in traces if each.id != "cold"], traces.steps)
    assert found.untraced_s + found.bypassed_s > 3
    assert not found.is_lead_sure and not found.cannot_tell


def test_many_stalls_that_are_too_slight_to_see_could_outweigh_one_long_prompt():
    shorts = [Sent(f"short-{n}", 4 + n / 5, 200, 1, tenant="batch") for n in range(35)]
    traces = serve([*streams(tenant="chat"), Sent("long", 1, 5500, tenant="agent"), *shorts])
    assert explained(traces, traces.steps)[0].tenants[0].tenant == "batch"
    found, _ = explained(traces)
    assert not found.is_lead_sure and "too slight" in found.cannot_tell[0]
