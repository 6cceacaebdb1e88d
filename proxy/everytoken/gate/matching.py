"""Lines two runs up: which requests stand for each other, and where each failure belongs."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from everytoken.errors import UserError
from everytoken.gate.noise import pair_rows
from everytoken.report.figures import outcomes_of
from everytoken.store.run import EXTRA_CHOICE, OK, Rows, Run
from everytoken.store.stats import Ints

_SAME_PROMPTS = 0.95  # of the candidate's, that the baseline has too


@dataclass(frozen=True)
class Runs:
    """Both in order of arrival, with `prompt` and `pair` meaning the same in each."""

    baseline: Run
    candidate: Run
    paired_by: str | None  # replay_of, fingerprint, prompt_hash or position
    warnings: list[str]

    @property
    def both(self) -> tuple[Run, Run]:
        return self.baseline, self.candidate

    @property
    def has_answers(self) -> bool:
        """False if a run's prompts were made up, so that its answers say nothing."""
        return not any(run.replay and run.replay.is_of_shapes for run in self.both)

    def coverage(self) -> tuple[int, int] | None:
        """How many of the baseline's prompts the candidate has, and of how many.

        None if the candidate had other prompts, as live traffic does, or replayed a chosen part.
        """
        before, after = (np.setdiff1d(run.rows["prompt"], [0]) for run in self.both)
        shared = len(np.intersect1d(before, after, assume_unique=True))
        return (shared, len(before)) if shared and shared >= _SAME_PROMPTS * len(after) else None


def _in_order(run: Run) -> Run:
    return replace(run, rows=run.rows[np.argsort(run.rows["started_s"], kind="stable")])


def _is_renamed(baseline: Run, candidate: Run) -> bool:
    """Whether one model is served under two names, or was replaced."""
    return max(len(baseline.models), len(candidate.models)) <= 1 and (
        baseline.models != candidate.models
    )


def _use_fingerprints(baseline: Run, candidate: Run) -> bool:
    sides = baseline.rows, candidate.rows
    if not all(rows["fingerprint"].any() for rows in sides):
        return False
    # A fingerprint holds the model's name, so under another name none would be found again.
    is_shared = np.isin(sides[1]["fingerprint"], np.setdiff1d(sides[0]["fingerprint"], [0])).any()
    if not is_shared and candidate.models and _is_renamed(baseline, candidate):
        return False
    for rows in sides:
        known = rows["fingerprint"] != 0
        rows["prompt"][known] = rows["pair"][known] = rows["fingerprint"][known]
    return True


def _replayed(baseline: Run, candidate: Run) -> tuple[Rows, Rows]:
    """The requests of which one replays the other, or both replay a third, side by side."""
    sides = baseline.requests, candidate.requests
    ids = [
        np.array(list(map(hash, run.ids)), np.int64)[rows["request"]]
        for run, rows in zip((baseline, candidate), sides, strict=True)
    ]
    replays = [rows["replay_of"] for rows in sides]
    ways = (ids[0], replays[1]), (replays[0], replays[1]), (replays[0], ids[1])
    left, right = max((pair_rows(*way) for way in ways), key=lambda places: len(places[0]))
    return sides[0][left], sides[1][right]


def _keep(run: Run, own: Rows, originals: Rows) -> Run:
    """The run's rows of these requests, each in the model, tier and prompt of its original."""
    places = np.full(len(run.ids), -1)
    places[own["request"]] = np.arange(len(own))
    rows = run.rows[places[run.rows["request"]] >= 0]
    originals = originals[places[rows["request"]]]
    rows["pair"] = originals["request"] + 1
    rows["prompt"] = np.where(originals["prompt"] != 0, originals["prompt"], -rows["pair"])
    rows["group"] = originals["group"]
    rows["size"] = np.where(np.isnan(originals["size"]), rows["size"], originals["size"])
    # Gaps were tallied over the whole run.
    return replace(run, rows=rows, gaps=run.gaps if len(rows) == len(run.rows) else {})


