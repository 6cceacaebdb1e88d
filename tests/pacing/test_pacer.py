"""The pacer, on a simulated engine."""

import random
import statistics
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from everytoken_engine.scheduling.shares import Share
from tests.pacing.simulation import Machine, Simulation

GAP_S = 0.06
LONG = 21_562
HOST_BOUND = Machine()
CAPTURED = replace(HOST_BOUND, launch_mixed_s=0.005, block=832)  # whole mixed steps are in graphs
# As the H200's steps were recorded, with vLLM 0.36.
RECORDED = replace(
    HOST_BOUND,
    token_s=70e-6,
    experts_s=0.011,  # it has none, but its steps of hundreds of tokens cost so much more
    least_queries=530,
    launch_mixed_s=0.023,
    launch_uncaptured_s=0.145,
    host_noise=0.2,
    block=832,
)
CPU = Machine(
    weights_s=0.01,
    token_s=150e-6,
    pair_s=2e-9,
    decode_s=0.002,
    launch_decode_s=1e-4,
    launch_mixed_s=1e-4,
    launch_uncaptured_s=1e-4,
    graph_tokens=0,
    card_noise=0.05,
    is_asynchronous=False,
)
MACHINES = {
    "host-bound": HOST_BOUND,
    "captured": CAPTURED,
    "quick host": replace(HOST_BOUND, launch_mixed_s=0.034, launch_uncaptured_s=0.04, block=832),
    "synchronous": replace(HOST_BOUND, is_asynchronous=False),
    "two cards": replace(HOST_BOUND, has_own_worker=True),
    "experts": replace(
        CAPTURED, weights_s=0.002, experts_s=0.014, token_s=25e-6, block=0, launch_uncaptured_s=0.04
    ),
    "drafts": replace(CAPTURED, drafts=3),
    "cpu": CPU,
}


def alone_s(machine, length):
    stock = Simulation(machine)
    stock.answer(request := stock.send(length))
    return request.ttft_s


def warm(machine=CAPTURED, max_gap_s=GAP_S, streams=4):
    """An engine that has read one long prompt beside its streams, and one of those."""
    engine = Simulation(machine, max_gap_s)
    stream, *_ = engine.open_streams(streams)
    engine.answer(engine.send(LONG))
    return engine, stream


def p99(gaps):
    return np.percentile(gaps, 99)


def tokens_read(requests, until):
    return sum(tokens for each in requests for at, tokens in each.reads if at <= until)


