import asyncio
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from importlib import resources
from itertools import pairwise
from typing import get_args

import httpx
import msgspec
import pytest

from everytoken.inspector import analyst, store
from everytoken.inspector.app import MAX_OPEN, Inspector
from everytoken.meter.observer import Purge
from everytoken.meter.record import Error, Record
from tests.deploy.programs import eventually
from tests.deploy.traffic import MODEL, Script, ask_at_once, scripted_engine
from tests.explain.scheduler import Sent, serve, streams
from tests.inspector.fakes import Engine, Open, choice, record, tell_all, token, two_incidents
from tests.support.proxy import proxy_in_a_thread


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def inspector(engine):
    inspector = Inspector(engine.client)
    yield inspector
    inspector.close()


def client_of(inspector):
    transport = httpx.ASGITransport(inspector.app)
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8090")


@pytest.fixture
def client(inspector):
    return client_of(inspector)


async def listing(client, **params):
    return (await client.get("/api/requests", params=params)).json()


@pytest.mark.parametrize("host", ["LOCALHOST.:1", "node-3:8090", "127.0.0.1:8090", "[::1]:8090"])
async def test_addresses_and_local_names_are_served(client, host):
    assert (await client.get("/", headers={"host": host})).status_code == 200


@pytest.mark.parametrize(
    "host", ["site.example", "localhost.site.example", "127.0.0.1.site.example:8090", "[", ""]
)
async def test_other_names_are_refused_on_every_route(engine, client, host):
    for path in ("/", "/main.js", "/api/requests", "/api/timeline?request=a"):
        assert (await client.get(path, headers={"host": host})).status_code == 403
    assert (await client.post("/api/names", json=[[1]], headers={"host": host})).status_code == 403
    assert engine.calls == []


@pytest.mark.parametrize(
    "path", ["/app.py", "/%2e%2e/app.py", "/docs", "/api/timeline?request=none"]
)
async def test_nothing_else_is_served(client, path):
    assert (await client.get(path)).status_code == 404


@pytest.fixture
def analysts(monkeypatch):
    """Gives the processes of analysis that have not been reaped."""
    started, start = [], subprocess.Popen

    def noting(command, **options):
        process = start(command, **options)
        started.extend([process] * ("everytoken.inspector.mirror" in command))
        return process

    monkeypatch.setattr(subprocess, "Popen", noting)
    return lambda: [each for each in started if each.returncode is None]


async def outcomes(client):
    return {row["id"]: row["outcome"] for row in (await listing(client))["rows"]}


async def test_a_request_moves_from_open_to_ended_and_is_listed_once(inspector, client):
    assert ((await listing(client))["held"], (await client.get("/api/period")).json()) == (
        None,
        None,
    )
    request = Open(record("a"))
    inspector.opened(request, [])
    assert await outcomes(client) == {"a": None}
    assert request.snapshots == [False]

    inspector.ended(record("a"))
    for _ in range(2):
        assert [row["outcome"] for row in (await listing(client))["rows"]] == ["ok"]
    timeline = await client.get("/api/timeline?request=a")
    assert msgspec.json.decode(timeline.content, type=Record) == record("a")


async def test_listing_many_open_requests_is_bounded_and_shares_the_loop(inspector, client):
    class Slow(Open):
        def snapshot(self, *, chunks=True):
            time.sleep(0.0005)
            return super().snapshot(chunks=chunks)

    requests = [Slow(record(n)) for n in range(2000)]
    for request in requests:
        inspector.opened(request, [])
    asking = asyncio.ensure_future(listing(client))
    seen = [0]
    while seen[-1] < MAX_OPEN:
        await asyncio.sleep(0)
        seen.append(sum(len(request.snapshots) for request in requests))
    state = (await client.get("/api/state")).json()
    assert ((await asking)["matching"], state["unlisted_count"]) == (MAX_OPEN, 2000 - MAX_OPEN)
    assert max(after - before for before, after in pairwise(seen)) <= 10


