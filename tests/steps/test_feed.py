"""The proxy before a scripted engine that has the plugin's own recorder and route."""

import asyncio
import itertools
import json
import time
from types import SimpleNamespace
from urllib.parse import unquote

import httpx
import msgspec
import pytest
from prometheus_client import CollectorRegistry
from pytest import approx

from everytoken import traces
from everytoken.meter.record import Record
from everytoken.relay import steps
from everytoken.relay.proxy import Proxy
from everytoken.relay.turns import Turns
from everytoken.store import discovery
from everytoken.store.steps import Stay, decode_frame
from everytoken_engine.scheduling import journal, route
from everytoken_engine.scheduling.events import Poll
from everytoken_engine.scheduling.prefixes import Prefixes
from everytoken_engine.scheduling.recorder import Load, Progress, Recorder
from tests.deploy.programs import eventually
from tests.support import runs
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine, say_hi
from tests.support.proxy import proxy_in_a_thread

KEY = {steps.VARIABLE: "secret"}
BODY = {"model": "m", "stream": True, "messages": []}


class Plugin:
    """Each choice of a request takes one step of a second."""

    def __init__(self):
        prefixes = Prefixes(hash_tokens=16, block_tokens=16)
        self.recorder = Recorder(rank=0, places=4, budget=100, prefixes=prefixes)
        self.route = route.StepsRoute(self._serve, key="secret", ask_ranks=self._frames)
        self.now, self.is_hung, self.tags = 0.0, False, []

    async def _frames(self, poll):
        while self.is_hung:
            await asyncio.sleep(0.01)
        frame = self.recorder.frame(msgspec.json.decode(poll, type=Poll), self.now)
        return [msgspec.json.encode(frame).decode()]

    def run(self, tag):
        self.recorder.joined("r", tag=tag, sent=self.now, prompt=1, progress=self._progress)
        self.recorder.planned(0, {"r": 1}, Load(1, 0, 0.5, False), self.now)
        self.now += 1
        self.recorder.ended(0, self.now)
        self.recorder.left("r", self.now)

    def _progress(self):
        return Progress(1, 1, None)

    async def _serve(self, scope, receive, send):
        call = scope["call"]
        if call.method == "GET":
            return await call.reply(status=404)
        self.tags.append(route.tag_of_request.get())
        for _ in range(call.json.get("n", 1)):
            self.run(self.tags[-1])
        await say_hi(call)

    async def __call__(self, call):
        path, _, query = call.target.partition("?")
        headers = [(name.encode(), value.encode()) for name, value in call.headers.items()]
        scope = {"type": "http", "path": path, "query_string": query.encode(), "headers": headers}
        sent = []

        async def send(message):
            sent.append(message)

        await self.route({**scope, "call": call}, None, send)
        if sent:
            await call.reply(sent[1]["body"], sent[0]["status"])


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(steps, "_POLL_S", 0.02)


def ask(url, headers=None, **body):
    url = f"{url}/v1/chat/completions"
    return httpx.post(url, json=BODY | body, headers=headers, trust_env=False, verify=False)


def test_a_requests_cost_reaches_its_trace_its_tenant_and_the_folder(tmp_path):
    plugin, flags = Plugin(), ("--trace-dir", tmp_path, "--tenant", "header:x-team")
    with FakeEngine(plugin) as engine, proxy_in_a_thread(engine.url, *flags, env=KEY) as proxy:
        same = {"x-request-id": "same", "x-team": "team-a", "x-everytoken-tag": "7"}
        answers = [ask(proxy.url, same), ask(proxy.url, same, n=2), ask(engine.url)]
        eventually(lambda: proxy.metric("engine_busy_seconds_total") == 4, "the steps")
        eventually(lambda: proxy.metric("tenant_engine_seconds_total", tenant="team-a") == 3, "it")
        assert (proxy.metric("steps_up"), proxy.metric("steps_lost_total")) == (1, 0)
    assert answers[0].content == answers[2].content
    assert 7 not in plugin.tags and str(plugin.tags[0]) not in str(answers[0].headers)
    found = [(each.id, each.engine_s, each.steps_tag) for each in traces.read(tmp_path)]
    assert found == [("same", 1, plugin.tags[0]), ("same", 2, plugin.tags[1])]
    (stored,) = (file.read_bytes() for file in tmp_path.glob("*.steps"))
    frames = list(map(decode_frame, stored.splitlines()))
    assert [stay.tag for frame in frames for stay in frame.stays][-1] == 0
    assert frames[-1].now + frames[-1].offset_s == approx(time.time(), abs=120)
    assert b"team-a" not in stored and b"same" not in stored