def _pair_replay(baseline: Run, candidate: Run, warnings: list[str]) -> tuple[Run, Run] | None:
    before, after = _replayed(baseline, candidate)
    if not len(before):
        warnings.append("no request of one run replays one of the other, so they pair by prompt")
        return None
    if left_out := len(baseline.requests) - len(before):
        warnings.append(
            f"{left_out:,} of the baseline's {len(baseline.requests):,} requests were not "
            "replayed, and are left out"
        )
    if left_out := len(candidate.requests) - len(after):
        warnings.append(
            f"{left_out:,} of the candidate's {len(candidate.requests):,} requests stand for none "
            "of the baseline's, and are left out"
        )
    return _keep(baseline, own=before, originals=before), _keep(
        candidate, own=after, originals=before
    )


def _of_same_prompt(lost: Ints, rows: Rows, known: Rows) -> tuple[Ints, Rows]:
    """Those of the `lost` rows whose prompt is `known`, each with such a row."""
    known = known[known["prompt"] != 0]
    prompts, firsts = np.unique(known["prompt"], return_index=True)
    found = lost[np.isin(rows["prompt"][lost], prompts)]
    return found, known[firsts[np.searchsorted(prompts, rows["prompt"][found])]]


def _failed(rows: Rows) -> NDArray[np.bool_]:
    return ~np.isin(rows["outcome"], [OK, EXTRA_CHOICE])


def _place_failures(rows: Rows, other: Rows) -> int:
    """Give a tier and a model to failures that lack them, so that they count against those.

    An engine that refuses a request reports no prompt length. The same prompt's length in either
    run stands in, or else that of the request nearest in time. Returns how many took the latter,
    which is a guess.
    """
    if not (failed := _failed(rows)).any():
        return 0
    every = np.concatenate([rows, other])
    completed = every[every["outcome"] == OK]
    models = np.unique(completed["group"])
    lost = np.flatnonzero(failed & ~np.isin(rows["group"], models))
    found, same = _of_same_prompt(lost, rows, completed)
    rows["group"][found] = same["group"]

    lost = np.flatnonzero(failed & np.isnan(rows["size"]))
    found, same = _of_same_prompt(lost, rows, every[~np.isnan(every["size"])])
    rows["size"][found] = same["size"]
    lost, sized = np.setdiff1d(lost, found), np.flatnonzero(~np.isnan(rows["size"]))
    if not len(sized):
        return 0
    times_s = rows["started_s"][sized]
    nearest = np.searchsorted((times_s[1:] + times_s[:-1]) / 2, rows["started_s"][lost])
    rows["size"][lost] = rows["size"][sized[nearest]]
    return len(lost)


def _under_baselines_name(baseline: Run, candidate: Run) -> Run:
    model = hash(baseline.models[0] if baseline.models else "")
    own = hash(candidate.models[0] if candidate.models else "")
    candidate.rows["group"][candidate.rows["group"] == own] = model
    return replace(candidate, batches=[replace(one, model=model) for one in candidate.batches])


def match(baseline: Run, candidate: Run) -> Runs:
    warnings = list(dict.fromkeys([*baseline.warnings, *candidate.warnings]))
    baseline, candidate = _in_order(baseline), _in_order(candidate)  # copies, which change below
    scales = [run.replay.scale if run.replay else "1" for run in (baseline, candidate)]
    if scales[0] != scales[1]:
        raise UserError(
            f"the baseline's lengths are at scale {scales[0]} and the candidate's at {scales[1]}: "
            "replay at both engines with the same --scale, and compare those"
        )
    paired_by = None
    if baseline.source == candidate.source:
        paired_by = "prompt_hash" if baseline.source == "traces" else "position"
        if _use_fingerprints(baseline, candidate):
            paired_by = "fingerprint"
        is_replay = baseline.replay or candidate.replay
        if is_replay and (paired := _pair_replay(baseline, candidate, warnings)):
            (baseline, candidate), paired_by = paired, "replay_of"
    if not outcomes_of(baseline)["ok"]:
        raise UserError(f"{baseline.name}: no request completed, so it cannot be a baseline")
    if _is_renamed(baseline, candidate):
        candidate = _under_baselines_name(baseline, candidate)
    others = candidate.rows.copy(), baseline.rows.copy()  # so that no guess rests on another
    for run, other in zip((baseline, candidate), others, strict=True):
        if guessed := _place_failures(run.rows, other):
            warnings.append(
                f"{run.name}: {guessed:,} failed request(s) of unknown length "
                "count in the tier of the request nearest in time"
            )
    return Runs(baseline=baseline, candidate=candidate, paired_by=paired_by, warnings=warnings)
