"""Check that the proxy's CPU time and peak memory grow no faster than the prompt and the output.

    python -m benchmarks.scaling

Each case runs at its usual size and at ten times that, in a new proxy that writes traces.
"""

import argparse
import asyncio
from statistics import median
from typing import NamedTuple

import msgspec

from benchmarks.relay.client import Connection, RigError, get
from benchmarks.relay.script import Script
from benchmarks.relay.servers import Rig, Server, main

FACTOR = 10
# Linear is 10. The margin is for noise and for caches; quadratic would be 100.
MAX_GROWTH = 15

_AT_ONCE = 8
_BATCHES = 5
_PROMPT_BYTES = 128 * 1024
_OUTPUT_TOKENS = 1024
_MEMORY_NOISE_KB = 1024


class Case(NamedTuple):
    name: str
    prompt_bytes: int = 0
    tokens: int = 0  # 0 is one token at any size
    stream: bool = True
    one_chunk: bool = False


CASES = (
    Case("128 KB prompt", prompt_bytes=_PROMPT_BYTES),
    Case("128 KB prompt, not streamed", prompt_bytes=_PROMPT_BYTES, stream=False),
    Case("1,024 tokens", tokens=_OUTPUT_TOKENS),
    Case("1,024 tokens in one chunk", tokens=_OUTPUT_TOKENS, one_chunk=True),
    Case("1,024 tokens, not streamed", tokens=_OUTPUT_TOKENS, stream=False),
)


async def _ask(proxy: Server, case: Case, size: int) -> None:
    tokens = case.tokens * size or 1
    script = Script(tokens=tokens, chunk_tokens=tokens if case.one_chunk else 1)
    connection = await Connection.to(proxy.port)
    request = script.request(case.prompt_bytes * size, stream=case.stream)
    reply = await connection.send(request).wait()
    connection.transport.close()
    if reply.status != 200:
        raise RigError(f"{case.name}: the proxy answered {reply.status}")
    if case.stream:
        text = reply.text()
    else:
        text = msgspec.json.decode(b"".join(reply.parts))["choices"][0]["message"]["content"]
    if text != script.text(0, tokens):
        raise RigError(f"{case.name}: the answer did not arrive intact")


async def _cost(rig: Rig, case: Case, size: int) -> tuple[float, int]:
    """CPU milliseconds per request, and kilobytes of peak memory over that of the idle proxy."""
    proxy = await (await rig.everytoken("--trace-dir", rig.folder / "traces")).warm()
    await get(proxy.port, "/metrics")
    idle_kb, cpu_ms = proxy.memory_kb(), []
    for _ in range(_BATCHES):
        before_s = proxy.cpu_s(helpers=True)
        await asyncio.gather(*(_ask(proxy, case, size) for _ in range(_AT_ONCE)))
        await proxy.settle()
        cpu_ms.append(1000 * (proxy.cpu_s(helpers=True) - before_s) / _AT_ONCE)
    peak_kb = proxy.memory_kb(peak=True) - idle_kb
    proxy.kill()
    return median(cpu_ms), peak_kb


async def scaling(rig: Rig) -> bool:
    print(f"Usual size, {FACTOR} times that, and their ratio (at most {MAX_GROWTH} is linear).")
    print(f"{'':<30}{'CPU per request, ms':>24}{f'Peak MB, {_AT_ONCE} at once':>26}")
    verdicts = []
    for case in CASES:
        (cpu, kb), (big_cpu, big_kb) = await _cost(rig, case, 1), await _cost(rig, case, FACTOR)
        cpu_ratio, memory_ratio = big_cpu / cpu, big_kb / max(kb, _MEMORY_NOISE_KB)
        verdicts.append(max(cpu_ratio, memory_ratio) <= MAX_GROWTH)
        print(
            f"{case.name:<30}{cpu:8.2f}{big_cpu:8.2f}{cpu_ratio:7.1f}x"
            f"{kb / 1024:10.1f}{big_kb / 1024:8.1f}{memory_ratio:7.1f}x"
            f"  {'met' if verdicts[-1] else 'MISSED'}",
            flush=True,
        )
    print("CPU includes the helper processes. Memory is the proxy's own.")
    print("Peak memory under 1 MB is noise, and counts as 1 MB in a ratio.")
    return all(verdicts)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__).parse_args()
    main(scaling)
