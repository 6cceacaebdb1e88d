"""What the page is told about a view, live or saved."""

import random

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from everytoken.explain.evidence import evidence_of
from everytoken.explain.explanation import explain
from everytoken.inspector import harm
from everytoken.inspector.listing import KEYS, PAGE_ROWS, listing
from everytoken.inspector.period import about_period
from everytoken.inspector.questions import Asked
from everytoken.inspector.story import row_of, tell
from everytoken.store.columns import CHOICES, frame_of
from tests.explain.scheduler import EPOCH, Sent, serve, streams
from tests.inspector.fakes import choice, record, two_incidents

with_and_without_steps = pytest.mark.parametrize("is_told", [True, False], ids=["told", "inferred"])


def listed(records, **view):
    return listing(frame_of(records, keys=KEYS, derive=[CHOICES]), Asked(**view))


def ids(reply):
    return [row["id"] for row in reply["rows"]]


def period(traces, is_told=True, **view):
    evidence = evidence_of(traces, traces.steps if is_told else (), keys=KEYS)
    reply = about_period(evidence, np.ones(len(traces), bool), Asked(**view))
    return msgspec.json.decode(msgspec.json.encode(reply))


def story(traces, request_id, steps=()):
    evidence = evidence_of(traces, steps, keys=KEYS)
    return tell(evidence, row_of(evidence.table, request_id, None))


def pairs(reply):
    def name(party):
        return party.get("tenant") or party["label"]

    found = {(name(each["culprit"]), name(each["victim"])): each for each in reply["pairs"]}
    return {pair: each["seconds"] for pair, each in found.items() if each["seconds"] > 0.2}


@with_and_without_steps
def test_a_requests_cost_counts_the_backlog_that_it_left(is_told):
    chats = [Sent(f"chat-{n}", n / 2, 100, 70, tenant="chat") for n in range(40)]
    traces = serve([*chats, Sent("long", 3, 25_000, tenant="batch")], slots=5)
    saved_s = sum(each.duration_s for each in traces[:-1])
    saved_s -= sum(each.duration_s for each in serve(chats, slots=5))
    (cost,) = story(traces, "long", traces.steps if is_told else ())["cost"]
    assert cost["seconds"] == approx(saved_s, rel=0.1)
    assert pairs(period(traces, is_told))["batch", "chat"] == approx(cost["seconds"], rel=0.01)


@pytest.mark.parametrize("until_s", [9, 2])
def test_a_wait_for_which_two_tenants_were_needed_is_lost_once(until_s):
    holders = [Sent(name, 0, 1, 200, tenant=name) for name in "ab"]
    traces = serve([*holders, Sent("out", 1, 1, 1, tenant="c")], slots=2)
    reply, lost_s = period(traces, until=EPOCH + until_s), approx(min(until_s, 4) - 1, rel=0.03)
    assert pairs(reply) == {("a", "c"): lost_s, ("b", "c"): lost_s} and reply["delay_s"] == lost_s


def test_what_cannot_be_told_heads_the_pairs_if_it_could_change_their_order():
    unseen = [Sent(f"u{n}", 20 + n, output=500, tenant="b", stream=False) for n in range(2)]
    traces = serve([*streams(1, 200, tenant="a"), Sent("long", 1, 5000, tenant="b"), *unseen])
    assert [*pairs(period(traces, False))] == [("cannot tell", "any tenant"), ("b", "a")]
    assert (
        [*pairs(period(traces, False, until=EPOCH + 9))] == [*pairs(period(traces))] == [("b", "a")]
    )


@pytest.fixture(scope="module")
def many():
    rng = random.Random(1)
    return [
        record(
            f"r{n}",
            *(choice([65], index=at, tpot_s=rng.random()) for at in range(1 + n % 2)),
            started_at=EPOCH + n,
            ttft_s=rng.lognormvariate(0, 1),
            tenant="ab"[n % 3 == 0],
            tier=["8-16K", "0-4K"][n % 5 > 0],
            outcome="timeout" if n % 7 == 0 else "ok",
        )
        for n in range(2500)
    ]


