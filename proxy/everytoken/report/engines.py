"""How busy each engine was, and how full its batch and its cache, by the steps that it told."""

from array import array
from dataclasses import dataclass, field
from math import inf
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from everytoken.selection import Selection, local_time
from everytoken.store.frames import read_frames, span_of
from everytoken.store.run import Run
from everytoken.store.steps import Frame


class Engine(msgspec.Struct, kw_only=True):
    """One rank, as one proxy saw it. Means are over the time in which it was busy."""

    folder: str
    instance: str | None
    rank: int
    dates: tuple[str, str] = ("", "")  # from its first step to its last, within the period
    observed_s: float = 0.0  # that time, less the stretches whose lines are gone
    busy_s: float = 0.0  # in steps
    places: int = 0  # --max-num-seqs
    batch_mean: float = 0.0  # running sequences
    batch_max: int = 0
    cache_mean: float = 0.0  # the share of the KV cache in use
    cache_max: float = 0.0
    queued_s: dict[str, float] = {}  # while a request waited, by what was used up
    bypassed_s: float = 0.0  # the engine time of requests that came through no proxy
    proxied_s: float = 0.0  # and of the rest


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
    """Until they are divided by `busy_s`, its means are sums over that time."""

    engine: Engine
    unseen_s: float = 0.0
    # Of each stay through a proxy: a hash of its run and number, and its engine time.
    stays: "array[int]" = field(default_factory=lambda: array("q"))
    stays_s: "array[float]" = field(default_factory=lambda: array("d"))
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
        engine = self.engine
        since_s, until_s = chosen.since_s - frame.offset_s, chosen.until_s - frame.offset_s
        for step in frame.steps:
            if (seconds := min(step.end, until_s) - max(step.start, since_s)) <= 0:
                continue
            engine.places = frame.places
            engine.busy_s += seconds
            engine.batch_mean += seconds * step.running
            engine.cache_mean += seconds * step.cache
            engine.batch_max = max(engine.batch_max, step.running)
            engine.cache_max = max(engine.cache_max, step.cache)
            if step.waiting:
                limit = step.limit or "other"
                engine.queued_s[limit] = engine.queued_s.get(limit, 0.0) + seconds


def _sum_proxied(ranks: list[_Sums]) -> None:
    """A stay that two proxies kept counts for the first."""
    stays = np.concatenate([np.zeros(0, np.int64), *(sums.stays for sums in ranks)])
    is_first: NDArray[np.bool_] = np.zeros(len(stays), bool)
    is_first[np.unique(stays, return_index=True)[1]] = True
    for sums in ranks:
        own, is_first = np.split(is_first, [len(sums.stays)])
        sums.engine.proxied_s = float(np.asarray(sums.stays_s) @ own)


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
            engine = Engine(folder=str(path.parent), instance=frame.instance, rank=frame.rank)
            sums = by_rank[key] = _Sums(engine)
        sums.add(frame, chosen)
        for stay in frame.stays:
            tags.append(stay.tag)
            if not chosen.since_s <= stay.sent + frame.offset_s < chosen.until_s:
                continue
            if stay.tag:
                sums.stays.append(hash((frame.run, stay.number)))
                sums.stays_s.append(stay.engine_s)
            elif (frame.run, stay.number) not in counted:
                counted.add((frame.run, stay.number))
                sums.engine.bypassed_s += stay.engine_s
    warnings += run.missing_steps(np.asarray(tags))
    busy = [sums for sums in by_rank.values() if sums.engine.busy_s]
    busy.sort(key=lambda sums: (spans[sums.engine.instance], sums.engine.rank))
    _sum_proxied(busy)
    for sums in busy:
        first_at, last_at = spans[(engine := sums.engine).instance]
        first_at, last_at = max(first_at, chosen.since_s), min(last_at, chosen.until_s)
        engine.dates = local_time(first_at), local_time(last_at)
        # The clocks waver.
        engine.observed_s = max(last_at - first_at - sums.unseen_s, engine.busy_s)
        engine.batch_mean /= engine.busy_s
        engine.cache_mean /= engine.busy_s
    return [sums.engine for sums in busy]
