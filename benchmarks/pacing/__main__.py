"""Streams' gaps behind long prompts: paced, unpaced, and under vLLM's fixed cap.

One engine is every variant. By default it is the CPU engine with SmolLM2. With --card it has
Qwen3.5-27B's shape and dummy weights. `steps.jsonl` keeps each step's make-up and times.

Usage: python -m benchmarks.pacing [OPTION ...] [PART ...] [-- VLLM FLAGS]
"""

import argparse
import asyncio
import dataclasses
import functools
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pacing import parts
from benchmarks.pacing.rig import Rig, serving

PARTS = {name: vars(parts)[name] for name in ("table", "weights", "scored", "unpaced", "goodput")}


async def measure(url, sizes, chosen, out):
    rig, rows, began = Rig(url, out), {}, time.monotonic()
    for part in (parts.warm_up, *chosen):
        async for name, row in part(rig, sizes):
            rows[name] = row | {"ended": time.monotonic()}
            cells = "; ".join(f"{figure} {value:,}" for figure, value in row.items())
            print(f"[{time.monotonic() - began:3.0f} s] {name}: {cells}", flush=True)
            (out / "pacing.json").write_text(json.dumps(rows, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--card", metavar="ours|flash", help="our kernels, or stock's")
    parser.add_argument("--max-gap", type=float, metavar="SECONDS")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, for `goodput`")
    parser.add_argument("--requests", type=int, help="how many of its requests")
    parser.add_argument("--span", type=float, help="pace it, over the span that stock's run gave")
    parser.add_argument("--out", type=Path, default=Path("pacing-results"))
    parser.add_argument("--after", type=Path, help="take the card only once this file exists")
    parser.add_argument("--seconds", type=float, help="stop measuring after this long")
    words = [*sys.argv[1:], "--"]
    arguments = parser.parse_args(words[: words.index("--")])
    names = arguments.parts or ["unpaced", "table"]
    if not {*names} <= {*PARTS} or ("goodput" in names and not arguments.trace):
        parser.error(f"the parts are {', '.join(PARTS)}, and the last needs --trace")
    goodput = functools.partial(parts.goodput, path=arguments.trace, span_s=arguments.span)
    known = PARTS | {"goodput": goodput}
    given = {"max_gap_s": arguments.max_gap, "requests": arguments.requests}
    sizes = parts.CARD if arguments.card else parts.CPU
    sizes = dataclasses.replace(sizes, **{name: value for name, value in given.items() if value})
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            Path(folder),
            out,
            max_gap_s=sizes.max_gap_s,
            flags=words[words.index("--") + 1 : -1],
            variant=arguments.card,
            after=arguments.after,
        ) as url,
    ):
        measuring = measure(url, sizes, [known[name] for name in names], out)
        try:
            asyncio.run(asyncio.wait_for(measuring, arguments.seconds))
        except asyncio.TimeoutError:
            print(f"stopped after {arguments.seconds:g} s")


if __name__ == "__main__":
    main()