@pytest.mark.parametrize("order", ["newest", "duration", "ttft", "tpot"])
def test_figures_are_numpys_over_all_that_match_in_any_order(many, order):
    reply = listed(many, order=order, tenant="a", since=EPOCH + 100, until=EPOCH + 2401)
    matching = [each for each in many[100:2401] if each.tenant == "a"]
    assert [tier["group"] for tier in reply["tiers"]] == ["0-4K", "8-16K", "All"]
    groups = [(tier, lambda r, g=tier["group"]: g in ("All", r.tier)) for tier in reply["tiers"]]
    for one in reply["bins"][::20]:
        groups.append((one, lambda r, at=one["group"]: 0 <= r.started_at - at < reply["bin_s"]))
    for figures, holds in groups:
        ok = [each for each in matching if holds(each) and each.outcome == "ok"]
        assert (figures["ok"], figures["failed"]) == (len(ok), sum(map(holds, matching)) - len(ok))
        tpots_s = [one.tpot_s for each in ok for one in each.choices]
        assert figures["ttft_s"] == approx(np.percentile([r.ttft_s for r in ok], [50, 99]))
        assert figures["tpot_s"] == approx(np.percentile(tpots_s, [50, 99]))
    assert sum(one["ok"] + one["failed"] for one in reply["bins"]) == len(matching)


def test_every_row_can_be_reached_once(many):
    some = many[:450]
    pages = [ids(listed(some, skip=skip)) for skip in range(0, len(some), PAGE_ROWS)]
    assert [name for page in pages for name in page] == [each.id for each in reversed(some)]
    assert ids(listed(some, skip=9999)) == pages[-1]


@pytest.mark.parametrize("text", ["r0", " r0 ", "R0", "chatcmpl-r0", '"cmpl-r0"', "r0 timeout"])
def test_the_oldest_id_is_found_as_people_paste_it(many, text):
    assert ids(listed(many, search=text)) == ["r0"]


def test_a_search_is_no_pattern_and_says_what_other_filters_hide(many):
    assert ids(listed(many, search="r.*")) == ids(listed(many, search="(")) == []
    hidden = listed(many, search="r2499", until=EPOCH + 5)
    assert (hidden["matching"], hidden["elsewhere"], hidden["tiers"]) == (0, 1, [])


def test_the_slowest_by_tpot_is_the_one_that_shows_the_largest():
    drafted = replace(choice([65] * 3, at_ms=[0, 80, 160], tpot_s=0.02), chunk_tokens=[4] * 3)
    plain = choice([65] * 3, at_ms=[0, 50, 100], tpot_s=0.05)
    two = record("two", choice([65], tpot_s=0.01), choice([65], index=1, tpot_s=0.09))
    rows = listed([record("drafted", drafted), record("plain", plain), two], order="tpot")["rows"]
    assert [(row["id"], row["tpot_s"]) for row in rows] == [
        ("two", 0.09),
        ("plain", 0.05),
        ("drafted", 0.02),
    ]


@pytest.mark.parametrize(("since", "until"), [(5, 1), (-9e10, 9e10), (EPOCH, EPOCH), (9e10, None)])
def test_any_period_has_an_answer(since, until):
    traces = two_incidents()
    reply = listed(traces, since=since, until=until)
    assert reply["span"][0] < reply["span"][1]
    assert reply["matching"] == (5 if since < 0 else 0)
    assert bool(period(traces, since=since, until=until)["pairs"]) == (since < 0)


@with_and_without_steps
def test_the_whole_run_has_the_blame_that_explain_gives(is_told):
    traces = two_incidents()
    reply = period(traces, is_told)
    evidence = evidence_of(traces, traces.steps if is_told else ())
    said = explain(evidence, np.ones(5, bool), slowest=1)
    assert pairs(reply) == approx({("a", "b"): 12, ("c", "b"): 6}, rel=0.03)
    assert reply["delay_s"] == approx(sum(each.caused_s for each in said.tenants), abs=0.01)
    assert [each["summary"] for each in reply["incidents"]] == [i.summary for i in said.incidents]
    assert [each["request"]["id"] for each in reply["culprits"][:2]] == ["long", "other"]
    assert (reply["told"], len(reply["lanes"])) == ((5, 1) if is_told else (0, 0))


