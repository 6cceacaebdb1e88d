"""How often `compare` finds a change between equal services, and how often it finds a real one.

    python -m benchmarks.gate_statistics [--trials N] [--seed N] [--only WORDS]

The first rows are days of 1,000 requests, of chat or of agents' sessions, from tests/gate/days.py.
The rest are 300 requests under each load of tests/gate/services.py, paired or not.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from everytoken.store.run import Run
from tests.gate.days import two_days
from tests.gate.services import LOADS, Load, judge, two_runs

_VERDICTS = ("pass", "unknown", "fail")
_SLOWDOWNS = (1.0, 1.1, 1.3)

_Make = Callable[..., tuple[Run, Run]]


def _under(random: np.random.Generator, *, load: Load, slowdown: float) -> tuple[Run, Run]:
    same = random.choice(["prompts", "nothing", *(() if load.clients else ("arrivals",))])
    return two_runs(random, load, same=same, most_tokens=12_000, slowdown=slowdown)


def _cases() -> Iterator[tuple[str, _Make]]:
    for traffic, is_paired in product(("chat", "agents"), (True, False)):
        name = f"{traffic}, {'replayed' if is_paired else 'another day'}"
        yield name, partial(two_days, traffic=traffic, is_paired=is_paired)
    yield from ((name, partial(_under, load=load)) for name, load in LOADS.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100, help="a fifth as many when slower")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", metavar="WORDS", help="in a row's name")
    options = parser.parse_args()
    print(f"{'pass, unknown and fail':32}", *(f"{f'{x:g} times as slow':>20}" for x in _SLOWDOWNS))
    for name, make in _cases():
        if options.only not in name:
            continue
        random, cells = np.random.default_rng(options.seed), []
        for slowdown in _SLOWDOWNS:
            trials = options.trials if slowdown == 1 else options.trials // 5
            counts = Counter(judge(*make(random, slowdown=slowdown))[0] for _ in range(trials))
            cells.append(", ".join(str(counts[verdict]) for verdict in _VERDICTS))
        print(f"{name:32}", *(f"{cell:>20}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
