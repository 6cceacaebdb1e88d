import random

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx

from everytoken.explain import evidence, scene
from everytoken.meter.record import Choice
from tests.explain.asking import LONG, LONG_S, blamed, caused, explained
from tests.explain.scheduler import EPOCH, PACE_S, TOKEN_S, Sent, serve, streams


def timed(name, at, times_s, **fields):
    choice = Choice(
        index=0, output_tokens=len(times_s), chunk_at_us=[round(s * 1e6) for s in times_s]
    )
    known = {"id": name, "started_at": EPOCH + at, "duration_s": times_s[-1], "choices": [choice]}
    return replace(serve([Sent(name, at)])[0], **known | fields)


@pytest.mark.parametrize("budget", [512, 4096, 100_000])
def test_a_stall_is_blamed_on_the_prefill_however_it_is_chunked(budget):
    sent = [*streams(tenant="b"), Sent("long", 3, LONG, tenant="a"), Sent("late", 4, tenant="b")]
    found, by_id = explained(serve(sent, budget=budget, reports_cached=True))
    assert blamed(by_id["stream-0"]) == {"long": approx(LONG_S, rel=0.03)}
    assert by_id["stream-0"].parts["decode"] == approx(600 * PACE_S, rel=0.03)
    assert by_id["stream-0"].parts["unexplained"] == 0
    assert by_id["long"].parts["prefill"] >= LONG_S and by_id["long"].culprits == []
    waited_s = by_id["long"].parts["prefill"] - 1
    assert blamed(by_id["late"], "queue") == {"long": approx(waited_s, rel=0.05)}
    assert "behind long (a), an uncached prefill of 20,000 tokens" in by_id["late"].summary

    (incident,) = found.incidents
    assert (incident.culprit.id, incident.requests) == ("long", 4)
    a, b = found.tenants
    assert (a.tenant, a.suffered_s) == ("a", 0)
    assert a.caused_s == approx(3 * LONG_S + waited_s, rel=0.03) == b.suffered_s
    assert "a caused" in found.next_steps[0]


@pytest.mark.parametrize("reports_cached", [False, True])
@pytest.mark.parametrize("decoy_at", [2.999, 3.001, 3.5])
@pytest.mark.parametrize(("prompt", "cached"), [(30, 0), (30_000, 29_900)])
def test_a_cheap_prompt_nearby_is_not_blamed(reports_cached, decoy_at, prompt, cached):
    sent = [*streams(), Sent("long", 3, LONG), Sent("decoy", decoy_at, prompt, cached=cached)]
    _, by_id = explained(serve(sent, reports_cached=reports_cached))
    assert blamed(by_id["stream-0"], least_s=0.25) == {"long": approx(LONG_S, rel=0.06)}


def test_a_cached_prompt_that_could_almost_fill_the_step_leaves_it_to_the_next():
    known = [Sent(f"known-{n}", 1 + n, 3000) for n in range(4)]  # they show the engine's speed
    pair = [Sent("turn", 6, 5500, cached=5400), Sent("long", 6.0001, 5000)]
    _, by_id = explained(serve([*streams(), *known, *pair]))
    found = blamed(by_id["stream-0"], least_s=0.2)
    assert "turn" not in found and found["long"] == approx(1, rel=0.15)


def test_a_long_prompt_that_overtook_on_its_way_to_the_engine_keeps_its_steps():
    *others, short = serve([*streams(), Sent("long", 3, 6000), Sent("short", 3.001, 20)])
    _, by_id = explained([*others, replace(short, started_at=short.started_at - 0.003)])
    assert blamed(by_id["stream-0"]) == {"long": approx(1.2, rel=0.05)}


def test_prefills_in_a_row_each_get_their_own_time():
    sent = [*streams(), Sent("one", 3, 10_000), Sent("two", 3.1, 5000), Sent("three", 3.2, 15_000)]
    _, by_id = explained(serve(sent))
    assert blamed(by_id["stream-1"]) == approx({"one": 2, "two": 1, "three": 3}, rel=0.08)
    assert blamed(by_id["three"], "queue") == approx({"one": 1.85, "two": 1}, rel=0.08)


def test_a_queue_needs_no_witness():
    _, by_id = explained(serve([Sent("long", 0, LONG), Sent("short", 1)]))
    assert blamed(by_id["short"], "queue") == {"long": approx(LONG_S - 1, rel=0.05)}


