from types import SimpleNamespace

import pytest

from everytoken.drive.replay.capacity import Goal, find_capacity
from everytoken.drive.replay.options import Options
from everytoken.meter.record import Record
from tests.replay.engine import modelled_engine
from tests.replay.recordings import CHAT, request, write
from tests.support.command import everytoken


def search(*, most_per_s, offered=lambda speed: speed, fastest_sent=1e9, refuses=False):
    """A recording of one request a second, at an engine that is slow past a rate."""

    def play(options, on_trace):
        rate = offered(options.speed)
        is_over = rate > most_per_s
        for number in range(50):
            fields = {"id": "a", "endpoint": CHAT, "model": "m", "stream": True, "duration_s": 9}
            end = {"outcome": "ok", "status": 200, "ttft_s": 5 if is_over else 0.5}
            if refuses and is_over:
                end = {"outcome": "client_error", "status": 429}
            on_trace(Record(started_at=number / rate, **fields, **end), True)
        names = {"recording": "r", "url": "u", "out": "o", "notes": []}
        return SimpleNamespace(interrupted=False, kept_up=rate <= fastest_sent, **names)

    return find_capacity(play, options=Options(), goal=Goal(ttft_s=1, tpot_s=None, share=0.99))


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize("most_per_s", [0.2, 1.01, 5.3, 700])
def test_the_search_ends_within_a_tenth_below_the_truth(most_per_s, refuses):
    found = search(most_per_s=most_per_s, refuses=refuses)
    assert found.limit == "slo"
    assert most_per_s / 1.1 <= found.speed <= most_per_s
    assert found.requests_per_s == pytest.approx(found.speed)


def test_a_limit_that_is_not_the_engines_is_named():
    assert search(most_per_s=99, offered=lambda speed: min(speed, 4)).limit == "recording"
    assert search(most_per_s=99, fastest_sent=5).limit == "replayer"
    never = search(most_per_s=0.01)
    assert (never.limit, never.speed) == ("never_met", None)


@pytest.mark.parametrize(
    ("mode", "endpoint"), [("shape", CHAT), ("full", CHAT), ("full", "/v1/messages")]
)
def test_no_trial_is_helped_by_an_earlier_one(tmp_path, mode, endpoint):
    body = {"messages": [{"content": "The same. " * 9}], "max_tokens": 1}
    fields = {"mode": mode, "endpoint": endpoint, "body": body}
    write(tmp_path, [request(n, range(100), at=n / 100, **fields) for n in range(2)])
    flags = ("--out", tmp_path / "out", "--find-capacity", "--slo-ttft", 0.001)
    with modelled_engine(prefill_s=0.01) as engine:
        ran = everytoken("replay", tmp_path, engine.url, *flags)
    assert ran.code == 1 and "held at no speed" in ran.out
    assert [call.cached > 0 for call in engine.handler.served] == [False, True] * 4
    assert "<svg" in (tmp_path / "out/capacity.html").read_text()
    assert everytoken("report", tmp_path / "out/speed-0.5").code == 0
