"""The engine's slow steps, as its streams saw them.

Each step gives every running stream a chunk, so a gap that they all share is one slow step. A gap
of one stream while the others go on is a pause of that stream, as when it is preempted.
"""

from dataclasses import dataclass

import numpy as np

from everytoken.explain.curve import Bools, Curve, Floats, Ints, ratio
from everytoken.explain.scene import Scene

_PAUSE_STEPS = 3.0


def jitter(pace: Floats) -> Floats:
    """How far apart the chunks of one step may reach the proxy."""
    return pace / 2 + 0.01


@dataclass(frozen=True)
class Steps:
    """In order, and without overlap. Between them, the engine was seen to keep its pace.

    A blind one is a stretch in which no stream ran, so it may hold many steps, or none.
    """

    start: Floats
    end: Floats
    pace: Floats
    is_blind: Bools
    is_steady: Bools

    def holding(self, tokens_at: Floats) -> tuple[Ints, Bools]:
        """For each token: the first step that did not end before it, and whether it is in it."""
        slack = jitter(self.pace)
        latest = np.maximum.accumulate(self.end + slack)
        step = np.minimum(np.searchsorted(latest, tokens_at), len(latest) - 1)
        # A step may be shorter than the jitter of the one before it.
        after = np.minimum(step + 1, len(latest) - 1)
        is_nearer = abs(self.end[after] - tokens_at) < abs(self.end[step] - tokens_at)
        step = np.where(is_nearer, after, step)
        earliest = np.minimum(self.start + slack, (self.start + self.end) / 2)
        return step, tokens_at > earliest[step]

    def cut_at(self, tokens_at: Floats) -> "Steps":
        """A first token ends a step, even if no stream got a chunk from it."""
        tokens_at = np.sort(tokens_at)
        step, is_inside = self.holding(tokens_at)
        slack = jitter(self.pace[step])
        is_inside &= tokens_at < self.end[step] - slack
        is_inside &= np.diff(tokens_at, prepend=-np.inf) > slack
        source = np.append(np.arange(len(self.start)), step[is_inside])
        start = np.append(self.start, tokens_at[is_inside])
        order = np.argsort(start, kind="stable")
        start, source = start[order], source[order]
        return Steps(
            start=start,
            end=np.minimum(self.end[source], np.append(start[1:], np.inf)),
            pace=self.pace[source],
            is_blind=self.is_blind[source],
            is_steady=self.is_steady[source],
        )


def find_pauses(scene: Scene) -> Bools:
    """Which of the scene's slow gaps lasted for several steps of the other streams."""
    gaps, streams = scene.gaps, scene.is_witness
    seen = streams[gaps.owner] & ~gaps.is_tail
    slowing = 1 / (gaps.end - gaps.start) - 1 / scene.pace[gaps.owner]
    chunks_a_second = Curve.of(
        np.append(scene.first[streams], gaps.start[seen]),
        np.append(scene.last[streams], gaps.end[seen]),
        np.append(1 / scene.pace[streams], slowing[seen]),
    )
    steps = Curve.combining(ratio, chunks_a_second, scene.streams).area(gaps.start, gaps.end)
    return steps >= _PAUSE_STEPS


def _seen_steps(scene: Scene, is_pause: Bools) -> Steps:
    gaps = scene.gaps
    shared = np.flatnonzero(scene.is_witness[gaps.owner] & ~gaps.is_tail & ~is_pause)
    shared = shared[np.argsort(gaps.end[shared])]
    ends, paces = gaps.end[shared], scene.pace[gaps.owner[shared]]
    firsts = np.flatnonzero(np.diff(ends, prepend=-np.inf) > 1.25 * paces + 0.01)
    sizes = np.diff(firsts, append=len(ends))
    end = ends[firsts + (sizes - 1) // 2]
    start = np.minimum.reduceat(gaps.start[shared], firsts)
    return Steps(
        start=np.maximum(start, np.append(-np.inf, end)[:-1]),
        end=end,
        pace=np.add.reduceat(paces, firsts) / sizes,
        is_blind=np.zeros(len(end), bool),
        is_steady=2 * np.add.reduceat(gaps.is_steady[shared] * 1, firsts) > sizes,
    )


def _blind_steps(scene: Scene, is_pause: Bools) -> Steps:
    gaps, streams = scene.gaps, scene.is_witness
    paused = is_pause & streams[gaps.owner] & ~gaps.is_tail
    running = Curve.of(
        np.append(scene.first[streams], gaps.start[paused]),
        np.append(scene.last[streams], gaps.end[paused]),
        np.append(np.ones(streams.sum()), -np.ones(paused.sum())),
    )
    knots = np.concatenate(
        [[-1.0], running.knots if streams.any() else [], [scene.ended.max() + 1]]
    )
    is_empty = (running.at(knots[:-1]) <= 0) & (np.diff(knots) > 1e-3)
    start, end = knots[:-1][is_empty], knots[1:][is_empty]
    return Steps(
        start=start,
        end=end,
        pace=np.interp(end, scene.arrived, scene.pace),
        is_blind=np.ones(len(end), bool),
        is_steady=np.zeros(len(end), bool),
    )


def find_steps(scene: Scene, is_pause: Bools) -> Steps:
    """There is always at least one: the blind stretch before the first token."""
    seen, blind = _seen_steps(scene, is_pause), _blind_steps(scene, is_pause)
    order = np.argsort(np.append(seen.end, blind.end), kind="stable")
    end = np.append(seen.end, blind.end)[order]
    return Steps(
        start=np.maximum(np.append(seen.start, blind.start)[order], np.append(-np.inf, end[:-1])),
        end=end,
        pace=np.append(seen.pace, blind.pace)[order],
        is_blind=np.append(seen.is_blind, blind.is_blind)[order],
        is_steady=np.append(seen.is_steady, blind.is_steady)[order],
    )
