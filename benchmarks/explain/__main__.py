"""Run mixed load on real vLLM, and check `everytoken explain` against the scheduler's own log.

    python -m benchmarks.explain OUT                   the CPU engine
    python -m benchmarks.explain OUT --model FOLDER    Qwen3.5-27B's shape, on a card

Other options go to `vllm serve`. If OUT holds a run already, that run is scored again.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path

import httpx

from benchmarks.explain import truth
from benchmarks.explain.load import Load
from benchmarks.explain.score import score
from benchmarks.explain.servers import Setup, card_setup, cpu_setup, serving


async def _drive(url: str, setup: Setup, options: argparse.Namespace) -> None:
    log = options.out / "steps.log"
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
        load = Load(client, setup.tokens_a_second, options.seed)
        await load.warm_up()
        await load.quiet()
        began = time.monotonic()

        def is_enough() -> bool:
            found = sum(stall.counts for stall in truth.find_stalls(truth.read_steps(log)))
            print(f"{found} stalls after {time.monotonic() - began:.0f} s", file=sys.stderr)
            return found >= options.stalls or time.monotonic() - began > options.seconds

        await load.busy(truth.block_tokens(log), is_enough)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("out", type=lambda text: Path(text).resolve())
    parser.add_argument("--model", help="a folder with the 27B's config; the weights are dummies")
    parser.add_argument("--stalls", type=int, default=100, help="stop once so many count")
    parser.add_argument("--seconds", type=float, default=900, help="or after so much load")
    parser.add_argument("--seed", type=int, default=0)
    options, engine_flags = parser.parse_known_args()
    if not (options.out / "steps.log").exists():
        setup = card_setup(options.model) if options.model else cpu_setup()
        with serving(setup, options.out, engine_flags) as url:
            asyncio.run(_drive(url, setup, options))
    sys.exit(0 if score(options.out) else 1)


if __name__ == "__main__":
    main()