def test_streams_that_are_out_of_step_still_show_one_stall():
    def frozen(n):
        times = [0.05 + step * PACE_S for step in range(200)]
        return timed(f"s{n}", n * 0.007, [at + 3 * (at + n * 0.007 > 2) for at in times])

    traces = [*map(frozen, range(5)), timed("long", 2, [3, 3.02], prompt_tokens=LONG)]
    _, by_id = explained(traces)
    assert all(blamed(by_id[f"s{n}"]) == {"long": approx(3, rel=0.02)} for n in range(5))


@pytest.mark.parametrize("hidden", [{"stream": False, "output": 100}, {"leaves_at": 6.5}])
def test_a_request_without_token_times_can_be_the_culprit(hidden):
    sent = [*streams(), Sent("seen", 1, 4000), Sent("long", 3, LONG, **hidden), Sent("late", 4)]
    _, by_id = explained(serve(sent))
    assert blamed(by_id["stream-0"]) == approx({"seen": 0.8, "long": LONG_S}, rel=0.08)
    assert list(blamed(by_id["late"], "queue")) == ["long"]


def test_an_embedding_can_be_the_culprit():
    *traces, long = serve([*streams(), Sent("long", 3, LONG, output=1, stream=False)])
    _, by_id = explained([*traces, replace(long, endpoint="/v1/embeddings", choices=[])])
    assert blamed(by_id["stream-0"]) == {"long": approx(LONG_S, rel=0.03)}


def test_one_that_gave_up_waiting_blames_and_is_not_blamed():
    sent = [*streams(), Sent("long", 3, LONG), Sent("gone", 3.5, LONG, leaves_at=5)]
    _, by_id = explained(serve(sent))
    assert list(blamed(by_id["stream-0"])) == ["long"]
    assert blamed(by_id["gone"], "queue") == {"long": approx(1.5, rel=0.03)}


def test_a_stream_that_ends_in_a_stall_counts_it():
    sent = [Sent("only", 0, output=600, leaves_at=5), Sent("long", 3, LONG)]
    _, by_id = explained(serve(sent, budget=100_000))
    assert blamed(by_id["only"]) == {"long": approx(2, rel=0.03)}


def test_a_full_batch_is_blamed_on_those_that_fill_it():
    sent = [*streams(4, output=200, tenant="a"), Sent("out", 1, 3000, tenant="b")]
    found, by_id = explained(serve(sent, slots=4))
    assert by_id["out"].parts["queue"] == approx(3, rel=0.05)
    assert by_id["out"].parts["prefill"] == approx(0.6, rel=0.1)
    assert blamed(by_id["out"], "queue") == approx(
        {f"stream-{n}": 0.76 for n in range(4)}, rel=0.05
    )
    assert "full batch, behind 4 requests, mostly of a" in by_id["out"].summary
    assert found.tenants[0].caused_s == approx(3, rel=0.05)
    assert found.incidents[0].kind == "full" and "--max-num-seqs" in found.next_steps[0]


def test_preemption_is_a_pause_and_its_recompute_stalls_the_others():
    sent = [*streams(), Sent("evicted", 1, 5000, output=300, paused=(4, 7))]
    found, by_id = explained(serve(sent))
    assert by_id["evicted"].paused_s == approx(4, rel=0.05)
    assert by_id["evicted"].parts["stalled"] < 0.1
    causes = {each.cause: each.seconds for each in by_id["stream-0"].culprits if each.seconds > 0.1}
    assert causes == approx({"prefill": 1, "recompute": 1}, rel=0.05)
    assert "paused" in [incident.kind for incident in found.incidents]


@pytest.mark.parametrize("bystander", [Sent("tiny", 2.99, 10), Sent("mid-hang", 4, 2000)])
def test_a_hang_stays_unexplained(bystander):
    found, by_id = explained(serve([*streams(), bystander], hang=(3, 5)))
    assert by_id["stream-0"].parts["unexplained"] == approx(5, rel=0.05)
    assert sum(blamed(by_id["stream-0"]).values()) < 0.5
    assert (found.incidents[0].kind, found.incidents[0].requests) == ("freeze", 3)


@pytest.mark.parametrize(
    "ending", [{"outcome": "rejected"}, {"outcome": "timeout", "error": "upload_timeout"}]
)
def test_a_request_that_never_reached_the_engine_is_never_blamed(ending):
    unsent = timed("unsent", 2.99, [9], choices=[], ttft_s=None, prompt_tokens=None, **ending)
    _, by_id = explained([*serve(streams(), hang=(3, 5)), unsent])
    assert by_id["stream-0"].culprits == []


