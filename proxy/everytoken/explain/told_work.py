"""What each stay took of its engine, and what room that had, by the engine's steps."""

from functools import partial

import numpy as np

from everytoken.explain.backlog import Backlogs, Work
from everytoken.explain.curve import Curve, Floats, Ints, pairs, places_of, ratio, sum_by
from everytoken.explain.holders import by_step, cache_weights
from everytoken.store.ranks import LIMITS, Rank


def _work(rank: Rank, pace: Curve) -> Work:
    steps, holds, size = rank.steps, rank.holds, len(rank.stays)
    began = rank.stays["left"].copy()
    np.minimum.at(began, holds["stay"], holds["start"])
    tokens = sum_by(rank.reads["step"], rank.reads["tokens"] * 1.0, len(steps))
    is_used_up = steps["limit"] == LIMITS.index("tokens")
    token_s = ratio(steps["pace_share"] * steps["seconds"] * is_used_up, tokens)
    readers = places_of(rank.reads["stay"], rank.stays["number"])
    is_own = (readers >= 0) & ~rank.reads["is_again"]
    readers, reads = readers[is_own], rank.reads[is_own]
    answered = began.copy()
    np.maximum.at(answered, readers, steps["end"][reads["step"]])
    return Work(
        sent=rank.stays["sent"],
        began=began,
        answered=answered,
        left=rank.stays["left"],
        watched=rank.stays["left"],
        read_s=sum_by(readers, reads["share"] * steps["seconds"][reads["step"]], size),
        hog_s=sum_by(readers, reads["tokens"] * token_s[reads["step"]], size),
        hold_s=sum_by(holds["stay"], pace.area(holds["start"], holds["end"]), size),
        tokens=cache_weights(rank.stays),
    )


def _room(rank: Rank, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
    """Each is the most that was held."""
    steps, holds = rank.steps, rank.holds
    spell, step = pairs(steps["end"].searchsorted(starts), steps["start"].searchsorted(ends))
    limit = steps["limit"][step]
    only_decodes = (limit == LIMITS.index("tokens")) & (steps["read_share"][step] == 0)
    cache = Curve.of(holds["start"], holds["end"], cache_weights(rank.stays)[holds["stay"]])
    found = []
    for ran_out, held in (
        ((limit == LIMITS.index("places")) | only_decodes, steps["running"][step]),
        (limit == LIMITS.index("cache"), cache.at(steps["start"][step])),
    ):
        most = np.ones(len(starts))
        np.maximum.at(most, spell, held)
        found.append(np.where(np.bincount(spell, ran_out, len(starts)) > 0, most, np.inf))
    return found[0], found[1]


def told_backlogs(rank: Rank, *, tenants: Ints, owners: Ints) -> Backlogs:
    pace = by_step(rank.steps, rank.steps["pace_share"])
    room = partial(_room, rank)
    return Backlogs(_work(rank, pace), pace=pace, room=room, tenants=tenants, owners=owners)
