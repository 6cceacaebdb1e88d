"""Bootstrap intervals on the change between two runs.

Requests with the same prompt are drawn together, so that the spread between prompts, which both
runs share, is not mistaken for noise. Neighbours in time are drawn in blocks, because they share a
batch or a slow spell, and so say less than their number suggests. The seed is fixed: the same runs
give the same interval.
"""

from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np

from everytoken.judge.report import ENOUGH_FOR_P99, Figures
from everytoken.judge.runs.run import OK, Rows, Run
from everytoken.judge.stats import Floats, Ints

_DRAWS = 2000
_FEWEST = 8
# Larger samples are drawn at this size, and the deviations scaled by the root of the ratio.
_LARGEST_DRAW = 2000

Finding = Literal["better", "worse", "noise", "unknown"]


class Change(msgspec.Struct, kw_only=True):
    baseline: float | None
    candidate: float | None
    change: float | None  # candidate / baseline - 1
    interval: tuple[float, float] | None  # 95%
    finding: Finding


def _pairs(baseline: Rows, candidate: Rows) -> tuple[Ints, Ints]:
    """The rows, in baseline order, that are the same occurrence of the same prompt."""
    prompts = np.concatenate([baseline["prompt"], candidate["prompt"]])
    numbers = np.unique(prompts, return_inverse=True)[1]
    keys = []
    for rows, own in ((baseline, numbers[: len(baseline)]), (candidate, numbers[len(baseline) :])):
        order = np.argsort(own, kind="stable")
        occurrence = np.empty(len(rows), np.int64)
        occurrence[order] = np.arange(len(rows)) - np.searchsorted(own[order], own[order])
        keys.append(own * len(prompts) + occurrence)
    _, left, right = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    order = np.argsort(left)
    order = order[baseline["prompt"][left[order]] != 0]
    return left[order], right[order]


class _Draws:
    """The same resamples of two runs' rows, for any statistic."""

    def __init__(self, baseline: Rows, candidate: Rows, seed: int) -> None:
        self.count = min(len(baseline), len(candidate))
        self._rows = [r[np.argsort(r["started_s"], kind="stable")] for r in (baseline, candidate)]
        self._picks: list[Ints] = []
        self._scale = 1.0
        if self.count < _FEWEST:
            return
        share = min(1.0, _LARGEST_DRAW / self.count)
        block = round(self.count ** (1 / 3))
        blocks = self.count / block
        # Few blocks understate the spread. This is close to Student's and Bessel's corrections.
        self._scale = np.sqrt(share) * (blocks + 1) / (blocks - 1)
        random = np.random.default_rng(seed)

        def draw(count: int) -> Ints:
            size = min(round(count * share), 4 * _LARGEST_DRAW)
            starts = random.integers(max(count, 1), size=(_DRAWS, -(-size // block), 1))
            picks: Ints = (starts + np.arange(block)).reshape(_DRAWS, -1)[:, :size] % max(count, 1)
            return picks

        pairs = _pairs(*self._rows)
        together = draw(len(pairs[0]))
        for rows, paired in zip(self._rows, pairs, strict=True):
            alone = np.setdiff1d(np.arange(len(rows)), paired, assume_unique=True)
            self._picks.append(np.hstack([paired[together], alone[draw(len(alone))]]))

    def ratios(self, statistic: Callable[[Rows, Ints], Floats], ratio: float) -> Floats | None:
        """Plausible values of `ratio`, which is the candidate's figure over the baseline's."""
        if not self._picks:
            return None
        logs = []
        with np.errstate(all="ignore"):
            for rows, picks in zip(self._rows, self._picks, strict=True):
                whole = statistic(rows, np.arange(len(rows))[None])
                logs.append(np.log(statistic(rows, picks) / whole))
            ratios: Floats = ratio * np.exp((logs[1] - logs[0]) * self._scale)
        return ratios if np.isfinite(ratios).all() else None


def interval_of(draws: Floats) -> tuple[float, float]:
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(low), float(high)


def _change(
    before: float | None,
    after: float | None,
    draws: _Draws,
    statistic: Callable[[Rows, Ints], Floats],
    *,
    rising: Finding,
    fewest: int = _FEWEST,
) -> tuple[Change, Floats | None]:
    change = Change(baseline=before, candidate=after, change=None, interval=None, finding="unknown")
    if not before or not after:
        return change, None
    change.change = after / before - 1
    ratios = draws.ratios(statistic, after / before)
    if ratios is not None:
        low, high = change.interval = interval_of(ratios - 1)
        if draws.count >= fewest:
            falling: Finding = "worse" if rising == "better" else "better"
            change.finding = rising if low > 1e-9 else falling if high < -1e-9 else "noise"
    return change, ratios


def _throughput(rows: Rows, picks: Ints) -> Floats:
    # Busy time is the sum of durations over the mean concurrency, which cancels in a ratio.
    tokens = np.where(rows["outcome"] == OK, rows["output_tokens"], 0)
    rates: Floats = tokens[picks].sum(axis=1) / rows["duration_s"][picks].sum(axis=1)
    return rates


def throughput_change(
    runs: tuple[Run, Run], figures: tuple[Figures, Figures], seed: int
) -> tuple[Change, Floats | None]:
    """The change, and the resampled ratios behind its interval."""
    before, after = (run.requests if run.detailed else run.rows[:0] for run in runs)
    draws = _Draws(before, after, seed)
    rates = figures[0].tokens_per_s, figures[1].tokens_per_s
    return _change(*rates, draws, _throughput, rising="better")


def latency_changes(
    runs: tuple[Run, Run], figures: tuple[Figures, Figures], name: Literal["ttft", "tpot"]
) -> dict[str, Change]:
    """The changes in a latency's P50 and P99, under keys such as `ttft_p99_s`."""
    column = f"{name}_s"
    before, after = (run.rows[~np.isnan(run.rows[column]) & run.detailed] for run in runs)
    draws = _Draws(before, after, seed=0)
    changes = {}
    for percent, fewest in ((50, _FEWEST), (99, ENOUGH_FOR_P99)):

        def percentile(rows: Rows, picks: Ints, percent: int = percent) -> Floats:
            result: Floats = np.percentile(rows[column][picks], percent, axis=1)
            return result

        old, new = (getattr(getattr(side, column), f"p{percent}") for side in figures)
        change, _ = _change(old, new, draws, percentile, rising="worse", fewest=fewest)
        changes[f"{name}_p{percent}_s"] = change
    return changes
