"""Capture's CPU, and the replayer's punctuality and memory, before a fake engine. Linux only.

python -m benchmarks.replay [--only cpu | streams | memory]
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.relay import measure
from benchmarks.relay.client import HOST, RigError, get
from benchmarks.relay.script import BYTES_PER_PROMPT_TOKEN, CHAT, MODEL, Script
from benchmarks.relay.servers import Rig, Server, main
from everytoken import traces
from everytoken.capture.store import Store
from everytoken.store.captures.format import Content, Entry

_PROMPT_BYTES = 8192 * BYTES_PER_PROMPT_TOKEN
_STREAMS_FOR_CPU = 64


async def _cpu_ms_per_request(server: Server) -> float:
    script = Script(tokens=250, step_ms=measure.STEP_MS)
    before_s = server.cpu_s()
    async with measure.streams(server, script.request(_PROMPT_BYTES), _STREAMS_FOR_CPU) as replies:
        for reply in replies:
            await reply.wait()
    await asyncio.sleep(0.3)  # for the last batch
    await get(server.port, "/metrics")
    await server.settle()
    used_s = server.cpu_s() - before_s
    measure.check(server, script, replies, whole=True)
    return 1000 * used_s / _STREAMS_FOR_CPU


async def cpu(rig: Rig, *, rounds: int) -> bool:
    """The proxies take turns, and each round gives a ratio."""
    os.environ["XDG_STATE_HOME"] = str(rig.folder)
    servers = {}
    for mode in ("off", "shape", "full"):
        flags = ("--capture", mode) if mode != "off" else ()
        server = await rig.everytoken("--trace-dir", rig.folder / mode, *flags)
        servers[mode] = await server.warm()
    samples: dict[str, list[float]] = {mode: [] for mode in servers}
    for turn in range(rounds):
        for mode in list(servers)[:: -1 if turn % 2 else 1]:
            samples[mode].append(await _cpu_ms_per_request(servers[mode]))
    added = {}
    for mode, costs in samples.items():
        ratios = [cost / off - 1 for cost, off in zip(costs, samples["off"], strict=True)]
        added[mode] = statistics.median(ratios)
        print(
            f"capture {mode}: {statistics.median(costs):.2f} ms of CPU a request, "
            f"{added[mode]:+.1%} (rounds from {min(ratios):+.1%} to {max(ratios):+.1%})"
        )
    return added["shape"] <= 0.10


def _record(run: Path, script: Script, starts_s: Iterator[float], *, prompt_bytes: int) -> None:
    """Every other request is the second turn of a session."""
    body = {"model": MODEL, "messages": script.messages(prompt_bytes), "stream": True}
    duration_s = script.tokens * script.step_ms / 1000
    store = Store(run / "capture", max_bytes=1 << 30, max_age_s=None)
    with closing(store), store.batch():
        for number, start_s in enumerate(starts_s):
            entry = Entry(
                id=str(number),
                started_at=start_s,
                duration_s=duration_s,
                mode="full",
                endpoint=CHAT,
                model=MODEL,
                session=str(number // 2),
            )
            store.append(entry, Content(body=msgspec.json.encode({**body, "user": str(number)})))


def _replay(rig: Rig, run: Path, *flags: str) -> tuple[dict[str, Any], int]:
    """The summary, and the process's peak memory in KB."""
    url = f"http://{HOST}:{rig.engine.port}"
    # `getrusage` would count what this process held when it forked.
    program = (
        "import atexit, sys; from everytoken.cli.main import main; atexit.register(lambda: print("
        "open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", program, "replay", str(run), url, "--out", str(run / "out")]
    done = subprocess.run([*command, "--json", *flags], capture_output=True, text=True)
    if done.returncode:
        raise RigError(f"the replay failed: {done.stderr[-2000:]}")
    summary = json.loads(done.stdout)
    if summary["outcomes"] != {"ok": summary["requests"]}:
        raise RigError(f"the replay ended with {summary['outcomes']}")
    return summary, int(done.stderr.split()[-1])


async def streams(rig: Rig, *, rounds: int) -> bool:
    """Poisson arrivals of 8K prompts, whose answers take 10 s at 5 tokens a second."""
    chance, run = random.Random(0), rig.folder / "streams"
    starts_s = np.cumsum([chance.expovariate(105) for _ in range(3000)])
    _record(
        run, Script(tokens=51, step_ms=200), iter(starts_s.tolist()), prompt_bytes=_PROMPT_BYTES
    )
    summary, _ = _replay(rig, run)
    replayed = sorted(traces.read(run / "out"), key=lambda trace: int(trace.replay_of or 0))
    sent_s = np.array([trace.started_at for trace in replayed])
    ends_s = np.sort(sent_s + [trace.duration_s for trace in replayed])
    open_streams = np.arange(len(sent_s)) - np.searchsorted(ends_s, np.sort(sent_s))
    held = int(np.median(open_streams[1100:]))
    late_s = sent_s - starts_s
    late_s -= np.percentile(late_s, 1)  # a timer may fire a little early
    print(
        f"{held:,} streams open: sends were {1000 * summary['late_p99_s']:.1f} ms late at P99; "
        f"by the traces, {1000 * np.percentile(late_s, 99):.1f} ms"
    )
    return held >= 1000 and max(summary["late_p99_s"], np.percentile(late_s, 99)) < 0.010


async def memory(rig: Rig, *, rounds: int) -> bool:
    """The shorter recording is long enough to fill the replayer's caches, which are bounded."""
    peaks_kb = []
    for requests in (40_000, 120_000):
        run = rig.folder / f"memory-{requests}"
        _record(run, Script(tokens=2), (n / 100 for n in range(requests)), prompt_bytes=1000)
        peaks_kb.append(_replay(rig, run, "--speed", "5")[1])
        print(f"{requests:,} requests: {peaks_kb[-1] / 1024:.0f} MB at the peak")
    return peaks_kb[1] < 1.05 * peaks_kb[0]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cpu, streams, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=7, help="of `cpu`")
    asked = parser.parse_args()

    async def run_parts(rig: Rig) -> bool:
        chosen = [parts[asked.only]] if asked.only else parts.values()
        return all([await part(rig, rounds=asked.rounds) for part in chosen])

    main(run_parts)
