"""Prefills that no slow step shows: those read in small steps, and those on another rank."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs
from everytoken.explain.reads import Reads, long_step_s, slack
from everytoken.explain.scene import Scene
from everytoken.explain.steps import Steps, jitter

_LEAST_TOKENS_A_STEP = 2
_LEAST_STEPS = 10
_PACE_ERROR = 0.25  # of an unstreamed answer's time, in counting back to its first token


class Beside(NamedTuple):
    readers: Ints  # for each gap, the prompt that caused it while other streams went on, or -1
    has_ranks: bool  # or so it seems, and then no pause is taken for a preemption


def find_readers_beside(scene: Scene, is_pause: Bools) -> Beside:
    """A stream that stops when a long prompt arrives may share a data-parallel rank with it.

    It does if it gets a token together with that prompt's first.
    """
    gaps, found = scene.gaps, np.full(len(is_pause), -1)
    pauses = np.flatnonzero(is_pause & scene.is_witness[gaps.owner] & ~gaps.is_tail)
    if not len(pauses):
        return Beside(found, has_ranks=False)
    owner, start, end = gaps.owner[pauses], gaps.start[pauses], gaps.end[pauses]
    is_first = (owner != np.roll(owner, 1)) | (abs(start - np.roll(end, 1)) > 1e-3)
    is_first[0] = True
    run = np.cumsum(is_first) - 1
    since, pace = start[is_first][run], scene.pace[owner]
    at, prompt = pairs(*(scene.arrived.searchsorted(since + way * slack(pace)) for way in (-1, 1)))
    tokens = scene.rows["prompt_tokens"][prompt]
    fits = (prompt != owner[at]) & ~(tokens <= ((end - since) / pace)[at])
    fits &= scene.rows["is_served"][prompt] & (scene.ended[prompt] > start[at])
    by_size = np.flatnonzero(fits)[np.argsort(tokens[fits], kind="stable")]
    at, prompt = at[by_size], prompt[by_size]
    is_its_end = abs(scene.first[prompt] - end[at]) <= slack(pace[at])
    is_its_end &= ~np.isnan(scene.rows["prompt_tokens"][prompt])
    # Of a run of pauses, those up to that token are the longest such prompt's.
    last, reader = np.full((2, run[-1] + 1), -1)
    last[run[at[is_its_end]]], reader[run[at[is_its_end]]] = at[is_its_end], prompt[is_its_end]
    found[pauses] = np.where(np.arange(len(pauses)) <= last[run], reader[run], -1)
    paused_s = end - start
    is_mostly = paused_s[np.flatnonzero(np.bincount(at))].sum() > paused_s.sum() / 2
    return Beside(found, has_ranks=bool(is_mostly or is_its_end.any()))


def counted_back(scene: Scene, steps: Steps) -> Floats:
    """When each answer began, if it got a token in each step. A slow step counts as one."""
    lost_s = (steps.end - steps.start - steps.pace).clip(0) * ~steps.is_blind
    times = np.column_stack([steps.start, steps.end]).ravel()
    so_far_s = np.repeat(np.append(0, np.cumsum(lost_s)), 2)[1:-1]
    began = scene.ended - np.interp(scene.ended, times, so_far_s) - scene.decodes * scene.pace
    return np.asarray(began + np.interp(began, times - so_far_s, so_far_s), float)


def with_slow_reads(scene: Scene, reads: Reads) -> tuple[Reads, Curve]:
    """Adds the prompts that were read a few tokens a step, and gives the times of those reads.

    Such a prompt gets its first token late, though streams keep their pace and nobody else is let
    in. One that waits for a place looks the same, but gets in as soon as another request ends.
    """
    rows, steps, pace = scene.rows, reads.steps, scene.pace
    is_counted = ~scene.is_timed & (rows["output_tokens"] > 0)
    first = np.where(is_counted, counted_back(scene, steps), scene.first)
    error = jitter(pace) + _PACE_ERROR * scene.decodes * pace * is_counted
    is_sure = error < (first - scene.arrived) * _PACE_ERROR
    firsts = np.sort(np.append(-np.inf, first[scene.is_timed | is_sure]))
    before = firsts[np.searchsorted(firsts, np.nan_to_num(first) - error).clip(1) - 1]
    since = np.maximum(scene.arrived, before)
    at_pace_s = first - since - Curve.of(steps.start, steps.end).area(since, first)
    tokens = rows["prompt_tokens"] - np.nan_to_num(rows["cached_tokens"])
    is_slow = is_sure & (at_pace_s > np.maximum(_LEAST_STEPS * pace, slack(pace)) + error)
    is_slow &= tokens >= _LEAST_TOKENS_A_STEP * at_pace_s / pace

    # It waited for room if that came just before its read, and no earlier room went unused.
    ends = np.sort(scene.ended[rows["is_served"]])
    own_s = reads.seconds * scene.is_timed
    seen = Curve.of(steps.start[~steps.is_blind], steps.end[~steps.is_blind])
    seen_s = np.bincount(reads.owner, seen.area(reads.start, reads.end), len(scene))
    seen_s *= scene.is_timed
    just_before = first - own_s - slack(pace) - error
    is_let_in = np.searchsorted(ends, just_before) < np.searchsorted(ends, first - pace / 2)
    freed = np.sort(scene.ended[rows["output_tokens"] > 0])  # one that left the queue freed none
    is_passed_over = np.searchsorted(freed, since + pace) < np.searchsorted(freed, just_before)
    # Nor did it if the batch has been larger, and no slow step shows that it was then read at once.
    places = scene.streams.levels.max()
    served, held_from = rows["is_served"], np.where(scene.is_timed, scene.first, scene.arrived)
    held = Curve.of(held_from[served], scene.ended[served], rows["places"][served] * 1.0)
    others = held.at(np.nan_to_num(just_before)) - rows["places"] * ~scene.is_timed
    is_passed_over |= (others < places) & (own_s < pace)
    is_slow &= (~is_let_in | is_passed_over) & (own_s < at_pace_s / 4)
    is_slow &= seen_s < long_step_s(pace)  # or it was read at once, after a wait
    is_slow &= ~(rows["queue_s"] > since - scene.arrived + at_pace_s / 2)

    slow = np.flatnonzero(is_slow)
    slow = slow[np.argsort(first[slow])]
    start, end = np.maximum(since[slow], np.append(-np.inf, first[slow][:-1])), first[slow]
    reading = Curve.of(start, end)
    if not len(slow):
        return reads, reading
    kept = reading.area(reads.start, reads.end) < 1e-9
    order = np.argsort(np.append(reads.start[kept], start))
    read_by, most_s = reads.read_by.copy(), reads.most_s.copy()
    read_by[slow], most_s[slow] = end, np.inf
    more = replace(
        reads,
        owner=np.append(reads.owner[kept], slow)[order],
        start=np.append(reads.start[kept], start)[order],
        end=np.append(reads.end[kept], end)[order],
        is_again=np.append(reads.is_again[kept], np.zeros(len(slow), bool))[order],
        read_by=read_by,
        most_s=most_s,
    )
    return more, reading
