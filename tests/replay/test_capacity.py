from contextlib import closing
from types import SimpleNamespace

import pytest

from everytoken.drive.replay import open_recording
from everytoken.drive.replay.capacity import Goal, find_capacity, recorded_rate
from everytoken.drive.replay.options import Options
from everytoken.drive.replay.render import sentence
from everytoken.errors import UserError
from everytoken.meter.record import Record
from tests.replay.engine import modelled_engine
from tests.replay.recordings import CHAT, MESSAGES, request, write
from tests.support.command import everytoken

GOAL = Goal(ttft_s=1, tpot_s=0.1, share=0.99)


def search(
    *,
    most_per_s,
    most_speed=1e9,
    offered=float,
    fastest_sent=1e9,
    refuses=False,
    whole=0,
    goal=GOAL,
):
    """A recording of one request a second, at an engine that is slow past a rate."""

    def play(options, on_trace):
        rate = offered(options.speed)
        is_over = rate > most_per_s or options.speed > most_speed
        for number in range(50):
            fields = {"id": "a", "endpoint": CHAT, "model": "m", "stream": True, "duration_s": 9}
            end = {"outcome": "ok", "status": 200, "ttft_s": 5 if is_over else 0.5}
            if number < whole:
                fields |= {"stream": False, "output_tokens": 11, "duration_s": 1.9 + is_over}
                end["ttft_s"] = None
            if refuses and is_over:
                end = {"outcome": "client_error", "status": 429}
            on_trace(Record(started_at=number / rate, **fields, **end), True)
        names = {"recording": "r", "url": "u", "out": "o", "notes": [], "warnings": []}
        return SimpleNamespace(interrupted=False, unlike={}, kept_up=rate <= fastest_sent, **names)

    return find_capacity(play, options=Options(), goal=goal, recorded_per_s=1.0)


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize("most_per_s", [0.2, 1.01, 5.3, 700])
def test_the_search_ends_within_a_tenth_below_the_truth(most_per_s, refuses):
    found = search(most_per_s=most_per_s, refuses=refuses)
    assert found.limit == "slo"
    assert most_per_s / 1.1 <= found.speed <= most_per_s
    assert found.requests_per_s == pytest.approx(found.speed)
    assert found.trials[-1].missed == {"failed" if refuses else "ttft": 50}
    assert ("holds only up to" in sentence(found), found.warnings) == (found.speed < 1, [])


def test_trials_that_disagree_are_said_to():
    """Past speed 2 the engine is slow, which holds its sessions back."""
    found = search(most_per_s=9, offered=lambda speed: speed if speed <= 2 else 1.5, most_speed=2)
    assert "failed at 1.5 requests/s, and one held at 2" in found.warnings[0]


def test_unstreamed_traffic_has_a_capacity():
    assert 5.3 / 1.1 <= search(most_per_s=5.3, whole=50).headroom <= 5.3
    one_limit = Goal(ttft_s=1, tpot_s=None, share=0.99)
    assert "that could be judged" in sentence(search(most_per_s=5.3, whole=9, goal=one_limit))
    with pytest.raises(UserError, match="--slo-tpot"):
        search(most_per_s=5.3, whole=50, goal=one_limit)


def test_headroom_is_of_the_load_and_not_of_the_speed():
    found = search(most_per_s=3, offered=lambda speed: speed**0.5)
    assert found.speed > 8 and 2.8 < found.headroom <= 3
    assert f"holds up to {found.headroom:.3g} times the recorded load" in sentence(found)


@pytest.mark.parametrize(("sample", "engines", "rate"), [(None, 1, 1), (0.3, 1, 1), (None, 4, 4)])
def test_the_recorded_load_is_that_of_as_many_engines(tmp_path, sample, engines, rate):
    write(tmp_path, [request(n, at=n / 2, instance=str(n % 2)) for n in range(400)])
    with closing(open_recording([tmp_path], Options(sample=sample))) as recording:
        assert recorded_rate(recording, engines=engines) == pytest.approx(rate, rel=0.05)


def test_a_limit_that_is_not_the_engines_is_named():
    assert search(most_per_s=99, offered=lambda speed: min(speed, 4)).limit == "recording"
    assert search(most_per_s=99, fastest_sent=5).limit == "replayer"
    never = search(most_per_s=0.01)
    assert (never.limit, never.speed) == ("never_met", None)


@pytest.mark.parametrize(
    ("mode", "endpoint", "is_new"),
    [
        ("shape", CHAT, False),
        ("full", CHAT, False),
        ("full", MESSAGES, False),
        ("full", MESSAGES, True),
    ],
)
def test_no_trial_is_helped_by_an_earlier_one(tmp_path, mode, endpoint, is_new):
    body = {"messages": [{"content": "The same. " * 9}], "max_tokens": 1, "cache_salt": "s" * 128}
    fields = {"mode": mode, "endpoint": endpoint, "body": body}
    write(tmp_path, [request(n, range(100), at=n / 100, **fields) for n in range(2)])
    flags = ("--out", tmp_path / "out", "--find-capacity", "--slo-ttft", 0.001)
    with modelled_engine(prefill_s=0.01, is_new=is_new) as engine:
        ran = everytoken("replay", tmp_path, engine.url, *flags)
    assert ran.code == 1 and "held at no speed" in ran.out
    assert [call.cached > 0 for call in engine.handler.served] == [False, True] * 4
    is_marked = endpoint == MESSAGES and not is_new
    assert ("system" in engine.calls[0].json) == ("short mark" in ran.out) == is_marked
    assert len(engine.calls[0].json.get("cache_salt", "")) <= 128
    assert "<svg" in (tmp_path / "out/capacity.html").read_text()
    assert everytoken("report", tmp_path / "out/speed-0.5").code == 0
