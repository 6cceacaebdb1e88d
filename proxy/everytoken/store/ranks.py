"""Reads a run's steps into arrays, for each start of each rank. Times become Unix time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.selection import Selection
from everytoken.store.frames import read_frames
from everytoken.store.steps import Frame, Stay

LIMITS = ("", "tokens", "places", "cache")
MISSES = ("", "evicted", "state", "draft", "off")

_LATEST_FRAME_S = 330.0  # after its steps: the proxy waits 300 s for a long one to end
_SETTLED_FRAMES = 100  # the proxy's first estimates of the engine's clock are its worst
_BATCH_EVENTS = 2000

Rows = NDArray[np.void]


@dataclass(frozen=True, kw_only=True)
class Rank:
    """The columns are those of `store.steps`. Steps are in order, and do not overlap."""

    instance: str | None
    rank: int
    places: int
    block_tokens: int  # 0 if unknown
    steps: Rows
    reads: Rows
    stays: Rows
    holds: Rows
    decodes: Rows
    holes: Rows  # stretches whose steps were lost, deleted or not read

    def around(self, stays: NDArray[np.int64]) -> tuple["Rank", NDArray[np.int64]]:
        """The stretch in which these stays ran, and the places here of all of its stays."""
        since, until = self.stays["sent"][stays].min(), self.stays["left"][stays].max()
        first = int(np.searchsorted(self.steps["end"], since).clip(max=len(self.steps) - 1))
        end = max(first + 1, int(np.searchsorted(self.steps["start"], until, side="right")))
        reads = self.reads[slice(*np.searchsorted(self.reads["step"], [first, end]))].copy()
        reads["step"] -= first
        is_kept = (self.stays["left"] >= since) & (self.stays["sent"] <= until)
        is_kept[stays] = True
        places = np.cumsum(is_kept) - 1
        holds, decodes = (spans[is_kept[spans["stay"]]] for spans in (self.holds, self.decodes))
        holds["stay"], decodes["stay"] = places[holds["stay"]], places[decodes["stay"]]
        stretch = replace(
            self,
            steps=self.steps[first:end],
            reads=reads,
            stays=self.stays[is_kept],
            holds=holds,
            decodes=decodes,
        )
        return stretch, np.flatnonzero(is_kept)


def _rows(**columns: NDArray[Any]) -> Rows:
    kinds = [(name, column.dtype) for name, column in columns.items()]
    return np.rec.fromarrays(list(columns.values()), kinds).view(kinds, np.ndarray)


def _columns(items: Sequence[object], **kinds: str) -> dict[str, NDArray[Any]]:
    return {name: np.fromiter(map(attrgetter(name), items), kind) for name, kind in kinds.items()}


def _codes(words: Iterable[str], known: Sequence[str]) -> NDArray[np.int8]:
    codes = defaultdict(int, zip(known, range(len(known)), strict=True))
    return np.fromiter(map(codes.__getitem__, words), np.int8)


def _places(lists: Sequence[Sequence[object]]) -> NDArray[np.int64]:
    """For each of their items, its list's place."""
    return np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), int))


def _steps_and_reads(frames: Sequence[Frame], first: int) -> dict[str, Rows]:
    """The shares are of a step's length. What they leave is a freeze."""
    told = [step for frame in frames for step in frame.steps]
    steps = _columns(told, start="d", end="d", pace_s="d", cache="f")
    steps |= _columns(told, count="i", decoding="i", running="i", waiting="i")
    by_step = [step.reads for step in told]
    reads = _columns([*chain(*by_step)], stay="q", tag="q", tokens="i", seconds="d", is_again="?")
    step, pace_s, each_s = _places(by_step), steps.pop("pace_s"), reads.pop("seconds")
    seconds, read_s = steps["end"] - steps["start"], np.bincount(step, each_s, len(told))
    whole_s = np.maximum(seconds, pace_s + read_s).clip(1e-9)
    is_paced = np.array([frame.pacing is not None for frame in frames])  # by --max-gap
    return {
        "steps": _rows(
            **steps,
            seconds=seconds,
            pace_share=(pace_s / whole_s).astype("f"),
            read_share=(read_s / whole_s).astype("f"),
            limit=_codes(map(attrgetter("limit"), told), LIMITS),
            is_paced=is_paced[_places([frame.steps for frame in frames])],
        ),
        "reads": _rows(**reads, step=first + step, share=(each_s / whole_s[step]).astype("f")),
    }


def _stays_and_spans(told: Sequence[Stay], first: int) -> dict[str, Rows]:
    """`cached_tokens` is -1 if it was never admitted. A span's `stay` is a place in the stays."""
    stays = _columns(told, number="q", tag="q", sent="d", left="d", engine_s="d", cached_tokens="d")
    stays |= _columns(told, prompt_tokens="i", output_tokens="i", seen_tokens="i")
    stays["cached_tokens"] = np.nan_to_num(stays["cached_tokens"], nan=-1).astype("i")
    tables = {"stays": _rows(**stays, miss=_codes(map(attrgetter("miss"), told), MISSES))}
    for name in ("holds", "decodes"):
        by_stay = list(map(attrgetter(name), told))
        times = np.fromiter(chain(*by_stay), float)
        tables[name] = _rows(stay=first + _places(by_stay)[::2], start=times[::2], end=times[1::2])
    return tables


