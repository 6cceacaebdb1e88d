"""Blame in a backlog, by intervention: the same load with and without a tenant."""

import random
import re

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from everytoken.explain import backlog
from everytoken.explain.accounts import backlog_until
from everytoken.explain.backlog import ROLES
from everytoken.explain.evidence import evidence_of
from everytoken.explain.explanation import explain
from tests.explain.asking import caused, explained, told
from tests.explain.scheduler import EPOCH, Sent, serve, write
from tests.support.command import everytoken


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
    assert blame_s(found, culprit="batch", victim="chat") == approx(saved_s, rel=0.1)
    assert found.tenants[0].tenant == "batch" and saved_s > alone_s / 2
    # The totals are not summed from the requests' culprits, of which the least are left out.
    listed_s = sum(blame_s(found, culprit="batch", victim=each) for each in ("chat", "batch"))
    assert caused(found)["batch"] == approx(listed_s, rel=0.02)

    guessed, _ = explained(traces)
    if name == "tokens, by more of the same":  # every step reads, so no stream shows the pace
        assert not guessed.is_lead_sure and "in a queue" in guessed.cannot_tell[0]
        return
    assert guessed.tenants[0].tenant == "batch"
    assert not guessed.cannot_tell or "cache" in settings  # whose size token times only suggest
    assert blame_s(guessed, culprit="batch", victim="chat") == approx(saved_s, rel=0.2)
    half = [unstreamed(trace) if n % 2 else trace for n, trace in enumerate(traces)]
    assert explained(half)[0].tenants[0].tenant == "batch"


def unstreamed(trace):
    silent = [
        replace(each, chunk_at_us=[], chunk_tokens=[], chunk_kinds="") for each in trace.choices
    ]
    return replace(trace, stream=False, ttft_s=None, choices=silent)


def caused_to(traces, is_victim):
    chosen = np.array([is_victim(trace.tenant) for trace in traces])
    return caused(explain(evidence_of(traces, traces.steps), chosen, slowest=1))


def wide(seed):
    """The chats hold half of 16 places, so a burst is never most of what is in their way."""
    chats = flow("chat", seed, during=(0, 9), every_s=0.18, prompt=20, output=70)
    return chats, flow("batch", seed, during=(2, 2.05), every_s=0.005, prompt=20, output=200)


@pytest.mark.parametrize("seed", range(2))
def test_in_a_wide_batch_those_who_held_their_usual_places_are_not_blamed(seed):
    chats, batch = wide(seed)
    alone_s, traces = time_s(serve(chats, slots=16), "chat"), serve(chats + batch, slots=16)
    found = caused_to(traces, lambda tenant: tenant == "chat")
    assert found["batch"] == approx(time_s(traces, "chat") - alone_s, rel=0.1)
    assert explained(traces)[0].tenants[0].tenant == "batch"


def test_where_the_victims_waits_are_unseen_no_tenant_heads_the_table(tmp_path):
    """Token times then show only that the burst waited for the chats."""
    chats, batch = wide(0)
    traces = serve(chats + batch, slots=16)
    traces[: len(chats)] = map(unstreamed, traces[: len(chats)])
    out = everytoken("explain", write(tmp_path / "unseen", traces)).out
    assert "cannot tell which tenant caused most" in out
    assert re.search(r"suffered\n +\(cannot tell\) +- +\d", out)
    assert "cannot tell" not in everytoken("explain", write(tmp_path, traces, traces.steps)).out


BOTH_NEEDED = {
    "places": ((0.5, 20, 70, 12), (1, 20, 500, 3.6), (0.005, 20, 150, 3.02), {"slots": 7}),
    "tokens": ((0.4, 700, 5, 18), (1, 800, 2, 14), (0.5, 700, 2, 14), {"budget": 256}),
}


