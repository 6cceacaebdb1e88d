"""`explain` on real vLLM, judged by intervention: a tenant is removed, or a setting is changed.

test_real_explain.py runs these in a process of their own, since vLLM picks its platform once, and
shows their figures under `pytest -rP`.
"""

import itertools
import random
import re
from collections import Counter
from collections.abc import Callable
from statistics import mean
from typing import NamedTuple

import pytest
from pytest import approx

from benchmarks.explain.score import MOST_BLAME_ERROR, blamed_s
from everytoken.explain import advice
from everytoken.store.steps import decode_frame
from everytoken_engine.compat import part_name
from everytoken_engine.scheduling.pacer import Pacer
from tests.explain.asking import explained, told
from tests.explain.scheduler import Sent
from tests.explain.stepped import BLOCK, STEP_S, TOKEN_S, serve
from tests.plugin import small_models

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return small_models.make("llama", tmp_path_factory.mktemp("dense")).folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return small_models.make("drafting", tmp_path_factory.mktemp("hybrid")).folder


def some(tenant, count, at, prompt, output, *, every_s=0.0, **fields):
    return [
        Sent(f"{tenant}-{n}", at + n * every_s, prompt, output, tenant=tenant, **fields)
        for n in range(count)
    ]


def of_chat(traces):
    return [trace for trace in traces if trace.tenant == "chat"]


def duration_s(traces):
    return sum(trace.duration_s for trace in of_chat(traces))


def ttft_s(traces):
    return mean(trace.ttft_s for trace in of_chat(traces))


def gap_s(traces):
    times_us = (trace.choices[0].chunk_at_us for trace in of_chat(traces))
    return max(b - a for each in times_us for a, b in itertools.pairwise(each)) / 1e6


def chats(count, output, every_s=1.0, **fields):
    sent = some("chat", count, 0, 8, output, every_s=every_s, **fields)
    for each in sent[::2]:
        each.stream = False
    return sent


def cache_of(blocks):
    return {"num_gpu_blocks_override": blocks + 1, "max_model_len": blocks * BLOCK}


# The lower number goes first. In each of these, the policy changes the chats' time.
PRIORITIES = {
    "prompts go first": (
        chats(4, 2, priority=5),
        some("batch", 3, 0.5, 900, 2, every_s=1.4),
        {"max_num_batched_tokens": 512},
    ),
    "prompts go last": (
        chats(4, 2),
        some("batch", 3, 0.5, 900, 2, priority=5),
        {"max_num_batched_tokens": 512},
    ),
    "answers take the places": (
        chats(4, 8, priority=5),
        some("batch", 9, 0.5, 8, 40, every_s=0.3),
        {"max_num_seqs": 3},
    ),
    "answers preempt": (
        chats(2, 60, 0.1, priority=5),
        some("batch", 2, 0.5, 250, 100),
        cache_of(6),
    ),
}


@pytest.mark.parametrize("case", PRIORITIES)
def test_under_priorities_a_tenant_is_blamed_for_what_its_absence_saves(dense, case):
    victims, batch, flags = PRIORITIES[case]
    traces = serve(dense, victims + batch, scheduling_policy="priority", **flags)
    saved_s = duration_s(traces) - duration_s(serve(dense, victims, **flags))
    found, _ = told(traces)
    print(f"{case}: {blamed_s(found):.2f} s blamed, {saved_s:.2f} s saved")
    assert blamed_s(found) == approx(saved_s, rel=MOST_BLAME_ERROR) and saved_s > 5
    assert found.parts["unexplained"] < 0.01
    in_order_s = duration_s(serve(dense, victims + batch, **flags))
    assert in_order_s != approx(duration_s(traces), rel=0.1)


BACKLOGS = {
    "places": (some("batch", 6, 3.3, 8, 60), {"max_num_seqs": 5}),
    "tokens": (some("batch", 2, 3.3, 1200, 2), {"max_num_batched_tokens": 128}),
    "tokens, of prompts that are cancelled": (
        some("batch", 2, 3.3, 2000, 2, leaves_at=9),
        {"max_num_batched_tokens": 128},
    ),
    "cache": (some("batch", 4, 3.3, 300, 60), cache_of(10)),
    "cache, with preemptions": (some("batch", 4, 3.3, 240, 60), cache_of(9)),
}


@pytest.mark.parametrize("limit", BACKLOGS)
def test_in_a_backlog_a_tenant_is_blamed_for_what_its_absence_saves(dense, limit):
    victims, (batch, flags) = some("chat", 12, 0, 170, 30, every_s=1), BACKLOGS[limit]
    both, alone = (serve(dense, sent, **flags) for sent in (victims + batch, victims))
    saved_s, (found, _) = duration_s(both) - duration_s(alone), told(both)
    print(f"a backlog for {limit}: {blamed_s(found):.2f} s blamed, {saved_s:.2f} s saved")
    assert blamed_s(found) == approx(saved_s, rel=MOST_BLAME_ERROR) and saved_s > 10
    assert found.tenants[0].tenant == "batch"
    causes = {each.cause for request in found.requests for each in request.culprits}
    assert "backlog" in causes and ("recompute" in causes or "preemptions" not in limit)


