"""What each request of a scene took of its engine, and what room that had, by token times."""

from functools import partial

import numpy as np

from everytoken.explain.backlog import Backlogs, Work
from everytoken.explain.curve import Bools, Curve, Floats, ratio, sum_by
from everytoken.explain.hidden import counted_back
from everytoken.explain.reads import Reads
from everytoken.explain.scene import Scene

_FAR_MORE_EVENLY = 3  # times less variance, relative to the mean


def _room(work: Work, lacking: Curve, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
    """The places ran out, unless the cache was held far more evenly while some lacked room."""

    def mean_and_spread(weights: Floats | float) -> tuple[Floats, Floats]:
        held = Curve.of(work.began, work.left, weights)
        felt = Curve.combining(np.multiply, lacking, held)
        squares = Curve.combining(np.multiply, felt, held)
        lacked_s, felt_s, squares_s = (each.area(starts, ends) for each in (lacking, felt, squares))
        return ratio(felt_s, lacked_s), (ratio(squares_s * lacked_s, felt_s**2) - 1).clip(0)

    (places, of_places), (cache, of_cache) = mean_and_spread(1.0), mean_and_spread(work.tokens)
    is_cache = _FAR_MORE_EVENLY * of_cache < of_places
    # On average, half a request's room is too small to use.
    cache += ratio(cache, 2 * places)
    is_places = (places > 0) & ~is_cache
    return np.where(is_places, places.round().clip(1), np.inf), np.where(is_cache, cache, np.inf)


def inferred_backlogs(
    scene: Scene, reads: Reads, *, slowing: Curve, lacked_room: Bools
) -> Backlogs:
    """`slowing` is the share of each moment that prompts added to the steps."""
    rows, size, sent, left = scene.rows, len(scene), scene.arrived, scene.ended
    is_counted = ~scene.is_timed & (rows["output_tokens"] > 0)
    first = np.where(is_counted, counted_back(scene, reads.steps), reads.read_by)
    answered = np.fmin(first, left).clip(sent)
    is_own = ~reads.is_again
    read_s = sum_by(reads.owner, slowing.area(reads.start, reads.end) * is_own, size)
    own_s = sum_by(reads.owner, (reads.end - reads.start) * is_own, size)
    began = np.where(np.isnan(first), left, answered - np.maximum(own_s, scene.pace)).clip(sent)
    pace = Curve.combining(np.subtract, Curve.of(np.zeros(1), left.max(keepdims=True)), slowing)
    hold_s = pace.area(began, left)
    work = Work(
        sent=np.where(rows["is_served"], sent, left),
        began=began,
        answered=answered,
        left=left,
        watched=answered,
        read_s=read_s,
        hog_s=np.minimum(own_s - read_s, hold_s).clip(0),
        hold_s=hold_s,
        tokens=1 + np.nan_to_num(rows["prompt_tokens"]) + rows["output_tokens"] / 2,
    )
    lacking = Curve.of(sent[lacked_room], began[lacked_room])
    room = partial(_room, work, lacking)
    return Backlogs(work, pace=pace.area, room=room, tenants=rows["tenant"], owners=np.arange(size))
