"""The limits on the proxy as a whole, and outputs and clocks that fail it."""

import asyncio
import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import pytest

from everytoken.export.outlet import Outlet
from everytoken.wire.request import CHAT
from tests.proxy.rig import ASK, eventually, raw_request
from tests.support.command import everytoken
from tests.support.fake_engine import DONE, FakeEngine, finishing_when, role, say_hi, token
from tests.support.proxy import proxy_in_a_thread
from tests.support.real_engine import free_port
from tests.traces.test_ledger import trace
from tests.traces.test_trace_writer import Writer

MIB = 1 << 20


async def test_an_upload_that_waited_too_long_can_read_its_503(new_rig):
    rig = await new_rig("--max-buffered-bytes", 8 * MIB, "--upload-timeout", 1)
    rig.engine.handler = lambda call: call.raw(
        b"HTTP/1.1 200 OK\r\ncontent-length: 7000000\r\n\r\n{"
    )
    await rig.connect(raw_request({**ASK, "stream": False}))
    await eventually(lambda: rig.proxy.metric("buffered_bytes") == 7_000_000)
    response = await rig.post(prompt="a" * 3 * MIB)
    assert response.status_code == 503 and "--max-buffered-bytes" in response.text
    assert rig.metric("refusals_total", reason="too_many_bytes") == 1


async def test_a_refused_body_that_never_ends_is_cut_off(new_rig):
    rig = await new_rig("--upload-timeout", 0.5, "--max-body-bytes", 10)
    reader, writer = await rig.connect(raw_request()[:-20])
    await reader.readuntil(b"}}")
    writer.write(b"x")
    assert await asyncio.wait_for(reader.read(), 30) == b""


async def test_past_the_limit_on_connections_an_idle_one_gives_way_and_else_503(new_rig):
    may_finish = threading.Event()
    rig = await new_rig("--max-connections", 2, handler=finishing_when(may_finish))
    streams = [(await rig.connect(raw_request()))[0] for _ in range(2)]
    await eventually(lambda: len(rig.engine.calls) == 2)
    response = await rig.post()
    assert response.status_code == 503 and "--max-connections" in response.text
    assert rig.metric("refusals_total", reason="too_many_connections") == 1  # a scrape gets through
    may_finish.set()
    for stream in streams:
        await stream.readuntil(b"\r\n0\r\n\r\n")
    assert (await rig.post()).is_success


@contextmanager
def serving(engine, *flags, **popen):
    """A proxy whose outputs are the test's to break, so that its banner cannot be waited for."""
    port = free_port()
    command = [sys.executable, "-m", "everytoken", "serve", "--upstream", engine.url, *flags]
    with (
        subprocess.Popen([*command, "--port", str(port), "--admin-port", "0"], **popen) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=60
        ) as client,
    ):
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield process, client
        finally:
            process.kill()


def test_too_few_descriptors_are_said_at_the_start_and_not_blamed_on_the_engine():
    may_finish = threading.Event()

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with (
        FakeEngine(finishing_when(may_finish)) as engine,
        serving(engine, preexec_fn=limit, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as (
            process,
            client,
        ),
    ):
        assert b"ulimit -n is 128, which allows 16 open requests" in process.stderr.readline()
        responses = [
            client.send(client.build_request("POST", CHAT, json=ASK), stream=True)
            for _ in range(80)
        ]
        assert [response.status_code for response in responses] == [200] * 16 + [503] * 64
        assert b"ulimit -n" in responses[-1].read()
        for response in responses[16:]:
            response.close()
        assert client.get("/readyz").is_success
        may_finish.set()
        assert all(response.read().endswith(DONE) for response in responses[:16])


@contextmanager
def broken_outputs(kind):
    unread, pipe = os.pipe()
    if kind == "full":
        os.write(pipe, bytes(1 << 16))
    else:
        os.close(unread)
    closing = {"preexec_fn": lambda: os.closerange(0, 3)} if kind == "closed" else {}
    yield {"stdout": pipe, "stderr": pipe, **closing}
    os.close(pipe)
    if kind == "full":
        os.close(unread)


@pytest.mark.parametrize(
    ("kind", "stop"), [("closed", signal.SIGTERM), ("dead", signal.SIGHUP), ("full", signal.SIGINT)]
)
@pytest.mark.slow
def test_a_broken_stdout_and_stderr_stop_neither_serving_nor_the_drain(kind, stop):
    may_finish = threading.Event()
    with (
        FakeEngine(finishing_when(may_finish)) as engine,
        broken_outputs(kind) as outputs,
        serving(engine, **outputs) as (process, client),
        client.stream("POST", CHAT, json=ASK) as response,
    ):
        process.send_signal(stop)
        while client.get("/readyz").is_success:
            time.sleep(0.05)
        may_finish.set()
        assert response.read().endswith(DONE)
        assert process.wait(60) == 0


def test_lines_that_a_full_pipe_costs_are_counted_and_said():
    unread, pipe = os.pipe()
    outlet, line, lines = Outlet(pipe), "x" * 999 + "\n", 12_000
    for _ in range(lines):
        outlet.write(line)
    outlet.write("last\n")
    written = b""
    with open(unread, "rb", buffering=0) as reader:
        while not written.endswith(b"last\n"):
            written += reader.read(1 << 20)
    outlet.finish()
    os.close(pipe)
    said = sum(int(each.split()[1]) for each in written.splitlines() if b"were dropped" in each)
    assert 0 < said == outlet.dropped_lines == lines - written.count(line.encode())


async def test_a_step_of_the_systems_clock_moves_no_trace_and_is_said(rig, monkeypatch):
    before = await rig.record(await rig.post())
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() - 3600)
    after = await rig.record(await rig.post())
    assert 0 < after["started_at"] - before["started_at"] < 600
    await eventually(lambda: "clock was set, and is now -3600" in rig.proxy.log())


