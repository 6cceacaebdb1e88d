"""Which next step `explain` gives. engine_checks.py follows each on real vLLM."""

import msgspec
from msgspec.structs import replace
from pytest import approx

from everytoken.store.steps import Pacing, decode_frame
from tests.explain.asking import LONG, LONG_S, blamed, explained, told
from tests.explain.scheduler import PACE_S, Sent, serve, streams


def test_a_short_prompt_behind_a_long_one_is_given_a_threshold():
    shorts = [Sent(f"short-{n}", 0.5 + n / 10) for n in range(3)]
    found, by_id = told(serve([Sent("long", 0, LONG), *shorts]))
    assert blamed(by_id["short-0"], "queue") == {
        "long": approx(LONG_S + 5 * PACE_S - 0.5, rel=0.01)
    }
    assert "--long-prefill-token-threshold 1024 lets short prompts in" in found.next_steps[0]


def test_decoding_that_takes_all_of_a_steps_tokens_needs_more_tokens_not_more_places():
    sent = [*streams(4, output=300, prompt=1), Sent("out", 1, prompt=1)]
    (step,) = told(serve(sent, budget=4, decoding_takes_tokens=True))[0].next_steps
    assert step.endswith("Raise --max-num-batched-tokens.")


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


def test_an_inferred_threshold_is_below_the_prompts_that_it_is_to_cut(monkeypatch):
    monkeypatch.setattr("tests.explain.scheduler.TOKEN_S", 0.005)
    found, _ = explained(serve([*streams(), Sent("long", 2, 700)]))
    assert any("--long-prefill-token-threshold 128 " in each for each in found.next_steps)


def advises_a_replica(found):
    return any(step.endswith("a replica of its own.") for step in found.next_steps)


def test_no_replica_is_advised_while_as_much_delay_has_no_known_cause():
    sent = [*streams(output=600), Sent("long", 3, LONG, tenant="batch")]
    assert advises_a_replica(explained(serve(sent))[0])
    found, _ = explained(serve(sent, hang=(9, 15)))
    assert found.parts["unexplained"] > found.tenants[0].caused_s
    assert not advises_a_replica(found)


def test_nor_for_a_tenant_that_only_filled_a_batch_of_bypassed_requests():
    outsiders = [Sent(f"outsider-{n}", 0, 1, output=1500, tag=0) for n in range(5)]
    small = Sent("small", 0.1, LONG // 2, output=600, tenant="small")
    waiting = [Sent(f"chat-{n}", 0.2, tenant="chat") for n in range(3)]
    found, _ = told(serve([*outsiders, small, *waiting], slots=6))
    assert found.bypassed_s > found.tenants[0].caused_s / 2 and found.tenants[0].tenant == "small"
    assert not advises_a_replica(found)