@pytest.mark.parametrize(
    ("choices", "requests"),
    [([choice([1000])], 10_000), ([choice([1000] * 4000)], 2000), ([choice([1])] * 500, 300)],
)
@pytest.mark.slow
async def test_memory_is_bounded_in_bytes(inspector, client, choices, requests):
    tracemalloc.start()
    try:
        for n in range(requests):
            inspector.opened(Open(record(n)), [])
            inspector.ended(record(n, *choices))
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 1.1 * (store.MAX_SUMMARY_BYTES + store.MAX_TIMELINE_BYTES)
    assert (await client.get(f"/api/timeline?request={requests - 1}")).status_code == 200
    assert b'"token_ids":[' not in (await client.get("/api/timeline?request=0")).content


async def test_one_huge_request_evicts_no_other(inspector, client):
    inspector.ended(record("small"))
    inspector.ended(record("huge", choice([100_000] * 600_000)))
    assert (await client.get("/api/timeline?request=small")).json()["choices"][0]["token_ids"]
    assert len((await client.get("/api/timeline?request=huge")).content) < 2000


async def test_the_chunks_of_a_huge_open_request_are_never_copied(inspector, client):
    request = Open(record("huge", output_tokens=store.MAX_TIMELINE_TOKENS + 1))
    inspector.opened(request, [])
    assert (await client.get("/api/timeline?request=huge")).status_code == 200
    assert request.snapshots == [False]


async def test_an_open_request_is_explained_by_another_that_is_open(inspector, client):
    for trace in serve([*streams(), Sent("long", 3, 20_000)]):
        inspector.opened(Open(trace), [])
    story = (await client.get("/api/story?request=stream-0")).json()
    assert "so far: 4.0 s stalled behind long" in story["request"]["summary"]
    assert [lane["id"] for lane in story["lanes"][:2]] == ["stream-0", "long"]


async def test_the_analysis_forgets_what_the_proxy_forgets(inspector, client, monkeypatch):
    async def period():
        reply = (await client.get("/api/period")).json()
        return reply["ran"], reply["told"], reply["untimed"], bool(reply["lanes"])

    tell_all(inspector, traces := two_incidents())
    assert await period() == (5, 5, 0, True)
    for name, most in (("MAX_REQUESTS", 4), ("MAX_TIMELINE_BYTES", 1500), ("MAX_STEPS_BYTES", 0)):
        monkeypatch.setattr(store, name, most)
    inspector.ended(record("new"))
    inspector.put_steps(traces.steps[-1])
    assert await period() == (4, 0, 3, False)
    assert set(await outcomes(client)) == {"stream-2", "long", "other", "new"}


async def test_the_analysis_ends_at_a_purge_or_when_idle_and_outlives_a_crash(
    inspector, client, monkeypatch, analysts
):
    inspector.ended(record("a", tenant="x"))
    inspector.ended(record("b", tenant="y"))
    assert not analysts()
    assert set(await outcomes(client)) == {"a", "b"}
    (process,) = analysts()
    assert os.getpriority(os.PRIO_PROCESS, process.pid) > min(os.nice(0), 18)
    purge = Purge(lambda tenant: tenant == "x", keeps_usage=False)
    inspector.erase(purge)
    inspector.settle(purge)
    assert not analysts()
    assert set(await outcomes(client)) == {"b"}

    analysts()[0].kill()
    assert "The analysis failed" in (await listing(client))["detail"]
    monkeypatch.setattr(analyst, "_IDLE_S", 0)
    assert set(await outcomes(client)) == {"b"}
    while analysts():
        await asyncio.sleep(0.01)


async def test_a_stuck_analysis_holds_up_nothing_and_is_ended(
    inspector, client, monkeypatch, analysts
):
    await listing(client)
    (process,) = analysts()
    process.send_signal(signal.SIGSTOP)
    for n in range(200):  # more than a pipe holds
        inspector.ended(record(n))
    monkeypatch.setattr(analyst, "_ANSWER_LIMIT_S", 0.2)
    asking = asyncio.ensure_future(listing(client))
    assert (await client.get("/api/state")).json()["ended_count"] == 200
    assert "it took over" in (await asking)["detail"]
    while analysts():
        await asyncio.sleep(0.01)


