"""The gate `service`: no broken candidate passes, and a sound one does."""

import json

import pytest
from pytest import approx

from tests.support.command import everytoken
from tests.support.runs import bench, noise, tiered, traffic, words, write, write_tokenizer

REFUSED = {"outcome": "engine_error"}
CONTEST = ("--gate", "contest")


def some(every, **settings):
    return lambda number: {} if number % every else settings


def repeats(later):
    """Twelve prompts, ten times each. `later` gives the ids of every answer but the first."""
    return lambda number: {
        "prompt_hash": f"prompt-{number % 12}",
        "ids": words(number) if number < 12 else later(number),
    }


def steady(number):
    return words(number % 12)


def two_models(slowdown):
    return lambda n: {"model": "ab"[n % 2], **({"tpot_s": 0.02 * slowdown} if n % 2 else {})}


def drifted(number):
    return words(number)[: 3 + number % 9] + words(number + 5000, 15 + number % 20)


BROKEN = {
    "an outage": ({}, REFUSED, "completion fell from 100.0% to 0.0%"),
    "one in ten fails": ({}, {"each": some(10, **REFUSED)}, "12 of 120 requests did not"),
    "everything is refused": ({}, {"outcome": "client_error", "status": 400}, "completion fell"),
    "exclamation marks": ({}, {"ids": [0] * 30}, "answers that loop"),
    "some answers end in a loop": (
        {"each": lambda n: {"ids": words(n, 100)}},
        {"each": lambda n: {"ids": words(n, 100) if n % 5 else words(n, 31) + [7, 8, n] * 23}},
        "answers that loop",
    ),
    "random tokens": ({}, {"each": lambda n: {"ids": noise(n)}}, "common words"),
    "random tokens after a good start": (
        {"each": lambda n: {"ids": words(n, 100)}},
        {"each": lambda n: {"ids": words(n, 20) + noise(n, 80)}},
        "common words",
    ),
    "one answer to everything": ({}, {"ids": words(999)}, "many prompts get alike"),
    "nothing is shown": ({}, {"kinds": "s"}, "show nothing"),
    "answers stop early": ({}, {"each": lambda n: {"ids": words(n)[:12]}}, "typical tokens"),
    "answers run to the limit": ({}, {"each": some(4, finish="length")}, "finish with `length`"),
    "garbage on each repeat": (
        {"each": repeats(steady)},
        {"each": repeats(lambda n: noise(n % 12, 12))},
        "repeats unrelated",
    ),
    "the tool parser stops": ({"each": some(6, finish="tool_calls")}, {}, "end in a tool call"),
    "tool calls come as text": ({"each": some(6, kinds="t")}, {}, "answers that call a tool"),
    "the reasoning parser stops": ({"kinds": "rc"}, {}, "show reasoning"),
    "slow unstreamed answers": (
        {"stream": False},
        {"stream": False, "slowdown": 8},
        "Unstreamed duration P50",
    ),
    "one model of two": ({"each": two_models(1)}, {"each": two_models(1.9)}, "b, 0-4K: TPOT P"),
    "slower at a fixed rate": ({"gap_s": 0.1}, {"gap_s": 0.1, "slowdown": 1.3}, "TTFT P50"),
    "a slow tail": ({}, {"each": some(12, ttft_s=2.0)}, "TTFT P99 is 2.00 s"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_candidate_fails(compare, name):
    before, after, cause = BROKEN[name]
    result = compare(traffic(**before), traffic(seed=1, **after))
    assert (result["gate"], result["verdict"]) == ("service", "fail")
    assert any(cause in reason for reason in result["reasons"]), result["reasons"]
    assert result["summary"].startswith("Fails (")


SOUND = {
    "the same": ({}, {}),
    "other prompts": ({}, {"first": 1000}),
    "a small canary": ({"count": 400}, {"count": 30, "first": 1000}),
    "unstreamed": ({"stream": False}, {"stream": False}),
    "less traffic at a fixed rate": ({"gap_s": 0.1}, {"gap_s": 0.13}),
    "a little slower": ({}, {"slowdown": 1.04}),
    "a stray failure": ({}, {"each": some(1000, **REFUSED)}),
    "half drift": ({}, {"each": lambda n: {"ids": drifted(n)} if n % 2 else {}}),
    "all drift": ({}, {"each": lambda n: {"ids": drifted(n)}}),
    "sampled": ({}, {"each": lambda n: {"ids": words(n + 5000)}}),
    "repeats drift": ({"each": repeats(steady)}, {"each": repeats(lambda n: drifted(n % 12))}),
    "one prompt drifts into a loop each time": (
        {"each": repeats(steady)},
        {"each": lambda n: repeats(steady)(n) | ({} if n % 12 else {"ids": [5] * 30})},
    ),
    "another name": ({}, {"model": "m-fp8"}),
    "a rise of microseconds": ({"slowdown": 0.001}, {"slowdown": 0.002}),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_candidate_passes(compare, name):
    before, after = SOUND[name]
    result = compare(traffic(**before), traffic(seed=1, **after))
    assert (result["verdict"], result["reasons"]) == ("pass", [])


THIN = {
    "three requests": ({}, {"count": 3}, "3 completed request(s), and a verdict needs 20"),
    "a thin baseline": ({"count": 10}, {"count": 10}, "the baseline has 10"),
    "killed halfway": ({}, {"count": 60}, "has 60 of the baseline's 120"),
    "a model is missing": ({"each": two_models(1)}, {"first": 500, "model": "a"}, "b, 0-4K: the"),
    "a few of everything": (
        {"count": 24, "each": lambda n: {"model": "abcdef"[n % 4]}},
        {"count": 24, "first": 500, "slowdown": 1.5, "each": lambda n: {"model": "abcdef"[n % 6]}},
        "only 0 of the candidate's 24",
    ),
    "no longer streamed": ({}, {"stream": False}, "no latency was measured in both"),
    "one long stall": ({}, {"each": lambda n: {"ttft_s": 30.0} if n < 4 else {}}, "TTFT P99"),
    "a few failures": ({}, {"each": some(30, **REFUSED)}, "4 of 120 requests"),
    "a few tool calls vanish": ({"each": some(20, finish="tool_calls")}, {}, "tool call"),
}


@pytest.mark.parametrize("name", THIN)
def test_too_little_evidence_is_no_pass(compare, name):
    before, after, cause = THIN[name]
    result = compare(traffic(**before), traffic(seed=1, **after))
    assert result["verdict"] == "unknown" and result["summary"].startswith("Too little evidence")
    assert any(cause in reason for reason in result["reasons"]), result["reasons"]


def test_one_sentence_comes_first(tmp_path):
    changed = traffic(
        slowdown=1 / 1.12, each=lambda n: {"ids": [*words(n)[:29], 77]} if n < 53 else {}
    )
    runs = write(tmp_path / "a.jsonl", traffic()), write(tmp_path / "b.jsonl", changed)
    sentence = (
        "Within every limit; all 120 requests sent, answered and compared; 12% faster; "
        "53 of 120 answers drift; accuracy not measured"
    )
    lines = everytoken("compare", *runs).out.splitlines()
    assert lines[0] == f"{sentence}." and "gate service, because no other was named" in lines[2]
    assert next(iter(everytoken("compare", *runs, "--json").json.items())) == ("summary", sentence)


def test_twice_as_fast_at_a_fixed_rate_shows_as_faster(compare):
    result = compare(traffic(gap_s=0.1), traffic(gap_s=0.1, slowdown=0.5))
    assert "2.0 times faster" in result["summary"]
    assert result["tiers"]["0-4K"]["changes"]["tokens_per_s"]["change"] is None


def test_throughput_is_judged_where_clients_wait_for_answers(compare):
    gate = "limits = {ttft_p50_ratio = inf, tpot_p50_ratio = inf}"
    (reason,) = compare(traffic(), traffic(slowdown=1.25), gate=gate)["reasons"]
    assert reason.startswith("0-4K: throughput fell by 20.0%")
    paced = traffic(gap_s=0.1), traffic(gap_s=0.1, slowdown=1.25)
    assert compare(*paced, gate=gate)["verdict"] == "pass"


def test_the_json_keeps_every_key_of_the_contests(compare):
    contest, service = compare(tiered(), tiered(), *CONTEST), compare(tiered(), tiered())
    assert (contest["gate"], contest.keys()) == ("contest", service.keys())
    assert contest["tiers"]["4-8K"].keys() == service["tiers"]["4-8K"].keys()
    assert service["score"] is service["tiers"]["4-8K"]["weight"] is None
    assert list(service["models"]["m"]["tiers"]) == ["4-8K", "8-16K", "16-32K"]


def test_each_model_has_its_own_verdict(compare):
    result = compare(traffic(each=two_models(1)), traffic(each=two_models(1.9)))
    assert [model["verdict"] for model in result["models"].values()] == ["pass", "fail"]
    assert "tpot_p50_s" in result["models"]["b"]["tiers"]["0-4K"]["broken"]
    assert result["tiers"]["0-4K"]["verdict"] == result["tpot"]["verdict"] == "fail"


@pytest.mark.parametrize("gate", [None, "tiers.4-8K.weight = 1", 'base = "contest"'])
def test_an_outage_of_short_prompts_fails_under_every_gate(compare, gate):
    short = {"count": 100, "first": 1000}
    result = compare(tiered() + traffic(**short), tiered() + traffic(**short, **REFUSED), gate=gate)
    assert result["verdict"] == "fail" and "0-4K" in result["reasons"][0]
    assert result["causes"] == {"engine_error (HTTP 503)": 100}


def test_the_contest_forgives_a_stray_failure_outside_its_tiers(compare):
    stray = traffic(30, first=1000, each=some(1000, **REFUSED))
    assert (
        compare(tiered() + traffic(30, first=1000), tiered() + stray, *CONTEST)["verdict"] == "pass"
    )


def test_the_contest_does_not_pass_a_run_that_was_killed(compare):
    result = compare(tiered(100), tiered(100)[::100], *CONTEST)
    assert result["verdict"] == "fail" and "cut short" in result["reasons"][0]


def test_the_contest_warns_of_what_service_would_fail(compare):
    result = compare(tiered(), tiered(ids=[0] * 11), *CONTEST)
    assert (result["gate"], result["verdict"], result["score"]) == ("contest", "pass", approx(60))
    assert result["warnings"][0].startswith("`service` would fail this: 4-8K: answers that loop")
    assert result["summary"].startswith("Within the limits of `contest`, but `service` would fail")


def test_prompts_that_differ_in_their_tools_are_told_apart(compare):
    def each(number):
        return {"prompt_hash": "the same words", "fingerprint": f"tools-{number}"}

    result = compare(traffic(each=each), traffic(each=each)[::-1])
    assert (result["paired_by"], result["outputs"]["paired"]) == ("fingerprint", 120)
    assert (result["outputs"]["changed"], result["outputs"]["unsteady"]) == (0, 0)
    other = traffic(each=lambda number: each(number + 1000))
    assert compare(traffic(each=each), other)["outputs"] is None


@pytest.mark.parametrize("baseline", [{}, {"model": "old", "fingerprint": "holds the name"}])
def test_old_traces_and_a_renamed_model_pair_by_prompt_hash(compare, baseline):
    result = compare(traffic(**baseline), traffic(each=lambda n: {"fingerprint": str(n)}))
    assert (result["paired_by"], result["outputs"]["paired"]) == ("prompt_hash", 120)


def test_every_repeat_is_compared(compare):
    outputs = compare(traffic(each=repeats(steady)), traffic(each=repeats(noise)))["outputs"]
    assert (outputs["paired"], outputs["changed"], outputs["changed_answers"]) == (12, 12, 108)


def test_answers_to_other_prompts_fail_a_baseline_that_is_greedy(compare):
    def answers(offset):
        return lambda n: {"prompt_hash": str(n % 12), "ids": noise(n % 12 + offset)}

    result = compare(traffic(each=answers(0)), traffic(each=answers(1)))
    assert "unrelated to the baseline's" in result["reasons"][0]
    sampled = (traffic(each=lambda n, s=seed: {"ids": noise(n + s)}) for seed in (0, 500))
    assert "120 of 120 answers differ from the start" in compare(*sampled)["summary"]


def replay(count=120, *, capture="full", own=lambda number: {}, **more):
    def each(number):
        ids = {"id": f"again-{number}", "replay_of": f"request-{number}"}
        return {**ids, "prompt_hash": "none", "fingerprint": f"greedy-{number}", **own(number)}

    return traffic(count, seed=1, capture=capture, each=each, **more)


def test_a_part_of_a_replay_can_fail_but_cannot_pass(compare):
    recording = traffic(each=lambda n: {"ttft_s": 0.01} if n >= 40 else {})
    result = compare(recording, replay(40))
    assert (result["verdict"], result["paired_by"]) == ("unknown", "replay_of")
    assert "of 120 requests, 40 sent, 40 answered and 40 compared" in result["summary"]
    assert compare(recording, replay(40, slowdown=1.3))["verdict"] == "fail"


def test_two_replays_pair_by_what_they_replayed(compare):
    result = compare(replay(), replay(own=lambda n: {"id": str(n)})[::-1])
    assert (result["outputs"]["paired"], result["outputs"]["changed"]) == (120, 0)


def test_a_replay_finds_its_requests_among_replicas(compare, tmp_path):
    for name, rows in (("a", traffic()[::2]), ("b", traffic()[1::2])):
        write(tmp_path / "fleet" / name / "traces.jsonl", rows)
    assert compare(tmp_path / "fleet", replay())["outputs"]["paired"] == 120


def test_a_replay_of_shapes_is_judged_on_completion_and_speed_alone(compare):
    shapes = {"capture": "shape", "ids": [0] * 30, "finish": "length"}
    result = compare(traffic(), replay(**shapes))
    assert (result["verdict"], result["outputs"]) == ("pass", None)
    assert any("completion and speed alone" in warning for warning in result["warnings"])
    assert compare(traffic(), replay(**shapes, slowdown=1.3))["verdict"] == "fail"
    assert compare(traffic(), replay(**shapes, own=some(3, **REFUSED)))["verdict"] == "fail"


def test_the_selection_applies_to_the_baseline(compare):
    recording = traffic(each=lambda n: {"tenant": "ab"[n % 2]})
    result = compare(recording, replay(own=some(2, **REFUSED)), "--tenant", "b")
    assert (result["verdict"], result["selection"]) == ("pass", "requests of tenant 'b'")


def test_embeddings_never_reach_the_gate(compare):
    embeddings = traffic(first=500, endpoint="/v1/embeddings", **REFUSED)
    result = compare(traffic(), traffic() + embeddings)
    assert (result["verdict"], result["tiers"]["0-4K"]["candidate"]["requests"]) == ("pass", 120)


def test_changed_answers_show_as_text(compare, tmp_path):
    runs = traffic(ids=[1, 2, 3, 4]), traffic(ids=[1, 2, 35, 6])
    write_tokenizer(tmp_path / "model")
    outputs = compare(*runs, "--tokenizer", tmp_path / "model", "--answers", 110)["outputs"]
    assert len(outputs["differences"]) == 110
    text = {"lead_in": "w1 w2 ", "baseline": "w3 w4", "candidate": "w35 w6"}
    assert outputs["differences"][0]["text"] == text
    files = tmp_path / "baseline.jsonl", tmp_path / "candidate.jsonl"
    assert (
        "candidate w1 w2 w35 w6"
        in everytoken("compare", *files, "--tokenizer", tmp_path / "model").out
    )


@pytest.mark.parametrize(
    ("name", "loosened"),
    [
        ("one in ten fails", "limits.completion_drop = 0.2"),
        ("a slow tail", "limits = {ttft_p99_ratio = inf, throughput_drop = 1}"),
        ("a slow tail", "limits.throughput_drop = 1\ntiers.0-4K.ttft_p99_ratio = 20"),
        ("answers run to the limit", "behaviour.finish_shift = 0.3"),
        ("the tool parser stops", "behaviour = {tool_call_ratio = inf, finish_shift = 1}"),
        ("the reasoning parser stops", "behaviour.reasoning_shift = 1"),
        ("exclamation marks", "behaviour.degenerate_rise = 1"),
    ],
)
def test_each_limit_is_a_key(compare, name, loosened):
    before, after, _ = BROKEN[name]
    result = compare(traffic(**before), traffic(**after), gate=loosened)
    assert (result["verdict"], result["reasons"]) == ("pass", [])


def test_a_limit_in_seconds_and_tiers_of_ones_own(compare):
    gate = "tiers.tiny = {prompt_tokens = [0, 50], ttft_p99_s = 0.1}"
    run = traffic(each=some(2, prompt_tokens=10))
    result = compare(run, run, gate=gate)
    assert {name: tier["verdict"] for name, tier in result["tiers"].items()} == {
        "tiny": "fail",
        "other": "pass",
    }


def test_fewer_requests_may_be_asked_for(compare):
    gate = "evidence.min_requests = 5"
    assert compare(traffic(5), traffic(5), gate=gate)["verdict"] == "pass"


@pytest.mark.parametrize("detailed", [True, False])
def test_bench_results(compare, detailed):
    def result(**more):
        return [bench(100, count=50, detailed=detailed, **more)]

    assert compare(result(), result())["verdict"] == "pass"
    assert compare(result(), result(tpot_s=0.13))["verdict"] == ("fail" if detailed else "unknown")
    assert compare(result(), result(tpot_s=0.2))["verdict"] == "fail"
    assert compare(result(), result(failed=20))["verdict"] == "fail"
    if detailed:
        garbage = result(generated_texts=["!" * 40] * 50)
        assert "answers that loop" in compare(result(), garbage)["reasons"][0]


@pytest.mark.parametrize(("value", "verdict"), [(14.2, "pass"), (140, "fail"), (None, "unknown")])
def test_perplexity_is_judged_if_it_was_measured(compare, tmp_path, value, verdict):
    files = []
    for name, found in (("a", 14), ("b", value)):
        perplexity = {"value": found, "tokens": 4, "text_hash": "t"}
        content = {"schema": 1, "kind": "accuracy", "perplexity": perplexity}
        content["tasks"] = {"retrieval": {"metric": "m", "score": 100, "answered": 1, "failed": 0}}
        content["tasks"]["retrieval"]["samples"] = {"a": 1}
        files.append(tmp_path / f"{name}.json")
        files[-1].write_text(json.dumps(content))
    assert compare(traffic(), traffic(), "--accuracy", *files)["verdict"] == verdict
    assert compare(*files)["verdict"] == verdict
    for runs in ((tiered(), tiered(), "--accuracy", *files), files):
        contest = compare(*runs, *CONTEST)
        is_said = any("perplexity rose by 900.0%" in warning for warning in contest["warnings"])
        assert (contest["verdict"], is_said) == ("pass", verdict == "fail")


def test_what_a_replay_says_of_itself_is_repeated(compare, tmp_path):
    folder = write(tmp_path / "replay" / "traces.jsonl", replay()).parent
    write(folder / "replay.json", [{"interrupted": True, "kept_up": False}])
    reasons = " ".join(compare(traffic(), folder)["reasons"])
    assert "was interrupted" in reasons and "could not keep up" in reasons
    scaled = write(tmp_path / "scaled.jsonl", replay(labels={"replay_scale": "0.1"}))
    everytoken("compare", tmp_path / "baseline.jsonl", scaled).refused("the same --scale")


def test_a_benchmarks_rate_sets_the_load_unless_its_cap_holds_requests_back(compare):
    for rate, is_judged in ((1, True), (0.5, False)):  # each request takes 2 s
        run = [bench(100, count=50, request_rate=rate)]
        change = compare(run, run)["tiers"]["0-4K"]["changes"]["tokens_per_s"]["change"]
        assert (change is not None) == is_judged