def hashes(length, *, shared, own):
    return tuple(at if at < shared // 16 else (own, at) for at in range(length // 16))


def test_the_simulated_stock_freezes_as_the_real_one_does():
    _, stream = warm(max_gap_s=None)
    assert max(stream.gaps_s()) == approx(0.69, rel=0.1)
    assert alone_s(CAPTURED, LONG) == approx(1.86, rel=0.1)


@pytest.mark.parametrize("length", [LONG, 96_000])
@pytest.mark.parametrize("name", MACHINES)
def test_one_setting_holds_the_gap_and_lets_short_prompts_by(name, length):
    engine, stream = warm(MACHINES[name])
    long = engine.send(length)
    shorts = [engine.send(200, 4, after_s=0.3 + 1.01 * at) for at in range(length // 10_000)]
    engine.answer(long, *shorts)
    *gaps_s, trial_s = sorted(stream.gaps_s(long.at))  # of one step beyond the largest graph
    assert p99(gaps_s) < 0.07 and trial_s < 0.12
    assert statistics.median(each.ttft_s for each in shorts) < 0.15
    assert long.ttft_s < (1.6 if name == "cpu" else 1.4) * alone_s(MACHINES[name], length)
    assert not engine.said and engine.pacer.status.is_held


@pytest.mark.parametrize("name", MACHINES)
def test_the_very_first_prompt_freezes_nobody_even_deep_in_a_cached_context(name):
    engine = Simulation(MACHINES[name], GAP_S)
    stream, *_ = engine.open_streams()
    engine.answer(long := engine.send(100_000, cached=83_200))
    assert max(stream.gaps_s(long.at)) < 2.2 * GAP_S


@pytest.mark.parametrize("times_a_token", [0.1, 1, 3])
def test_a_prompt_whose_logprobs_are_wanted_holds_the_gap_and_slows_no_other(times_a_token):
    machine = replace(CAPTURED, scored_s=times_a_token * CAPTURED.token_s)
    engine, stream = warm(machine)
    began = engine.now
    for _ in range(2):
        engine.answer(scored := engine.send(LONG, is_scored=True))
        engine.answer(plain := engine.send(LONG))
    assert max(stream.gaps_s(began)) < 1.25 * GAP_S
    assert plain.ttft_s < 1.4 * alone_s(machine, LONG)
    assert scored.ttft_s < 1.1 * (1 + times_a_token) * plain.ttft_s


@pytest.mark.parametrize("freezes_s", [[0.08], [0.04], [0.08, 0, 0, 0.13]])
def test_results_that_bunch_up_after_a_frozen_launch_do_not_make_reading_look_cheap(freezes_s):
    machine = replace(CAPTURED, launch_mixed_s=0.009, launch_uncaptured_s=0.03, block=0)
    engine, _ = warm(machine)
    engine.answer(engine.send(3000))
    engine.answer(engine.send(3000))
    engine.freezes_s.extend([0] * 12 + freezes_s)
    first = len(engine.steps)
    engine.answer(*(engine.send(3000) for _ in range(6)))
    steps = engine.steps[first:]
    assert max(each.tokens for each in steps) > machine.graph_tokens
    assert max(map(machine.card_s, steps)) < 1.1 * GAP_S


@pytest.mark.parametrize("is_stream", [True, False])
def test_with_no_stream_to_protect_prompts_go_at_full_speed(is_stream):
    times_s = []
    for max_gap_s in (None, GAP_S):
        engine = Simulation(CAPTURED, max_gap_s)
        if not is_stream:
            engine.answer(engine.send(100, 10**9, is_stream=False))
        engine.answer(long := engine.send(96_000))
        times_s.append(long.ttft_s)
    assert times_s[1] == approx(times_s[0], rel=0.001)


def test_a_wide_gap_is_used_and_the_largest_graph_is_no_limit_then():
    engine, stream = warm(HOST_BOUND, max_gap_s=0.25)
    engine.answer(long := engine.send(2 * LONG))
    assert 0.2 < statistics.median(stream.gaps_s(long.at)) < p99(stream.gaps_s(long.at)) < 0.27


def test_a_context_too_deep_for_the_gap_is_not_read_in_crumbs():
    engine, stream = warm(RECORDED)
    engine.answer(long := engine.send(200_000))
    assert long.ttft_s < 2.5 * alone_s(RECORDED, 200_000)
    assert p99(stream.gaps_s(long.at, long.at + 15)) < 0.07 < p99(stream.gaps_s(long.at)) < 0.11


def test_a_batch_that_grows_takes_its_time_from_the_prompts():
    engine, stream = warm()
    engine.open_streams(150, length=2000)
    engine.answer(long := engine.send(LONG))
    assert p99(stream.gaps_s(long.at)) < 0.066


def test_a_kernel_that_compiles_is_not_taken_for_the_cost_of_a_step():
    engine = Simulation(HOST_BOUND, GAP_S)
    engine.freezes_s += [5.0, 0.0, 3.0]
    stream, *_ = engine.open_streams()
    engine.answer(engine.send(LONG))
    engine.freezes_s += [0.0, 0.0, 2.0]
    engine.answer(engine.send(LONG))
    engine.answer(long := engine.send(LONG))
    assert p99(stream.gaps_s(long.at)) < 0.07
    assert long.ttft_s < 1.4 * alone_s(HOST_BOUND, LONG)


def test_a_card_that_slows_down_and_recovers_is_followed():
    engine, stream = warm(CPU)
    for machine in (replace(CPU, token_s=3 * CPU.token_s), CPU):
        engine.machine = machine
        engine.answer(engine.send(2000))
        engine.answer(long := engine.send(8000))
        assert 0.04 < statistics.median(stream.gaps_s(long.at)) < GAP_S


def test_a_gap_that_only_the_smallest_steps_hold_is_not_given_up_for_a_slow_spell():
    machine = replace(CPU, weights_s=0.004, token_s=1.5e-3, decode_s=0.014, pair_s=1e-8)
    engine = Simulation(machine, 0.1)
    stream, *_ = engine.open_streams()
    engine.answer(engine.send(500))
    engine.machine = replace(machine, token_s=2.2e-3, decode_s=0.02)
    engine.answer(engine.send(500))
    engine.machine = machine
    engine.answer(engine.send(300))
    engine.answer(long := engine.send(1500))
    assert np.percentile(stream.gaps_s(long.at), 90) < 0.104


@pytest.mark.parametrize(
    ("machine", "streams", "why", "most_slowdown"),
    [
        (replace(CAPTURED, weights_s=0.08), 4, "decoding alone takes ", 6),
        (replace(HOST_BOUND, launch_mixed_s=0.111), 4, "the smallest step that reads a", 1.4),
        (replace(CAPTURED, goes_below_a_block=False), 4, "a step that reads 832 tokens", 1.6),
    ],
)
def test_where_the_gap_cannot_be_held_prompts_advance_and_one_line_says_why(
    machine, streams, why, most_slowdown
):
    engine, stream = warm(machine, streams=streams)
    engine.answer(long := engine.send(LONG))
    assert long.ttft_s < most_slowdown * alone_s(machine, LONG)
    assert p99(stream.gaps_s(long.at)) < 0.16
    (line,) = engine.said
    assert line.startswith(f"the gap of 60 ms cannot be held: {why}")
    assert not engine.pacer.status.is_held and engine.pacer.status.late_steps > 30

    engine.machine = CAPTURED
    engine.answer(engine.send(5 * LONG))
    assert engine.pacer.status.is_held


def test_a_burst_of_late_steps_is_not_called_held():
    engine, _ = warm(CAPTURED)
    status, before = engine.pacer.status, engine.pacer.status.late_steps
    engine.machine = replace(CAPTURED, weights_s=0.2)
    engine.run_until(lambda: status.late_steps >= before + 5)
    assert not status.is_held and len(engine.said) == 1


@pytest.mark.parametrize("machine", [HOST_BOUND, CAPTURED])
@pytest.mark.parametrize(("counts", "weights"), [((4, 4), (1, 3)), ((20, 2), (1, 1))])
def test_tenants_share_by_weight_however_many_prompts_they_send(machine, counts, weights):
    engine, stream = warm(machine)
    began = engine.now
    sent = [
        [engine.send(LONG, share=Share(tenant, weight)) for _ in range(count)]
        for tenant, count, weight in zip("ab", counts, weights, strict=True)
    ]
    engine.answer(*sent[1])
    first, second = (tokens_read(each, engine.now) for each in sent)
    assert second / first == approx(weights[1] / weights[0], rel=0.1)
    assert p99(stream.gaps_s(began)) < 0.07


@pytest.mark.parametrize("weights", [(1, 3), (0.1, 1), (1, 100)])
def test_short_prompts_are_shared_by_weight_from_the_first(weights):
    engine, _ = warm()
    light = [engine.send(500, share=Share(t, weights[0])) for t in "abc" for _ in range(8)]
    heavy = [engine.send(500, share=Share("d", weights[1])) for _ in range(6)]
    engine.answer(*heavy)
    assert tokens_read(light, max(each.reads[-1][0] for each in heavy)) <= 3 * 3 * 500


def test_more_weight_never_makes_a_short_prompt_wait_longer():
    def ttft_s(weight):
        engine, _ = warm()
        for _ in range(20):
            engine.send(600, share=Share("a"))
        engine.answer(short := engine.send(64, after_s=0.2, share=Share("b", weight)))
        return short.ttft_s

    assert max(ttft_s(3), ttft_s(100)) <= ttft_s(1) < 3 * GAP_S


def test_a_tenant_saves_up_nothing_while_it_is_away():
    engine, _ = warm()
    engine.answer(engine.send(500, share=Share("b")), engine.send(4 * LONG, share=Share("a")))
    a, b = (engine.send(LONG, share=Share(tenant)) for tenant in "ab")
    engine.answer(a, b)
    assert a.ttft_s == approx(b.ttft_s, rel=0.15)


@pytest.mark.parametrize("tenant_of", [lambda at: "", lambda at: "b", str])
def test_a_flood_of_short_prompts_starves_no_long_one(tenant_of):
    engine, _ = warm()
    long = engine.send(4000)
    for at in range(1000):  # more than the engine can read
        engine.send(600, after_s=at / 40, share=Share(tenant_of(at)))
    engine.answer(long)
    assert long.ttft_s < 20


def test_prompts_are_read_side_by_side_only_if_the_cache_holds_both():
    """The simulation fails if the cache or the places overflow."""
    engine, _ = warm(replace(CAPTURED, cache_tokens=30_000, places=7))
    longs = [engine.send(LONG, share=Share(tenant)) for tenant in "abc"]
    short = engine.send(200, after_s=0.5, share=Share("a"))
    engine.answer(short, *longs)
    assert short.ttft_s < 0.15


def test_small_prompts_do_not_keep_a_large_one_out_of_the_cache():
    engine, _ = warm(replace(CAPTURED, cache_tokens=25_000))
    for at in range(200):
        engine.send(2000, 50, after_s=at / 5)
    engine.answer(long := engine.send(LONG, after_s=3))
    assert long.ttft_s < 20


def test_a_document_that_two_tenants_ask_about_is_read_once():
    engine, _ = warm(replace(CAPTURED, block=0))
    both = [
        engine.send(length, share=Share(tenant), hashes=hashes(length, shared=16_000, own=tenant))
        for tenant, length in (("a", 40_000), ("b", 16_100))
    ]
    both[1].at += 0.2
    engine.answer(*both)
    assert tokens_read(both, engine.now) == 40_100
    assert both[1].ttft_s < both[0].ttft_s / 2


def test_prompts_that_waited_for_their_prefix_are_then_as_short_as_they_are():
    engine, _ = warm(replace(CAPTURED, block=0))

    def send(own, tokens, after_s):
        length = 16_000 + tokens
        return engine.send(length, after_s=after_s, hashes=hashes(length, shared=16_000, own=own))

    first, *waiting = [send(f"agent-{n}", 96 * (n + 1), 0.1 * n) for n in range(6)]
    engine.answer(first)
    later = [send(f"later-{n}", 2000, 0) for n in range(6)]
    engine.answer(*waiting, *later)
    assert max(each.times[0] for each in waiting) < min(each.times[0] for each in later)


@pytest.mark.parametrize("seed", range(6))
def test_any_traffic_is_read_whole_and_once(seed):
    draw = random.Random(seed)
    machine = replace(draw.choice([*MACHINES.values()]), places=12, cache_tokens=40_000)
    engine = Simulation(machine, draw.choice([0.005, GAP_S, 1]), seed=seed)
    sent = [
        engine.send(
            int(2 ** draw.uniform(0, 14.5)),
            draw.choice([1, 5, 60]),
            after_s=draw.uniform(0, 10),
            share=Share(*draw.choice([("a", 0.001), ("b", 1), ("c", 1000)])),
            is_stream=draw.random() < 0.7,
        )
        for _ in range(50)
    ]
    engine.run_until(lambda: all(len(each.times) == each.output for each in sent))
    assert [tokens_read([each], engine.now) for each in sent] == [each.length for each in sent]
