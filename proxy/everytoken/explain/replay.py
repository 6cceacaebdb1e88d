"""Serves requests again on paper, to see what they would wait if some were absent.

The engine on paper reads one prompt at a time, for a request that has room. Decoding goes by the
*pace clock*, which stands still for the time that a prompt adds to the steps.
"""

from array import array
from heapq import heappop, heappush
from itertools import chain, compress
from math import inf
from typing import Any, NamedTuple

import numpy as np

from everytoken.explain.curve import Bools, Floats

_INSTANT_S = 1e-6


class Entries(NamedTuple):
    """In order of arrival. What each needs is what it took in the real steps."""

    turn: Floats  # of those who wait, the lowest goes first
    arrived: Floats
    read_s: Floats  # that its prompt adds to the steps
    hog_s: Floats  # of pace, in which its prompt leaves no tokens for another
    hold_s: Floats  # of pace, for which it has a place
    tokens: Floats  # of the cache
    places: Floats  # that the engine has
    cache: Floats  # that the engine has, in tokens
    watched_s: Floats  # of `hold_s`: a delay after that does not count


def _admissions(entries: Entries, is_there: Bools) -> tuple[Floats, Floats]:
    """When each that is there is let in, and the pace clock then."""
    # Views give plain floats one at a time, where lists would hold a million of each.
    times, paces = (array("d", bytes(8 * int(is_there.sum()))) for _ in range(2))
    columns = (column.data for column in entries[:-1])
    coming = compress(zip(*columns, (is_there.cumsum() - 1).data, strict=True), is_there.data)
    dues = chain(entries.arrived[is_there].data, [inf])
    waiting: list[tuple[Any, ...]] = []
    running: list[tuple[float, float]] = []
    now = lag_s = held = 0.0
    due = next(dues)
    while waiting or due < inf:
        if not waiting and now < due:
            now = due
        while due <= now:
            heappush(waiting, next(coming))
            due = next(dues)
        while running and running[0][0] + lag_s <= now:
            held -= heappop(running)[1]
        _, _, read_s, hog_s, hold_s, tokens, places, cache, number = waiting[0]
        if running and (len(running) >= places or held + tokens > cache):
            now = running[0][0] + lag_s
            continue
        heappop(waiting)
        times[number], paces[number] = now, now - lag_s
        heappush(running, (now - lag_s + hold_s, tokens))
        held += tokens
        lag_s += read_s
        now += read_s + hog_s
    return np.frombuffer(times), np.frombuffer(paces)


def _lags(entries: Entries, is_there: Bools) -> tuple[Floats, Floats, Floats]:
    """The pace clock as each is let in. Then the knots of that clock's lag, and the lag at each."""
    lag_s, paces = _admissions(entries, is_there)
    order = np.argsort(lag_s, kind="stable")
    lag_s -= paces
    # It grows evenly over the steps that read a prompt.
    knots, lags_s = paces[order].repeat(2), lag_s[order].repeat(2)
    knots[1::2] += entries.hog_s[is_there][order]
    lags_s[1::2] += entries.read_s[is_there][order]
    return paces, np.maximum.accumulate(knots, out=knots), lags_s


def delays_s(entries: Entries, is_there: Bools) -> Floats:
    """What each waits to be let in, and then for others' prompts. 0 for one that is not there."""
    found = np.zeros(len(is_there))
    if is_there.any():
        paces, knots, lags_s = _lags(entries, is_there)
        paces += np.interp(paces + entries.watched_s[is_there] + _INSTANT_S, knots, lags_s)
        paces -= entries.arrived[is_there] + entries.read_s[is_there]
        found[is_there] = paces.clip(0)
    return found


def decoded_until(due: Floats, work_s: Floats, *, paces: Floats) -> Floats:
    """When each ends, if it decodes from when it is `due`. A batch is so many `paces` slower."""
    order = np.argsort(due, kind="stable")
    coming = zip(due[order].data, work_s[order].data, order.data, strict=True)
    ends = array("d", bytes(8 * len(due)))
    by_size, largest = paces.tolist(), len(paces) - 1
    running: list[tuple[float, int]] = []
    now = done_s = 0.0
    for at, its_s, number in chain(coming, [(inf, 0.0, -1)]):
        while running:
            pace = by_size[min(len(running), largest)]
            if (end := now + (running[0][0] - done_s) * pace) > at:
                done_s += (at - now) / pace
                break
            done_s, leaver = heappop(running)
            now = ends[leaver] = end
        now = at
        heappush(running, (done_s + its_s, number))
    return np.frombuffer(ends)
