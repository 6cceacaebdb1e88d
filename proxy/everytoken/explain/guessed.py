"""Where inferred blame could be another's, or falls short, for what the traces do not say."""

import numpy as np

from everytoken.explain.account import LEAST_LONG_TOKENS, Doubt
from everytoken.explain.curve import Bools, Curve, Floats, ratio
from everytoken.explain.evidence import stall_from
from everytoken.explain.reads import Reads, dropped_at, slack, uncached
from everytoken.explain.scene import Scene
from everytoken.explain.steps import jitter

_NEIGHBOURS = 8  # in the order of arrival, either way
_SLOWEST = 90  # a percentile: the quicker ones may have been cached
_RATE_MARGIN = 1.5
_LONGEST_WAIT_S = 30.0  # for which a request without a trace is taken to have been unread


def _came_with_an_unsized_prompt(scene: Scene) -> Bools:
    """Without a length or a first token, nothing bounds a read, or tells it from its twin's."""
    unsized = scene.arrived[
        scene.rows["is_served"] & np.isnan(scene.rows["prompt_tokens"]) & ~scene.is_timed
    ]
    since, until = (scene.arrived + way * slack(scene.pace) for way in (-1, 1))
    came_with_one: Bools = unsized.searchsorted(since) < unsized.searchsorted(until)
    return came_with_one & ~scene.is_timed


def _share_if_cached(scene: Scene, reads: Reads) -> Floats:
    """Of each prompt's reads, if its cache hits are unknown, and so it may have needed none.

    A rival is another tenant's prompt that may still have been unread: one that came before it or
    with it, or one that came later and filled its last step.
    """
    rows, steps, size = scene.rows, reads.steps, len(scene)
    starts, ends = np.full(size, np.inf), np.full(size, -np.inf)
    np.minimum.at(starts, reads.owner, reads.start)
    np.maximum.at(ends, reads.owner, reads.end)
    own = np.flatnonzero((ends > starts) & np.isnan(rows["cached_tokens"]))
    start, end, pace = starts[own], ends[own], scene.pace[own]
    last = np.searchsorted(steps.end, end - 1e-6).clip(max=len(steps.end) - 1)
    is_blind = steps.is_blind[last]
    last_from = np.where(is_blind, start, steps.start[last])
    joins_until = np.where(is_blind, end, last_from + 2 * pace)

    gone = np.where(rows["output_tokens"] == 0, dropped_at(scene, steps), scene.ended)
    unread_until = np.where(scene.is_timed, scene.first, gone - scene.decodes * scene.pace)
    arrived, tenants = scene.arrived, rows["tenant"]
    spare_s = np.where(rows["is_served"], _most_s(scene, reads) - reads.seconds, 0)
    found_s = np.zeros(size)
    for apart in (*range(-_NEIGHBOURS, 0), *range(1, _NEIGHBOURS + 1)):
        other = (own + apart).clip(0, size - 1)
        is_later = arrived[other] > arrived[own] + jitter(pace)
        since = np.where(is_later, np.maximum(start, last_from), start)
        could_s = np.minimum(np.minimum(end, unread_until[other]) - since, spare_s[other])
        is_rival = (tenants[other] != tenants[own]) & (arrived[other] <= joins_until)
        found_s[own] = np.maximum(found_s[own], could_s * is_rival)
    return ratio(found_s, reads.seconds).clip(0, 1)


def _most_s(scene: Scene, reads: Reads) -> Floats:
    """No prompt takes far longer for a token than the slowest of those that were read alone."""
    tokens = uncached(scene)
    sized = np.flatnonzero(scene.is_timed & (tokens > 0))
    busy_s = reads.reading.area(scene.arrived[sized], scene.first[sized])
    if not len(alone := sized[busy_s < (reads.seconds + jitter(scene.pace))[sized]]):
        return reads.most_s
    took_s = np.fmin(scene.first - scene.arrived, np.maximum(reads.seconds, stall_from(scene.pace)))
    rate = np.percentile((took_s / tokens)[alone], _SLOWEST, method="higher")
    most_s: Floats = np.fmin(reads.most_s, _RATE_MARGIN * rate * tokens)
    return most_s


def _ran_beside_untraced(scene: Scene) -> Bools:
    """Only a prompt that is known to be long earns its slow steps while others have no trace."""
    since, until = scene.untraced_periods.clip(-_LONGEST_WAIT_S - 1, scene.ended.max() + 1).T
    lacking = Curve.of(since, until + _LONGEST_WAIT_S)
    is_long = ~np.isnan(scene.rows["cached_tokens"]) & (uncached(scene) >= LEAST_LONG_TOKENS)
    met: Bools = (lacking.area(scene.arrived, np.fmin(scene.first, scene.ended)) > 0) & ~is_long
    return met


def doubted_shares(scene: Scene, reads: Reads) -> dict[Doubt, Bools | Floats]:
    """Of each request's reads, under the first doubt that covers them."""
    is_guessed = _came_with_an_unsized_prompt(scene)
    is_beside = _ran_beside_untraced(scene) & ~is_guessed
    if_cached = _share_if_cached(scene, reads) * ~(is_guessed | is_beside)
    return {"guessed": is_guessed, "beside untraced": is_beside, "if cached": if_cached}


def overlooked_s(scene: Scene, reads: Reads, *, blames: Bools) -> Floats:
    """What each prompt may have cost in steps too short to see, or those that blame nobody."""
    read_s, tokens = reads.seconds, uncached(scene)
    is_seen = (read_s > 0) & (tokens > 0)
    if not is_seen.any():
        return read_s * 0
    rate = np.percentile((read_s / tokens)[is_seen], _SLOWEST, method="higher")
    unseen_s = np.fmin(rate * tokens, stall_from(scene.pace) - scene.pace)
    unseen_s *= (read_s == 0) & ~np.isnan(reads.read_by)
    at = np.fmin(reads.read_by, scene.ended) - scene.pace / 2

    def others(among: Bools) -> Floats:
        there = Curve.of(scene.arrived[among], scene.ended[among]).at(at)
        found: Floats = (there - among).clip(0)
        return found

    unseen_s *= others(scene.is_subject)
    all_s: Floats = unseen_s + read_s * others(scene.is_subject & ~blames)
    return all_s
