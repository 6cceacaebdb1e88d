import asyncio
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import httpx
import msgspec
import pytest

from everytoken.inspector import store
from everytoken.inspector.app import MAX_OPEN_LISTED, Inspector
from everytoken.meter.record import Record
from tests.inspector.fakes import Engine, Open, choice, record, token


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def inspector(engine):
    return Inspector(engine.client)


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


async def test_a_request_moves_from_open_to_ended_and_is_sent_once(inspector, client):
    request = Open(record("a"))
    inspector.opened(request, [])
    first = await listing(client)
    assert ([row["id"] for row in first["open"]], first["ended"]) == (["a"], [])
    assert request.snapshots == [False]

    inspector.ended(record("a"))
    second = await listing(client, run=first["run"], after=first["ended_count"])
    assert (second["open"], [row["id"] for row in second["ended"]]) == ([], ["a"])
    assert second["ended"][0]["choices"][0]["token_ids"] is None
    assert (await listing(client, run=first["run"], after=1))["ended"] == []
    assert (await listing(client, run="an earlier run", after=1))["ended"] == second["ended"]
    timeline = await client.get("/api/timeline?request=a")
    assert msgspec.json.decode(timeline.content, type=Record) == record("a")


async def test_listing_many_open_requests_is_bounded_and_shares_the_loop(inspector, client):
    requests = [Open(record(n)) for n in range(2000)]
    for request in requests:
        inspector.opened(request, [])
    asking = asyncio.ensure_future(listing(client))
    seen = [0]
    while not asking.done():
        await asyncio.sleep(0)
        seen.append(sum(len(request.snapshots) for request in requests))
    assert (len(asking.result()["open"]), asking.result()["open_count"]) == (MAX_OPEN_LISTED, 2000)
    assert max(after - before for before, after in pairwise(seen)) <= 10


@pytest.mark.parametrize(
    ("choices", "requests"),
    [([choice([1000])], 10_000), ([choice([1000] * 4000)], 2000), ([choice([1])] * 500, 300)],
)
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
    assert (await client.get("/api/timeline?request=0")).status_code == 404


async def test_one_huge_request_evicts_no_other(inspector, client):
    inspector.ended(record("small"))
    inspector.ended(record("huge", choice([100_000] * 600_000)))
    assert [row["id"] for row in (await listing(client))["ended"]] == ["small", "huge"]
    assert (await client.get("/api/timeline?request=small")).status_code == 200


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


def test_numpy_is_not_imported():
    code = "import sys, everytoken.inspector.app; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
