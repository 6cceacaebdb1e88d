"""`Engine` over a fake vLLM: every way to end, and what the user is told."""

import asyncio
import io
import os
import signal
from pathlib import Path

import httpx
import pytest

from everytoken.errors import UserError
from everytoken.launch import child
from everytoken.launch.display import TerminalDisplay
from everytoken.launch.engine import Engine
from tests.launch.fake_vllm import wait_until


async def test_it_serves_on_loopback_and_stops_without_a_trace(fake_vllm, capsys):
    engine = Engine("org/model", ["--seed", "1"])
    await engine.start()
    assert engine.url.startswith("http://127.0.0.1:")
    assert httpx.get(f"{engine.url}/v1/models").json()["data"][0]["id"] == engine.served_name
    [start] = fake_vllm.events("serve")
    assert start["env"]["EVERYTOKEN_KERNELS"] == "auto"
    assert os.getsid(start["pid"]) != os.getsid(0)  # out of reach of the terminal's Ctrl-C
    assert len(fake_vllm.survivors()) == 3
    await asyncio.gather(engine.stop(), engine.stop())
    await engine.stop()
    assert not fake_vllm.survivors()
    assert not Path(start["cwd"]).exists()
    said = capsys.readouterr().err
    assert "starting org/model on the CPU" in said
    assert "Starting to load model" in said  # a log gets the engine's own lines
    assert "\x1b" not in said


async def test_stop_before_start_is_safe(fake_vllm):
    engine = Engine("m", [])
    await engine.stop()
    with pytest.raises(RuntimeError):
        await engine.start()
    assert not fake_vllm.events("serve")


async def test_a_failed_start_gives_the_root_cause_and_ends_the_core(fake_vllm):
    with pytest.raises(UserError) as caught:
        await Engine("m", [], env={"FAKE_START": "fail"}).start()
    assert str(caught.value) == (
        "the engine did not start: ValueError: No memory is left for the cache."
    )
    assert not fake_vllm.survivors()


async def test_a_terminal_gets_no_traceback_but_the_path_of_the_log(fake_vllm):
    screen = io.StringIO()
    with pytest.raises(UserError, match="its log is in") as caught:
        await Engine("m", [], env={"FAKE_START": "fail"}, display=TerminalDisplay(screen)).start()
    log = Path(str(caught.value).rpartition(" ")[2].rstrip(")"))
    assert "Traceback" in log.read_text()
    assert "Traceback" not in screen.getvalue()
    log.unlink()


async def test_a_cancelled_start_ends_the_engine(fake_vllm, capsys):
    starting = asyncio.create_task(Engine("m", [], env={"FAKE_START": "hang"}).start())
    said = []

    def is_loading():
        said.append(capsys.readouterr().err)
        return "everytoken: fetching and loading the weights" in "".join(said)

    await asyncio.to_thread(wait_until, lambda: fake_vllm.events("serve") and is_loading())
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert not fake_vllm.survivors()


@pytest.mark.parametrize("victim", ["pid", "supervisor"])
async def test_a_death_is_reported_and_leaves_no_orphan(fake_vllm, victim):
    engine = Engine("m", [])
    await engine.start()
    os.kill(fake_vllm.events("serve")[0][victim], signal.SIGKILL)
    with pytest.raises(UserError, match="the engine died: it was killed by SIGKILL"):
        await engine.wait()
    wait_until(lambda: not fake_vllm.survivors())
    await engine.stop()


async def test_a_cancelled_wait_does_not_disturb_stop(fake_vllm):
    engine = Engine("m", [])
    await engine.start()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(engine.wait(), 0.01)
    await engine.stop()
    assert not fake_vllm.survivors()


async def test_processes_that_ignore_sigterm_and_leave_the_group_are_ended(fake_vllm, monkeypatch):
    monkeypatch.setattr(child, "_GRACE_S", 0.5)
    engine = Engine("m", [], env={"FAKE_STUBBORN": "1"})
    await engine.start()
    await engine.stop()
    assert not fake_vllm.survivors()


async def test_the_dev_profile_says_that_its_figures_do_not_count(fake_vllm, capsys):
    engine = Engine("m", [], "dev")
    await engine.start()
    await engine.stop()
    assert "--enforce-eager" in fake_vllm.events("serve")[0]["argv"]
    assert "its figures do not count" in capsys.readouterr().err
