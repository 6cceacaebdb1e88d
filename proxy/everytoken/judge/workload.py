"""Makes two runs comparable, and says where they are not."""

from dataclasses import replace

import numpy as np

from everytoken.judge.report import Figures
from everytoken.judge.runs.run import EXTRA_CHOICE, OK, Run

# How far the runs may differ before the comparison is in doubt.
_REQUESTS, _PROMPT_TOKENS, _OUTPUT_TOKENS, _CONCURRENCY = 0.05, 0.02, 0.10, 0.25
_SHARED_PROMPTS = 0.95


def place_failures(run: Run, other: Run) -> tuple[Run, int]:
    """Give a tier to failures that have none, so that they count against its completion rate.

    An engine that refuses a request reports no prompt length. The same prompt's length in either
    run stands in, or else that of the request nearest in time. Also returns how many took the
    latter, which is a guess.
    """
    outcomes = run.rows["outcome"]
    lost = np.flatnonzero(np.isnan(run.rows["size"]) & ~np.isin(outcomes, [OK, EXTRA_CHOICE]))
    if not len(lost):
        return run, 0
    rows = run.rows.copy()
    prompts = np.concatenate([rows["prompt"], other.rows["prompt"]])
    sizes = np.concatenate([rows["size"], other.rows["size"]])
    known = (prompts != 0) & ~np.isnan(sizes)
    prompts, firsts = np.unique(prompts[known], return_index=True)
    found = lost[np.isin(rows["prompt"][lost], prompts)]
    rows["size"][found] = sizes[known][firsts][np.searchsorted(prompts, rows["prompt"][found])]

    lost = np.setdiff1d(lost, found)
    sized = np.flatnonzero(~np.isnan(rows["size"]))
    if not len(sized):
        return replace(run, rows=rows), 0
    sized = sized[np.argsort(rows["started_s"][sized])]
    times_s = rows["started_s"][sized]
    nearest = np.searchsorted((times_s[1:] + times_s[:-1]) / 2, rows["started_s"][lost])
    rows["size"][lost] = rows["size"][sized[nearest]]
    return replace(run, rows=rows), len(lost)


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
    loads = [sorted({batch.load for batch in run.batches}) for run in runs]
    if not all(loads):
        check("requests open at once", before.concurrency, after.concurrency, _CONCURRENCY, ".1f")
    elif loads[0] != loads[1]:
        found.append(f"{' and '.join(loads[1])} against {' and '.join(loads[0])}")
    if runs[0].source == runs[1].source:
        sets = [np.setdiff1d(run.rows["prompt"], [0]) for run in runs]
        shared, most = len(np.intersect1d(sets[0], sets[1])), max(map(len, sets))
        if all(map(len, sets)) and shared < _SHARED_PROMPTS * most:
            found.append(f"{shared:,} of {most:,} prompts in common")
    return found
