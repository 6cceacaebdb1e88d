"""Reads a run's steps into arrays, for each start of each rank. Times become Unix time."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.errors import UserError
from everytoken.files import read_lines
from everytoken.store.discovery import edge_lines
from everytoken.store.steps import SCHEMA, Frame, decode_frame

LIMITS = ("", "tokens", "places", "cache")
MISSES = ("", "evicted", "state", "draft", "off")

_LATEST_FRAME_S = 60.0  # after its steps
_SETTLED_FRAMES = 100  # the proxy's first estimates of the engine's clock are its worst

Rows = NDArray[np.void]


class _Packer:
    def __init__(self, **columns: str) -> None:
        self._dtype = np.dtype([(name, f"={code}") for name, code in columns.items()])
        self.pack = struct.Struct("=" + "".join(columns.values())).pack

    def rows(self, packed: bytearray) -> Rows:
        return np.frombuffer(packed, self._dtype)


# The shares are of a step's length. What they leave is a freeze.
_STEP = _Packer(
    start="d",
    end="d",
    seconds="d",
    pace_share="f",
    read_share="f",
    count="i",
    decoding="i",
    running="i",
    waiting="i",
    cache="f",
    limit="b",
    is_paced="?",  # by --max-gap
)
_READ = _Packer(step="q", stay="q", tag="q", tokens="i", share="f", is_again="?")
_STAY = _Packer(
    number="q",
    tag="q",
    sent="d",
    left="d",
    prompt_tokens="i",
    output_tokens="i",
    cached_tokens="i",  # -1 if it was never admitted
    seen_tokens="i",
    miss="b",
    engine_s="d",
)
_SPAN = _Packer(stay="q", start="d", end="d")  # `stay` is a place in `Rank.stays`
_HOLE = _Packer(start="d", end="d")
_CLOCK = _Packer(now="d", offset_s="d")


@dataclass(frozen=True, kw_only=True)
class Rank:
    """The columns are those of `store.steps`. Steps are in order, and do not overlap."""

    instance: str | None
    rank: int
    places: int
    steps: Rows
    reads: Rows
    stays: Rows
    holds: Rows
    decodes: Rows
    holes: Rows  # stretches whose steps were lost, deleted or not read

    def around(self, stays: NDArray[np.int64]) -> tuple["Rank", NDArray[np.int64]]:
        """The stretch in which these stays ran, and their places in it."""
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
        return stretch, places[stays]


def _code(word: str, words: Sequence[str]) -> int:
    return words.index(word) if word in words else 0


class _Builder:
    def __init__(self, first: Frame) -> None:
        self._first = first
        names = ("steps", "reads", "stays", "holds", "decodes", "holes", "clock")
        self._packed = {name: bytearray() for name in names}
        self._steps = self._stays = self._next = 0
        self._end = -inf
        self._is_in_hole = False

    def add(self, frame: Frame) -> None:
        """A frame that cannot be packed adds nothing."""
        if frame.next <= self._next:  # a copy
            return
        parts = {name: bytearray() for name in self._packed}
        is_in_hole = self._is_in_hole
        is_in_hole |= frame.next - len(frame.steps) - len(frame.stays) > self._next
        if is_in_hole and frame.steps:
            parts["holes"] += _HOLE.pack(self._end, frame.steps[0].start)
        end = self._end
        for place, step in enumerate(frame.steps, self._steps):
            if not end <= step.start <= step.end < inf:
                raise ValueError("its steps are out of order")
            end, seconds = step.end, step.end - step.start
            whole_s = max(seconds, step.pace_s + sum(read.seconds for read in step.reads), 1e-9)
            parts["steps"] += _STEP.pack(
                step.start,
                step.end,
                seconds,
                step.pace_s / whole_s,
                sum(read.seconds for read in step.reads) / whole_s,
                step.count,
                step.decoding,
                step.running,
                step.waiting,
                step.cache,
                _code(step.limit, LIMITS),
                frame.pacing is not None,
            )
            for read in step.reads:
                share = read.seconds / whole_s
                parts["reads"] += _READ.pack(
                    place, read.stay, read.tag, read.tokens, share, read.is_again
                )
        for place, stay in enumerate(frame.stays, self._stays):
            parts["stays"] += _STAY.pack(
                stay.number,
                stay.tag,
                stay.sent,
                stay.left,
                stay.prompt_tokens,
                stay.output_tokens,
                -1 if stay.cached_tokens is None else stay.cached_tokens,
                stay.seen_tokens,
                _code(stay.miss, MISSES),
                stay.engine_s,
            )
            for name, times in (("holds", stay.holds), ("decodes", stay.decodes)):
                for since, until in zip(times[::2], times[1::2], strict=True):
                    parts[name] += _SPAN.pack(place, since, until)
        parts["clock"] += _CLOCK.pack(frame.now, frame.offset_s)
        for name, part in parts.items():
            self._packed[name] += part
        self._steps += len(frame.steps)
        self._stays += len(frame.stays)
        self._next, self._end, self._is_in_hole = frame.next, end, is_in_hole and not frame.steps

    def finish(self) -> Rank | None:
        if not self._steps:
            return None
        if self._is_in_hole:
            self._packed["holes"] += _HOLE.pack(self._end, inf)
        packers = {"steps": _STEP, "reads": _READ, "stays": _STAY, "holes": _HOLE}
        packers |= {"holds": _SPAN, "decodes": _SPAN}
        tables = {name: packer.rows(self._packed[name]) for name, packer in packers.items()}
        # One rising function for all times, so that what met on the engine's clock still meets.
        clock = _CLOCK.rows(self._packed["clock"])
        now, offsets_s = clock["now"], clock["offset_s"].copy()
        offsets_s[:_SETTLED_FRAMES] = offsets_s[:_SETTLED_FRAMES].min()
        offsets_s = np.maximum.accumulate(now + offsets_s) - now
        for rows in tables.values():
            for name in {"start", "end", "sent", "left"} & {*(rows.dtype.names or ())}:
                rows[name] += np.interp(rows[name], now, offsets_s)
        first = self._first
        return Rank(instance=first.instance, rank=first.rank, places=first.places, **tables)


def ranks_in(
    lines: Iterable[str | bytes],
    *,
    warnings: list[str],
    since_s: float = -inf,
    until_s: float = inf,
) -> list[Rank]:
    """Frames come oldest first. Those that were fetched outside the period are left out."""
    builders: dict[tuple[str | None, str], _Builder] = {}
    doubts: Counter[str] = Counter()
    for line in lines:
        try:
            frame = decode_frame(line)
            if frame.schema != SCHEMA:
                raise ValueError("another schema")
            if since_s <= frame.now + frame.offset_s <= until_s:
                if (key := (frame.instance, frame.run)) not in builders:
                    builders[key] = _Builder(frame)
                builders[key].add(frame)
                doubts["steps and stays were dropped by the engine before it was asked"] += (
                    frame.lost
                )
        except (msgspec.DecodeError, ValueError, struct.error):
            doubts["line(s) of the engine's steps cannot be read, and are left out"] += 1
    warnings += [f"{count:,} {what}" for what, count in doubts.items() if count]
    return [rank for builder in builders.values() if (rank := builder.finish())]


def read_ranks(files: Sequence[Path], requests: pl.DataFrame, *, warnings: list[str]) -> list[Rank]:
    """The steps of the time in which these rows of the table ran."""
    if not files or requests.is_empty():
        return []
    arrivals = requests["started_at"].to_numpy()
    until_s = (arrivals + requests["duration_s"].to_numpy()).max() + _LATEST_FRAME_S
    since_s = arrivals.min()
    near = (path for path in files if _may_reach(path, since_s, until_s))
    lines = lines_of(near, warnings=warnings)
    return ranks_in(lines, warnings=warnings, since_s=since_s, until_s=until_s)


def _may_reach(path: Path, since_s: float, until_s: float) -> bool:
    try:
        times = [frame.now + frame.offset_s for frame in map(decode_frame, edge_lines(path))]
    except (OSError, ValueError, msgspec.DecodeError):
        return True
    return min(times) <= until_s and max(times) >= since_s - _LATEST_FRAME_S


def lines_of(files: Iterable[Path], *, warnings: list[str]) -> Iterator[str]:
    for path in files:
        try:
            yield from (line for _, line in read_lines(path, checked=False))
        except UserError as error:
            warnings.append(f"some of the engine's steps are left out: {error}")
