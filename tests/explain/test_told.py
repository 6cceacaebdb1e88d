"""With the engine's steps, and without them on the same runs."""

import random

import msgspec
import pytest
from msgspec.structs import replace
from pytest import approx

from everytoken.explain import accounts
from everytoken.store.steps import Pacing, decode_frame
from tests.explain.scheduler import PACE_S, TOKEN_S, Sent, serve, streams, write
from tests.explain.test_attribution import LONG, LONG_S, blamed, explained
from tests.replay import recordings
from tests.support.command import everytoken


def told(traces):
    found, by_id = explained(traces, traces.steps)
    assert found.told_count == len(traces) and not found.cannot_tell
    assert not any(request.inferred for request in found.requests)
    caused_s = sum(each.caused_s for each in found.tenants) + found.bypassed_s + found.untraced_s
    assert caused_s == approx(sum(each.suffered_s for each in found.tenants), abs=0.02)
    return found, by_id


def caused(found):
    return {each.tenant: each.caused_s for each in found.tenants if each.caused_s}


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

    guessed, _ = explained(traces)
    if load == "none streamed":
        assert not caused(guessed) and "EVERYTOKEN_STEPS_KEY" in guessed.cannot_tell[-1]
        assert guessed.next_steps == []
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


def test_a_pause_without_steps_is_not_explained_away():
    traces = serve([*streams(), Sent("evicted", 1, 5000, output=300, paused=(4, 9))])
    assert "another data-parallel rank" in explained(traces)[0].cannot_tell[0]
    found, by_id = told(traces)
    assert by_id["evicted"].paused_s == approx(5, rel=0.01) == by_id["evicted"].parts["stalled"]
    assert {each.cause for each in by_id["evicted"].culprits} == {"cache"}
    assert [each.cause for each in by_id["stream-0"].culprits[:2]] == ["recompute", "prefill"]
    assert found.incidents[1].kind == "cache" and "more memory" in str(found.next_steps)


def test_a_short_prompt_behind_a_long_one_is_given_a_threshold():
    shorts = [Sent(f"short-{n}", 0.5 + n / 10) for n in range(3)]
    found, by_id = told(serve([Sent("long", 0, LONG), *shorts]))
    assert blamed(by_id["short-0"], "queue") == {
        "long": approx(LONG_S + 5 * PACE_S - 0.5, rel=0.01)
    }
    assert "--long-prefill-token-threshold 1024 lets short prompts in" in found.next_steps[0]


def test_a_full_batch_and_a_freeze():
    sent = [*streams(4, output=200, tenant="a"), Sent("out", 1, tenant="b")]
    found, by_id = told(serve(sent, slots=4, hang=(2, 5)))
    each_s = approx(3 / 4, rel=0.03)
    assert blamed(by_id["out"], "queue") == {f"stream-{n}": each_s for n in range(4)}
    assert by_id["out"].parts["unexplained"] == approx(5, rel=0.01)
    kinds = [(each.kind, each.tenant, each.requests) for each in found.incidents]
    assert kinds == [("freeze", None, 5), ("full", "a", 1)]


def test_decoding_that_takes_all_of_a_steps_tokens_needs_more_tokens_not_more_places():
    sent = [*streams(4, output=300, prompt=1), Sent("out", 1, prompt=1)]
    (step,) = told(serve(sent, budget=4, decoding_takes_tokens=True))[0].next_steps
    assert step.endswith("Raise --max-num-batched-tokens.")


def test_files_of_steps_outside_the_period_are_not_read(tmp_path):
    old, new = serve([Sent("old", 0, output=300)]), serve([Sent("new", 9000)])
    write(tmp_path, new, new.steps)
    damaged = b"".join([old.steps[0], b"damaged\n", *old.steps[1:]])
    (tmp_path / "everytoken-20270115T070000.000000Z-00000000.steps").write_bytes(damaged)
    found = everytoken("explain", tmp_path, "--json").json
    assert (found["told_count"], found["warnings"]) == (1, [])


def test_short_prompts_are_not_given_a_threshold_nor_set_its_size():
    shorts = [Sent(f"short-{n}", n / 10, 200) for n in range(200)]
    traces = serve([*streams(output=400), *shorts])
    assert told(traces)[0].next_steps == explained(traces)[0].next_steps == []
    found, _ = told(serve([*shorts, Sent("long", 5, 15_000)]))
    assert "--long-prefill-token-threshold 1024" in found.next_steps[0]


