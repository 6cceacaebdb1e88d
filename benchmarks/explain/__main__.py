"""Run loads on real vLLM with and without one tenant, and compare `explain` with the difference.

    python -m benchmarks.explain OUT cpu cpu-ranks      the CPU engine, and two ranks of it
    python -m benchmarks.explain OUT 27b 27b-drafts     Qwen3.5-27B's shape, on a card
    python -m benchmarks.explain OUT                    only score what OUT holds

Exits with 1 if a target is missed. Other options go to `vllm serve`, written as --name=value.
"""

import argparse
import asyncio
import contextlib
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

import httpx
import msgspec

from benchmarks.explain import overhead
from benchmarks.explain.cases import CULPRIT, REMOVALS
from benchmarks.explain.load import Driver, Run, Sent
from benchmarks.explain.servers import Engine

PARTS = (*REMOVALS, "overhead")
USUAL_PARTS = {
    "cpu": [*REMOVALS],
    "cpu-ranks": ["large"],
    "27b": ["large", "small", "overhead"],
    "27b-drafts": ["large"],
}


async def _measure(engine: Engine, driver: Driver, part: str, url: str, rounds: int) -> None:
    async def run(case: str, load: list[Sent], *, is_intervention: bool) -> None:
        line = msgspec.json.encode(Run(case, is_intervention, await driver.run(url, load)))
        with (engine.out / "runs.jsonl").open("ab") as runs:
            runs.write(line + b"\n")

    if removal := REMOVALS.get(part):
        await driver.limit(removal.limits if engine.is_on_cpu else removal.on_a_card)
        load = removal.load(await driver.speed(), ranks=engine.ranks, is_on_cpu=engine.is_on_cpu)
        for number in range(2 * rounds):
            is_removed = number % 4 in (1, 2)
            kept = [sent for sent in load if not (is_removed and sent.tenant == CULPRIT)]
            await run(part, kept, is_intervention=is_removed)
    else:
        with tempfile.TemporaryDirectory() as folder:
            steps = {n: await overhead.of_a_step(driver, n, Path(folder)) for n in (1, 128)}
            proxy = await overhead.of_the_proxy(driver, engine, Path(folder))
        (engine.out / "overhead.json").write_text(json.dumps({"steps": steps, "proxy": proxy}))


async def _drive(engine: Engine, parts: list[str], rounds: int) -> None:
    began = time.monotonic()
    engine.wait_until_ready()
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=600, trust_env=False, limits=limits) as client:
        driver = Driver(client, engine_url=engine.url, ranks=engine.ranks)
        with engine.proxy(engine.out / "traces") as proxy:
            await driver.speed()
            for part in parts:
                print(f"{engine.name}, after {time.monotonic() - began:.0f} s: {part}", flush=True)
                await _measure(engine, driver, part, proxy.url, rounds)


def _run(plan: dict[str, list[str]], options: argparse.Namespace, flags: list[str]) -> bool:
    """Engines compile side by side, and then each runs alone. False if one failed."""
    is_whole = True
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        engines = []
        for name in plan:
            engines.append(Engine(name, out=options.out, scratch=Path(folder), more_flags=flags))
            stack.callback(engines[-1].stop)
        for engine in engines:
            with contextlib.suppress(RuntimeError):  # it fails again in its turn
                engine.wait_until_compiled()
        print("started", flush=True)
        while options.after and not options.after.exists():
            time.sleep(0.2)
        for engine in engines:
            try:
                asyncio.run(_drive(engine, plan[engine.name], options.rounds))
            except (RuntimeError, httpx.HTTPError) as error:
                print(f"{engine.name} failed: {error!r}", flush=True)
                is_whole = False
            engine.stop()
    return is_whole


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    choices = f"Engines: {', '.join(USUAL_PARTS)}. Parts: {', '.join(PARTS)}."
    parser.add_argument("out", type=lambda text: Path(text).resolve())
    parser.add_argument("engines", nargs="*", metavar="ENGINE[:PART,...]", help=choices)
    parser.add_argument("--rounds", type=int, default=3, help="runs with and without the tenant")
    parser.add_argument("--after", type=Path, help="measure only once this file exists")
    parser.add_argument("--no-score", action="store_true", help="scoring needs Polars")
    options, flags = parser.parse_known_args()
    plan = {}
    for name, _, parts in (each.partition(":") for each in options.engines):
        if name not in USUAL_PARTS or not {*filter(None, parts.split(","))} <= {*PARTS}:
            parser.error(choices)
        if (options.out / name).exists():
            parser.error(f"{options.out / name} exists already")
        plan[name] = parts.split(",") if parts else USUAL_PARTS[name]
    if options.rounds < 2:
        parser.error("the noise takes two rounds to show")
    is_whole = not plan or _run(plan, options, flags)
    if options.no_score:
        return int(not is_whole)
    from benchmarks.explain.score import score

    return int(not (score(options.out) and is_whole))


if __name__ == "__main__":
    sys.exit(main())
