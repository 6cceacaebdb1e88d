"""The benchmark's scoring must be able to fail."""

import json

import pytest

from benchmarks.explain import score, truth

VICTIM, LONG, SHORT = "req-steady-00000", "req-mixed-00001", "req-mixed-00002"


def stall_of(*reads):
    """The stall in which these steps, of a length and their prompt tokens, follow plain ones."""
    steps, now = [], 0.0
    for seconds, reading in [*[(0.1, {})] * 10, *reads, (0.1, {})]:
        steps.append(truth.Step(now, now + seconds, reading, decoding={VICTIM}, preempted=[]))
        now += seconds
    (stall,) = truth.find_stalls(steps)
    return stall


def test_a_stall_is_what_its_steps_took_beyond_the_pace():
    stall = stall_of((1.1, {LONG: 500}), (1.1, {LONG: 400, SHORT: 100}))
    assert (stall.cause, stall.victims, stall.counts) == (LONG, [VICTIM], True)
    assert (stall.seconds, stall.cause_seconds) == pytest.approx((2, 1.8))


@pytest.mark.parametrize("launch_s", [0, 0.15], ids=["in turn", "asynchronous"])
def test_the_launch_of_a_prefill_is_part_of_its_stall(tmp_path, launch_s):
    spans = [(0, 0.1, {}), (0.1, 0.2, {}), (0.2, 0.3 + launch_s, {}), (0.3, 1, {LONG: [0, 500]})]
    rest = {"decoding": [VICTIM], "preempted": []}
    lines = [{}, *({"began_at": a, "ended_at": b, "reading": c, **rest} for a, b, c in spans)]
    (log := tmp_path / "steps.log").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    (stall,) = truth.find_stalls(truth.read_steps(log))
    assert (stall.began_at, stall.seconds) == pytest.approx((0.3, 0.6))


@pytest.mark.parametrize(
    "step",
    [(0.5, {LONG: 400, SHORT: 1}), (2, {LONG: 300, SHORT: 200}), (2, {LONG: 500})],
    ids=["short", "no main cause", "nothing nearby"],
)
def test_a_stall_that_does_not_count(step):
    assert not stall_of(step).counts


@pytest.mark.parametrize(
    ("culprit", "span", "is_right"),
    [
        (LONG, [1, 3, 1.9], True),
        (SHORT, [1, 3, 1.9], False),
        (LONG, [1, 3, 1.4], False),
        (LONG, [5, 7, 1.9], False),
    ],
)
def test_an_answer_needs_the_culprit_the_size_and_the_time(culprit, span, is_right):
    said = {"started_at": 0, "culprits": [{"id": culprit, "part": "stalled", "spans": [span]}]}
    stall = stall_of((2.1, {LONG: 490, SHORT: 10}))
    assert score.answer(stall, {VICTIM: said}).is_right == is_right
