"""A part of two runs whose figures are shown, such as one tier of one model."""

from functools import cached_property

import numpy as np

from everytoken.gate.changes import Change, Rate, untested
from everytoken.gate.noise import FEWEST, Blocks
from everytoken.gate.sides import LATENCIES, Latency, Rows, Sides, numbers
from everytoken.gate.workload import is_speed_bound
from everytoken.report.figures import figures_of
from everytoken.store.run import Run
from everytoken.store.stats import Floats, Ints, time_shares

_LONGEST_PAUSE = 20  # in typical gaps between arrivals; a longer one lies between two benchmarks
_SAME_LENGTH = 1.1  # the ratio of mean answers' lengths


def _time_taken(run: Run, rows: Rows) -> Floats:
    """Each request's part of the time that throughput divides by."""
    starts_s, durations_s = rows["started_at"], rows["duration_s"]
    if np.isnan(starts_s).any():
        return durations_s.astype(float)
    taken_s = time_shares(starts_s, durations_s)
    if run.rows["is_paced"].any():  # a benchmark counts its idle time too
        idle_s = starts_s[1:] - np.maximum.accumulate(starts_s + durations_s)[:-1]
        taken_s[1:] += np.clip(idle_s, 0, _LONGEST_PAUSE * np.median(np.diff(starts_s)))
    return taken_s


def _kinds(rows: Rows) -> Ints:
    """A number for each tier of each model."""
    kinds: Ints = np.unique(rows["model"] ^ rows["tier"], return_inverse=True)[1]
    return kinds


def _tokens(rows: Rows) -> Floats:
    return np.where(rows["ok"], rows["output_tokens"], 0.0)


class Part(Sides):
    def __init__(self, baseline: Run, candidate: Run) -> None:
        super().__init__(numbers(baseline.rows), numbers(candidate.rows))
        self.runs = baseline, candidate
        self.before, self.after = figures_of(baseline), figures_of(candidate)

    def within(self, *ranges: tuple[float, float]) -> "Part":
        return Part(self.runs[0].within(*ranges), self.runs[1].within(*ranges))

    def percentiles(self, name: Latency, percent: int) -> tuple[float | None, float | None]:
        """As the report has them: over every choice, and for a benchmark's sums too."""
        if name not in ("ttft", "tpot") or any(
            (rows["ok"] != rows["is_timed"]).any() for rows in self.rows
        ):
            return super().percentiles(name, percent)
        spreads = (getattr(side, f"{name}_s") for side in (self.before, self.after))
        old, new = (getattr(spread, f"p{percent}") for spread in spreads)
        return old, new

    def _rate(
        self, sides: tuple[Rows, Rows], amounts: tuple[Floats, Floats], costs: tuple[Floats, Floats]
    ) -> Rate | None:
        if min(map(len, sides)) < FEWEST or not all(one.any() for one in (*amounts, *costs)):
            return None
        is_same_mix = self.is_paired and len(self.pairs[0]) == len(self.rows[0])
        return Rate(
            Blocks(sides[0]["unit"], sides[1]["unit"]),
            amounts=amounts,
            costs=costs,
            kinds=(_kinds(sides[0]), _kinds(sides[1])) if is_same_mix else None,
        )

    @cached_property
    def is_speed_bound(self) -> bool:
        """Whether the service's speed set the throughput, and not the rate of arrivals."""
        return is_speed_bound(self.runs, (self.before, self.after))

    @cached_property
    def throughput(self) -> Rate | None:
        before, after = self.rows
        if not self.detailed or min(len(before), len(after)) < FEWEST:
            return None
        costs = _time_taken(self.runs[0], before), _time_taken(self.runs[1], after)
        return self._rate(self.rows, (_tokens(before), _tokens(after)), costs)

    def throughput_change(self) -> Change:
        before, after = self.before.tokens_per_s, self.after.tokens_per_s
        if self.throughput is None or not before or not after:
            return untested(before, after)
        return self.throughput.change(before, after)

    @property
    def has_like_lengths(self) -> bool:
        """If not, tokens a second say more of the answers' lengths than of the speed."""
        old, new = (s.output_tokens / max(s.completed, 1) for s in (self.before, self.after))
        return max(old, new) <= _SAME_LENGTH * min(old, new)

    def _pace_change(self) -> Change | None:
        """In the tokens that a completed request gets for each second that it is open."""
        sides = self.completed_rows
        if not self.detailed:
            open_s = [(s.duration_s.mean or 0) * s.completed for s in (self.before, self.after)]
            tokens = self.before.output_tokens, self.after.output_tokens
            return untested(*(n / s if s else None for n, s in zip(tokens, open_s, strict=True)))
        amounts, costs = [_tokens(rows) for rows in sides], [rows["duration_s"] for rows in sides]
        if not self.has_like_lengths:  # so time each as if it had the baseline's mean length
            if not all(len(rows) and np.mean(rows["tpot_s"] >= 0) > 0.5 for rows in sides):
                return None
            length = self.before.output_tokens / self.before.completed
            sides = self.timed("tpot")
            amounts = [np.full(len(rows), length) for rows in sides]
            costs = [rows["ttft_s"] + (length - 1) * rows["tpot_s"] for rows in sides]
        old, new = (
            float(amount.sum() / cost.sum()) if cost.sum() else None
            for amount, cost in zip(amounts, costs, strict=True)
        )
        rate = self._rate(sides, (amounts[0], amounts[1]), (costs[0], costs[1]))
        return rate.change(old, new) if rate and old and new else untested(old, new)

    def speed_change(self) -> Change | None:
        """The one figure that says faster or slower."""
        is_whole = self.is_speed_bound and self.after.completion == self.before.completion
        is_fair = is_whole and (self.has_like_lengths or not self.detailed)
        return self.throughput_change() if is_fair else self._pace_change()

    def changes(self) -> dict[str, Change]:
        changes = {"tokens_per_s": self.throughput_change()}
        for name in LATENCIES:
            for percent in (50, 99):
                changes[f"{name}_p{percent}_s"] = self.latency_change(name, percent)
        return changes
