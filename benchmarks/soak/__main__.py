"""Send the proxy requests with seeded disconnects, stalls, resets and engine restarts.

It passes if each request is counted exactly once, no token is lost or reordered, and the proxy's
memory and descriptors stay flat.
"""

import argparse
from time import perf_counter

from benchmarks.relay.servers import Rig, main
from benchmarks.soak.run import Soak

ROUNDS = 20
MIN_REQUESTS = 10_000  # fewer would end before the proxy's bounded stores are full


async def soak(rig: Rig, requests: int, seed: int) -> bool:
    run, started_s = await Soak.start(rig, seed, engine_timeout_s=20), perf_counter()
    totals = run.totals
    print(f"{'requests':>9}{'tokens':>11}{'memory MB':>11}{'descriptors':>13}{'problems':>10}")
    for number in range(1, ROUNDS + 1):
        known = len(totals.problems)
        await run.round(requests * number // ROUNDS - totals.requests)
        print(
            f"{totals.requests:>9,}{totals.tokens:>11,}{totals.memory_kb[-1] / 1024:>11.1f}"
            f"{totals.descriptors[-1]:>13}{len(totals.problems):>10,}",
            *totals.problems[known : known + 5],
            sep="\n    ",
            flush=True,
        )
    run.finish()
    for title, counts in (("Sent", totals.kinds), ("Outcomes", totals.outcomes)):
        print(f"\n{title}", *(f"{n:>9,}  {name}" for name, n in counts.most_common()), sep="\n")
    print(
        f"\n{totals.restarts} engine restarts hit {totals.disturbed:,} requests. "
        f"Slow clients held back {totals.held_back:,}.",
        *totals.problems[:30],
        f"{'FAILED' if totals.problems else 'Passed'}: {len(totals.problems):,} problems "
        f"in {perf_counter() - started_s:.0f} s, seed {seed}.",
        sep="\n",
    )
    return not totals.problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="default: 1000000")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    options = parser.parse_args()
    if options.requests < MIN_REQUESTS:
        parser.error(f"--requests must be at least {MIN_REQUESTS}")
    main(lambda rig: soak(rig, options.requests, options.seed))