def test_two_tenants_that_were_both_needed_are_each_blamed_for_what_its_absence_saves(dense):
    victims = some("chat", 12, 0, 8, 30, every_s=1)
    culprits = {"holder": some("holder", 2, 1.3, 8, 190), "batch": some("batch", 2, 3.3, 8, 120)}
    traces = serve(dense, victims + culprits["holder"] + culprits["batch"], max_num_seqs=5)
    requests = [each for each in told(traces)[0].requests if each.tenant == "chat"]
    for name, other in itertools.permutations(culprits):
        without = serve(dense, victims + culprits[other], max_num_seqs=5)
        saved_s = duration_s(traces) - duration_s(without)
        its_s = sum(c.seconds for each in requests for c in each.culprits if c.tenant == name)
        print(f"{name}, with {other}: {its_s:.2f} s blamed, {saved_s:.2f} s saved")
        assert its_s == approx(saved_s, rel=MOST_BLAME_ERROR)
        assert saved_s > 0.8 * sum(each.parts["queue"] for each in requests) > 10


def test_under_pacing_a_wait_for_the_cache_is_blamed_on_those_who_hold_it(dense):
    sent = [*some("holder", 1, 0, 1300, 150), *some("reader", 1, 4, 380, 1)]
    sent += some("out", 1, 4.1, 500, 1)
    _, by_id = told(serve(dense, sent, max_gap=0.1, **cache_of(16)))
    assert by_id["out-0"].parts["queue"] > 0.5
    lost_s = Counter()
    for each in by_id["out-0"].culprits:
        lost_s[each.tenant, each.cause] += each.seconds
    # The reader keeps what its tokens added to the steps, and its share of the cache.
    assert lost_s["reader", "prefill"] < 1.05 * 380 * TOKEN_S
    assert lost_s["holder", "cache"] > 3 * lost_s["reader", "cache"] > 0


def test_choices_that_outnumber_the_places_do_not_blame_their_request(dense):
    found, by_id = told(serve(dense, [Sent("wide", 0, 8, 120, choices=6)], max_num_seqs=2))
    assert not by_id["wide"].culprits and not found.incidents
    assert by_id["wide"].parts["decode"] > 55 * STEP_S


def test_a_wait_in_the_pacers_pauses_is_blamed_on_the_streams(dense, monkeypatch):
    # It pauses by itself only where two steps are under way at once.
    monkeypatch.setattr(Pacer, "_should_pause", lambda pacer, batch: 5 < pacer._step < 40)
    sent = [*some("chat", 2, 0, 8, 50), *some("batch", 2, 0.2, 300, 1, every_s=0.5)]
    _, by_id = told(serve(dense, sent, max_gap=0.2))
    for request in (by_id["batch-0"], by_id["batch-1"]):
        to_streams_s = sum(each.seconds for each in request.culprits if each.cause == "decode")
        assert to_streams_s > 1
        all_s = sum(each.seconds for each in request.culprits)
        assert all_s == approx(request.parts["queue"], abs=STEP_S)


class Step(NamedTuple):
    """Of `load` under `flags`, `explain` says `words`. `follow` gives the flags that it means."""

    words: str
    load: list[Sent]
    flags: dict
    follow: Callable[[str], dict]
    figure: Callable = ttft_s
    is_told: bool = True


def threshold(said):
    return {"long_prefill_token_threshold": int(re.search(r"-threshold (\d+)", said)[1])}


def gap(said):
    return {"max_gap": float(re.search(r"--max-gap (\S+)", said)[1])}


def twice(flag, value):
    return {flag: value}, lambda _: {flag: 2 * value}


LONG = some("batch", 1, 1.5, 1500, 1)
SHORTS_BEHIND = [*some("open", 1, 0, 8, 40), *LONG, *some("chat", 4, 1.6, 8, 1, every_s=0.1)]
STREAMS_BESIDE = [*some("chat", 3, 0, 8, 40), *LONG]
CHUNKED = [*some("open", 4, 0, 1, 90), *some("batch", 1, 1, 400, 1), *some("chat", 3, 1.2, 8, 2)]
BEHIND_ANSWERS = [*some("batch", 3, 0, 1, 80), *some("chat", 3, 1, 1, 4)]
FEW_PLACES, SMALL_CACHE = twice("max_num_seqs", 3), (cache_of(3), lambda _: cache_of(6))
FEW_TOKENS = {"max_num_batched_tokens": 12, "max_num_seqs": 12}
# By the names in `everytoken.explain.advice`.
STEPS = {
    "queued": Step("lets short prompts in", SHORTS_BEHIND, {}, threshold),
    "stalled": Step("makes each freeze", STREAMS_BESIDE, {}, threshold, gap_s, is_told=False),
    "unpaced": Step("--max-gap", STREAMS_BESIDE, {}, gap, gap_s),
    "starved": Step(
        "Raise --max-num-batched", CHUNKED, FEW_TOKENS, lambda _: {"max_num_batched_tokens": 48}
    ),
    "full": Step("Raise --max-num-seqs.", BEHIND_ANSWERS, *FEW_PLACES),
    "cache": Step("Give it more memory", BEHIND_ANSWERS, *SMALL_CACHE),
    "full or cache: full": Step("stays well under 1", BEHIND_ANSWERS, *FEW_PLACES, is_told=False),
    "full or cache: cache": Step("otherwise give", BEHIND_ANSWERS, *SMALL_CACHE, is_told=False),
}