class _Builder:
    def __init__(self, first: Frame) -> None:
        self._first = first
        self._batch: list[Frame] = []
        # A buffer grows in place, where joining parts would double the memory.
        self._tables: dict[str, tuple[bytearray, np.dtype[np.void]]] = {}
        self._holes: list[tuple[float, float]] = []
        self._steps = self._stays = self._next = self._packed_to = 0
        self._end = -inf
        self._is_in_hole = False

    def add(self, frame: Frame) -> bool:
        """False if its times make no sense. It then adds nothing."""
        end = self._end
        for step in frame.steps:
            if not end <= step.start <= (end := step.end):
                return False
        if any(len(stay.holds) % 2 or len(stay.decodes) % 2 for stay in frame.stays):
            return False
        self._is_in_hole |= frame.next - len(frame.steps) - len(frame.stays) > self._next
        if self._is_in_hole and frame.steps:
            self._holes.append((self._end, frame.steps[0].start))
            self._is_in_hole = False
        self._next, self._end = frame.next, end
        self._batch.append(frame)
        if self._next - self._packed_to > _BATCH_EVENTS:
            self._pack()
        return True

    def _pack(self) -> None:
        frames, self._batch, self._packed_to = self._batch, [], self._next
        tables = _steps_and_reads(frames, self._steps)
        tables |= _stays_and_spans([stay for frame in frames for stay in frame.stays], self._stays)
        tables["clock"] = _rows(**_columns(frames, now="d", offset_s="d"))
        self._steps += len(tables["steps"])
        self._stays += len(tables["stays"])
        for name, rows in tables.items():
            self._tables.setdefault(name, (bytearray(), rows.dtype))[0].extend(rows.tobytes())

    def finish(self) -> Rank | None:
        if self._batch:
            self._pack()
        if not self._steps:
            return None
        tables = {name: np.frombuffer(data, kind) for name, (data, kind) in self._tables.items()}
        holes = self._holes + [(self._end, inf)] * self._is_in_hole
        tables["holes"] = np.array(holes, [("start", "d"), ("end", "d")])
        # One rising function for all times, so that what met on the engine's clock still meets.
        clock = tables.pop("clock")
        now, offsets_s = clock["now"], clock["offset_s"]
        offsets_s[:_SETTLED_FRAMES] = offsets_s[:_SETTLED_FRAMES].min()
        offsets_s = np.maximum.accumulate(now + offsets_s) - now
        for rows in tables.values():
            for name in {"start", "end", "sent", "left"} & {*(rows.dtype.names or ())}:
                rows[name] += np.interp(rows[name], now, offsets_s)
        first = self._first
        return Rank(
            instance=first.instance,
            rank=first.rank,
            places=first.places,
            block_tokens=first.block_tokens,
            **tables,
        )


def ranks_in(frames: Iterable[Frame], *, warnings: list[str]) -> list[Rank]:
    """Frames come oldest first."""
    builders: dict[tuple[str | None, str], _Builder] = {}
    refused = 0
    for frame in frames:
        if (key := (frame.instance, frame.run)) not in builders:
            builders[key] = _Builder(frame)
        refused += not builders[key].add(frame)
    if refused:
        warnings.append(
            f"{refused:,} line(s) of the engine's steps make no sense, and are left out"
        )
    return [rank for builder in builders.values() if (rank := builder.finish())]


def stepless(requests: pl.DataFrame, tags: NDArray[np.int64]) -> Iterable[tuple[float, float]]:
    """The arrival and the duration of each whose engine time came from a stay not among these."""
    is_absent = ~pl.col("steps_tag").is_in(pl.Series(tags).implode())
    rows = requests.select("started_at", "duration_s", "engine_s", "steps_tag")
    rows = rows.filter(pl.col("engine_s") > 0, is_absent)
    return zip(rows["started_at"], rows["duration_s"], strict=True)


def read_ranks(files: Sequence[Path], requests: pl.DataFrame, *, warnings: list[str]) -> list[Rank]:
    """The steps of the time in which these rows of the table ran."""
    if not files or requests.is_empty():
        return []
    arrivals = requests["started_at"].to_numpy()
    until_s = float((arrivals + requests["duration_s"].to_numpy()).max()) + _LATEST_FRAME_S
    since_s = float(arrivals.min())
    found = read_frames(files, Selection(since_s=since_s, until_s=until_s), warnings=warnings)
    fetched = (frame for _, frame in found if since_s <= frame.now + frame.offset_s <= until_s)
    return ranks_in(fetched, warnings=warnings)
