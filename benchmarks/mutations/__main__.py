"""Tries each mutation through the real `serve`, `replay` and `compare`, and counts the verdicts.

To add some, write a module in benchmarks/mutations/faults, and name it on the command line:

    from benchmarks.mutations.mutation import mutation, with_tools
    from benchmarks.mutations.reply import Ask, Reply

    @mutation(where=with_tools)  # or any function of a `Case`; by default every case
    def arguments_are_doubled(ask: Ask, reply: Reply) -> None:
        for call in reply.calls:
            call.arguments *= 2

It edits the sound reply in place. `reply.py` has all that it can know and change, and `service.py`
the traffic. Delays under 0.6 s a request or 30 ms a token are taken for this machine's noise, and
5 s of silence is a timeout.

The exit code is 0 if the sound engine passes in every case, and no mutation does, except where it
is marked as beyond the gate and the output admits that.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.mutations.mutation import MODULES, mutations_in
from benchmarks.mutations.trial import SOUND, Trial, try_case


def _print_totals(trials: list[Trial]) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in trials:
        counts[trial.name][trial.outcome] += 1
    for name, own in counts.items():
        print(f"{name}: {', '.join(f'{count} {word}' for word, count in own.most_common())}")
    del counts[SOUND]
    total = sum(counts.values(), Counter())
    caught = sum(own.keys() <= {"fail", "unknown"} for own in counts.values())
    print(f"{caught} of {len(counts)} mutations never pass; {total.total()} trials: {dict(total)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.mutations",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=f"of {', '.join(MODULES)}")
    parser.add_argument("--only", action="append", metavar="NAME", help="of a mutation")
    parser.add_argument("--temperature", type=float, default=0, help="above 0, answers are sampled")
    parser.add_argument("--jobs", type=int, default=2, help="cases at once")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the runs")
    parser.add_argument("--verbose", action="store_true", help="print every headline")
    asked = parser.parse_args()
    if unknown := set(asked.modules) - set(MODULES):
        parser.error(f"benchmarks/mutations/faults has no {unknown.pop()}.py")
    plan = defaultdict(list)
    for module in asked.modules or MODULES:
        for one in mutations_in(module):
            for case in one.cases() if not asked.only or one.name in asked.only else ():
                plan[case].append((module, one.name))
    if not plan:
        parser.error("no such mutation")
    trials: list[Trial] = []
    with contextlib.ExitStack() as stack:
        folder = asked.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        job = partial(try_case, folder=folder.absolute(), temperature=asked.temperature)
        pool = ProcessPoolExecutor(asked.jobs, multiprocessing.get_context("spawn"))
        for own in stack.enter_context(pool).map(job, plan, plan.values()):
            for trial in own:
                if asked.verbose or trial.is_wrong:
                    print(
                        f"{trial.outcome}: {trial.name}: {trial.case}: {trial.summary}", flush=True
                    )
            trials += own
    _print_totals(trials)
    sys.exit(any(trial.is_wrong for trial in trials))


if __name__ == "__main__":
    main()