@pytest.mark.parametrize(
    ("rounds", "env", "results"),
    [(1, KEY, (1, 0)), (3, KEY, (0, 0)), (1, {}, (0, 1))],
    ids=["behind", "on-time", "no-steps"],
)
def test_an_abandoned_whole_answer_is_judged_by_the_tokens_that_the_engine_made(
    tmp_path, rounds, env, results
):
    """The first round makes a token in each of two choices, and each later round 1,000."""
    plugin = Plugin()

    async def never_answer(scope, receive, send):
        recorder, tag = plugin.recorder, route.tag_of_request.get()
        for done in range(rounds):
            made = Progress(1, 1 + (1000 if done else 1), None)
            for name in "ab":
                recorder.joined(name, tag=tag, sent=plugin.now, prompt=1, progress=lambda m=made: m)
            plugin.now += 1
            for name in "ab":
                recorder.left(name, plugin.now)
        await asyncio.sleep(60)

    plugin.route = route.StepsRoute(never_answer, key="secret", ask_ranks=plugin._frames)
    flags = ["--trace-dir", tmp_path, "--tenant", "header:x-team"]
    flags += ["--slo-ttft", "0.1", "--slo-tpot", "0.1"]
    with FakeEngine(plugin) as engine, proxy_in_a_thread(engine.url, *flags, env=env) as proxy:
        with pytest.raises(httpx.ReadTimeout):
            url, team = f"{proxy.url}/v1/chat/completions", {"x-team": "a"}
            httpx.post(url, json={"model": "m"}, headers=team, timeout=1, trust_env=False)
        (trace,) = eventually(
            lambda: (
                any(f.stat().st_size for f in tmp_path.glob("*.jsonl"))
                and list(traces.read(tmp_path))
            ),
            "the trace",
        )
        assert trace.engine_tokens == (1000 * rounds - 999 if env else None)
        for name in ("slo_requests_total", "tenant_slo_requests_total"):
            assert tuple(proxy.metric(name, result=r) for r in ("missed", "unknown")) == results
        assert proxy.metric("tenant_slo_requests_total", tenant="a") == results[0]


@pytest.mark.parametrize(
    ("stays", "cached"),
    [
        ([(90, 32)], 32),
        ([(90, 80), (90, 0)], 0),
        ([(60, 32), (30, 16)], 48),
        ([(90, None)], None),
        ([(50, 16)], None),
    ],
    ids=["one", "choices", "prompts", "never-admitted", "another-length"],
)
def test_the_steps_give_the_cached_tokens_of_a_prompt_of_90(stays, cached):
    cost = steps._Cost()
    for length, hit in stays:
        cost.add(Stay(number=0, tag=1, sent=0, prompt_tokens=length, cached_tokens=hit))
    assert cost.cached_of(90) == cached


def test_no_client_reads_the_steps():
    with FakeEngine(Plugin()) as engine:
        for flags, status in [((), 404), (("--forward", "/everytoken/*"), 403)]:
            with proxy_in_a_thread(engine.url, *flags, env=KEY) as proxy:
                assert httpx.get(proxy.url + route.PATH, trust_env=False).status_code == status
        url, key = engine.url + route.PATH, {"x-everytoken-key": "secret"}
        assert httpx.get(url, headers={"x-everytoken-key": ""}, trust_env=False).status_code == 403
        assert httpx.get(f"{url}?[", headers=key, trust_env=False).status_code == 400


