"""What all of one rank's steps say of its stays: whose they are, and how much of each is known."""

import numpy as np

from everytoken.explain.account import BYPASSED, UNTRACED
from everytoken.explain.bunching import Bunching
from everytoken.explain.curve import Bools, Curve, Floats, Ints, places_of, sum_by
from everytoken.explain.told_work import told_backlogs
from everytoken.store.ranks import Rank, Rows

_HARMLESS_HOLE_S = 0.05


def owners_of(tags: Ints, rows: Rows) -> Ints:
    found = places_of(tags, rows["tag"])
    return np.where(tags == 0, BYPASSED, np.where(found < 0, UNTRACED, found))


def are_whole(rank: Rank) -> Bools:
    """The stays of which no step is missing."""
    stays, holes = rank.stays, rank.holes
    limits = (stays["sent"].min(initial=np.inf), stays["left"].max(initial=-np.inf))
    if not len(stays):
        return np.zeros(0, bool)
    missing = Curve.of(holes["start"].clip(*limits), holes["end"].clip(*limits))
    return missing.area(stays["sent"], stays["left"]) < _HARMLESS_HOLE_S


def tokens_read(rank: Rank) -> tuple[Floats, Floats]:
    """Of each stay's uncached tokens: those that were read, and those that it left before."""
    stays, reads = rank.stays, rank.reads
    uncached = stays["prompt_tokens"] - stays["cached_tokens"].clip(0) * 1.0
    read = uncached.copy()
    if len(silent := np.flatnonzero((stays["output_tokens"] == 0) & are_whole(rank))):
        reader = places_of(reads["stay"], stays["number"][silent]) + 1
        counted = sum_by(reader, reads["tokens"] * 1.0, len(silent) + 1)[1:]
        read[silent] = np.minimum(counted, uncached[silent])
    return read, uncached - read


class History:
    """All that one rank told, since a delay's cause may be long gone."""

    def __init__(self, rank: Rank, evidence_rows: Rows) -> None:
        self.rank = rank
        self.owners = owners = owners_of(rank.stays["tag"], evidence_rows)
        tenants = np.where(owners < 0, owners, evidence_rows["tenant"][owners.clip(0)])
        self.bunching = Bunching(rank)
        self.backlogs = told_backlogs(rank, tenants=tenants, owners=owners)

    def owing_until(self, row: int) -> float:
        """The last arrival that may blame this request without having met it."""
        stays = self.owners == row
        sent = self.rank.stays["sent"][self.bunching.owed_by(stays)]
        return float(sent.max(initial=self.backlogs.owing_until(stays)))