def test_a_gap_is_advised_for_streams_on_an_engine_that_has_the_plugin_and_no_gap():
    traces = serve([*streams(), Sent("long", 3, LONG)])
    assert "--max-gap 0.08 cuts each freeze" in told(traces)[0].next_steps[0]
    assert "-threshold 1024 makes each freeze shorter" in explained(traces)[0].next_steps[0]
    paced = (replace(decode_frame(line), pacing=Pacing(max_gap_s=1)) for line in traces.steps)
    traces.steps = list(map(msgspec.json.encode, paced))
    assert told(traces)[0].next_steps == []
    assert told(serve([*streams(stream=False), Sent("long", 3, LONG)]))[0].next_steps == []


def test_an_engine_that_died_is_not_told_to_do_what_it_does():
    silent = [Sent(f"silent-{n}", 9, output=300, stream=False) for n in range(3)]
    late = [Sent(f"stream-{n}", 20, output=300) for n in range(3)]
    traces = serve([Sent("early", 0), *silent, *late, Sent("long", 22, LONG)], pauses=[(1, 2)])
    found, _ = explained(traces, traces.steps[:1])
    assert found.told_count == 1 and found.cannot_tell[-1].startswith("Their steps are missing")
    assert not found.next_steps and "-threshold" in explained(traces)[0].next_steps[0]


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


def test_a_tenants_share_of_the_engine_counts_what_bypassed_it_once(tmp_path):
    sent = [Sent("a", 0, LONG, tenant="a"), *(Sent(f"b{n}", 9 * n, LONG, tag=0) for n in (1, 2, 3))]
    traces = serve(sent, instance="x")
    write(tmp_path / "x", traces, traces.steps)
    write(tmp_path / "y", [], [line.replace(b'"x"', b'"y"') for line in traces.steps])
    for until, expected in (("2030-01-01", "25.0%"), ("2027-01-15T08:00:10Z", "50.0%")):
        out = everytoken("report", tmp_path, "--by", "tenant", "--until", until).out
        assert next(line for line in out.splitlines() if "20,000" in line).endswith(expected)
        assert "bypassed the proxy had the other" in " ".join(out.split())


def test_a_request_whose_steps_are_partly_missing_is_inferred(tmp_path):
    traces = serve([*streams(), Sent("long", 3, LONG), Sent("later", 60)])
    steps = [*traces.steps[:2], b"damaged\n", *traces.steps[5:], *traces.steps]
    found = everytoken("explain", write(tmp_path, traces, steps), "--json").json
    assert [each["id"] for each in found["requests"] if each["is_told"]] == ["later"]
    assert found["requests"][0]["culprits"][0]["id"] == "long"
    assert "line 3: the line is damaged" in found["warnings"][0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"start":', b'"start":99'),
        (b'"holds":[', b'"holds":[0,'),
        (b'"running":', b'"running":99999999999'),
        (b'"schema":1', b'"schema":2'),
    ],
)
def test_steps_that_make_no_sense_are_left_out_with_a_warning(tmp_path, old, new):
    traces = serve([Sent("first", 0), Sent("second", 9)])
    steps = [traces.steps[0], traces.steps[1].replace(old, new)]
    found = everytoken("explain", write(tmp_path, traces, steps), "--json").json
    assert found["told_count"] == 1 and "left out" in found["warnings"][0]


def test_a_clock_that_drifts_or_was_first_misjudged_moves_nothing():
    traces = serve([*streams(), Sent("long", 3, LONG)])
    frames = list(map(decode_frame, traces.steps))
    frames[0].offset_s += 2
    traces.steps = list(map(msgspec.json.encode, frames))
    assert told(traces)[1]["stream-0"].parts["stalled"] == approx(LONG_S, rel=0.01)


