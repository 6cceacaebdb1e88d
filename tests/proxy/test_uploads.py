"""No client holds up another by a slow or idle upload."""

import asyncio
import random

import msgspec
import pytest

from everytoken.meter.record import Record
from everytoken.relay import client_connection, upload
from everytoken.relay.budget import Budget, Claim
from everytoken.relay.failure import RelayError
from everytoken.store.usage import Usage, billed_for
from everytoken.wire.request import CHAT
from tests.proxy.rig import ASK, eventually, raw_request
from tests.support.fake_engine import DONE

MIB = 1 << 20
CHUNKED = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n".encode()


@pytest.fixture
def impatient(monkeypatch):
    for module in (client_connection, upload):
        monkeypatch.setattr(module, "PATIENCE_S", 0.1)


def request_of(size):
    return raw_request({**ASK, "prompt": "a" * size})


@pytest.mark.parametrize("seed", range(5))
async def test_bodies_that_grow_together_all_finish_within_the_limit(seed):
    chance, budget = random.Random(seed), Budget(32 * MIB, wait_s=30)

    async def receive(total, declared):
        claim, size = Claim(budget), 0
        while size < total:
            size = min(total, size + chance.randrange(MIB))
            await claim.cover(size, declared=total if declared else None, limit=16 * MIB)
            assert claim.bytes >= size
            await asyncio.sleep(0)
        claim.shrink()

    sizes = [chance.randrange(1, chance.choice((MIB, 16 * MIB))) for _ in range(40)]
    await asyncio.gather(*(receive(size, declared=at % 4) for at, size in enumerate(sizes)))
    assert budget.used_bytes == 0 and 16 * MIB < budget.peak_bytes <= 32 * MIB


@pytest.mark.parametrize(("limit", "are_all_served"), [(4 * MIB, True), (16 * MIB, False)])
async def test_bodies_of_unknown_length_never_all_wait_for_each_other(limit, are_all_served):
    budget = Budget(16 * MIB, wait_s=3600)

    async def receive():
        claim = Claim(budget)
        try:
            for size in range(MIB // 4, 3 * MIB, MIB // 4):
                await claim.cover(size, declared=None, limit=limit)
                await asyncio.sleep(0)
        except RelayError:
            return False
        finally:
            claim.shrink()
        return True

    served = await asyncio.wait_for(asyncio.gather(*(receive() for _ in range(40))), 20)
    assert any(served) and all(served) == are_all_served
    assert budget.used_bytes == 0 and budget.peak_bytes <= 16 * MIB


async def test_large_bodies_leave_room_for_small_ones():
    budget = Budget(100 * MIB, wait_s=0.01)
    await budget.grow(Claim(budget), 70 * MIB, whole=70 * MIB)
    with pytest.raises(RelayError, match="--max-buffered-bytes"):
        await budget.grow(Claim(budget), 1, whole=10 * MIB)
    await budget.grow(Claim(budget), MIB, whole=MIB)
    assert budget.used_bytes == 71 * MIB


async def test_only_slow_uploads_that_are_in_the_way_are_ended():
    budget, ended = Budget(100 * MIB, wait_s=0.05), []
    for size in (10, 30, 20):
        await budget.grow(claim := Claim(budget), size * MIB, whole=size * MIB)
        if size != 20:
            budget.note_slow(claim, lambda size=size: ended.append(size))
    with pytest.raises(RelayError):  # the one that is not slow is in its way too
        await budget.grow(Claim(budget), 1, whole=60 * MIB)
    assert ended == []
    await budget.grow(Claim(budget), 1, whole=40 * MIB)
    assert ended == [30]


async def test_stalled_uploads_hold_only_what_they_sent_and_may_go_on(rig):
    announced = request_of(60 * MIB)
    for _ in range(4):
        await rig.connect(announced[:500])
        await rig.connect(CHUNKED + b"%x\r\n%b\r\n" % (1_100_000, b" " * 1_100_000))
    paused = request_of(2 * MIB)
    reader, writer = await rig.connect(paused[:-1])
    await eventually(lambda: rig.proxy.metric("buffered_bytes") > 6 * MIB)
    assert (await asyncio.wait_for(rig.post(prompt="a" * 2 * MIB), 30)).is_success
    writer.write(paused[-1:])
    await asyncio.wait_for(reader.readuntil(DONE), 30)
    assert rig.outcomes() == {"ok": 2}


@pytest.mark.parametrize("trickles", [False, True], ids=["stalled", "trickling"])
@pytest.mark.parametrize(("count", "size"), [(1, 2 * MIB), (8, MIB // 2)], ids=["large", "small"])
async def test_slow_uploads_that_fill_the_budget_give_way(
    new_rig, impatient, count, size, trickles
):
    rig = await new_rig("--max-buffered-bytes", 4 * MIB + 8000)
    slow = [await rig.connect(request_of(size)[:-5000]) for _ in range(count)]
    await eventually(lambda: rig.proxy.metric("buffered_bytes") > count * size)
    other = asyncio.ensure_future(asyncio.wait_for(rig.post(prompt="a" * size), 30))
    while trickles and not other.done():
        for _, writer in slow:
            writer.write(b"a")
        await asyncio.sleep(0.02)
    assert (await other).is_success
    await eventually(lambda: rig.outcomes() == {"ok": 1, "timeout": 1})
    assert rig.metric("failures_total") == 0
    if count == 1 and not trickles:
        answer = await asyncio.wait_for(slow[0][0].read(), 30)
        assert answer.startswith(b"HTTP/1.1 408") and b"--max-buffered-bytes" in answer


@pytest.mark.parametrize(
    ("option", "sent"),
    [
        ("--max-streams", CHUNKED),
        ("--max-connections", CHUNKED),
        ("--max-connections", CHUNKED[:30]),
        ("--max-connections", b""),
    ],
    ids=["streams", "connections", "half a head", "silence"],
)
async def test_idle_uploads_give_up_their_places(new_rig, impatient, option, sent):
    rig = await new_rig(option, 3)
    for _ in range(3):
        await rig.connect(sent)
        rig.proxy.samples()  # the proxy's loop has turned, so its patience has begun to run
    await asyncio.sleep(0.2)
    assert await rig.status_of(raw_request()) == 200


async def test_a_slow_upload_is_the_clients_time_and_no_miss(new_rig):
    rig = await new_rig("--slo-ttft", 1, "--slo-tpot", 1)
    requests = [raw_request({**ASK, "stream": stream}) for stream in (True, False)]
    writers = [(await rig.connect(request[:-5]))[1] for request in requests]
    await eventually(lambda: rig.proxy.metric("requests_in_flight") == 2)
    await asyncio.sleep(1.1)
    for writer, request in zip(writers, requests, strict=True):
        writer.write(request[-5:])
    await eventually(lambda: len(rig.records()) == 2)
    assert all(1.1 <= record["upload_s"] < record["duration_s"] for record in rig.records())
    assert rig.metric("slo_requests_total", result="met") == 2


@pytest.mark.parametrize("route", [CHAT, "/v1/embeddings"])
async def test_a_client_that_leaves_during_its_upload_leaves_no_doubt_on_the_bill(new_rig, route):
    rig = await new_rig()
    _, writer = await rig.connect(raw_request(target=route)[:-5])
    writer.close()
    await eventually(rig.records)
    usage = Usage(*billed_for(msgspec.convert(rig.records()[0], Record)))
    assert usage == Usage(requests=1) and not rig.engine.calls
