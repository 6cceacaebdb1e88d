"""Starting, an engine that comes and goes, and stopping."""

import asyncio
import gc
import signal
import socket
import subprocess
import sys
import threading

import pytest
import uvloop

from everytoken.cli import serve, serving
from everytoken.export.outlet import Outlet
from tests.proxy.recordings import payloads
from tests.proxy.rig import ASK, Rig, eventually, pair, raw_request
from tests.support.command import everytoken
from tests.support.fake_engine import DONE, FakeEngine, finishing_when


async def test_the_proxy_outlives_its_engine_and_recovers_by_itself():
    with FakeEngine() as engine:
        engine.stop()
        with pair(engine=engine) as running:
            async with Rig(*running) as rig:
                for _ in range(2):
                    response = await rig.post()
                    assert response.status_code == 502
                    cause = f"{engine.url}: Connection refused"
                    assert cause in response.json()["error"]["message"]
                    assert (await rig.client.get("/livez")).status_code == 200
                    assert (await rig.client.get("/readyz")).status_code == 503
                    assert (await rig.client.get("/metrics/engine")).status_code == 502
                    assert rig.proxy.metric("engine_up") == 0
                    engine.start()
                    assert (await rig.client.get("/readyz")).status_code == 200
                    assert any(s.labels.get("model") == "m" for s in rig.proxy.samples())
                    assert (await rig.post()).content.endswith(DONE)
                    assert rig.proxy.metric("engine_up") == 1
                    engine.stop()
                assert rig.metric("requests_total", outcome="ok", model="m") == 2


async def test_an_unhealthy_engine_is_not_ready(rig):
    rig.engine.health = 503
    assert "/health answers 503" in (await rig.client.get("/readyz")).text
    rig.engine.health = 200
    assert (await rig.client.get("/readyz")).status_code == 200


@pytest.mark.slow
async def test_an_engine_that_never_accepts():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        engine = FakeEngine()
        engine.port = full.getsockname()[1]
        with (
            socket.create_connection(full.getsockname()),  # takes the queue's one place
            pair("--connect-timeout", 1.5, "--slo-ttft", 0.01, engine=engine) as running,
        ):
            async with Rig(*running) as rig:
                plain = raw_request({**ASK, "stream": False}, headers=["x-request-id: gone"])
                _, writer = await rig.connect(plain)
                await eventually(lambda: rig.metric("requests_in_flight"))
                await asyncio.sleep(0.1)
                writer.close()
                assert (await rig.record("gone"))["engine_tokens"] == 0
                assert rig.metric("slo_requests_total", result="missed") == 1
                response = await rig.post()
    assert response.status_code == 504 and "--connect-timeout" in response.text


async def test_sigterm_drains(new_rig):
    may_finish = threading.Event()
    rig = await new_rig(handler=finishing_when(may_finish), process=True)
    async with rig.stream() as response:
        rig.proxy.process.terminate()
        await eventually(lambda: "waiting up to 30 s" in rig.proxy.log())
        assert (await rig.client.get("/readyz")).status_code == 503
        assert (await rig.client.get("/livez")).status_code == 200
        assert (await rig.post()).status_code == 503
        may_finish.set()
        assert (await response.aread()).endswith(DONE)
    assert rig.proxy.process.wait(20) == 0
    assert [record["outcome"] for record in rig.records()] == ["rejected", "ok"]


@pytest.mark.parametrize(("grace_s", "signals"), [(0.5, 1), (600, 2)], ids=["late", "ctrl-c twice"])
@pytest.mark.slow
async def test_a_stream_that_outlasts_the_drain_is_told_so(new_rig, grace_s, signals):
    rig = await new_rig(
        "--drain-timeout", grace_s, handler=finishing_when(threading.Event()), process=True
    )
    async with rig.stream() as response:
        for _ in range(signals):
            rig.proxy.process.send_signal(signal.SIGINT)
            await eventually(lambda: "waiting up to" in rig.proxy.log())
        assert "shutting down" in payloads(await response.aread())[-1]["error"]["message"]
    assert rig.proxy.process.wait(20) == 0
    assert [record["outcome"] for record in rig.records()] == ["truncated"]


async def test_options_are_also_variables(new_rig):
    variables = {"TOKEN_IDS": "always", "SLO_TTFT": "60", "FORWARD": "/a /b", "REQUEST_LOG": "0"}
    rig = await new_rig(env={f"EVERYTOKEN_{name}": value for name, value in variables.items()})
    assert b'"token_ids":[7]' in (await rig.post()).content
    assert (await rig.post("/b")).status_code == 200
    assert rig.metric("slo_requests_total", result="met") == 1
    rig.proxy.process.terminate()
    assert rig.proxy.process.wait(20) == 0 and "request_id" not in rig.proxy.log()


@pytest.fixture(scope="module")
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


UPSTREAM = "--upstream http://127.0.0.1:{busy} --port 0 --admin-port 0"


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ("", {}, "--upstream"),
        (f"{UPSTREAM} model", {}, "not both"),
        ("--upstream 127.0.0.1:8001", {}, "is not a URL"),
        ("--upstream http://127.0.0.1:99999", {}, "is not a URL"),
        ("--upstream http://me:secret@127.0.0.1", {}, "no user or password"),
        (f"{UPSTREAM} --port {{busy}}", {}, "Address already in use"),
        (f"{UPSTREAM} --admin-port {{busy}}", {}, "--admin-port"),
        (f"{UPSTREAM} --forward score", {}, "--forward"),
        (f"{UPSTREAM} --trace-dir /dev/null/traces", {}, "/dev/null/traces"),
        (f"{UPSTREAM} --slo-ttft nan", {}, "--slo-ttft"),
        (f"{UPSTREAM} --max-streams 0", {}, "--max-streams"),
        (f"{UPSTREAM} --bogus", {}, "--bogus"),
        (UPSTREAM, {"EVERYTOKEN_SLO_TPOT": "50ms"}, "--slo-tpot"),
        (UPSTREAM, {"EVERYTOKEN_TOKEN_IDS": "yes"}, "'asked', 'always'"),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a real start leaves its ports to the exit
def test_a_bad_setting_gives_one_line(busy_port, monkeypatch, arguments, variables, words):
    def start_and_stop(service):
        stop, log = asyncio.Event(), Outlet(sys.__stderr__.fileno())
        stop.set()
        uvloop.run(serving.serve(service, stdout=log, stderr=log, stops=(stop, stop)))

    monkeypatch.setattr(serve, "run", start_and_stop)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ran = everytoken("serve", *arguments.format(busy=busy_port).split())
    gc.collect(1)
    (line,) = ran.err.splitlines()
    assert ran.code == 2 and words in line and "secret" not in line


def test_a_start_that_fails_late_writes_nothing_but_that_line(busy_port):
    arguments = f"{UPSTREAM} --trace-dir /dev/null/traces".format(busy=busy_port).split()
    command = [sys.executable, "-m", "everytoken", "serve", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "/dev/null/traces" in line