def test_every_kind_of_next_step_is_followed():
    assert {name.partition(":")[0] for name in STEPS} == advice._STEPS.keys()


@pytest.mark.parametrize("name", STEPS)
def test_following_a_next_step_helps(dense, name):
    step = STEPS[name]
    before = serve(dense, step.load, **step.flags)
    found, _ = told(before) if step.is_told else explained(before)
    (said,) = (each for each in found.next_steps if step.words in each)
    if name.startswith("full or cache"):  # which vllm:kv_cache_usage_perc decides
        usage = max(each.cache for line in before.steps for each in decode_frame(line).steps)
        assert usage == 1 if name.endswith(": cache") else usage < 0.5
    after = serve(dense, step.load, **step.flags | step.follow(said))
    print(f"{name}: from {step.figure(before):.2f} to {step.figure(after):.2f} s when followed")
    assert step.figure(after) < 0.5 * step.figure(before)


def test_a_replica_of_its_own_helps_the_others_and_costs_the_tenant_nothing(dense):
    together = serve(dense, STREAMS_BESIDE)
    assert re.fullmatch("batch caused .* a replica of its own.", told(together)[0].next_steps[0])
    others, (alone,) = serve(dense, STREAMS_BESIDE[:-1]), serve(dense, LONG)
    assert duration_s(others) < 0.5 * duration_s(together)
    assert alone.duration_s <= together[-1].duration_s


def causes(model, sent, **flags):
    _, by_id = told(serve(model, sent, **flags))
    found = [by_id[each.id].cache for each in sent]
    assert [each.cached_tokens for each in found] == [each.cached for each in sent]
    return found


def questions(count=12, seed=0):
    """One after another, on the starts of two documents."""
    draw = random.Random(seed)
    lengths = draw.choices([300, 512, 600], k=count)
    return [
        Sent(str(n), 9 * n, length + draw.choice([0, 1, 200]), 1, document=(n % 3 > 0, length))
        for n, length in enumerate(lengths)
    ]


@pytest.mark.parametrize(("model", "blocks"), [("dense", 8), ("hybrid", 12)])
def test_evicted_is_what_a_larger_cache_would_have_kept(model, blocks, request):
    model = request.getfixturevalue(model)
    roomy, tight = (
        causes(model, questions(), **flags)
        for flags in ({}, cache_of(blocks) | {"max_model_len": 1024})
    )
    assert "evicted" not in {each.cause for each in roomy}
    is_lost = [b.cached_tokens < a.cached_tokens for a, b in zip(roomy, tight, strict=True)]
    assert [each.cause == "evicted" for each in tight] == is_lost and any(is_lost)


def test_state_is_what_a_model_without_states_would_have_hit(dense, hybrid):
    plain, recurrent = causes(dense, questions()), causes(hybrid, questions())
    lost = [a.cached_tokens - b.cached_tokens for a, b in zip(plain, recurrent, strict=True)]
    assert [each.missed_tokens * (each.cause == "state") for each in recurrent] == lost
    assert Counter(each.cause for each in recurrent).keys() == {"cold", "hit", "state"}


@pytest.mark.skipif(part_name() == "v0_35", reason="its CPU engine cannot draft")
def test_draft_is_what_the_same_model_would_have_hit_without_drafts(hybrid):
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    drafts["worker_cls"] = "tests.support.speculating_worker.Worker"
    turns = [Sent(str(n), 9 * n, 300 + 130 * n, 1, document=("d", 300 + 130 * n)) for n in range(4)]
    plain, drafting = causes(hybrid, turns), causes(hybrid, turns, **drafts)
    assert [each.cause for each in plain] == ["cold", "hit", "hit", "hit"]
    assert [each.cause for each in drafting] == ["cold", "draft", "draft", "draft"]
    lost = [a.cached_tokens - b.cached_tokens for a, b in zip(plain, drafting, strict=True)]
    assert [each.missed_tokens for each in drafting[1:]] == lost[1:] == [BLOCK] * 3
    assert "evicted" not in {each.cause for each in causes(hybrid, questions(), **drafts)}
