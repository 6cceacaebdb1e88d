from contextlib import closing

import pytest
from msgspec.structs import replace

from everytoken.explain import cache_misses
from everytoken.explain.reuse import Reuse, Totals
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.captures.index import Index
from everytoken.store.discovery import find
from tests.explain import scheduler
from tests.explain.asking import told
from tests.explain.scheduler import Sent, serve, streams
from tests.replay.recordings import request, write
from tests.support.command import everytoken

SYSTEM = list(range(1000, 1320))
both_modes = pytest.mark.parametrize("mode", ["shape", "full"])


def words(first, count):
    return list(range(first, first + count))


def by_id(found):
    return {name: reuse for (name, _), reuse in found.items()}


def summary(known):
    totals = Totals()
    for reuse in known:
        totals.add(reuse)
    return totals.lines()


def found_in(run, chosen=EVERYTHING):
    with closing(Index()) as captures:
        captures.add_captures(find([run]).captures, chosen=cache_misses.sharing_a_cache(chosen))
        return cache_misses.find(captures)


def reuses(run, mode, *requests):
    """Each request is a name, a prompt, an answer, its cached tokens and more of its entry."""
    written = []
    for at, (name, prompt, output, cached, more) in enumerate(requests):
        fields = {"mode": mode, "at": at, "cached_tokens": cached, **more}
        written.append(request(name, prompt, output, **fields))
    return by_id(found_in(write(run, written)))


def test_a_route_that_counts_no_hits_is_not_taken_to_have_missed(tmp_path):
    prompt, counting = SYSTEM + words(5000, 80), {"endpoint": "/v1/responses"}
    found = reuses(
        tmp_path,
        "full",
        ("first", prompt, [9], None, {}),
        ("counted", prompt, [9], 384, counting),
        ("uncounted", prompt, [9], None, {}),
    )
    assert (found["counted"].cause, found["uncounted"].cause) == ("hit", "unknown")


@both_modes
def test_cold_hit_and_missed(tmp_path, mode):
    first, answer = SYSTEM + words(5000, 80), words(6000, 48)
    found = reuses(
        tmp_path,
        mode,
        ("cold", first, answer, None, {}),  # 0.18.1 leaves a count of 0 out
        ("other", SYSTEM + words(7000, 80), [9], 320, {}),
        ("next", first + answer + words(8000, 50), [9], 448, {}),
        ("late", first + answer + words(9000, 50), [9], 336, {}),
        ("elsewhere", first, [9], 0, {"instance": "b"}),
    )
    causes = {name: reuse.cause for name, reuse in found.items()}
    assert causes == {
        "cold": "cold",
        "other": "hit",
        "next": "hit",
        "late": "missed",
        "elsewhere": "cold",
    }
    late = found["late"]
    assert (late.reusable_tokens, late.missed_tokens, late.earlier) == (448, 112, "next")
    assert "112 were not cached: evicted, on another rank, or past" in late.sentence()
    assert any("112 tokens of 1 request" in line for line in summary(list(found.values())))


@pytest.mark.parametrize(
    ("mode", "session", "at", "said"),
    [
        ("shape", "s", 32, "in tokens 32 to 47 since a"),
        ("full", "s", 37, "at token 37 since a"),
        ("full", None, 37, "at token 37 since a"),
    ],
)
def test_a_clock_in_the_system_prompt(tmp_path, mode, session, at, said):
    def prompt(clock):
        return SYSTEM[:37] + clock + SYSTEM[37:] + words(5000, 80)

    found = reuses(
        tmp_path,
        mode,
        ("a", prompt([1, 2]), words(6000, 46), 0, {"session": session}),
        ("b", prompt([3, 4, 5]) + words(6000, 100), [9], 32, {"session": session}),
    )["b"]
    missed = 416 if mode == "full" else 352  # a shape cannot show that the answer was quoted
    assert (found.cause, found.changed_at_token, found.missed_tokens) == ("changed", at, missed)
    assert said in found.sentence()


@both_modes
def test_dropped_reasoning_is_no_loss_beyond_what_is_quoted(tmp_path, mode):
    first = SYSTEM + words(5000, 80)
    found = reuses(
        tmp_path,
        mode,
        ("a", first, words(20_000, 2000) + words(6000, 5), 0, {"session": "s"}),
        ("b", first + words(6000, 5) + words(7000, 5), [9], 400, {"session": "s"}),
    )
    assert found["b"].cause == "hit"


@both_modes
def test_an_engines_large_blocks_are_no_eviction(tmp_path, mode):
    prompts = [words(1000, count) + [7] * 20 for count in (700, 1500, 1700, 2400)]
    cached = (0, 0, 784, 1568)
    requests = [(n, p, [9], c, {}) for n, (p, c) in enumerate(zip(prompts, cached, strict=True))]
    found = reuses(tmp_path, mode, *requests)
    assert [reuse.cause for reuse in found.values()] == ["cold", "cold", "hit", "hit"]


def test_an_engine_that_reports_nothing_is_not_blamed(tmp_path):
    found = reuses(tmp_path, "shape", ("a", SYSTEM, [9], None, {}), ("b", SYSTEM, [9], None, {}))
    assert (found["b"].cause, found["b"].reusable_tokens) == ("unknown", 304)
    assert "--enable-prompt-tokens-details" in summary(list(found.values()))[0]


