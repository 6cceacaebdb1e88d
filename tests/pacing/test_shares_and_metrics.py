"""The proxy's side, before a scripted engine that has the plugin's own route."""

import hmac

import msgspec
import pytest

from everytoken.relay import steps
from everytoken_engine.scheduling import route
from everytoken_engine.scheduling.events import Frame, Pacing
from everytoken_engine.settings import read_max_gap_s
from tests.deploy.programs import eventually
from tests.steps.test_feed import KEY, Plugin, ask
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import proxy_in_a_thread

PACED = ("--max-gap", "0.06", "--tenant-weight", "team=a=3")


class PacingPlugin(Plugin):
    def __init__(self, pacing=None):
        super().__init__()
        self.pacing, self.shares = pacing, []

    async def _frames(self, poll):
        frame = msgspec.json.decode((await super()._frames(poll))[0], type=Frame)
        frame.pacing = self.pacing
        return [msgspec.json.encode(frame).decode()]

    def run(self, tag):
        self.shares.append(route.share_of_request.get())
        super().run(tag)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(steps, "_POLL_S", 0.02)


def share(key):
    signature = hmac.digest(key, b"share\0mine 1000.0", "sha256").hex()[:16]
    return {"x-everytoken-share": f"mine 1000.0 {signature}"}


@pytest.mark.parametrize("source", ["header:x-team", "user"])
def test_the_engine_gets_each_tenants_share_from_the_proxy_alone(source):
    plugin = PacingPlugin()
    with (
        FakeEngine(plugin) as engine,
        proxy_in_a_thread(engine.url, "--tenant", source, *PACED, env=KEY) as proxy,
    ):
        answers = [
            ask(proxy.url, {"x-team": team} | share(b"secret"), user=team)
            for team in ("team=a", "team=a", "b")
        ]
        ask(proxy.url, share(b"secret"))
        direct = ask(engine.url, share(b"guess"))
    first, again, other, *nobody = plugin.shares
    assert first == again and (first.split()[1], other.split()[1]) == ("3.0", "1.0")
    assert first.split()[0] != other.split()[0] and "team" not in first
    assert nobody == ["", ""]
    assert answers[0].content == direct.content and "everytoken-share" not in answers[0].headers


def test_the_engines_limit_and_whether_it_holds_are_metrics_and_another_limit_is_said():
    plugin = PacingPlugin(Pacing(max_gap_s=0.06, is_held=False, steps=9, late_steps=7))
    with (
        FakeEngine(plugin) as engine,
        proxy_in_a_thread(engine.url, "--max-gap", "0.06", env=KEY) as proxy,
    ):
        eventually(lambda: proxy.metric("max_gap_seconds", rank="0") == 0.06, "the limit")
        names = ("gap_held", "paced_steps_total", "late_steps_total")
        assert [proxy.metric(name) for name in names] == [0, 9, 7]
        assert "--max-gap" not in proxy.log()
        plugin.pacing = Pacing(max_gap_s=0.1)
        eventually(lambda: proxy.metric("gap_held") == 1, "the other limit")
        plugin.pacing = None
        eventually(lambda: "no pacer running" in proxy.log(), "the line")
        assert not [each for each in proxy.samples() if "gap" in each.name]
        assert proxy.log().count("a gap of 0.1 s: start it with EVERYTOKEN_MAX_GAP=0.06") == 1


def test_a_wrong_key_is_said_to_void_the_shares():
    wrong = dict.fromkeys(KEY, "wrong")
    with (
        FakeEngine(PacingPlugin()) as engine,
        proxy_in_a_thread(engine.url, *PACED, "--tenant", "key", env=wrong) as proxy,
    ):
        eventually(lambda: "shares of the prefill are not in force" in proxy.log(), "the line")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(([f"--max-gap={gap}"], "such as 0.06") for gap in ("0", "60", "nan", "60ms", "0,06")),
        (["--max-gap=0.06"], "the same EVERYTOKEN_STEPS_KEY here and for the engine"),
        (["--tenant-weight=a=3", "--tenant=key"], "needs --tenant, and --max-gap"),
        (["--tenant-weight=a=3", "--max-gap=1"], "needs --tenant, and --max-gap"),
        *(([f"--tenant-weight={each}"], "NAME=WEIGHT") for each in ("a", "=1", "a=0", "a=inf")),
        (["--tenant-weight=a=1", "--tenant-weight=a=2"], "two weights"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with FakeEngine(PacingPlugin()) as engine:
        everytoken("serve", "--upstream", engine.url, *options).refused(words)


def test_the_plugin_reads_the_gap_as_the_proxy_does():
    gaps = [read_max_gap_s({"EVERYTOKEN_MAX_GAP": each}) for each in ("", "Off", " 0.06\r")]
    assert gaps == [None, None, 0.06]
    for bad in ("0", "60", "nan", "60ms"):
        with pytest.raises(ValueError, match=r"such as 0\.06"):
            read_max_gap_s({"EVERYTOKEN_MAX_GAP": bad})
