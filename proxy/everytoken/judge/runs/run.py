"""A run: its requests as the rows of one array, so that a million of them stay small."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from everytoken.judge.stats import Spread, Tally
from everytoken.meter import formulas
from everytoken.meter.record import Outcome

# A bench result says only that a request failed, not how.
OUTCOMES: tuple[str, ...] = (*get_args(Outcome), "failed")
OK, FAILED = OUTCOMES.index("ok"), OUTCOMES.index("failed")
# Marks a row that is no request: it holds the TPOT of a request's second or later choice.
EXTRA_CHOICE = len(OUTCOMES)
SLO_CODES = {None: -1, False: 0, True: 1}
# How the ids of `everytoken accuracy`'s requests begin. In a trace, they are no part of the load.
ACCURACY_ID_PREFIX = "everytoken-accuracy-"

_COLUMNS = {
    "size": "d",  # the prompt length that decides the tier; NaN, here and below, if unknown
    "prompt_tokens": "d",
    "started_s": "d",
    "duration_s": "d",
    "ttft_s": "d",
    "first_answer_s": "d",
    "tpot_s": "d",
    "output_tokens": "q",
    "prompt": "q",  # the same for the same prompt within this process; 0 if unknown
    "outcome": "b",
    "slo": "b",
}
ROW = np.dtype([(name, f"={code}") for name, code in _COLUMNS.items()])
pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack
Rows = NDArray[np.void]
Tiers = Mapping[str, tuple[float, float]]  # by name: prompt tokens from, and up to but without


def _tier_ranges() -> dict[str, tuple[float, float]]:
    starts = [int(name.split("-")[0].rstrip("K+")) * 1024 for name in formulas.TIERS]
    return dict(zip(formulas.TIERS, zip(starts, [*starts[1:], math.inf], strict=True), strict=True))


TIER_RANGES = _tier_ranges()


def tier_holding(size: float, tiers: Tiers) -> str | None:
    for name, (low, high) in tiers.items():
        if low <= size < high:
            return name
    return None


def tier_name(size: float, tiers: Tiers = TIER_RANGES) -> str:
    """Of `tiers` if one holds this prompt length, and else of the standard ones."""
    if (name := tier_holding(size, tiers)) is not None:
        return name
    return formulas.tier_of(None if math.isnan(size) else size)


class Slo(NamedTuple):
    """The limits that a request must meet to count as goodput."""

    ttft_s: float | None = None
    tpot_s: float | None = None


class Output(NamedTuple):
    """A prompt's first complete answer: each choice's token ids, or a bench result's text."""

    started_s: float
    size: float
    request: str
    choices: tuple[Sequence[int] | str, ...]
    steady: bool = True  # false if the same run answered the prompt in another way too


@dataclass(frozen=True)
class Batch:
    """What one `vllm bench serve` result says of itself."""

    file: Path
    size: float
    detailed: bool
    requests: int
    completed: int
    prompt_tokens: int
    output_tokens: int
    busy_s: float
    latencies: dict[str, Spread]
    load: str  # the concurrency and the rate that were asked for


@dataclass(frozen=True)
class Run:
    path: Path
    source: Literal["traces", "bench"]
    rows: Rows
    batches: list[Batch] = field(default_factory=list)
    gaps: dict[str, Tally] = field(default_factory=dict)  # inter-token latencies, by tier
    outputs: dict[int, Output] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    slo: Slo = field(default_factory=Slo)
    skipped: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def detailed(self) -> bool:
        """Whether every request has a row."""
        return all(batch.detailed for batch in self.batches)

    @property
    def requests(self) -> Rows:
        extra = self.rows["outcome"] == EXTRA_CHOICE
        return self.rows[~extra] if extra.any() else self.rows

    def pooled_gaps(self) -> Tally:
        pooled = Tally()
        for tally in self.gaps.values():
            pooled.add(tally.values, tally.counts)
        return pooled

    def within(self, *ranges: tuple[float, float]) -> "Run":
        """The requests whose tier is in one of the ranges; with no range, those without a tier."""

        def holds(sizes: NDArray[np.float64]) -> NDArray[np.bool_]:
            inside = [(low <= sizes) & (sizes < high) for low, high in ranges]
            held: NDArray[np.bool_] = np.logical_or.reduce(inside or [np.isnan(sizes)])
            return held

        starts = {name: low for name, (low, _) in TIER_RANGES.items()}
        return replace(
            self,
            rows=self.rows[holds(self.rows["size"])],
            batches=[batch for batch in self.batches if holds(np.array(batch.size))],
            gaps={t: g for t, g in self.gaps.items() if holds(np.array(starts.get(t, np.nan)))},
        )
