"""Reduces traces to a row for each request and its slow gaps, so that a million stay small."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import nan
from typing import Any, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.explain.curve import Bools, Floats, Ints, ratio, sum_by
from everytoken.explain.history import owners_of, tokens_read
from everytoken.explain.replicas import replica_names
from everytoken.meter.record import Outcome, Record
from everytoken.store.columns import CHOICES, Derive, frame_of
from everytoken.store.ranks import Rank, ranks_in
from everytoken.store.steps import decode_frame
from everytoken.wire.request import ENDPOINTS

OUTCOMES: tuple[Outcome | None, ...] = (*get_args(Outcome), None)
# A stream with fewer gaps may have spent them all behind prefills, so it has no pace of its own.
PACE_GAPS = 12
SLOW_PACES, SLOW_EXTRA_S = 2.0, 0.05  # a slow gap is so many paces long, and so much over one
TRAILING_PACES = 1.3  # or so many, right after one: a prefill's last step is often short

_SLOW_EXTRA_US = round(SLOW_EXTRA_S * 1e6)
_BURST_US = 1000  # chunks that come closer together were sent at once
_SATURATED_PACES = 4.0
_BATCH_CHUNKS = 1 << 17
_NEIGHBOURS = np.array([-3, -2, -1, 1, 2, 3])[:, None]
_REFUSED = ("client_error", "rejected")
_UNSENT = ("engine_unreachable", "connect_timeout", "upload_timeout")

# The table's columns that tell where a request's time went.
_TIMES = ("started_at", "duration_s", "held_back_s", "queue_s", "prompt_tokens", "cached_tokens")
KEYS = (
    *_TIMES,
    "upload_s",
    "tenant",
    "outcome",
    "instance",
    "labels",
    "output_tokens",
    "engine_s",
    "steps_tag",
)
_DERIVED: dict[str, pl.DataType] = {
    "first_s": pl.Float64(),  # from the arrival
    "last_s": pl.Float64(),
    "chunks": pl.Int32(),
    "is_served": pl.Boolean(),  # it may have reached the engine's scheduler
    "is_witness": pl.Boolean(),  # its chunks came when the engine made them
    "places": pl.Int32(),  # in the batch: one for each choice
}
# A steady gap is like those around it: unless a prefill explains it, it is just a slower pace.
GAP = np.dtype([("end_s", "f4"), ("length_s", "f4"), ("is_steady", "?")])


@dataclass(frozen=True)
class Evidence:
    table: pl.DataFrame
    rows: NDArray[np.void]  # its numbers. NaN is unknown, and a name is its place in a list
    tenants: list[str | None]
    replicas: list[str | None]  # the name of each engine, unless it is alone and has no label
    ranks: Sequence[Rank]
    paces_s: Floats  # a request's usual gap, or NaN if it has no gap
    gaps: NDArray[np.void]
    gap_offsets: Ints  # request i has the gaps from gap_offsets[i] to gap_offsets[i + 1]
    warnings: list[str]
    untraced_periods: Sequence[tuple[float, float]] = ()  # in which some arrived that are not here

    @cached_property
    def _ids(self) -> pl.Series:
        return self.table["id"]

    @cached_property
    def reading(self) -> NDArray[np.int32]:
        """For each row, by the steps: its sequences, and the tokens read and left unread."""
        reading = np.zeros((len(self.rows), 3), np.int32)
        for rank in self.ranks:
            owners, (read, unread) = owners_of(rank.stays["tag"], self.rows), tokens_read(rank)
            figures = np.column_stack([np.ones(len(read)), read, unread]).astype(np.int32)
            np.add.at(reading, owners[owners >= 0], figures[owners >= 0])
        return reading

    def with_steps(self, ranks: Sequence[Rank]) -> "Evidence":
        """It takes over this one's rows."""
        for rank in ranks:
            _add_prompts(self.rows, rank)
        return replace(self, ranks=ranks)

    def id_of(self, row: int) -> str:
        return str(self._ids.item(int(row)))


def stall_from(pace_s: Floats) -> Floats:
    """The shortest gap that is a stall, for a stream of this pace. The inspector asks here too."""
    return np.maximum(SLOW_PACES * pace_s, pace_s + SLOW_EXTRA_S)


