"""Measure the proxy beside nginx and vllm-router, before a fake engine, against its targets."""

import argparse
import asyncio
import gc
import os
import platform
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.relay import measure, stalls
from benchmarks.relay.client import RigError
from benchmarks.relay.servers import Rig, Server, main

CPU_STREAMS = 64
LOAD_STREAMS = 256
OPEN_STREAMS = 2000
PROMPTS = {"small prompt": 0, "128 KB prompt": 128 * 1024}

Rounds = dict[str, list[float]]  # a figure for each round, by server


def spread(values: Sequence[float], unit: str) -> str:
    extremes = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{median(values):8.2f} {unit}{extremes}"


def show(title: str, rounds: Rounds, unit: str) -> None:
    print(f"\n{title}")
    for name, values in rounds.items():
        print(f"  {name:<24}{spread(values, unit)}", flush=True)


def ratios(rounds: Rounds, name: str, peer: str) -> list[float]:
    """Within each round, so that the machine's drift cancels."""
    if min(rounds[peer]) <= 0:
        raise RigError(f"{peer} measured as free: the machine is too busy for this benchmark")
    return [ours / theirs for ours, theirs in zip(rounds[name], rounds[peer], strict=True)]


class Benchmark:
    def __init__(self, rig: Rig, options: argparse.Namespace) -> None:
        self._rig, self._options = rig, options
        self._starters = (rig.everytoken, rig.nginx, rig.router)
        self._proxies: list[Server] = []
        self.verdicts: list[tuple[str, bool]] = []

    def _judge(
        self, what: str, values: Sequence[float], unit: str, limit: float, *, floor: bool = False
    ) -> None:
        met = median(values) >= limit if floor else median(values) <= limit
        target = f"at {'least' if floor else 'most'} {limit:g} {unit}"
        self.verdicts.append((f"{what:<48}{spread(values, unit):<32}{target:<16}", met))

    async def _running_proxies(self) -> list[Server]:
        if not self._proxies:
            self._proxies = [await (await start()).warm() for start in self._starters]
        return self._proxies

    async def _interleave(
        self, servers: list[Server], once: Callable[[Server], Awaitable[float]]
    ) -> Rounds:
        rounds: Rounds = {server.name: [] for server in servers}
        for number in range(self._options.rounds):
            for server in reversed(servers) if number % 2 else servers:
                gc.collect()
                rounds[server.name].append(await once(server))
        return rounds

    def _cpu(self, server: Server) -> Awaitable[float]:
        return measure.cpu_us_per_chunk(server, CPU_STREAMS, self._options.tokens)

    async def cpu(self) -> None:
        rounds = await self._interleave(await self._running_proxies(), self._cpu)
        show(f"CPU per chunk: {CPU_STREAMS} streams of {self._options.tokens} tokens", rounds, "us")
        self._judge("CPU per chunk, to nginx's", ratios(rounds, "everytoken", "nginx"), "x", 1.8)

    async def steady(self) -> None:
        rounds = await self._interleave(await self._running_proxies(), self._steady)
        show(f"CPU per chunk, while {CPU_STREAMS} streams run", rounds, "us")
        self._judge("The same while streams run", ratios(rounds, "everytoken", "nginx"), "x", 1.8)

    async def speculation(self) -> None:
        proxy, *_ = await self._running_proxies()
        rounds: Rounds = {"one token": [], "three tokens": []}
        for _ in range(self._options.rounds):
            for values, size in zip(rounds.values(), (1, 3), strict=True):
                gc.collect()
                values.append(
                    await measure.cpu_us_per_chunk(proxy, CPU_STREAMS, self._options.tokens, size)
                )
        show("CPU per chunk, by its tokens", rounds, "us")
        self._judge(
            "A chunk of three tokens, to one of one", ratios(rounds, *reversed(rounds)), "x", 1.5
        )

    async def stalls(self) -> None:
        print("\nThe proxy's CPU time for which a token waited, at worst")
        worst_ms = 0.0
        async for name, waited_ms in stalls.measure(self._rig):
            print(f"  {name:<56}{waited_ms:6.1f} ms", flush=True)
            worst_ms = max(worst_ms, waited_ms)
        self._judge("Longest wait of a token", [worst_ms], "ms", 50)

    async def delivery(self) -> None:
        rounds = await self._interleave(
            [*await self._running_proxies(), self._rig.engine],
            lambda server: measure.delivered_percent(server, LOAD_STREAMS, seconds=3),
        )
        show(f"Tokens delivered: {LOAD_STREAMS} streams at 50 tokens/s", rounds, "%")
        self._judge(
            f"Delivered of {LOAD_STREAMS} streams", rounds["everytoken"], "%", 99, floor=True
        )

    async def ttft(self) -> None:
        proxies = await self._running_proxies()
        for label, prompt_bytes in PROMPTS.items():
            rounds: Rounds = {proxy.name: [] for proxy in proxies}
            for _ in range(self._options.rounds):
                gc.collect()
                direct, *via = await measure.ttft_ms([self._rig.engine, *proxies], prompt_bytes, 60)
                for proxy, ttft_ms in zip(proxies, via, strict=True):
                    rounds[proxy.name].append(ttft_ms - direct)
            show(f"Added TTFT: {label}", rounds, "ms")
            to_router = ratios(rounds, "everytoken", "vllm-router")
            self._judge(f"Added TTFT, to vllm-router's, {label}", to_router, "x", 2.5)

    async def memory(self) -> None:
        for label, prompt_bytes in PROMPTS.items():
            rounds: Rounds = {}
            for start in self._starters:
                proxy = await (await start()).warm()
                rounds[proxy.name] = [
                    await measure.kb_per_stream(proxy, OPEN_STREAMS, prompt_bytes)
                ]
                proxy.kill()
            show(f"Memory per stream: {OPEN_STREAMS:,} open, {label}", rounds, "KB")
            self._judge(f"Memory per open stream, {label}", rounds["everytoken"], "KB", 32)

    def _steady(self, server: Server) -> Awaitable[float]:
        return measure.steady_cpu_us_per_chunk(server, CPU_STREAMS, seconds=3)

    async def _side_by_side(
        self, title: str, once: Callable[[Server], Awaitable[float]], *starting: Awaitable[Server]
    ) -> list[float]:
        """At the same time and on one core: the difference is smaller than the drift of turns."""
        pair = [await (await start).warm() for start in starting]
        rounds: Rounds = {proxy.name: [] for proxy in pair}
        for proxy in pair:
            os.sched_setaffinity(proxy.process.pid, {max(os.sched_getaffinity(0))})
        for _ in range(self._options.rounds):
            for proxy, cpu_us in zip(pair, await asyncio.gather(*map(once, pair)), strict=True):
                rounds[proxy.name].append(cpu_us)
            pair.reverse()
        for proxy in pair:
            proxy.kill()
        show(title, rounds, "us")
        return ratios(rounds, *rounds)

    async def traces(self) -> None:
        folder, start = self._rig.folder / "traces", self._rig.everytoken
        traced = start("--trace-dir", folder, name="everytoken --trace-dir")
        title = "CPU per chunk, with traces and without"
        times = await self._side_by_side(title, self._cpu, traced, start())
        written = sum(path.read_bytes().count(b"\n") for path in folder.glob("*.jsonl"))
        if written < CPU_STREAMS * self._options.rounds:
            raise RigError(f"only {written} traces were written")
        self._judge("CPU per chunk added by --trace-dir", [100 * (t - 1) for t in times], "%", 10)

    async def peer(self) -> None:
        start, checkout = self._rig.everytoken, self._options.peer
        traced = ("--trace-dir", self._rig.folder / "both")
        cases = {
            "traced, while streams run": (traced, self._steady),
            "traced, over whole requests": (traced, self._cpu),
            "untraced, over whole requests": ((), self._cpu),
        }
        for label, (flags, once) in cases.items() if checkout else ():
            what = f"To the peer, {label}"
            theirs = start(*flags, name="everytoken, the peer", checkout=checkout)
            self._judge(what, await self._side_by_side(what, once, start(*flags), theirs), "x", 1)


PARTS = ("cpu", "steady", "speculation", "stalls", "delivery", "ttft", "memory", "traces", "peer")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each proxy (default: 5)")
    parser.add_argument(
        "--tokens", type=int, default=256, help="per request, for cpu and traces (default: 256)"
    )
    parser.add_argument("--peer", type=Path, help="a checkout of the release to compare with")
    options = parser.parse_args()
    if options.peer and not (options.peer / "proxy/everytoken").is_dir():
        parser.error(f"{options.peer} is no checkout of everytoken")
    if min(options.rounds, options.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")
    return options


async def run_parts(rig: Rig, options: argparse.Namespace) -> bool:
    print(
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, load {os.getloadavg()[0]:.1f},"
        f" Python {platform.python_version()}. Medians of {options.rounds} rounds, with ranges."
    )
    gc.disable()  # a collection here would be billed to a proxy as delay
    benchmark = Benchmark(rig, options)
    for part in options.only:
        await getattr(benchmark, part)()
    print("\nTargets")
    for line, met in benchmark.verdicts:
        print(f"  {line}{'met' if met else 'MISSED'}")
    return all(met for _, met in benchmark.verdicts)


if __name__ == "__main__":
    chosen = parse_options()
    main(lambda rig: run_parts(rig, chosen))