@with_and_without_steps
def test_a_period_has_only_the_harm_done_in_it_though_its_victims_came_before(is_told):
    traces = two_incidents()
    later = period(traces, is_told, since=EPOCH + 11, until=EPOCH + 15)
    assert pairs(later) == approx({("c", "b"): 6}, rel=0.03)
    assert [mark["tenant"] for mark in later["marks"]] == ["c"]
    first, second = (period(traces, is_told, **{edge: EPOCH + 5}) for edge in ("until", "since"))
    assert pairs(first) == approx({("a", "b"): 6}, rel=0.05)
    whole_s = period(traces, is_told)["delay_s"]
    assert first["delay_s"] + second["delay_s"] == approx(whole_s, abs=0.01)
    assert pairs(period(traces, is_told, tenant="c")) == {}


def test_no_delay_is_left_out_for_many_tenants_or_for_traffic_that_bypassed(monkeypatch):
    monkeypatch.setattr(harm, "_TENANTS_APART", 2)
    victims = [Sent(f"s{n}", 0, output=300 + n, tenant=f"t{n}") for n in range(5)]
    found = pairs(period(serve([*victims, Sent("x", 1, 10_000, tag=0)])))
    bypassed = "traffic that bypassed the proxy"
    expected = {(bypassed, "t4"): 2, (bypassed, "t3"): 2, (bypassed, "other tenants"): 6}
    assert found == approx(expected, rel=0.03)


@pytest.mark.parametrize("every_s", [5, 0.1], ids=["single steps", "summed steps"])
def test_the_lane_holds_all_busy_time_and_names_whose_prompt_was_read(every_s):
    short = [Sent(f"s{n}", n * every_s, output=2) for n in range(round(30 / every_s))]
    others = [Sent("long", 11, 20_000, tenant="a"), Sent("hung", 31, output=200)]
    traces = serve([*short, *others], hang=(33, 2))
    (lane,) = period(traces)["lanes"]

    def seconds(share):
        return sum((block["end"] - block["start"]) * share(block) for block in lane["blocks"])

    assert len(lane["blocks"]) <= 400
    assert seconds(lambda b: b["busy"]) == approx(sum(each.engine_s for each in traces), rel=0.01)
    assert seconds(lambda b: b["busy"] - b["read"] - b["decode"]) == approx(2, rel=0.1)
    of_long = seconds(lambda b: b["read"] * ((b["reader"] or {}).get("tenant") == "a"))
    assert of_long == approx(4, rel=0.1)


def test_steps_that_were_lost_are_shown_as_missing_and_not_as_idle():
    traces = two_incidents()
    del traces.steps[6:8]
    (lane,) = period(traces)["lanes"]
    ((start, end),) = lane["holes"]
    assert 1 < end - start < 4
    assert not [each for each in lane["blocks"] if start < each["start"] < end]


@with_and_without_steps
def test_a_culprit_is_told_what_it_cost_others(is_told):
    traces = two_incidents()
    told = story(traces, "long", traces.steps if is_told else ())
    assert told["cost"] == [{"victim": {"tenant": "b"}, "seconds": approx(12, rel=0.03)}]
    lost_s = [sum(loss[2] for loss in lane["losses"]) for lane in told["lanes"]]
    assert lost_s == approx([0, 4, 4, 4], rel=0.03)


def so_far(traces, now_s):
    for trace in traces:
        if (life_s := EPOCH + now_s - trace.started_at) > 0:
            at_us = [at for at in trace.choices[0].chunk_at_us if at < life_s * 1e6]
            seen = [choice([65] * len(at_us))] if at_us else []
            yield replace(
                trace,
                outcome=None,
                duration_s=life_s,
                ttft_s=trace.ttft_s if at_us else None,
                prompt_tokens=None,
                output_tokens=len(at_us),
                choices=[replace(each, chunk_at_us=at_us, finish_reason=None) for each in seen],
            )


def test_during_a_prefill_its_victims_name_it_and_in_a_hang_they_name_nobody():
    sent = [Sent("long", 3, 20_000), Sent("late", 4)]
    during = list(so_far(serve([*streams(), *sent]), 6))
    for victim in ("stream-0", "late"):
        assert story(during, victim)["request"].culprits[0].id == "long"
    unwitnessed = list(so_far(serve(sent), 6))
    ongoing = story(unwitnessed, "late")["ongoing"]
    assert (ongoing["suspect"].id, ongoing["seconds"]) == ("long", approx(2))
    assert story(unwitnessed, "long")["ongoing"] is None
    hung = list(so_far(serve([*streams(), Sent("a", 5), Sent("b", 5.2)], hang=(3, 9)), 6))
    assert [story(hung, name)["ongoing"] for name in ("stream-0", "b")] == [None, None]
