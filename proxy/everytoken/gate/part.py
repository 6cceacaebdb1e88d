"""The same part of two runs, such as one tier of one model, and how its figures changed."""

from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from everytoken.gate.changes import Change, Latencies, Rate, untested
from everytoken.gate.matching import Rows, numbers
from everytoken.gate.noise import FEWEST, pair_rows
from everytoken.gate.workload import is_speed_bound
from everytoken.report.figures import figures_of
from everytoken.store.run import TIER_RANGES, Run
from everytoken.store.stats import Floats, Ints, time_shares

Latency = Literal["ttft", "tpot", "duration"]  # the last is that of answers that are not streamed
LATENCIES: dict[Latency, str] = {"ttft": "TTFT", "tpot": "TPOT", "duration": "Unstreamed duration"}

_PAIRED = 0.9
_LONGEST_PAUSE = 20  # in typical gaps between arrivals; a longer one lies between two benchmarks


def samples_of(run: Run, name: Latency) -> Rows:
    """The rows that have this latency."""
    rows = run.completed
    if name == "tpot" and rows["more_tpots_s"].count():
        rows = rows.with_columns(pl.concat_list("tpot_s", pl.col("more_tpots_s").fill_null([])))
        rows = rows.explode("tpot_s")
    return numbers(
        rows.filter(~pl.col("stream") if name == "duration" else pl.col(f"{name}_s") >= 0)
    )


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
    tiers = np.searchsorted([low for low, _ in TIER_RANGES.values()], rows["size"], side="right")
    models = np.unique(rows["group"], return_inverse=True)[1]
    kinds: Ints = models * (len(TIER_RANGES) + 1) + tiers
    return kinds


def _rate(sides: tuple[Rows, Rows], costs: tuple[Floats, Floats]) -> Rate | None:
    before, after = (np.where(rows["ok"], rows["output_tokens"], 0.0) for rows in sides)
    if not all(amounts.any() for amounts in (before, after, *costs)):
        return None
    keys = sides[0]["pair"], sides[1]["pair"]
    is_paired = len(pair_rows(*keys)[0]) >= _PAIRED * max(map(len, keys))
    kinds = (_kinds(sides[0]), _kinds(sides[1])) if is_paired else None
    return Rate(keys=keys, amounts=(before, after), costs=costs, kinds=kinds)


class Part:
    def __init__(self, baseline: Run, candidate: Run) -> None:
        self.runs = baseline, candidate
        self.before, self.after = figures_of(baseline), figures_of(candidate)
        self.detailed = baseline.detailed and candidate.detailed
        self._latencies: dict[Latency, Latencies | None] = {}
        self._changes: dict[tuple[Latency, int], Change] = {}

    def within(self, *ranges: tuple[float, float]) -> "Part":
        return Part(self.runs[0].within(*ranges), self.runs[1].within(*ranges))

    def samples(self, name: Latency) -> tuple[Floats, Floats]:
        before, after = (samples_of(run, name)[f"{name}_s"] for run in self.runs)
        return before, after

    def latencies(self, name: Latency) -> Latencies | None:
        """None if there are too few samples to tell noise."""
        if name not in self._latencies:
            before, after = (samples_of(run, name) for run in self.runs)
            self._latencies[name] = None
            if self.detailed and min(len(before), len(after)) >= FEWEST:
                values = before[f"{name}_s"].copy(), after[f"{name}_s"].copy()
                keys = before["pair"], after["pair"]
                self._latencies[name] = Latencies(keys=keys, values=values)
        return self._latencies[name]

    def percentiles(self, name: Latency, percent: int) -> tuple[float | None, float | None]:
        if name == "duration":
            sides = self.samples(name)
            old, new = (float(np.percentile(s, percent)) if len(s) else None for s in sides)
        else:
            spreads = (getattr(side, f"{name}_s") for side in (self.before, self.after))
            old, new = (getattr(spread, f"p{percent}") for spread in spreads)
        return old, new

    def latency_change(self, name: Latency, percent: int) -> Change:
        if (name, percent) not in self._changes:
            latencies = self.latencies(name)
            self._changes[name, percent] = (
                latencies.change(percent)
                if latencies
                else untested(*self.percentiles(name, percent))
            )
        return self._changes[name, percent]

    @cached_property
    def is_speed_bound(self) -> bool:
        """Whether the service's speed set the throughput, and not the rate of arrivals."""
        return is_speed_bound(self.runs, (self.before, self.after))

    @cached_property
    def throughput(self) -> Rate | None:
        sides = numbers(self.runs[0].rows), numbers(self.runs[1].rows)
        if not self.detailed or min(map(len, sides)) < FEWEST:
            return None
        return _rate(
            sides, (_time_taken(self.runs[0], sides[0]), _time_taken(self.runs[1], sides[1]))
        )

    def throughput_change(self) -> Change:
        before, after = self.before.tokens_per_s, self.after.tokens_per_s
        if self.throughput is None or not before or not after:
            return untested(before, after)
        return self.throughput.change(before, after)

    def pace_change(self) -> Change:
        """In the tokens that a completed request gets for each second that it is open."""
        before, after = (numbers(run.completed) for run in self.runs)
        paces = []
        for side in (self.before, self.after):
            open_s = (side.duration_s.mean or 0) * side.completed
            paces.append(side.output_tokens / open_s if open_s else None)
        if not self.detailed or min(len(before), len(after)) < FEWEST:
            return untested(paces[0], paces[1])
        rate = _rate((before, after), (before["duration_s"], after["duration_s"]))
        if rate is None or not paces[0] or not paces[1]:
            return untested(paces[0], paces[1])
        return rate.change(paces[0], paces[1])

    def speed_change(self) -> Change:
        """The one figure that says faster or slower."""
        is_whole = self.is_speed_bound and self.after.completion == self.before.completion
        return self.throughput_change() if is_whole else self.pace_change()

    def changes(self) -> dict[str, Change]:
        changes = {"tokens_per_s": self.throughput_change()}
        for name in LATENCIES:
            for percent in (50, 99):
                changes[f"{name}_p{percent}_s"] = self.latency_change(name, percent)
        return changes
