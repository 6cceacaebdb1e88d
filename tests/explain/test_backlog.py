"""Blame in a backlog, by intervention: the same load with and without a tenant."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from everytoken.explain.accounts import backlog_until
from everytoken.explain.curve import Keyed, overlaps
from everytoken.explain.evidence import evidence_of
from everytoken.explain.explanation import explain
from tests.explain.asking import caused, explained, told
from tests.explain.scheduler import EPOCH, Sent, serve


def flow(tenant, seed, *, during, every_s, prompt, output):
    draw, (at, until), sent = random.Random(f"{tenant} {seed}"), during, []
    while at < until:
        sizes = (round(size * draw.uniform(0.5, 1.5)) for size in (prompt, output))
        sent.append(Sent(f"{tenant}-{len(sent)}", at, *sizes, tenant=tenant))
        at += every_s * draw.uniform(0.5, 1.5)
    return sent


def load(chats, batch, **settings):
    """`chats` and `batch` are the time between requests, a prompt, an answer, and when it ends."""

    def make(seed):
        flows = (("chat", 0, *chats), ("batch", 3, *batch))
        return *(
            flow(name, seed, during=(since, until), every_s=every_s, prompt=prompt, output=output)
            for name, since, every_s, prompt, output, until in flows
        ), settings

    return make


ANSWERS, PROMPTS = (0.5, 100, 70, 22), (0.4, 700, 5, 18)
# The chats alone take about half of the engine.
LOADS = {
    "places, by a burst": load(ANSWERS, (0.03, 50, 100, 3.4), slots=5),
    "places, by long answers": load(ANSWERS, (0.1, 50, 500, 3.3), slots=5),
    "places, by a long prompt": load(ANSWERS, (9, 25_000, 2, 4), slots=5),
    "places, by more of the same": load(ANSWERS, (0.4, 50, 70, 14), slots=5),
    "tokens, by a burst": load(PROMPTS, (0.15, 4000, 2, 3.5), budget=256),
    "tokens, by more of the same": load(PROMPTS, (0.3, 1000, 2, 10), budget=256),
    "cache, by a burst": load((0.5, 200, 70, 22), (0.05, 400, 100, 3.4), cache=1700),
}


def time_s(traces, tenant):
    return sum(trace.duration_s for trace in traces if trace.tenant == tenant)


def blame_s(found, *, culprit, victim):
    requests = (each for each in found.requests if each.tenant == victim)
    return sum(c.seconds for each in requests for c in each.culprits if c.tenant == culprit)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", LOADS)
def test_the_tenant_that_built_a_backlog_is_blamed_for_what_its_absence_saves(name, seed):
    chats, batch, settings = LOADS[name](seed)
    alone_s = time_s(serve(chats, **settings), "chat")
    traces = serve(chats + batch, **settings)
    found, _ = told(traces)
    saved_s = time_s(traces, "chat") - alone_s
    assert blame_s(found, culprit="batch", victim="chat") == approx(saved_s, rel=0.15)
    assert found.tenants[0].tenant == "batch" and saved_s > alone_s / 2
    # The totals are not summed from the requests' culprits, of which the least are left out.
    listed_s = sum(blame_s(found, culprit="batch", victim=each) for each in ("chat", "batch"))
    assert caused(found)["batch"] == approx(listed_s, rel=0.02)
    guessed, _ = explained(traces)
    assert guessed.tenants[0].tenant == "batch" or "in a backlog" in guessed.cannot_tell[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_in_a_wide_batch_those_who_held_their_usual_places_are_not_blamed(seed):
    chats = flow("chat", seed, during=(0, 14), every_s=0.115, prompt=20, output=70)
    long = flow("long", seed, during=(1, 1.8), every_s=0.1, prompt=20, output=600)
    burst = flow("burst", seed, during=(3, 3.08), every_s=0.005, prompt=20, output=100)
    alone_s = told(serve(chats, slots=32))[0].tenants[0].caused_s
    traces = serve(chats + long + burst, slots=32)
    evidence, is_chat = evidence_of(traces, traces.steps), np.arange(len(traces)) < len(chats)
    assert caused(explain(evidence, is_chat, slowest=1))["chat"] < 1.15 * alone_s


def test_a_request_can_be_blamed_for_as_long_as_its_backlog_lasts():
    chats, (long,), settings = LOADS["places, by a long prompt"](0)
    traces = serve([*chats, long], **settings)
    evidence = evidence_of(traces, traces.steps)
    until = backlog_until(evidence, evidence.table["id"].index_of(long.id))
    behind = [each for each in told(traces)[0].requests if long.id in {c.id for c in each.culprits}]
    assert EPOCH + long.times[-1] < max(each.started_at for each in behind) <= until


@pytest.mark.parametrize("seed", range(2))
def test_a_tenant_whose_own_load_is_the_backlog_keeps_its_blame(seed):
    """Though another's requests came first, and so delayed its first ones."""
    chats = flow("chat", seed, during=(0, 12), every_s=2, prompt=100, output=70)
    early = [Sent(f"early-{n}", 0, 50, 200, tenant="early") for n in range(4)]
    batch = flow("batch", seed, during=(1, 9), every_s=0.12, prompt=50, output=70)
    both, others, alone = (
        serve(sent, slots=5) for sent in (early + chats + batch, early + chats, batch)
    )
    found, _ = told(both)
    saved_s = time_s(both, "chat") - time_s(others, "chat")
    assert blame_s(found, culprit="batch", victim="chat") == approx(saved_s, rel=0.2)
    assert (
        blame_s(found, culprit="batch", victim="batch") > 0.9 * told(alone)[0].tenants[0].caused_s
    )
    assert found.tenants[0].tenant == "batch"


@pytest.mark.parametrize("seed", range(2))
def test_of_tenants_that_overload_the_engine_alike_none_is_singled_out(seed):
    shape = {"during": (0, 15), "every_s": 0.5, "prompt": 50, "output": 40}
    sent = [each for name in "abcd" for each in flow(name, seed, **shape)]
    caused_s = caused(told(serve(sent, slots=5))[0]).values()
    assert max(caused_s) < 1.6 * min(caused_s) and min(caused_s) > 20


def test_without_tenants_the_request_that_built_it_leads_even_when_it_is_long_gone():
    chats, (long,), settings = LOADS["places, by a long prompt"](0)
    traces = serve([*chats, long], **settings)
    traces[:] = [replace(trace, tenant=None) for trace in traces]
    whole = told(traces)[1][(late := next(c for c in chats if c.at > long.times[-1] + 1)).id]
    assert f"queued behind {long.id}, which left a backlog" in whole.summary
    assert whole.culprits[0].seconds > 0.8 * whole.parts["queue"] > 1
    is_chosen = np.array([trace.id == late.id for trace in traces])
    (alone,) = explain(evidence_of(traces, traces.steps), is_chosen, slowest=1).requests
    assert alone.culprits == whole.culprits


def test_overlaps_are_those_of_all_pairs():
    draw = np.random.default_rng(0)
    for size in (1, 2, 3, 64, 100):
        ours, theirs = (
            Keyed(
                *np.sort(draw.integers(30, size=(2, size)), axis=0), draw.integers(size, size=size)
            )
            for _ in range(2)
        )
        weights = draw.random(size)
        met = np.minimum.outer(ours.end, theirs.end) - np.maximum.outer(ours.start, theirs.start)
        expected = (met.clip(0) * np.greater.outer(ours.key, theirs.key)) @ weights
        assert overlaps(ours, lower=theirs, weights=weights) == approx(expected, abs=1e-9)
