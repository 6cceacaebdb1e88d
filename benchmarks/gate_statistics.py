"""How often `compare` finds a change between equal services, and how often it finds a real one.

    python -m benchmarks.gate_statistics [--trials N] [--requests N] [--seed N]

The services are the seeded model in tests/gate/services.py: prompts of 200 to 12,000 tokens, which
are three tiers, and 15% of noise on each request's prefill and decode.
"""

import argparse
from collections import Counter

import numpy as np

from tests.gate.services import LOADS, finding_of, judge, two_runs

_FIGURES = ("tokens_per_s", "ttft_p50_s", "tpot_p50_s", "ttft_p99_s", "tpot_p99_s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200, help="for each way of pairing")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    cases = [
        (
            name,
            load,
            1.0,
            ("prompts", "nothing") if load.clients else ("arrivals", "prompts", "nothing"),
        )
        for name, load in LOADS.items()
    ]
    cases.append(("serial, 10% slower", LOADS["serial"], 1.1, ("prompts",)))
    columns = (*_FIGURES, "fail", "unknown")
    print(f"{'in 100':32}", *(f"{column:>12}" for column in columns))
    for name, load, slowdown, ways in cases:
        counts: Counter[str] = Counter()
        for same in ways * options.trials:
            runs = two_runs(
                random,
                load,
                same=same,
                count=options.requests,
                most_tokens=12_000,
                slowdown=slowdown,
            )
            verdict, whole = judge(*runs)
            counts[verdict] += 1
            counts.update(key for key in _FIGURES if finding_of(whole, key) in ("better", "worse"))
        rates = (100 * counts[column] / options.trials / len(ways) for column in columns)
        print(f"{name:32}", *(f"{rate:12.1f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