def test_a_run_without_capture_has_nothing_to_say(tmp_path):
    assert found_in(tmp_path) == {}
    assert summary([]) == []


def test_a_time_range_is_read_with_the_hour_before_it(tmp_path):
    times = {"old": 0, "before": 7000, "within": 7300, "after": 9000}
    write(tmp_path, [request(name, SYSTEM, at=at, tenant=name) for name, at in times.items()])
    start = request("")[0].started_at
    chosen = Selection(since_s=start + 7200, until_s=start + 8000, tenants=frozenset(["within"]))
    found = by_id(found_in(tmp_path, chosen))
    assert {name: reuse.earlier for name, reuse in found.items()} == {
        "before": None,
        "within": "before",
    }


def test_with_the_cache_off_nothing_is_said_of_what_could_be_reused():
    off = Reuse(prompt_tokens=9, cached_tokens=0, reusable_tokens=0, missed_tokens=9, cause="off")
    (line,) = summary([off])
    assert line.startswith("9 tokens of 1 request did not use the prefix cache")
    # An engine whose cache is on says the same of a request that skips it.
    assert all("skipped" in each and "--enable" not in each for each in (line, off.sentence()))


def test_requests_that_share_an_id_keep_their_own_steps_and_cache(tmp_path):
    sent = [Sent(str(n), 10 * n, 1100, cached=1024 * (n == 1), document="d") for n in range(3)]
    traces = serve(sent)
    scheduler.write(tmp_path, [replace(trace, id="same") for trace in traces], traces.steps)
    found = everytoken("explain", tmp_path, "--request", "same", "--json").json
    by_time = sorted(found["requests"], key=lambda each: each["started_at"])
    assert [each["cache"]["cause"] for each in by_time] == ["cold", "hit", "evicted"]
    assert "could be reused, and 31% were" in found["cache"][0]
    assert found["cache"][-1].startswith("For 1 of the cold ones, a prompt that changed cannot")


def test_totals_from_steps_are_the_sums_of_the_requests():
    sent = [Sent(str(n), 10 * n, 1100, cached=1024 * (n == 1), document="d") for n in range(4)]
    found, by_id = told(serve([*sent, Sent("gone", 50, 20_000, leaves_at=51)]))
    totals = Totals()
    for each in by_id.values():
        totals.add(each.cache)
    assert found.cache[:-1] == totals.lines() and len(found.cache) > 3


def test_a_prefix_on_another_rank_is_no_eviction(tmp_path):
    traces = serve([Sent("a", 0, 2000)]) + serve([Sent("b", 5, 2000)], rank=1)
    prompt = list(range(2000))
    captured = [request(name, prompt, at=at) for name, at in (("a", 0), ("b", 5))]
    write(scheduler.write(tmp_path, traces, traces.steps), captured)
    out = everytoken("explain", tmp_path, "--request", "b").out
    assert "from a, but 1,920 were cached on another data-parallel rank" in out


def test_without_steps_a_miss_costs_its_share_of_the_prefill_and_none_of_the_wait(tmp_path):
    waiter = Sent("waiter", 3.1, 4000, cached=1008)
    sent = [*streams(), Sent("first", 1, 4000), Sent("long", 3, 20_000), waiter]
    traces = serve(sent, budget=2000, reports_cached=True)
    prompt = list(range(4000))
    captured = [
        request(each.id, prompt, at=each.at, cached_tokens=each.cached, ttft_s=4.5)
        for each in (sent[3], waiter)
    ]
    run = write(scheduler.write(tmp_path, traces), captured)
    (found,) = everytoken("explain", run, "--request", "waiter", "--json").json["requests"]
    assert found["parts"]["queue"] > 3.5 and found["cache"]["missed_tokens"] == 2016
    assert found["cache"]["seconds"] == pytest.approx(2016 * scheduler.TOKEN_S, rel=0.2)


def test_a_prefill_that_nothing_shows_has_no_price(tmp_path):
    traces = serve([Sent("whole", 0, 400, 300, stream=False)])
    run = write(scheduler.write(tmp_path, traces), [request("whole", list(range(400)), at=0)])
    (found,) = everytoken("explain", run, "--json").json["requests"]
    assert (found["cache"]["cause"], found["cache"]["seconds"]) == ("cold", None)


def test_images_of_one_size_are_cold_and_messages_are_said_to_be_left_out(tmp_path):
    traces = serve([Sent(str(n), n, 1600) for n in range(4)])
    captured = [request(n, [7] * 1600, at=n, cached_tokens=0) for n in range(4)]
    for n, (_, content) in enumerate(captured):
        content.media = [bytes([n]) * 8]
    captured[3][1].prompts = captured[3][1].prompt_lengths = []
    found = everytoken("explain", write(scheduler.write(tmp_path, traces), captured), "--json").json
    assert [each["cache"]["cause"] for each in found["requests"] if each["cache"]] == ["cold"] * 3
    assert found["cache"][-1].startswith("1 of 4 requests are left out")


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
    scheduler.write(
        tmp_path, [traces[0], replace(traces[-1], id="wide", prompt_tokens=1600)], traces.steps
    )
    (wide,) = everytoken("explain", tmp_path, "--request", "wide", "--json").json["requests"]
    names = ("cause", "prompt_tokens", "cached_tokens", "missed_tokens")
    assert [wide["cache"][name] for name in names] == ["evicted", 1600, 0, 1024]