def _times_us(trace: Record) -> list[int]:
    """Of several choices: the one that ended last, from the latest of their first tokens."""
    if len(trace.choices) == 1 and (times := trace.choices[0].chunk_at_us):
        return times
    if timed := [choice.chunk_at_us for choice in trace.choices if choice.chunk_at_us]:
        first = max(times[0] for times in timed)
        return [first, *(at for at in max(timed, key=lambda times: times[-1]) if at > first)]
    if trace.ttft_s is not None:
        return [round(trace.ttft_s * 1e6)]
    is_pooling = trace.endpoint not in ENDPOINTS and trace.outcome == "ok"
    return [round(trace.duration_s * 1e6)] if is_pooling else []  # an embedding is all prefill


class Collector:
    """Keeps the pace and the slow gaps of each request that `derive` is shown."""

    def __init__(self) -> None:
        self.derive = Derive(_DERIVED, self._of)
        self._engines: dict[str | None, int] = {}
        self._best_paces_us: dict[int, float] = {}
        self._waiting: list[int] = []  # the chunks and the engine of each that is not yet reduced
        self._times = array("Q")
        self._paces: list[Floats] = []
        self._gaps = bytearray()
        self._gap_counts: list[Ints] = []

    def _of(self, trace: Record) -> tuple[Any, ...]:
        times, first_s, last_s = _times_us(trace), None, None
        if count := len(times):
            if times[0] < 0:
                raise ValueError("a time or a count is negative")
            self._times.fromlist(times)
            first_s, last_s = times[0] / 1e6, times[-1] / 1e6
            if not first_s <= last_s <= trace.duration_s:
                last_s = min(trace.duration_s, max(first_s, last_s))
                first_s = min(trace.duration_s, first_s)
        self._waiting += count, self._engines.setdefault(trace.instance, len(self._engines))
        if len(self._times) > _BATCH_CHUNKS:
            self._reduce()
        is_served = trace.outcome not in _REFUSED and trace.error not in _UNSENT
        is_witness = count > 1 and not (trace.misses or trace.held_back_s)
        for choice in trace.choices:
            is_witness &= choice.gaps_observed
        return first_s, last_s, count, is_served, is_witness, len(trace.choices) or 1

    def _reduce(self) -> None:
        """Keep the pace and the slow gaps of the waiting requests, and drop their chunks."""
        chunks, engines = np.array(self._waiting, np.int64).reshape(-1, 2).T
        self._times.append(0)  # it is no request's, and spares every look-up a test for emptiness
        times_us = np.frombuffer(self._times, np.int64)
        self._times, self._waiting = array("Q"), []
        edges = np.append(0, np.cumsum(chunks))
        firsts, ends = edges[:-1], edges[1:]
        gaps_us = np.empty_like(times_us)
        np.subtract(times_us[1:], times_us[:-1], out=gaps_us[1:])
        gaps_us.clip(0, (1 << 36) - 1, out=gaps_us)
        gaps_us[edges] = 0

        apart = chunks - np.diff(np.flatnonzero(gaps_us < _BURST_US).searchsorted(edges))
        ranked = gaps_us.astype(np.float32)  # which sorts twice as fast, and is exact to 16 s
        for first, end in pairwise(edges.tolist()):
            ranked[first:end].sort()
        quartiles_us = ranked[np.maximum(0, ends - apart + (apart - 1) // 4)].astype(np.float64)
        paces_us = self._unsaturated(quartiles_us, engines, apart >= PACE_GAPS)

        limits_us = np.floor(stall_from(paces_us / 1e6) * 1e6)
        limits_us[chunks <= PACE_GAPS] = _SLOW_EXTRA_US
        long = np.flatnonzero(gaps_us >= _SLOW_EXTRA_US)
        owners = np.arange(len(chunks)).repeat(np.diff(long.searchsorted(edges)))
        is_slow = gaps_us[long] >= limits_us[owners]
        after = np.flatnonzero(is_slow[:-1] & (np.diff(long) == 1)) + 1
        is_slow[after] |= gaps_us[long[after]] >= paces_us[owners[after]] + _SLOW_EXTRA_US
        slow, owners = long[is_slow], owners[is_slow]
        counts, slow_us = np.bincount(owners, minlength=len(chunks)), gaps_us[slow]
        usual = apart - counts
        all_us = np.add.reduceat(gaps_us, firsts)  # a first gap is 0, so a row with none sums to 0
        usual_us = ratio(all_us - sum_by(owners, slow_us.astype(float), len(chunks)), usual * 1.0)
        paces_us = np.where((usual >= PACE_GAPS // 2) & (chunks > PACE_GAPS), usual_us, paces_us)
        self._paces.append(np.where(chunks > 1, np.maximum(paces_us, _BURST_US) / 1e6, nan))
        self._gap_counts.append(counts)

        around = (slow + _NEIGHBOURS).clip(0, edges[-1] - 1)
        is_beside = (firsts[owners] <= around) & (around < ends[owners]) & (around != slow)
        gaps = np.empty(len(slow), GAP)
        gaps["end_s"], gaps["length_s"] = times_us[slow] / 1e6, slow_us / 1e6
        gaps["is_steady"] = (is_beside & (2 * gaps_us[around] >= slow_us)).sum(axis=0) >= 3
        self._gaps += gaps.tobytes()

    def _unsaturated(self, paces_us: Floats, engines: Ints, has_pace: Bools) -> Floats:
        """A stream far slower than its engine can go may have had a prefill in every step."""
        for engine in set(engines[has_pace].tolist()):
            ours = has_pace & (engines == engine)
            best_us = float(np.sort(paces_us[ours])[(ours.sum() - 1) // 10])
            best_us = min(best_us, self._best_paces_us.get(engine, best_us))
            self._best_paces_us[engine] = best_us
            is_saturated = paces_us > max(_SATURATED_PACES * best_us, best_us + 2 * _SLOW_EXTRA_US)
            paces_us[ours & is_saturated] = best_us
        return paces_us

    def finish(self, table: pl.DataFrame, warnings: list[str]) -> Evidence:
        """`table` has `KEYS`, and the rows that `derive` was shown."""
        self._reduce()
        tenants = table["tenant"].unique(maintain_order=True).to_list()
        # Traces that name no instance are one engine's if they lie in one folder.
        engine = pl.coalesce("instance", pl.col("^folder$").cast(pl.String), pl.lit(""))
        numbers = table.lazy().select(
            pl.col(*_TIMES, "engine_s").cast(pl.Float64),
            "output_tokens",
            *_DERIVED,
            # It can reach the engine only after this, and did so before its first token.
            upload_s=pl.min_horizontal(pl.col("upload_s").fill_null(0), "first_s", "duration_s"),
            tag=pl.col("steps_tag").fill_null(0),
            tenant=_places(pl.col("tenant"), tenants),
            outcome=_places(pl.col("outcome"), OUTCOMES),
            engine=engine.rank("dense").cast(pl.Int32) - 1,
        )
        rows = _rows_of(numbers, len(table))
        return Evidence(
            table=table,
            rows=rows,
            replicas=replica_names(table, engine=rows["engine"], started_at=rows["started_at"]),
            ranks=(),
            tenants=tenants,
            paces_s=np.concatenate(self._paces),
            gaps=np.frombuffer(self._gaps, GAP),
            gap_offsets=np.append(0, np.cumsum(np.concatenate(self._gap_counts))),
            warnings=warnings,
        )


def _rows_of(numbers: pl.LazyFrame, count: int) -> NDArray[np.void]:
    """A column at a time, since all at once takes thrice the room."""
    kinds = numbers.clear().collect().to_numpy(structured=True).dtype
    rows = np.empty(count, kinds)
    for name in kinds.names or ():
        rows[name] = numbers.select(name).collect().to_series().to_numpy()
    return rows


def _places(column: pl.Expr, names: Iterable[str | None]) -> pl.Expr:
    known = pl.Series(list(names), dtype=pl.String)
    return column.replace_strict(known, range(len(known)), return_dtype=pl.Int32)


def _add_prompts(rows: NDArray[np.void], rank: Rank) -> None:
    """What a trace lacks of its prompt, from the first of its sequences."""
    stays = rank.stays[np.argsort(-rank.stays["number"])]
    owners = owners_of(stays["tag"], rows)
    for name in ("prompt_tokens", "cached_tokens"):
        found = (owners >= 0) & (stays[name] >= 0) & np.isnan(rows[name][owners.clip(0)])
        rows[name][owners[found]] = stays[name][found]


def evidence_of(
    records: Iterable[Record], steps: Iterable[bytes] = (), *, keys: Iterable[str] = ()
) -> Evidence:
    collector = Collector()
    table = frame_of(records, keys=(*KEYS, *keys), derive=[CHOICES, collector.derive])
    warnings: list[str] = []
    ranks = ranks_in(map(decode_frame, steps), warnings=warnings)
    return collector.finish(table, warnings).with_steps(ranks)
