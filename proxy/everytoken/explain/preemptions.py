"""Whose doing it is that a request is read again: theirs who had the cache when it lost its own."""

import numpy as np

from everytoken.explain.curve import Floats, Ints, pairs, places_of, ratio, sum_by
from everytoken.explain.holders import cache_weights
from everytoken.store.ranks import Rank


def preemptors(rank: Rank, *, numbers: Ints, read_at: Floats) -> tuple[Ints, Ints, Floats]:
    """For reads, given by their stays' numbers: each one's place, beside a stay and its share."""
    holds = rank.holds
    loser = places_of(numbers, rank.stays["number"])
    # These sort by stay, and then by time. The hold before a read's own ended in the preemption.
    lost = np.searchsorted(holds["stay"] + 1j * holds["start"], loser + 1j * read_at, "right") - 2
    reads = np.flatnonzero(lost >= 0)
    reads = reads[holds["stay"][lost[reads]] == loser[reads]]
    reads = reads[np.argsort(holds["end"][lost[reads]], kind="stable")]
    times = holds["end"][lost[reads]]
    hold, places = pairs(*(np.searchsorted(times, holds[edge]) for edge in ("start", "end")))
    stays = holds["stay"][hold]
    weights = cache_weights(rank.stays)[stays]
    return reads[places], stays, ratio(weights, sum_by(places, weights, len(reads))[places])
