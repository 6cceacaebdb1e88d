"""How busy each engine was, and how full its batch and its cache, by the steps that it told."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

import msgspec

from everytoken.selection import Selection, local_time
from everytoken.store.discovery import edge_lines
from everytoken.store.schema import read_records
from everytoken.store.steps import Frame

_DISORDER_S = 600.0  # ranks take turns in a file, so a frame may reach past its neighbours


class Engine(msgspec.Struct, kw_only=True):
    """One rank, as one proxy saw it. Means are over the time in which it was busy."""

    folder: str
    instance: str | None
    rank: int
    dates: tuple[str, str]  # from its first step to its last, within the period
    observed_s: float
    busy_s: float  # in steps
    places: int  # --max-num-seqs
    batch_mean: float  # running sequences
    batch_max: int
    cache_mean: float  # the share of the KV cache in use
    cache_max: float
    queued_s: dict[str, float]  # while a request waited, by what was used up


class _Frame(Frame, kw_only=True, gc=False):
    stays: msgspec.Raw = msgspec.Raw(b"[]")  # type: ignore[assignment]


_decode = msgspec.json.Decoder(_Frame).decode


@dataclass
class _Sums:
    places: int = 0
    busy_s: float = 0.0
    batch_s: float = 0.0
    batch_max: int = 0
    cache_s: float = 0.0
    cache_max: float = 0.0
    queued_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, frame: Frame, chosen: Selection) -> None:
        since_s, until_s = chosen.since_s - frame.offset_s, chosen.until_s - frame.offset_s
        for step in frame.steps:
            if (seconds := min(step.end, until_s) - max(step.start, since_s)) <= 0:
                continue
            self.places = frame.places
            self.busy_s += seconds
            self.batch_s += seconds * step.running
            self.cache_s += seconds * step.cache
            self.batch_max = max(self.batch_max, step.running)
            self.cache_max = max(self.cache_max, step.cache)
            if step.waiting:
                self.queued_s[step.limit or "other"] += seconds


class _Reader:
    def __init__(self, chosen: Selection, warnings: list[str]) -> None:
        self.sums: dict[tuple[str | None, int], _Sums] = defaultdict(_Sums)
        self.spans: dict[str | None, tuple[float, float]] = {}  # of each proxy's steps
        self.folders: dict[str | None, Path] = {}
        self.lost = 0
        self._chosen, self._warnings = chosen, warnings
        self._cursors: dict[tuple[str | None, str], int] = {}

    def _note_span(self, frame: Frame) -> tuple[float, float]:
        """A step outside the period counts too: it shows that an idle engine was watched."""
        if not frame.steps:
            return frame.now + frame.offset_s, frame.now + frame.offset_s
        span = frame.steps[0].start + frame.offset_s, frame.steps[-1].end + frame.offset_s
        first_at, last_at = self.spans.get(frame.instance, (inf, -inf))
        self.spans[frame.instance] = min(first_at, span[0]), max(last_at, span[1])
        return span

    def _is_outside(self, path: Path) -> bool:
        with contextlib.suppress(OSError, msgspec.DecodeError, ValueError, RecursionError):
            first, last = (self._note_span(_decode(line)) for line in edge_lines(path))
            since_s, until_s = self._chosen.since_s, self._chosen.until_s
            return last[1] + _DISORDER_S < since_s or first[0] - _DISORDER_S > until_s
        return False

    def read(self, path: Path) -> None:
        if self._is_outside(path):
            return
        try:
            for _, frame in read_records(path, decode=_decode, warnings=self._warnings):
                if frame.next <= self._cursors.get((frame.instance, frame.run), -1):
                    continue  # a copy
                self._cursors[frame.instance, frame.run] = frame.next
                self.folders.setdefault(frame.instance, path.parent)
                if self._chosen.since_s <= self._note_span(frame)[0] < self._chosen.until_s:
                    self.lost += frame.lost
                self.sums[frame.instance, frame.rank].add(frame, self._chosen)
        except FileNotFoundError:
            self._warnings.append(f"{path} was deleted while the run was read, and is left out")


def engines_of(files: Iterable[Path], chosen: Selection, *, warnings: list[str]) -> list[Engine]:
    """Of all their tenants. In order of their first steps."""
    reader = _Reader(chosen, warnings)
    for path in sorted(files, key=lambda path: path.name):
        reader.read(path)
    if reader.lost:
        warnings.append(
            f"the engine dropped {reader.lost:,} of its events before the proxy had them, so it "
            "was busier than it reads"
        )
    engines = []
    busy = [(reader.spans[key[0]], key[1], key[0]) for key, s in reader.sums.items() if s.busy_s]
    for (first_at, last_at), rank, instance in sorted(busy, key=lambda each: each[:2]):
        first_at, last_at = max(first_at, chosen.since_s), min(last_at, chosen.until_s)
        sums = reader.sums[instance, rank]
        engine = Engine(
            folder=str(reader.folders[instance]),
            instance=instance,
            rank=rank,
            dates=(local_time(first_at), local_time(last_at)),
            observed_s=max(last_at - first_at, sums.busy_s),  # the clocks' offset wavers
            busy_s=sums.busy_s,
            places=sums.places,
            batch_mean=sums.batch_s / sums.busy_s,
            batch_max=sums.batch_max,
            cache_mean=sums.cache_s / sums.busy_s,
            cache_max=sums.cache_max,
            queued_s=dict(sums.queued_s),
        )
        engines.append(engine)
    return engines
