"""Where inferred blame could be another's, or falls short, for what the traces do not say."""

import numpy as np

from everytoken.explain.account import LEAST_LONG_TOKENS
from everytoken.explain.curve import Bools, Curve, Floats, ratio, sum_by
from everytoken.explain.evidence import stall_from
from everytoken.explain.reads import Reads, slack, uncached
from everytoken.explain.scene import Scene
from everytoken.explain.steps import jitter

_NEIGHBOURS = 8  # in the order of arrival, either way
_SLOWEST = 90  # a percentile: the quicker ones may have been cached
_RATE_MARGIN = 1.5
_LONGEST_WAIT_S = 30.0  # for which a request without a trace is taken to have been unread


def came_with_an_unsized_prompt(scene: Scene) -> Bools:
    """Without a length or a first token, nothing bounds a read, or tells it from its twin's."""
    unsized = scene.arrived[
        scene.rows["is_served"] & np.isnan(scene.rows["prompt_tokens"]) & ~scene.is_timed
    ]
    since, until = (scene.arrived + way * slack(scene.pace) for way in (-1, 1))
    came_with_one: Bools = unsized.searchsorted(since) < unsized.searchsorted(until)
    return came_with_one & ~scene.is_timed


def _could_be_a_rivals_s(scene: Scene, reads: Reads, spare_s: Floats) -> Floats:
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

    # The engine drops a request only when the step ends.
    leaving = np.searchsorted(steps.end, scene.ended).clip(max=len(steps.end) - 1)
    is_cut = (rows["output_tokens"] == 0) & (steps.start[leaving] < scene.ended)
    gone = np.where(is_cut & ~steps.is_blind[leaving], steps.end[leaving], scene.ended)
    unread_until = np.where(scene.is_timed, scene.first, gone - scene.decodes * scene.pace)
    arrived, tenants = scene.arrived, rows["tenant"]
    spare_s = np.where(rows["is_served"], spare_s, 0)
    found_s = np.zeros(size)
    for apart in (*range(-_NEIGHBOURS, 0), *range(1, _NEIGHBOURS + 1)):
        other = (own + apart).clip(0, size - 1)
        is_later = arrived[other] > arrived[own] + jitter(pace)
        since = np.where(is_later, np.maximum(start, last_from), start)
        could_s = np.minimum(np.minimum(end, unread_until[other]) - since, spare_s[other])
        is_rival = (tenants[other] != tenants[own]) & (arrived[other] <= joins_until)
        found_s[own] = np.maximum(found_s[own], could_s * is_rival)
    return found_s


def share_if_cached(scene: Scene, reads: Reads) -> Floats:
    """No rival takes far longer for a token than the slowest prompts that were read alone."""
    read_s, tokens = sum_by(reads.owner, reads.end - reads.start, len(scene)), uncached(scene)
    doubt_s = _could_be_a_rivals_s(scene, reads, reads.most_s - read_s)
    if not doubt_s.any():
        return doubt_s
    took_s = np.fmin(scene.first - scene.arrived, np.maximum(read_s, stall_from(scene.pace)))
    reading = Curve.of(reads.start, reads.end)
    is_alone = scene.is_timed & (tokens > 0)
    is_alone[is_alone] = (
        reading.area(scene.arrived[is_alone], scene.first[is_alone])
        < (read_s + jitter(scene.pace))[is_alone]
    )
    if is_alone.any():
        rate = np.percentile((took_s / tokens)[is_alone], _SLOWEST, method="higher")
        most_s = np.fmin(reads.most_s, _RATE_MARGIN * rate * tokens)
        doubt_s = _could_be_a_rivals_s(scene, reads, most_s - read_s)
    return ratio(doubt_s, read_s).clip(0, 1)


def ran_beside_untraced(scene: Scene) -> Bools:
    """Only a prompt that is known to be long earns its slow steps while others have no trace."""
    since, until = scene.untraced_periods.clip(-_LONGEST_WAIT_S - 1, scene.ended.max() + 1).T
    lacking = Curve.of(since, until + _LONGEST_WAIT_S)
    is_long = ~np.isnan(scene.rows["cached_tokens"]) & (uncached(scene) >= LEAST_LONG_TOKENS)
    met: Bools = (lacking.area(scene.arrived, np.fmin(scene.first, scene.ended)) > 0) & ~is_long
    return met


def overlooked_s(scene: Scene, reads: Reads, *, blames: Bools) -> Floats:
    """What each prompt may have cost in steps too short to see, or those that blame nobody."""
    read_s, tokens = sum_by(reads.owner, reads.end - reads.start, len(scene)), uncached(scene)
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
