"""Steps that are missing, damaged or on a bad clock."""

import msgspec
import pytest
from pytest import approx

from everytoken.store.steps import decode_frame
from tests.explain.asking import LONG, LONG_S, told
from tests.explain.scheduler import Sent, serve, streams, write
from tests.support.command import everytoken


def test_files_of_steps_outside_the_period_are_not_read(tmp_path):
    old, new = serve([Sent("old", 0, output=300)]), serve([Sent("new", 9000)])
    write(tmp_path, new, new.steps)
    damaged = b"".join([old.steps[0], b"damaged\n", *old.steps[1:]])
    (tmp_path / "everytoken-20270115T070000.000000Z-00000000.steps").write_bytes(damaged)
    found = everytoken("explain", tmp_path, "--json").json
    assert (found["told_count"], found["warnings"]) == (1, [])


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


@pytest.mark.parametrize(("kept", "lacking"), [([0, 1, 2], 0), ([0, 2], 1), ([], 3)])
def test_deleted_steps_are_missed_and_are_no_idle_time(tmp_path, kept, lacking):
    traces = serve([Sent(str(n), 9 * n) for n in range(3)])
    assert len(traces.steps) == 3
    write(tmp_path, traces, [traces.steps[n] for n in kept])
    for command in ("explain", "report"):
        found = everytoken(command, tmp_path, "--json").json
        said = [each.split(" traced")[0] for each in found["warnings"] if " traced" in each]
        assert said == [f"the engine's steps of {lacking}"] * bool(lacking)
    if kept:
        (engine,) = found["engines"]
        assert engine["observed_s"] == approx(18.11 - 9 * lacking)  # a line covers 9 s
