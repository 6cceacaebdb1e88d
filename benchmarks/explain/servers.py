"""Stock vLLM with the scheduler's log, behind the proxy. Both listen on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.explain import scheduler_log

_START_LIMIT_S = 900
SLOTS = 10


@dataclass(frozen=True)
class Setup:
    """An engine whose batch and KV cache are small enough for the load to fill."""

    model: str
    flags: str
    environment: dict[str, str]
    tokens_a_second: int  # roughly, of prefill: it scales the prompts


def cpu_setup() -> Setup:
    # With 8 layers of 30, a prefill is as many decode steps long as it is for the 27B on a card.
    flags = """--hf-overrides {"num_hidden_layers":8} --max-model-len 4096
        --max-num-batched-tokens 512 --num-gpu-blocks-override 48"""
    environment = {"EVERYTOKEN_CPU": "1", "OMP_NUM_THREADS": "1"}
    return Setup("HuggingFaceTB/SmolLM2-135M-Instruct", flags, environment, tokens_a_second=900)


def card_setup(model: str) -> Setup:
    flags = """--dtype bfloat16 --max-model-len 32768 --max-num-batched-tokens 4096
        --num-gpu-blocks-override 110 --max-cudagraph-capture-size 16 --language-model-only
        --gdn-prefill-backend triton"""
    return Setup(model, flags, {}, tokens_a_second=10_500)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _server(command: list[str], environment: dict[str, str], log: Path) -> Iterator[str]:
    port = _free_port()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + _START_LIMIT_S
        while not _is_up(url):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start:\n{log.read_text()[-6000:]}")
            time.sleep(1)
        yield url
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _install_plugin(site: Path) -> None:
    info = site / "scheduler_log-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scheduler-log\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nscheduler_log = scheduler_log:register\n"
    )
    shutil.copy(scheduler_log.__file__, site)


@contextlib.contextmanager
def serving(setup: Setup, out: Path, more_flags: list[str]) -> Iterator[str]:
    """The proxy's URL. `out` gets `traces/`, `steps.log` and both servers' logs."""
    _install_plugin(out / "site")
    paths = [str(out / "site"), os.environ.get("PYTHONPATH")]
    environment = {
        **setup.environment,
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        scheduler_log.VARIABLE: str(out / "steps.log"),
    }
    engine = ["vllm.entrypoints.cli.main", "serve", setup.model, *setup.flags.split()]
    engine += ["--served-model-name", "m", "--load-format", "dummy", "--max-num-seqs", str(SLOTS)]
    engine += ["--enable-prefix-caching", "--enable-prompt-tokens-details", *more_flags]
    with _server(engine, environment, out / "engine.log") as upstream:
        proxy = ["everytoken", "serve", "--upstream", upstream, "--trace-dir", str(out / "traces")]
        proxy += ["--tenant", "header:x-team"]
        with _server(proxy, {}, out / "proxy.log") as url:
            yield url
