"""Check that `explain` on a million requests takes at most 3 times `report`'s time, and under 1 GB.

    python -m benchmarks.explain.scale [--requests N] [--tokens N] [--folder DIR]

The traces are those of `benchmarks.report_scale`: 5 GB at the defaults. Exits with 1 on a miss.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.report_scale import MILLION, _cost, write_traces

MOST_RATIO, MOST_BYTES = 3, 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=MILLION)
    parser.add_argument("--tokens", type=int, default=250, help="mean output tokens a request")
    parser.add_argument("--folder", help="where the traces go for the time of the run")
    options = parser.parse_args()
    costs = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as run:
        write_traces(Path(run), options.requests, options.tokens)
        for name in ("report", "explain"):
            costs[name] = cost = _cost(sys.executable, "-m", "everytoken", name, run, "--json")
            print(f"{name}: {cost.cpu_s:.1f} s of CPU, {cost.peak_bytes / 1e6:.0f} MB at the peak")
    ratio = costs["explain"].cpu_s / costs["report"].cpu_s
    explained = json.loads(costs["explain"].output)["request_count"]
    is_met = ratio <= MOST_RATIO and costs["explain"].peak_bytes < MOST_BYTES
    is_met &= explained == options.requests
    print(f"{'met' if is_met else 'MISSED'}: {explained:,} requests in {ratio:.2f} times the CPU")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
