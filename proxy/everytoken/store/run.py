"""A run: its requests as the rows of one array, so that a million of them stay small."""

import math
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from everytoken.meter import formulas
from everytoken.meter.record import Outcome
from everytoken.store.answers import Answer
from everytoken.store.stats import Spread, Tally

# A bench result says only that a request failed, not how.
OUTCOMES: tuple[str, ...] = (*get_args(Outcome), "failed")
OK, FAILED = OUTCOMES.index("ok"), OUTCOMES.index("failed")
# Marks a row that is no request: it holds the TPOT of a request's second or later choice.
EXTRA_CHOICE = len(OUTCOMES)
SLO_CODES = {None: -1, False: 0, True: 1}
# How the ids of `everytoken accuracy`'s requests begin. In a trace, they are no part of the load.
ACCURACY_ID_PREFIX = "everytoken-accuracy-"

# A name is kept as its hash, which is the same within this process, and 0 if there is none.
_COLUMNS = {
    "size": "d",  # the prompt length that decides the tier; NaN, here and below, if unknown
    "prompt_tokens": "d",
    "started_s": "d",
    "duration_s": "d",
    "ttft_s": "d",
    "first_answer_s": "d",
    "tpot_s": "d",
    "output_tokens": "q",
    "group": "q",  # the model, or what `report --by` names
    "outcome": "b",
    "slo": "b",
}
# Only runs that are compared have these.
_COMPARED_COLUMNS = {
    "request": "q",  # its place in `Run.ids`
    "prompt": "q",  # the same for requests that should get the same answer
    "pair": "q",  # the same for requests that stand for each other in the two runs
    "fingerprint": "q",
    "replay_of": "q",
    "answer": "q",
    "finish": "q",
    "streamed": "?",
    "degenerate": "b",  # 1 or 0; here and below, -1 if unknown
    "called_tool": "b",
    "reasoned": "b",
    "blank": "b",  # none of its tokens reached the client as text or as a tool call
}
ROW = np.dtype([(name, f"={code}") for name, code in _COLUMNS.items()])
COMPARED_ROW = np.dtype(
    [(name, f"={code}") for name, code in (_COLUMNS | _COMPARED_COLUMNS).items()]
)
pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack
_pack_compared = struct.Struct("=" + "".join(_COMPARED_COLUMNS.values())).pack
Rows = NDArray[np.void]
Tiers = Mapping[str, tuple[float, float]]  # by name: prompt tokens at least, and less than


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


class Compared(NamedTuple):
    """The second half of a compared run's row."""

    request: int
    prompt: int
    pair: int
    fingerprint: int = 0
    replay_of: int = 0
    answer: int = 0
    finish: int = 0
    streamed: bool = True
    degenerate: int = -1
    called_tool: int = -1
    reasoned: int = -1
    blank: int = -1

    def pack(self) -> bytes:
        return _pack_compared(*self)


class Usage(msgspec.Struct, kw_only=True):
    """What the engine worked on, in every request however it ended, and on every route."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # among the prompt tokens
    output_tokens: int = 0
    uncounted: int = 0  # requests that the engine took on, and whose counts are not whole


@dataclass(frozen=True)
class Replay:
    """What a replay's traces say of it."""

    load: str  # "recorded", "speed=2" or "concurrency=8"
    is_greedy: bool
    is_of_shapes: bool
    scale: str  # of its lengths to the recorded ones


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
    model: int
    load: str  # the concurrency and the rate that were asked for
    is_paced: bool  # whether requests came at a set rate


@dataclass(frozen=True)
class Run:
    name: str  # the files or folders, as they were given
    source: Literal["traces", "bench"]
    rows: Rows
    batches: list[Batch] = field(default_factory=list)
    gaps: dict[str, Tally] = field(default_factory=dict)  # inter-token latencies, by tier
    files: list[Path] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)  # of groups and finishes, by their hashes
    ids: list[str] = field(default_factory=list)
    answers: dict[int, Answer] = field(default_factory=dict)
    causes: Counter[str] = field(default_factory=Counter)  # why requests failed
    usage: dict[int, Usage] = field(default_factory=dict)  # by group, for `report --by`
    dates: tuple[str, str] | None = None  # of the first request and the last
    selection: str | None = None  # which requests were chosen, if not all
    is_capture: bool = False
    replay: Replay | None = None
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

    @property
    def completed(self) -> Rows:
        rows: Rows = self.rows[self.rows["outcome"] == OK]
        return rows

    def pooled_gaps(self) -> Tally:
        pooled = Tally()
        for tally in self.gaps.values():
            pooled.add(tally.values, tally.counts)
        return pooled

    def of_models(self, *models: int) -> "Run":
        batches = [batch for batch in self.batches if batch.model in models]
        rows = self.rows[np.isin(self.rows["group"], models)]
        return replace(self, rows=rows, batches=batches, gaps={})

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
