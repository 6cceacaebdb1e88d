"""What recording costs: a step with and without the recorder, and a proxy with and without it."""

import asyncio
import ctypes
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.explain.load import Driver, Limits, Sent
from benchmarks.explain.servers import Engine

_TURNS = (True, False, False, True)  # so that a drift cancels
_STEPS, _SETTLING_STEPS = 50, 5
_STREAMS, _STREAM_TOKENS = 64, 160


async def of_a_step(driver: Driver, requests: int, scratch: Path) -> dict[str, list[list[float]]]:
    """For each turn, in seconds: the mean step, and the scheduler's median part of it."""
    turns: dict[str, list[list[float]]] = {"on": [], "off": []}
    times_file = scratch / "times.json"
    for is_recording in _TURNS * (2 if requests == 1 else 1):
        await driver.limit(
            Limits(places=128, is_recording=is_recording, times_file=str(times_file))
        )
        load = [Sent("-", 0, 2, _STEPS + requests // 8, is_streamed=False)] * requests
        await driver.run(driver.engine_url, load)
        await driver.limit(Limits(places=128))
        steps = [step for step in json.loads(times_file.read_text())[1:] if step[0] == requests]
        steps = steps[_SETTLING_STEPS:-2]
        if len(steps) > 1:
            step_s = statistics.mean(after[1] - before[1] for before, after in pairwise(steps))
            host_s = statistics.median(step[2] for step in steps)
            turns["on" if is_recording else "off"].append([step_s, host_s])
    return turns


def _cpu_s(proxy) -> float:
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(proxy.process.pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


async def of_the_proxy(driver: Driver, engine: Engine, scratch: Path) -> dict[str, float]:
    """Two proxies each relay half of a full batch. One fetches the steps, of both halves."""
    await driver.limit(Limits(places=128))
    with (
        engine.proxy(scratch / "with") as fetching,
        engine.proxy(scratch / "without", fetches_steps=False) as plain,
    ):
        proxies = {"on": fetching, "off": plain}
        for tokens in (2, _STREAM_TOKENS):  # the first warms them up
            before_s, began = {n: _cpu_s(proxy) for n, proxy in proxies.items()}, time.monotonic()
            load = [Sent("-", 0, 2, tokens)] * _STREAMS
            await asyncio.gather(*(driver.run(proxy.url, load) for proxy in proxies.values()))
            await asyncio.sleep(0.6)  # until the last poll
        spent_s = {name: _cpu_s(proxy) - before_s[name] for name, proxy in proxies.items()}
        return spent_s | {"chunks_a_second": _STREAMS * tokens / (time.monotonic() - began)}