def test_requests_that_share_an_id_keep_their_own_steps_and_cache(tmp_path):
    sent = [Sent(str(n), 10 * n, 1100, cached=1024 * (n == 1), document="d") for n in range(3)]
    traces = serve(sent)
    write(tmp_path, [replace(trace, id="same") for trace in traces], traces.steps)
    found = everytoken("explain", tmp_path, "--request", "same", "--json").json
    by_time = sorted(found["requests"], key=lambda each: each["started_at"])
    assert [each["cache"]["cause"] for each in by_time] == ["cold", "hit", "evicted"]
    assert "could be reused, and 31% were" in found["cache"][0]
    assert found["cache"][-1].startswith("For 1 of the cold ones, a prompt that changed cannot")


def test_a_prefix_on_another_rank_is_no_eviction(tmp_path):
    traces = serve([Sent("a", 0, 2000)]) + serve([Sent("b", 5, 2000)], rank=1)
    prompt = list(range(2000))
    captured = [recordings.request(name, prompt, at=at) for name, at in (("a", 0), ("b", 5))]
    recordings.write(write(tmp_path, traces, traces.steps), captured)
    out = everytoken("explain", tmp_path, "--request", "b").out
    assert "from a, but 1,920 were cached on another data-parallel rank" in out


def test_images_of_one_size_are_cold_and_messages_are_said_to_be_left_out(tmp_path):
    traces = serve([Sent(str(n), n, 1600) for n in range(4)])
    captured = [recordings.request(n, [7] * 1600, at=n, cached_tokens=0) for n in range(4)]
    for n, (_, content) in enumerate(captured):
        content.media = [bytes([n]) * 8]
    captured[3][1].prompts = captured[3][1].prompt_lengths = []
    found = everytoken(
        "explain", recordings.write(write(tmp_path, traces), captured), "--json"
    ).json
    assert [each["cache"]["cause"] for each in found["requests"] if each["cache"]] == ["cold"] * 3
    assert found["cache"][-1].startswith("1 of 4 requests are left out")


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


@pytest.mark.parametrize("choices", [1, 3])
def test_the_cache_is_told_for_all_of_a_requests_prompts_and_once_for_their_choices(
    tmp_path, choices
):
    earlier = Sent("earlier", 0, 1100, document="d")
    firsts = [Sent("new", 5, 500), Sent("lost", 5, 1100, document="d")]
    firsts[1].tag = tag = firsts[0].tag
    more = [
        Sent(f"{each.id}-{n}", 5, each.prompt, cached=384, tag=tag)
        for n in range(choices - 1)
        for each in firsts
    ]
    traces = serve([earlier, *firsts, *more])
    write(tmp_path, [traces[0], replace(traces[-1], id="wide", prompt_tokens=1600)], traces.steps)
    (wide,) = everytoken("explain", tmp_path, "--request", "wide", "--json").json["requests"]
    names = ("cause", "prompt_tokens", "cached_tokens", "missed_tokens")
    assert [wide["cache"][name] for name in names] == ["evicted", 1600, 0, 1024]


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


def test_requests_without_a_tenant_can_be_chosen(tmp_path):
    names = [None, "(none)", "a"]
    write(tmp_path, serve([Sent(str(n), n, tenant=name) for n, name in enumerate(names)]))
    for given, name in zip(["(none)", r"\(none)", "a"], names, strict=True):
        (request,) = everytoken("explain", tmp_path, "--tenant", given, "--json").json["requests"]
        assert request["tenant"] == name
        report = everytoken("report", tmp_path, "--tenant", given, "--by", "tenant", "--json").json
        assert list(report["groups"]) == [name or ""]


def test_a_wait_among_unstreamed_requests_is_not_called_its_own_prefill():
    holders = [Sent(f"holder-{n}", 20, output=200, stream=False) for n in range(2)]
    earlier = [*streams(1, 100), Sent("long", 10, 5000)]
    found, by_id = explained(serve([*earlier, *holders, Sent("late", 20.5, 1000)], slots=2))
    assert by_id["late"].parts["prefill"] < 1 < 3 < by_id["late"].parts["unexplained"]
    assert any("before a first token" in each for each in found.cannot_tell)


def test_an_inferred_threshold_is_below_the_prompts_that_it_is_to_cut(monkeypatch):
    monkeypatch.setattr("tests.explain.scheduler.TOKEN_S", 0.005)
    found, _ = explained(serve([*streams(), Sent("long", 2, 700)]))
    assert any("--long-prefill-token-threshold 128 " in each for each in found.next_steps)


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