def test_a_slow_client_blames_nobody():
    times = [0.05 + step * PACE_S + 4 * (step > 50) for step in range(100)]
    _, by_id = explained([*serve(streams()), timed("slow", 1, times, held_back_s=4.0)])
    assert by_id["slow"].parts["client"] == 4
    assert by_id["slow"].parts["decode"] == approx(2, rel=0.02)
    assert by_id["slow"].culprits == []


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_upload_adds_to_the_clients_part_and_changes_no_blame(is_told, stream):
    traces = serve([*streams(), Sent("long", 3, LONG), Sent("slow", 4, stream=stream)])
    steps, quick = traces.steps * is_told, traces[-1]
    slow = replace(
        quick,
        started_at=quick.started_at - 3,
        upload_s=3.0,
        duration_s=quick.duration_s + 3,
        ttft_s=quick.ttft_s and quick.ttft_s + 3,
        choices=[
            replace(choice, chunk_at_us=[at + 3_000_000 for at in choice.chunk_at_us])
            for choice in quick.choices
        ],
    )
    (_, before), (_, after) = (explained([*traces[:-1], last], steps) for last in (quick, slow))
    for name, request in before.items():
        parts = request.parts | {"client": 3 * (name == "slow")}
        assert after[name].parts == approx(parts, abs=1e-3)
        assert blamed(after[name], "queue") == approx(blamed(request, "queue"), abs=1e-3)


def test_the_engines_queue_time_is_used():
    _, by_id = explained([timed("a", 0, [3, 3.02, 3.04], queue_s=2.5)])
    assert (by_id["a"].parts["queue"], by_id["a"].parts["prefill"]) == (2.5, 0.5)
    assert by_id["a"].inferred == ["decode"]


def test_a_quiet_run_blames_nobody():
    choose = random.Random(1)
    sent = [Sent(str(n), n + choose.random(), choose.randint(20, 300), 150) for n in range(100)]
    found, _ = explained(serve(sent))
    assert [request.culprits for request in found.requests] == [[]] * 100
    assert (found.incidents, found.next_steps, found.tenants[0].caused_s) == ([], [], 0)


@pytest.mark.parametrize(
    ("prompts", "own", "is_blamed"),
    [([800] * 3, 50, False), ([800] * 3, LONG, False), ([800] * 7, 50, True), ([2000], 50, True)],
    ids=["a few short", "after its own long one", "many short", "one longer"],
)
def test_short_prefills_are_blamed_only_once_they_add_up(prompts, own, is_blamed):
    others = [Sent(f"other-{n}", 5 + n, size) for n, size in enumerate(prompts)]
    _, by_id = explained(serve([Sent("stream", 0, own, 600), *others]))
    assert by_id["stream"].parts["stalled"] == approx(sum(prompts) * TOKEN_S, rel=0.05)
    assert set(blamed(by_id["stream"])) == {each.id for each in others if is_blamed}


@pytest.mark.parametrize(
    "gaps_s", [[0.0002, 0.0002, 0.06] * 60, [0.02] * 100 + [0.07] * 100], ids=["bursts", "slower"]
)
def test_an_uneven_pace_is_still_decoding(gaps_s):
    _, by_id = explained([timed("a", 0, np.cumsum([0.05, *gaps_s]).tolist())])
    assert by_id["a"].parts["decode"] == approx(sum(gaps_s), rel=0.01)


@pytest.mark.parametrize(("joiners", "part"), [(0, "unexplained"), (8, "decode")])
def test_a_far_slower_pace_is_decoding_only_in_a_batch_that_could_be_so_slow(joiners, part):
    slow_s = [0.1] * 100
    others = [timed(f"other-{n}", 2, np.cumsum([0.05, *slow_s]).tolist()) for n in range(joiners)]
    _, by_id = explained(
        [timed("a", 0, np.cumsum([0.05, *[0.02] * 100, *slow_s]).tolist()), *others]
    )
    assert by_id["a"].parts[part] == approx(12 if joiners else 8, rel=0.02)


def test_instances_never_blame_each_other():
    *victims, long = serve([*streams(), Sent("long", 3, LONG)], instance="one")
    _, by_id = explained([*victims, replace(long, instance="two")])
    assert by_id["stream-0"].culprits == []


