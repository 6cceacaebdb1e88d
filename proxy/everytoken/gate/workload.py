"""What load two runs were under, and where their loads are not the same."""

from math import inf

import numpy as np

from everytoken.report.figures import Figures
from everytoken.store.run import Run

# How far the runs may differ before the comparison is in doubt.
_REQUESTS, _PROMPT_TOKENS, _OUTPUT_TOKENS, _CONCURRENCY = 0.05, 0.02, 0.10, 0.25
_SHARED_PROMPTS = 0.95
_AT_ONCE = 0.1  # of the mean time between arrivals


def _waits_for_answers(run: Run) -> bool:
    """Whether requests were sent as others ended, or all at once, and not by a clock."""
    if run.source == "bench":
        return not run.rows["is_paced"].any()
    if run.replay:
        return run.replay.load.startswith("concurrency")
    starts_s = run.rows["started_at"].sort().to_numpy()
    ends_s = (run.rows["started_at"] + run.rows["duration_s"]).sort().to_numpy()
    ended = np.searchsorted(ends_s, starts_s + 1e-6)
    if (ended >= np.arange(len(starts_s))).all():  # one at a time
        return True
    if not ended.any():
        return bool(np.ptp(starts_s) <= _AT_ONCE * (ends_s[-1] - starts_s[0]))
    waits_s = starts_s[ended > 0] - ends_s[ended[ended > 0] - 1]
    return bool(np.median(waits_s) <= _AT_ONCE * np.ptp(starts_s) / len(starts_s))


def _loads(run: Run) -> list[str]:
    """What a benchmark was asked for."""
    return sorted(run.rows["load"].drop_nulls().unique())


def is_speed_bound(runs: tuple[Run, Run], figures: tuple[Figures, Figures]) -> bool:
    """Whether both runs kept the same number of requests open, so that speed set throughput."""
    if not all(side.completed for side in figures) or not all(map(_waits_for_answers, runs)):
        return False
    if all(map(_loads, runs)):
        return _loads(runs[0]) == _loads(runs[1])
    before, after = (side.concurrency for side in figures)
    return not before or not after or abs(after / before - 1) <= _CONCURRENCY


def run_differences(baseline: Run, candidate: Run) -> list[str]:
    found = []
    if baseline.models and candidate.models and baseline.models != candidate.models:
        names = " against ".join(", ".join(run.models) for run in (candidate, baseline))
        found.append(f"the workloads differ: the model is {names}")
    if baseline.source != candidate.source:
        found.append(
            "one run is traces and the other bench results, which are timed at the client, "
            "from the first chunk even if it has no token"
        )
    replays = [run.replay for run in (candidate, baseline)]
    loads = [replay.load if replay else "recorded" for replay in replays]
    if loads[0] != loads[1]:
        found.append(f"the workloads differ: the load is {loads[0]} against {loads[1]}")
    if len({bool(replay and replay.is_greedy) for replay in replays}) > 1:
        found.append("only one run was replayed with --greedy, so sampled answers differ")
    if any(replay and replay.is_of_shapes for replay in replays):
        found.append(
            "replayed from shapes: completion and speed alone are judged, "
            "and speculation is misstated"
        )
    return found


def tier_differences(runs: tuple[Run, Run], figures: tuple[Figures, Figures]) -> list[str]:
    """How one tier's workload differs, each as "candidate against baseline"."""
    before, after = figures
    if not before.completed or not after.completed:
        return []
    found = []

    def check(what: str, old: float | None, new: float | None, most: float, form: str) -> None:
        if old and new and abs(new / old - 1) > most:
            found.append(f"{new:{form}} {what} against {old:{form}}")

    check("requests", before.requests, after.requests, _REQUESTS, ",")
    old, new = (side.prompt_tokens / side.completed for side in figures)
    check("mean prompt tokens", old, new, _PROMPT_TOKENS, ",.0f")
    old, new = (side.output_tokens / side.completed for side in figures)
    check("mean output tokens", old, new, _OUTPUT_TOKENS, ",.0f")
    loads = list(map(_loads, runs))
    if not all(loads) and (any(loads) or all(map(_waits_for_answers, runs))):
        check("requests open at once", before.concurrency, after.concurrency, _CONCURRENCY, ".1f")
    elif not all(loads):
        is_replayed = any(run.replay for run in runs)  # whose turns wait for their answers
        rates = [len(run.rows) / (np.ptp(run.rows["started_at"].to_numpy()) or inf) for run in runs]
        if not is_replayed:
            check("arrivals a second", rates[0], rates[1], _CONCURRENCY, ".3g")
    elif loads[0] != loads[1]:
        found.append(f"{' and '.join(loads[1])} against {' and '.join(loads[0])}")
    if runs[0].source == runs[1].source:
        sets = [np.setdiff1d(run.rows["prompt"], [0]) for run in runs]
        shared, most = len(np.intersect1d(sets[0], sets[1])), max(map(len, sets))
        if all(map(len, sets)) and shared < _SHARED_PROMPTS * most:
            found.append(f"{shared:,} of {most:,} prompts in common")
    return found