@pytest.mark.parametrize(("step_s", "is_whole"), [(5, True), (86_400, False), (-86_400, False)])
def test_a_bill_is_not_whole_between_the_old_clock_and_the_new(
    tmp_path, monkeypatch, step_s, is_whole
):
    def report(*options):
        return everytoken("report", tmp_path, "--by", "day", "--json", *options).json

    real = time.time
    with Writer(tmp_path) as writer:  # another proxy's, between the two clocks and long before
        writer.write(*(trace(0, started_at=real() + s) for s in (step_s / 2, -9 * 86_400)))
    with (
        FakeEngine(say_hi) as engine,
        proxy_in_a_thread(engine.url, "--trace-dir", tmp_path) as proxy,
    ):
        monkeypatch.setattr(time, "time", lambda: real() + step_s)
        httpx.post(proxy.url + CHAT, json=ASK, trust_env=False).raise_for_status()
    earlier, *days = (group["usage_is_whole"] for group in report()["groups"].values())
    assert earlier and set(days) == {is_whole}
    assert ("clock was set" in str(report()["warnings"])) != is_whole
    assert report("--until", "5d")["usage_is_whole"]


async def test_traces_that_the_cap_deletes_are_counted_and_said(new_rig):
    rig = await new_rig("--trace-max-bytes", 8000)
    for _ in range(30):
        await rig.post()
    await eventually(lambda: rig.metric("traces_written_total") == 30)
    assert 0 < rig.metric("traces_deleted_total") == 30 - len(rig.records())
    await eventually(lambda: "deleting the oldest traces" in rig.proxy.log())


async def test_trailers_without_end_are_cut_off(rig):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: ".encode()
    await rig.connect(head + b"a" * MIB)
    await eventually(lambda: rig.outcomes() == {"cancelled": 1})


async def test_no_ending_leaves_a_cycle_for_the_collector(rig):
    """A full collection waits for a quiet time, so all else must be freed at once."""

    async def handler(call):
        if call.json["user"] == "dies unanswered":
            return call.die()
        await call.start()
        await call.send(role(), token("a"), token("b"))
        if call.json["user"] == "dies":
            return call.die()
        await asyncio.sleep(600 * (call.json["user"] == "leaves"))
        await call.send(token("", finish="stop"), DONE)
        await call.end()

    rig.engine.handler = handler
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for fate in ("ends", "dies", "dies unanswered", "leaves"):
            reader, writer = await rig.connect(raw_request({**ASK, "user": fate}))
            await reader.readuntil(
                b'"b"' if fate == "leaves" else b"}}" if "dies" in fate else DONE
            )
            writer.close()
        await eventually(lambda: sum(rig.outcomes().values()) == 4)
        gc.collect()
        kinds = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not {
        kind for kind in kinds if str(kind.__module__).startswith(("everytoken", "uvicorn"))
    }