def test_batches_and_scenes_do_not_change_the_answer(monkeypatch):
    choose = random.Random(2)
    sent = [Sent(str(n), n, choose.choice([50, 6000]), 200, tenant="ab"[n % 2]) for n in range(60)]
    traces = serve(sent)
    whole, _ = explained(traces)
    monkeypatch.setattr(evidence, "_BATCH_CHUNKS", 1250)
    monkeypatch.setattr(scene, "_MOST_ITEMS", 40)
    pieces, _ = explained(traces)
    assert pieces.requests == whole.requests
    assert [each.caused_s for each in pieces.tenants] == approx([t.caused_s for t in whole.tenants])
    caused_s, suffered_s = (
        sum(getattr(t, k) for t in whole.tenants) for k in ("caused_s", "suffered_s")
    )
    assert caused_s == approx(suffered_s, abs=0.01) and caused_s > 50


TIMES = st.lists(st.sampled_from([0, 0.0001, 0.02, 0.02, 0.02, 0.3, 4]), max_size=30)
MAYBE = st.none() | st.sampled_from([0, 1, 3000])


@st.composite
def odd_traces(draw):
    times = np.cumsum([0, *draw(TIMES)]).tolist()
    trace = timed(
        str(draw(st.uuids())),
        draw(st.sampled_from([0, 0.02, 1, 4, 1000])),
        times,
        duration_s=max(0, round(times[-1] + draw(st.sampled_from([-1, 0, 0, 2])), 6)),
        outcome=draw(st.sampled_from(evidence.OUTCOMES)),
        prompt_tokens=draw(MAYBE),
        cached_tokens=draw(MAYBE),
        queue_s=draw(MAYBE),
        held_back_s=draw(st.sampled_from([0, 0, 0, 2])),
        upload_s=draw(MAYBE),
        ttft_s=None,
    )
    return replace(trace, choices=trace.choices * draw(st.sampled_from([0, 1, 1, 1, 2])))


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(st.lists(odd_traces(), min_size=1, max_size=6))
def test_parts_sum_to_the_duration_for_any_traces(traces):
    found, _ = explained(traces)
    assert found.request_count == len(traces)
    assert b"null," not in msgspec.json.encode([found.parts, *(r.parts for r in found.requests)])


def test_an_unstreamed_answer_that_a_prompt_stalled_is_not_taken_for_that_prompt():
    sent = [*streams(), Sent("victim", 2, 353, 79, stream=False), Sent("long", 3.4, LONG)]
    assert blamed(explained(serve(sent))[1]["stream-0"])["long"] == approx(LONG_S, rel=0.05)


def test_a_slow_read_that_ends_just_after_another_request_is_no_full_batch():
    earlier = [Sent(f"earlier-{n}", 0, 1, 50) for n in range(4)]
    long, chat = Sent("long", 3, 1400, tenant="batch"), Sent("chat", 3.5, 8, tenant="chat")
    ending = Sent("ending", 2, 1, 166, tenant="chat")
    traces = serve([*earlier, *streams(2, prompt=1), ending, long, chat], budget=12)
    assert 0 < long.times[0] - ending.times[-1] < 0.15
    assert caused(explained(traces)[0]).keys() == {"batch"}


def test_a_wait_among_unstreamed_requests_is_not_called_its_own_prefill():
    holders = [Sent(f"holder-{n}", 20, output=200, stream=False) for n in range(2)]
    earlier = [*streams(1, 100), Sent("long", 10, 5000)]
    found, by_id = explained(serve([*earlier, *holders, Sent("late", 20.5, 1000)], slots=2))
    assert by_id["late"].parts["prefill"] < 1 < 3 < by_id["late"].parts["unexplained"]
    assert any("before a first token" in each for each in found.cannot_tell)


def test_each_choice_of_a_request_holds_a_place():
    wide = [Sent(f"wide-{n}", 20, 8, 200) for n in range(3)]
    *earlier, one, two, three, late = serve(
        [*streams(3, 100), Sent("on", 0, output=1500), *wide, Sent("late", 20.5, 600, cached=550)],
        slots=4,
    )
    choices = [replace(each.choices[0], index=n) for n, each in enumerate((one, two, three))]
    _, by_id = explained([*earlier, replace(one, id="wide", choices=choices), late])
    assert by_id["late"].parts["queue"] == approx(3.5, rel=0.1)


def test_a_request_that_leaves_the_queue_frees_no_place():
    late = [Sent("late", 1, 600, cached=550), Sent("gone", 1.1, leaves_at=2)]
    _, by_id = explained(serve([*streams(2, 200), *late], slots=2))
    assert by_id["late"].parts["queue"] == approx(3, rel=0.1)
