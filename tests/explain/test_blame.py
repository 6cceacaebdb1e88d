"""Who is blamed with the engine's steps, and without them on the same runs."""

import random

import pytest
from msgspec.structs import replace
from pytest import approx

from everytoken.explain import accounts, words
from tests.explain.asking import LONG, LONG_S, blamed, caused, explained, told
from tests.explain.scheduler import PACE_S, TOKEN_S, Sent, serve, streams, write
from tests.inspector.fakes import both_needed
from tests.support.command import everytoken


def mixed(seed, *, streamed=1.0, prompt=LONG, every_s=10):
    choose = random.Random(seed)
    chats = [
        Sent(f"chat-{n}", n + choose.random(), 24, choose.randint(100, 200), tenant="chat")
        for n in range(60)
    ]
    long = [
        Sent(f"long-{n}", 4 + every_s * n + choose.random(), prompt, 4, tenant="batch")
        for n in range(50 // every_s)
    ]
    for each in chats + long:
        each.stream = choose.random() < streamed
    return chats, long


def small_steps(seed):
    chats, long = mixed(seed, prompt=1400)
    return chats, [Sent(**{**vars(each), "stream": False}) for each in long], {"budget": 12}


LOADS = {
    "small steps": small_steps,
    "none streamed": lambda seed: (*mixed(seed, streamed=0), {}),
    "half streamed": lambda seed: (*mixed(seed, streamed=0.5), {}),
    "a threshold": lambda seed: (*mixed(seed), {"threshold": 1024}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("load", LOADS)
def test_a_tenant_is_blamed_for_what_its_absence_saves(load, seed):
    chats, long, settings = LOADS[load](seed)
    without_s = sum(trace.duration_s for trace in serve(chats, **settings))
    traces = serve(chats + long, **settings)
    saved_s = sum(trace.duration_s for trace in traces[: len(chats)]) - without_s
    found, _ = told(traces)
    to_chat_s = sum(
        culprit.seconds
        for request in found.requests
        for culprit in request.culprits
        if (request.tenant, culprit.tenant) == ("chat", "batch")
    )
    assert to_chat_s == approx(saved_s, rel=0.1) and saved_s > 10
    assert found.parts["unexplained"] < 0.001 * sum(found.parts.values())
    assert [(each.tenant, each.count) for each in found.incidents] == [("batch", 5)]

    guessed, _ = explained([replace(trace, engine_s=None) for trace in traces])
    if load == "none streamed":
        assert not caused(guessed) and "EVERYTOKEN_STEPS_KEY" in guessed.cannot_tell[-1]
        assert guessed.next_steps == []
        assert explained(traces)[0].cannot_tell[-1].startswith("Their steps are missing")
    else:
        assert guessed.tenants[0].tenant == "batch"
        assert guessed.cannot_tell or caused(guessed)["batch"] == approx(saved_s, rel=0.3)
    if load == "small steps":
        for each in (found, guessed):
            advice = " ".join(each.next_steps)
            assert "Raise --max-num-batched-tokens" in advice and "--max-num-seqs" not in advice


@pytest.mark.parametrize("reports_cached", [False, True])
@pytest.mark.parametrize("lag_s", [-0.3, 0.001, 0.3])
def test_prompts_that_are_read_side_by_side_each_get_their_own(lag_s, reports_cached):
    pair = [Sent("short", 3, 8000, tenant="s"), Sent("long", 3 + lag_s, LONG, tenant="l")]
    traces = serve([*streams(), *pair], threshold=1024, reports_cached=reports_cached)
    assert blamed(told(traces)[1]["stream-0"]) == approx({"long": 4, "short": 1.6}, rel=0.05)
    assert blamed(explained(traces)[1]["stream-0"]) == approx({"long": 4, "short": 1.6}, rel=0.15)


@pytest.mark.parametrize("budget", [4096, 100_000])
def test_a_stall_on_one_rank_has_its_culprit_and_no_advice_on_preemption(budget):
    others = [Sent(f"other-{n}", n / 10, output=900) for n in range(3)]
    keys = {"budget": budget, "labels": {"replica": "a"}}
    traces = serve([*streams(), Sent("long", 3, LONG)], **keys) + serve(others, rank=1, **keys)
    for found, by_id in (told(traces), explained(traces)):
        assert blamed(by_id["stream-0"]) == {"long": approx(LONG_S, rel=0.03)}
        assert blamed(by_id["other-0"]) == {}
        assert "cache" not in str(found.next_steps)
        assert ("mostly on a, rank 0." in found.next_steps[0]) == bool(found.told_count)
        assert f"on a{', rank 0' * bool(found.told_count)} lost" in found.incidents[0].summary


@pytest.mark.parametrize("stream", [True, False])
def test_prompts_in_a_row_on_one_rank_are_not_taken_for_a_full_batch(stream):
    """The streams' pause outlasts the first prompt, and the other rank decodes meanwhile."""
    others = [Sent(f"other-{n}", n / 10, output=900, tenant="chat") for n in range(3)]
    others += [Sent(f"brief-{n}", 3 + n / 2, output=20, tenant="chat") for n in range(20)]
    prompts = [Sent(f"long-{at}", at, LONG, tenant="batch", stream=stream) for at in (3, 5)]
    late = [Sent(f"late-{n}", 4 + n, tenant="chat") for n in range(5)]
    first = serve([*streams(tenant="chat"), *prompts, *late], budget=2048)
    found, _ = explained(first + serve(others, rank=1))
    assert caused(found).get("chat", 0) < (0.1 if stream else LONG_S)
    assert found.tenants[0].tenant == "batch" or not found.is_lead_sure
    assert "--max-num-seqs" not in str(found.next_steps)


def test_a_pause_without_steps_is_not_explained_away():
    traces = serve([*streams(), Sent("evicted", 1, 5000, output=300, paused=(4, 9))])
    assert "another data-parallel rank" in explained(traces)[0].cannot_tell[0]
    found, by_id = told(traces)
    assert by_id["evicted"].paused_s == approx(6, rel=0.01) == by_id["evicted"].parts["stalled"]
    assert {each.cause for each in by_id["evicted"].culprits} == {"cache", "recompute"}
    assert found.incidents[0].kind == "cache" and "more memory" in str(found.next_steps)


def test_a_full_batch_and_a_freeze():
    sent = [*streams(4, output=200, tenant="a"), Sent("out", 1, tenant="b")]
    found, by_id = told(serve(sent, slots=4, hang=(2, 5)))
    each_s = approx(3 / 4, rel=0.03)
    assert blamed(by_id["out"], "queue") == {f"stream-{n}": each_s for n in range(4)}
    assert by_id["out"].parts["unexplained"] == approx(5, rel=0.01)
    kinds = [(each.kind, each.tenant, each.requests) for each in found.incidents]
    assert kinds == [("freeze", None, 5), ("full", "a", 1)]


def test_a_long_run_is_explained_in_stretches_to_the_same_end(monkeypatch):
    chats, long = mixed(0)
    traces = serve(chats + long, slots=5)
    whole, by_id = told(traces)
    monkeypatch.setattr(accounts, "_MOST_TOLD", 7)
    cut, cut_by_id = told(traces)
    assert cut.parts == approx(whole.parts) and caused(cut) == approx(caused(whole), abs=0.01)
    assert all(blamed(cut_by_id[name]) == approx(blamed(by_id[name])) for name in by_id)
    assert cut.incident_count == whole.incident_count and not cut.untraced_s


def test_sharing_decode_steps_earns_next_to_no_blame_but_costs_a_share():
    found, _ = told(serve([*streams(tenant="a"), Sent("b", 0, output=600, tenant="b")]))
    assert sum(caused(found).values()) < 4 * 3 * 50 * TOKEN_S
    costs_s = {each.tenant: each.engine_s for each in found.tenants}
    assert costs_s == approx({"a": 450 * PACE_S, "b": 150 * PACE_S}, rel=0.05)


def test_traffic_without_a_trace_is_named_as_such(tmp_path):
    sent = [*streams(), Sent("direct", 3, LONG, tag=0), Sent("purged", 9, 5000)]
    traces = serve(sent)
    write(tmp_path, traces[:-1], traces.steps)
    found = everytoken("explain", tmp_path, "--json").json
    assert (found["bypassed_s"], found["untraced_s"]) == approx((3 * LONG_S, 3), rel=0.01)
    out = everytoken("explain", tmp_path).out
    assert "4.0 s stalled behind traffic that bypassed the proxy" in out
    assert "~" not in out and "from the engine's own steps" in out


@pytest.mark.parametrize("budget", [4096, 512])
def test_a_request_of_several_prompts_is_not_its_own_culprit(budget):
    first = Sent("wide", 1, 3000, 4, tenant="batch")
    others = [Sent(f"more-{n}", 1, 3000, 4, tag=first.tag) for n in range(2)]
    traces = serve([*streams(1, 200, tenant="chat"), first, *others], budget=budget)
    last = traces.pop()
    traces[1:] = [replace(last, id="wide", tenant="batch", prompt_tokens=9000)]
    found, by_id = told(traces)
    assert not by_id["wide"].culprits
    assert by_id["wide"].parts["prefill"] >= 9000 * TOKEN_S
    assert caused(found) == {"batch": approx(9000 * TOKEN_S, rel=0.05)}
    (incident,) = found.incidents
    assert incident.requests == 1 and incident.delay_s <= incident.seconds


@pytest.mark.parametrize("others", [0, 1])
def test_a_request_with_more_choices_than_places_waits_only_for_others(others):
    first = Sent("wide", 1, 8, 100, tenant="batch")
    more = [Sent(f"more-{n}", 1, 8, 100, tag=first.tag) for n in range(5)]
    traces = serve([*streams(others, 900, tenant="chat"), first, *more], slots=2 + others)
    traces[others:] = [replace(traces[-1], id="wide", tenant="batch")]
    found, by_id = told(traces)
    for_a_place_s = 2 * 100 * PACE_S * others / 3
    assert blamed(by_id["wide"], "queue") == (
        {"stream-0": approx(for_a_place_s, rel=0.02)} if others else {}
    )
    assert by_id["wide"].parts["queue"] == approx(for_a_place_s, abs=0.05)
    assert by_id["wide"].parts["decode"] == approx(300 * PACE_S - for_a_place_s, rel=0.02)
    assert caused(found).get("batch", 0) < 0.02 and len(found.incidents) == others


@pytest.mark.parametrize("slots", [3, 64])
def test_a_prompt_that_the_pacer_holds_back_waits_for_the_streams(slots):
    """Before it has a place and after, and with the batch full or not."""
    sent = [*streams(2, tenant="chat"), Sent("held", 2, 8000, tenant="batch")]
    found, by_id = told(serve(sent, slots=slots, budget=1000, pauses=[(1.9, 3), (3.5, 5.5)]))
    assert {each.cause for each in by_id["held"].culprits} == {"decode"}
    each_s = approx(by_id["held"].parts["queue"] / 2, rel=0.01)
    assert blamed(by_id["held"], "queue") == {"stream-0": each_s, "stream-1": each_s}
    assert by_id["held"].parts["queue"] == approx(3, rel=0.1)
    assert ("decode", "chat") in [(each.kind, each.tenant) for each in found.incidents]
    assert not any("Raise" in step for step in found.next_steps)


@pytest.mark.parametrize("budget", [256, 8192])
def test_a_second_reading_is_blamed_on_those_who_had_the_cache_at_the_preemption(budget):
    """They may be gone by then. The preempted request is a victim of it too."""
    holder = Sent("holder", 0, 9000, 280, tenant="batch")
    late = [Sent("stream", 9, 8, 400, tenant="chat"), Sent("short", 9.7, 8, 1, tenant="chat")]
    loser = Sent("loser", 4, 5000, 300, tenant="loser", paused=(6.5, 9.5))
    found, by_id = told(serve([holder, loser, *late], budget=budget))
    assert holder.times[-1] < 9.5
    again_s = (5000 + sum(at < 7 for at in loser.times)) * TOKEN_S
    for name, least_s in (("stream", again_s), ("short", again_s - 0.2), ("loser", again_s)):
        again = [each for each in by_id[name].culprits if each.cause == "recompute"]
        assert {each.id for each in again} == {"holder"}
        paces_s = (name != "stream") * PACE_S * 5000 / budget
        assert sum(each.seconds for each in again) == approx(least_s + paces_s, abs=0.08)
        assert "loser" not in blamed(by_id[name]) | blamed(by_id[name], "queue")
    assert by_id["loser"].parts["prefill"] == approx(1 + PACE_S * 5000 / budget, abs=0.05)
    assert "behind holder (batch), which held the KV cache when" in by_id["short"].summary
    assert caused(found)["loser"] < 1.1 and found.incidents[0].tenant == "batch"


def test_a_prompt_that_was_cancelled_is_described_by_what_was_read():
    gone = Sent("gone", 3, LONG, cached=1000, leaves_at=4.5)
    found, by_id = told(serve([*streams(), gone]))
    assert blamed(by_id["stream-0"]) == {"gone": approx(8192 * TOKEN_S, rel=0.01)}
    for each in (by_id["stream-0"], found.incidents[0]):
        assert "a prefill that stopped after 8,192 of 19,000 uncached tokens" in each.summary
    cold = told(serve([*streams(), Sent("gone", 3, LONG, leaves_at=4.5)]))[1]["gone"].cache
    assert (cold.missed_tokens, cold.seconds) == (8192, approx(8192 * TOKEN_S, rel=0.01))


def test_a_culprit_of_several_choices_is_described_by_them_all():
    first = Sent("wide", 3, 3000, 200)
    more = [Sent(f"more-{n}", 3, 3000, 200, cached=2560, tag=first.tag) for n in range(7)]
    traces = serve([*streams(1), Sent("out", 5), first, *more], slots=9)
    traces[2:] = [replace(traces[-1], id="wide")]
    _, by_id = told(traces)
    assert "wide, 8 sequences whose prefills read 6,080 tokens in all" in by_id["stream-0"].summary
    said = words.about_culprit(by_id["out"].culprits[0])
    assert said.endswith("wide, whose 8 sequences held places in a full batch")


def guessed_from(sent, **settings):
    return explained([replace(trace, engine_s=None) for trace in serve(sent, **settings)])


@pytest.mark.parametrize("budget", [512, 4096, 100_000])
@pytest.mark.parametrize(("lag_s", "prompt"), [(0.001, 60), (0.3, 60), (0.3, 2000), (2, 2000)])
def test_a_prompt_behind_a_bypassed_one_gets_none_of_its_blame(budget, lag_s, prompt):
    victim = Sent("victim", 3 + lag_s, prompt, tenant="victim")
    sent = [*streams(output=250, tenant="chat"), Sent("outsider", 3, LONG, tag=0), victim]
    found, by_id = guessed_from(sent, budget=budget)
    assert caused(found).get("victim", 0) < 3 * (2 * prompt * TOKEN_S + 0.2)
    assert by_id["victim"].parts["prefill"] < 2 * prompt * TOKEN_S + 0.25
    assert not (caused(found) and found.is_lead_sure)
    assert "bypassed the proxy" in found.cannot_tell[0]
    assert "EVERYTOKEN_STEPS_KEY" in found.cannot_tell[-1]


def test_nor_does_one_that_came_with_it_if_others_show_the_engines_speed():
    known = [Sent(f"known-{n}", 1 + n / 2, 1000, tenant="chat") for n in range(3)]
    pair = [Sent("outsider", 3, LONG, tag=0), Sent("victim", 3.001, 2000, tenant="victim")]
    found, by_id = guessed_from([*streams(tenant="chat"), *known, *pair], reports_cached=True)
    assert blamed(by_id["stream-0"])["victim"] < 0.8 and not found.is_lead_sure


@pytest.mark.parametrize("prompt", [60, 2000])
def test_a_prompt_that_is_cancelled_as_its_step_begins_keeps_that_step(prompt):
    gone = Sent("gone", 3, LONG, leaves_at=3.03, tenant="batch")
    sent = [*streams(tenant="chat"), gone, Sent("victim", 3.3, prompt, tenant="victim")]
    found, by_id = guessed_from(sent, budget=100_000)
    assert found.tenants[0].tenant == "batch"
    assert blamed(by_id["stream-0"])["gone"] == approx(LONG_S, rel=0.15)


@pytest.mark.parametrize(("output", "prompt"), [(400, 50), (600, 2000)])
def test_a_batch_that_bypassed_requests_filled_is_blamed_on_no_tenant(output, prompt):
    outsiders = [Sent(f"outsider-{n}", 0, output=400, tag=0) for n in range(5)]
    chats = [Sent(f"chat-{n}", 1 + n / 5, prompt, 30, tenant="chat") for n in range(3)]
    small = Sent("small", 0.01, output=output, tenant="small")
    found, by_id = guessed_from([*outsiders, small, *chats], slots=6)
    assert sum(caused(found).values()) < 4 < by_id["chat-0"].parts["unexplained"]
    assert found.unknown_s > 18 and not (caused(found) and found.is_lead_sure)


def test_bypassed_prompts_that_come_together_are_one_incident_and_head_the_table(tmp_path):
    outsiders = [Sent(f"outsider-{n}", 3, 4000, tag=0) for n in range(4)]
    sent = [*streams(tenant="chat"), Sent("small", 1, 2000, tenant="small"), *outsiders]
    traces = serve(sent, budget=100_000)
    worst = told(traces)[0].incidents[0]
    assert (worst.culprit.id, worst.count, worst.requests) == ("(bypassed)", 1, 3)
    out = everytoken("explain", write(tmp_path, traces, traces.steps)).out
    table = out.partition("Delay by tenant")[2].splitlines()[2:5]
    assert [line.split()[0] for line in table] == ["traffic", "small", "chat"]
    assert words.JOINT not in out


def test_blame_that_exceeds_the_wait_says_why(tmp_path):
    traces = both_needed()
    run = write(tmp_path, traces, traces.steps)
    for chosen in ((), ("--request", "a-0")):
        assert words.JOINT in everytoken("explain", run, *chosen).out