def test_an_engine_that_does_not_answer_polls_delays_no_response_and_loses_no_trace(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(steps, "_LAST_POLL_S", 0.05)
    plugin = Plugin()
    plugin.is_hung = True
    with FakeEngine(plugin) as engine:
        flags = "--trace-dir", tmp_path, "--drain-timeout", "0.05"
        with proxy_in_a_thread(engine.url, *flags, env=KEY) as proxy:
            assert ask(proxy.url).text.endswith("[DONE]\n\n")
            assert proxy.metric("requests_total") == 1
            proxy.process.terminate()
            assert proxy.process.wait(30) == 0
            assert "for the engine's account of ended requests" in proxy.log()
            assert "lack `engine_s`, as the engine was silent: 1" in proxy.log()
        assert [trace.engine_s for trace in traces.read(tmp_path)] == [None]


class Bench:
    """A feed whose clock moves only while the engine is silent."""

    def __init__(self, monkeypatch):
        self.plugin, self.now, self.silent_until, self.told = Plugin(), 0.0, 0.0, []
        monkeypatch.setattr(steps, "monotonic", lambda: self.now)
        self.feed = steps.StepFeed(
            "secret",
            httpx.AsyncClient(transport=httpx.MockTransport(self._answer), base_url="http://e"),
            instance="i",
            now=lambda: self.now,
            turns=Turns(),
            observers=[],
            waiting=[],
            registry=CollectorRegistry(),
            max_gap_s=None,
        )

    async def _answer(self, request):
        if self.silent_until > (limit := self.now + request.extensions["timeout"]["read"]):
            self.now = limit
            raise httpx.ReadTimeout("silent")
        self.now = max(self.now, self.silent_until)
        (frame,) = await self.plugin._frames(unquote(request.url.query.decode()))
        return httpx.Response(200, content=f"[{frame}]")

    def open(self):
        self.feed.opened(request := SimpleNamespace(facts=SimpleNamespace()), [])
        return request.facts.steps_tag

    def end(self, tag, **fields):
        def tell(record):
            self.told.append(record)
            yield

        record = msgspec.convert(runs.trace(0, steps_tag=tag, prompt_tokens=1, **fields), Record)
        list(self.feed.hold(record, tell))

    def poll_until_told(self):
        async def poll():
            for count in range(1, 100):
                await self.feed._poll()
                if self.told:
                    return count

        return asyncio.run(poll())


@pytest.mark.parametrize(("step_s", "engine_s"), [(31, 1), (290, 1), (3600, None)])
def test_a_long_step_is_waited_for_and_a_hang_is_not(monkeypatch, step_s, engine_s):
    bench = Bench(monkeypatch)
    bench.plugin.run(tag := bench.open())
    bench.end(tag)
    bench.silent_until = step_s
    bench.poll_until_told()
    assert [record.engine_s for record in bench.told] == [engine_s]
    assert bench.now < discovery._DISORDER_S  # by which readers let a trace be late
    bench.end(bench.open())
    assert bench.feed.is_holding == bool(engine_s)


def test_a_request_that_never_reached_the_engine_does_not_wait_for_it(monkeypatch):
    bench = Bench(monkeypatch)
    bench.end(bench.open(), unsent=True)
    assert len(bench.told) == 1


def test_one_that_stays_in_the_engine_is_unpriced_but_keeps_its_cache_hits(monkeypatch):
    bench = Bench(monkeypatch)
    bench.plugin.run(tag := bench.open())
    bench.plugin.recorder.joined("on", tag=tag, sent=1, prompt=1, progress=bench.plugin._progress)
    bench.end(tag, cached_tokens=None)
    assert bench.poll_until_told() == steps._MOST_ANSWERED_POLLS
    assert (bench.told[0].engine_s, bench.told[0].cached_tokens) == (None, 0)


def test_a_stop_waits_for_the_step_that_prices_a_request(tmp_path, monkeypatch):
    plugin = Plugin()
    plugin.is_hung = True

    async def no_last_poll(feed):
        await feed._give_up()

    async def drain(proxy, drain=Proxy.drain):
        asyncio.get_running_loop().call_soon(setattr, plugin, "is_hung", False)
        await drain(proxy)

    monkeypatch.setattr(steps.StepFeed, "finish", no_last_poll)
    monkeypatch.setattr(Proxy, "drain", drain)
    with (
        FakeEngine(plugin) as engine,
        proxy_in_a_thread(engine.url, "--trace-dir", tmp_path, env=KEY) as proxy,
    ):
        ask(proxy.url)
        eventually(lambda: proxy.metric("requests_total"), "its end")
    assert [trace.engine_s for trace in traces.read(tmp_path)] == [1]


@pytest.mark.parametrize(("failures", "engine_s"), [(2, 1), (10**6, None)])
def test_a_cost_outlasts_a_failed_poll_and_a_trace_outlasts_many(tmp_path, failures, engine_s):
    plugin, polls = Plugin(), itertools.count()

    async def failing(call):
        if call.method == "GET" and plugin.tags and next(polls) < failures:
            return await call.raw(b"no HTTP\r\n\r\n")
        await plugin(call)

    with (
        FakeEngine(failing) as engine,
        proxy_in_a_thread(engine.url, "--trace-dir", tmp_path, env=KEY) as proxy,
    ):
        ask(proxy.url)
        eventually(lambda: any(f.stat().st_size for f in tmp_path.glob("*.jsonl")), "the trace")
    assert [trace.engine_s for trace in traces.read(tmp_path)] == [engine_s]


def test_what_the_engine_dropped_is_counted_and_prices_nothing_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_KEPT", 4)
    with FakeEngine(Plugin()) as engine:
        with proxy_in_a_thread(engine.url, "--trace-dir", tmp_path, env=KEY) as proxy:
            eventually(lambda: proxy.metric("steps_up"), "the first poll")
            ask(proxy.url, n=5)
            eventually(lambda: proxy.metric("steps_lost_total") == 6, "the loss")
        assert [trace.engine_s for trace in traces.read(tmp_path)] == [None]


async def stock(call):
    await (say_hi(call) if call.method == "POST" else call.reply(status=404))


@pytest.mark.parametrize(
    ("handler", "key", "said"),
    [
        (stock, "secret", "start vLLM with everytoken installed"),
        (Plugin(), "another", "the engine has another EVERYTOKEN_STEPS_KEY"),
    ],
)
def test_an_engine_that_tells_nothing_is_named_once_and_by_doctor(
    handler, key, said, tmp_path, monkeypatch
):
    monkeypatch.setattr(steps, "_REFUSED_POLL_S", 0.02)
    monkeypatch.setenv(steps.VARIABLE, key)
    with FakeEngine(handler) as engine:
        with proxy_in_a_thread(engine.url, "--trace-dir", tmp_path) as proxy:
            eventually(lambda: len(engine.calls) > 2, "some polls")
            ask(proxy.url)
            eventually(lambda: proxy.metric("traces_written_total"), "the trace")
            assert (proxy.log().count(said), proxy.metric("steps_up")) == (1, 0)
            assert "proxy gets none" in everytoken("doctor", "--upstream", proxy.url).out
        assert f"steps          no: {said}" in everytoken("doctor", "--upstream", engine.url).out


def test_doctor_at_a_proxy_says_that_it_has_steps(tmp_path, monkeypatch):
    monkeypatch.setenv(steps.VARIABLE, "secret")
    with (
        FakeEngine(Plugin()) as engine,
        proxy_in_a_thread(engine.url, "--trace-dir", tmp_path) as proxy,
    ):
        eventually(lambda: proxy.metric("steps_up"), "a poll")
        monkeypatch.delenv(steps.VARIABLE)
        found = json.loads(everytoken("doctor", "--upstream", proxy.url, "--json").out)
    assert found["upstream"]["steps"]["given"]


@pytest.mark.parametrize(("key", "is_given"), [("secret", True), ("off", False)])
def test_doctor_finds_its_own_request_in_the_steps(key, is_given, monkeypatch):
    monkeypatch.setenv(steps.VARIABLE, key)
    with FakeEngine(Plugin()) as engine:
        found = json.loads(everytoken("doctor", "--upstream", engine.url, "--json").out)
    assert found["upstream"]["steps"]["given"] is is_given
