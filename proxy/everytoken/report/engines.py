"""How busy each engine was, and how full its batch and its cache, by the steps that it told."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from everytoken.selection import Selection, local_time
from everytoken.store.frames import read_frames, span_of
from everytoken.store.run import Run
from everytoken.store.steps import Frame


class Engine(msgspec.Struct, kw_only=True):
    """One rank, as one proxy saw it. Means are over the time in which it was busy."""

    folder: str
    instance: str | None
    rank: int
    dates: tuple[str, str]  # from its first step to its last, within the period
    observed_s: float  # that time, less the stretches whose lines are gone
    busy_s: float  # in steps
    places: int  # --max-num-seqs
    batch_mean: float  # running sequences
    batch_max: int
    cache_mean: float  # the share of the KV cache in use
    cache_max: float
    queued_s: dict[str, float]  # while a request waited, by what was used up
    bypassed_s: float  # the engine time of requests that came through no proxy


class _Stay(msgspec.Struct, gc=False):
    number: int
    tag: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    sent: float
    engine_s: float = 0.0


class _Frame(Frame, kw_only=True, gc=False):
    stays: list[_Stay] = []  # type: ignore[assignment]  # noqa: RUF012


_decode = msgspec.json.Decoder(_Frame).decode


@dataclass
class _Sums:
    folder: Path
    places: int = 0
    bypassed_s: float = 0.0
    unseen_s: float = 0.0
    busy_s: float = 0.0
    batch_s: float = 0.0
    batch_max: int = 0
    cache_s: float = 0.0
    cache_max: float = 0.0
    queued_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _cursor: tuple[str, int] = ("", 0)
    _seen_until: float = inf
    _is_in_hole: bool = False

    def _follow(self, frame: Frame, chosen: Selection) -> None:
        """Events are numbered, so lines that are gone leave a hole, which is not idle time."""
        run, told = self._cursor
        before = frame.next - len(frame.steps) - len(frame.stays) - frame.lost
        self._is_in_hole |= before > (told if run == frame.run else 0)
        self._cursor = frame.run, frame.next
        if frame.steps:
            start, end = span_of(frame)
            hole_s = min(start, chosen.until_s) - max(self._seen_until, chosen.since_s)
            self.unseen_s += max(0.0, hole_s) * self._is_in_hole
            self._seen_until, self._is_in_hole = end, False

    def add(self, frame: Frame, chosen: Selection) -> None:
        self._follow(frame, chosen)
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


def engines_of(run: Run, chosen: Selection, *, warnings: list[str]) -> list[Engine]:
    """Of all their tenants. In order of their first steps."""
    by_rank: dict[tuple[str | None, int], _Sums] = {}
    spans: dict[str | None, tuple[float, float]] = {}  # of each proxy's steps
    counted: set[tuple[str, int]] = set()  # two proxies before one engine both keep its steps
    tags = array("q")
    for path, frame in read_frames(run.step_files, chosen, warnings=warnings, decode=_decode):
        if frame.steps:  # also outside the period: they show that an idle engine was watched
            (first_at, last_at), (start, end) = (
                spans.get(frame.instance, (inf, -inf)),
                span_of(frame),
            )
            spans[frame.instance] = min(first_at, start), max(last_at, end)
        if (sums := by_rank.get(key := (frame.instance, frame.rank))) is None:
            sums = by_rank[key] = _Sums(path.parent)
        sums.add(frame, chosen)
        for stay in frame.stays:
            tags.append(stay.tag)
            is_wanted = (
                not stay.tag and chosen.since_s <= stay.sent + frame.offset_s < chosen.until_s
            )
            if is_wanted and (frame.run, stay.number) not in counted:
                counted.add((frame.run, stay.number))
                sums.bypassed_s += stay.engine_s
    warnings += run.missing_steps(np.asarray(tags))
    engines = []
    busy = [(spans[key[0]], key[1], key[0]) for key, s in by_rank.items() if s.busy_s]
    for (first_at, last_at), rank, instance in sorted(busy, key=lambda each: each[:2]):
        first_at, last_at = max(first_at, chosen.since_s), min(last_at, chosen.until_s)
        sums = by_rank[instance, rank]
        engine = Engine(
            folder=str(sums.folder),
            instance=instance,
            rank=rank,
            dates=(local_time(first_at), local_time(last_at)),
            observed_s=max(last_at - first_at - sums.unseen_s, sums.busy_s),  # the clocks waver
            busy_s=sums.busy_s,
            places=sums.places,
            batch_mean=sums.batch_s / sums.busy_s,
            batch_max=sums.batch_max,
            cache_mean=sums.cache_s / sums.busy_s,
            cache_max=sums.cache_max,
            queued_s=dict(sums.queued_s),
            bypassed_s=sums.bypassed_s,
        )
        engines.append(engine)
    return engines