@pytest.mark.parametrize("limit", BOTH_NEEDED)
def test_two_tenants_that_were_both_needed_are_each_blamed_for_what_its_absence_saves(limit):
    *shapes, settings = BOTH_NEEDED[limit]
    sent = [
        each
        for name, since, (every_s, prompt, output, until) in zip(
            "abc", (0, 1, 3), shapes, strict=True
        )
        for each in flow(
            name, 0, during=(since, until), every_s=every_s, prompt=prompt, output=output
        )
    ]
    without = {name: serve([s for s in sent if s.tenant != name], **settings) for name in "bc"}
    traces = serve(sent, **settings)
    saved_s = {name: time_s(traces, "a") - time_s(rest, "a") for name, rest in without.items()}
    found, by_id = told(traces)
    (suffered_s,) = (each.suffered_s for each in found.tenants if each.tenant == "a")
    assert sum(saved_s.values()) > 1.3 * suffered_s > 10
    listed_s = {name: blame_s(found, culprit=name, victim="a") for name in saved_s}
    assert listed_s == approx(saved_s, rel=0.1)
    totals_s = caused_to(traces, lambda tenant: tenant == "a")
    assert {name: totals_s[name] for name in saved_s} == approx(listed_s, rel=0.02)
    for request in by_id.values():  # no sentence gives a wait that is longer than its request
        took_s, *parts_s = map(float, re.findall(r"([\d.]+) s\b", request.summary) or [0])
        assert all(each <= took_s for each in parts_s)


@pytest.mark.parametrize("seed", range(2))
def test_a_cancelled_prompt_is_blamed_for_the_backlog_that_its_start_left(seed):
    chats, (long,), settings = LOADS["places, by a long prompt"](seed)
    long.leaves_at = long.at + 2
    alone_s, traces = time_s(serve(chats, **settings), "chat"), serve([*chats, long], **settings)
    assert not long.times
    blamed_s = blame_s(told(traces)[0], culprit="batch", victim="chat")
    assert blamed_s == approx(time_s(traces, "chat") - alone_s, rel=0.1)


def test_spells_that_are_served_a_few_at_a_time_give_the_same_blame(monkeypatch):
    sent = flow("chat", 0, during=(0, 30), every_s=0.7, prompt=100, output=40)
    sent += [Sent(f"burst-{n}", 2 + 10 * (n % 3), 50, 60, tenant=str(n % 3)) for n in range(27)]
    traces = serve(sent, slots=5)
    whole, by_id = told(traces)
    monkeypatch.setattr(backlog, "_MOST_MEMBERS", 4)
    cut, cut_by_id = told(traces)
    assert caused(cut) == approx(caused(whole), abs=0.002)
    for name, request in by_id.items():
        seconds = [[c.seconds for c in each.culprits] for each in (request, cut_by_id[name])]
        assert seconds[0] == approx(seconds[1], abs=1e-5)
    left_by = {c.tenant for each in cut.requests for c in each.culprits if c.cause == "backlog"}
    assert left_by >= {"0", "1", "2"}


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
    assert found.tenants[0].tenant == explained(both)[0].tenants[0].tenant == "batch"


@pytest.mark.parametrize("count", [4, ROLES + 2])
def test_of_tenants_that_overload_the_engine_alike_none_is_singled_out(count):
    shape = {"during": (0, 15), "every_s": count / 8, "prompt": 50, "output": 40}
    sent = [each for n in range(count) for each in flow(str(n), 0, **shape)]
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


@pytest.mark.parametrize("seed", range(3))
def test_in_any_crowd_the_requests_culprits_sum_to_the_tenants_blame(seed):
    draw = random.Random(seed)
    sent = [
        Sent(
            str(n),
            round(draw.uniform(0, 4), draw.choice([0, 3])),
            prompt=draw.choice([1, 300, 3000]),
            output=draw.choice([1, 30, 100]),
            tenant=draw.choice("abcde"),
            stream=draw.random() < 0.7,
            leaves_at=draw.choice([4.5, 99, 99, 99]),
        )
        for n in range(20)
    ]
    traces = serve(sent, slots=draw.choice([2, 5]), budget=512, cache=9000, hang=(2, seed % 2))
    for steps in (traces.steps, (), traces.steps[:2] + traces.steps[3:]):
        found, _ = explained(traces, steps)
        listed_s = sum(each.seconds for request in found.requests for each in request.culprits)
        assert listed_s == approx(sum(caused(found).values()) + found.untraced_s, rel=0.03)