async def test_a_missing_request_is_named_with_the_likely_reason(inspector, client):
    async def reason(**params):
        return (await client.get("/api/timeline", params=params)).json()["detail"]

    assert "request a+b. No such id" in await reason(request="a+b")
    assert "before this proxy started" in await reason(request="a", at=1e9)
    for n in range(store.MAX_REQUESTS + 1):
        inspector.ended(record(n))
    assert "may have dropped" in await reason(request="0")


async def test_a_restart_of_the_engine_is_noticed(engine, client):
    async def changed_at():
        return (await client.get("/api/engine")).json()["changed_at"]

    assert (await changed_at(), await changed_at()) == (None, None)
    engine.vocabulary = engine.vocabulary[::-1]
    assert await changed_at() == pytest.approx(time.time(), abs=60)
    engine.metrics = "# TYPE\nprocess_start_time_seconds 1.7000001e+09\n"
    assert await changed_at() == 1_700_000_100


def test_a_real_proxy_gives_its_engines_state_and_a_story(analysts):
    with scripted_engine() as engine, proxy_in_a_thread(engine.url) as proxy:

        def get(path, **params):
            url = f"{proxy.admin_url}/api/{path}"
            return httpx.get(url, params=params, trust_env=False, timeout=60).json()

        ask_at_once([(proxy.url, Script())])
        state = eventually(lambda: (reply := get("state"))["ended_count"] and reply, "the request")
        assert (state["url"], state["engine"]) == (proxy.url, {"trouble": None, "model": MODEL})
        (row,) = get("requests")["rows"]
        assert " took " in get("story", request=f" chatcmpl-{row['id']}")["request"]["summary"]
        engine.stop()
        ask_at_once([(proxy.url, Script())])
        assert get("state")["engine"]["trouble"]
    assert not analysts()


def test_every_failure_has_its_reason_in_words():
    reasons = (resources.files("everytoken.inspector") / "page/reasons.js").read_text()
    assert [code for code in get_args(Error) if f"  {code}: " not in reasons] == []


async def test_many_ids_are_named_in_two_calls(engine, client):
    pieces = [[token("<|im_end|>")], [token(" Hello")], list("好".encode())] * 40
    response = await client.post("/api/names", json=pieces)
    assert response.json() == ["<|im_end|>", " Hello", "好"] * 40
    assert len(engine.calls) == 2


async def test_text_that_holds_the_separator_is_still_named_rightly(client):
    response = await client.post("/api/names", json=[[65], [3, 5, 2, 4], [66]])
    assert response.json() == ["A", "\x03\x05\x02\x04", "B"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (httpx.Response(404), "with 404"),
        (httpx.Response(200, json={"content": ""}), "not vLLM's"),
        (httpx.ConnectError("refused"), "did not answer"),
    ],
)
async def test_an_engine_that_cannot_name_ids_is_reported(engine, client, reply, cause):
    engine.reply = reply
    response = await client.post("/api/names", json=[[1]])
    assert response.status_code == 502
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "media_type", "status"),
    [
        (b"[[1]]", "text/plain", 415),
        (b"[[-1]]", "application/json", 400),
        (b'[["\xff"]]', "application/json", 400),
        (b"[" + b"[1]," * 200 + b"[1]]", "application/json", 400),
        (b" " * 100_000, "application/json", 413),
    ],
    ids=["type", "negative", "text", "many", "long"],
)
async def test_bad_ids_never_reach_the_engine(engine, client, body, media_type, status):
    response = await client.post("/api/names", content=body, headers={"content-type": media_type})
    assert (response.status_code, engine.calls) == (status, [])


def test_the_proxy_imports_neither_numpy_nor_polars():
    code = (
        "import sys, everytoken.inspector.app; sys.exit(len({'numpy', 'polars'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
