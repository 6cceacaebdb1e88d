"""A stretch of one engine's life: some requests to explain, and all that overlapped them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, ratio
from everytoken.explain.evidence import (
    OUTCOMES,
    PACE_GAPS,
    SLOW_EXTRA_S,
    TRAILING_PACES,
    Evidence,
    stall_from,
)

_MOST_ITEMS = 200_000  # requests and slow gaps to explain at once, which bounds memory
_MARGIN_S = 300.0  # requests this near tell the engine's pace and its speed of reading
_UNKNOWN_PACE_S = 0.05


@dataclass(frozen=True)
class Gaps:
    """Slow gaps. A tail is the wait from a stream's last chunk to its end, if it has ended."""

    owner: Ints
    start: Floats
    end: Floats
    is_steady: Bools
    is_tail: Bools


class Scene:
    """Its arrays have an entry for each of `members`. Times count from `origin`."""

    def __init__(self, evidence: Evidence, members: Ints, is_subject: Bools) -> None:
        self.members = members
        self.is_subject = is_subject
        taken = evidence.rows.take(members)  # each column is read often, so it gets its own array
        self.rows = rows = {name: taken[name].copy() for name in taken.dtype.names or ()}
        self.origin = float(rows["started_at"].min())
        self._started: Floats = rows["started_at"] - self.origin
        self.arrived: Floats = self._started + rows["upload_s"]  # with all of its body
        self.first: Floats = self._started + rows["first_s"]
        self.last: Floats = self._started + rows["last_s"]
        self.ended: Floats = self._started + rows["duration_s"]
        self.is_timed: Bools = rows["chunks"] > 0
        self.is_witness: Bools = rows["is_witness"]
        self.pace = self._paces(evidence.paces_s[members])
        self._is_open = rows["outcome"] == OUTCOMES.index(None)
        self.gaps = self._gaps(evidence)
        self.untraced_periods = np.reshape(evidence.untraced_periods, (-1, 2)) - self.origin
        self.last = np.where(self._is_open & self.is_timed, self.ended, self.last)
        self.streams = Curve.of(self.first[self.is_witness], self.last[self.is_witness])
        # The steps that an answer took after its first, at the streams' tokens for each chunk.
        chunks, tokens = (rows[name][self.is_witness].sum() for name in ("chunks", "output_tokens"))
        per_step = max(1.0, tokens / chunks) if chunks else 1.0
        self.decodes: Floats = (rows["output_tokens"] - 1).clip(0) / per_step

    def __len__(self) -> int:
        return len(self.members)

    def _paces(self, own: Floats) -> Floats:
        """A request that made too few tokens to show a pace has that of the streams around it."""
        is_long = self.rows["chunks"] > PACE_GAPS
        shown = is_long & self.is_witness
        if not shown.any():
            known = own[~np.isnan(own)]
            usual = np.percentile(known, 25, method="lower") if len(known) else _UNKNOWN_PACE_S
            return np.where(is_long, own, usual)
        first, last = self.first[shown], self.last[shown]
        middles = (first + last) / 2
        order = np.argsort(middles)
        nearest = np.interp(self.arrived, middles[order], own[shown][order])
        overlap_s = Curve.of(first, last).area(self.arrived, self.ended, where=~is_long)
        paces = Curve.of(first, last, own[shown]).area(self.arrived, self.ended, where=~is_long)
        return np.where(is_long, own, np.where(overlap_s > 1e-3, ratio(paces, overlap_s), nearest))

    def _gaps(self, evidence: Evidence) -> Gaps:
        offsets = evidence.gap_offsets
        owner, places = pairs(offsets[self.members], offsets[self.members + 1])
        kept = evidence.gaps.take(places)
        end = self._started[owner] + kept["end_s"]
        start = end - kept["length_s"]
        tails = np.flatnonzero(self.is_timed)
        is_tail = np.arange(len(owner) + len(tails)) >= len(owner)
        owner = np.append(owner, tails)
        start = np.maximum(np.append(start, self.last[tails]), self.first[owner])
        end = np.minimum(np.append(end, self.ended[tails]), self.ended[owner])
        is_steady = np.append(kept["is_steady"], np.zeros(len(tails), bool))
        pace = self.pace[owner]
        slow = end - start >= stall_from(pace)
        is_trailing = np.append(False, slow[:-1] & (abs(start[1:] - end[:-1]) < 1e-3))[: len(slow)]
        is_trailing &= (owner == np.roll(owner, 1)) & ~is_tail
        slow |= is_trailing & (
            end - start >= np.maximum(TRAILING_PACES * pace, pace + SLOW_EXTRA_S)
        )
        return Gaps(
            owner=owner[slow],
            start=start[slow],
            end=end[slow],
            is_steady=is_steady[slow],
            is_tail=(is_tail & ~self._is_open[owner])[slow],
        )


def scenes(evidence: Evidence, chosen: Bools) -> Iterator[Scene]:
    """Each chosen request is the subject of one scene. No scene mixes two engines."""
    rows = evidence.rows
    order = np.lexsort((rows["started_at"] + rows["upload_s"], rows["engine"]))
    sizes = 1 + np.diff(evidence.gap_offsets)
    for ours in np.split(order, np.flatnonzero(np.diff(rows["engine"][order])) + 1):
        arrived = rows["started_at"][ours]
        ended = arrived + rows["duration_s"][ours]
        batches = np.cumsum(sizes[ours]) // _MOST_ITEMS
        for batch in np.flatnonzero(np.bincount(batches[chosen[ours]])):
            subjects = chosen[ours] & (batches == batch)
            since, until = arrived[subjects].min() - _MARGIN_S, ended[subjects].max() + _MARGIN_S
            near = (ended >= since) & (arrived <= until)
            yield Scene(evidence, ours[near], subjects[near])
