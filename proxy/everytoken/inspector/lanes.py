"""The engine's steps in a period, as blocks to draw: one for each step, if they are few."""

from typing import Any

import numpy as np

from everytoken.explain.curve import Curve, Floats, ratio
from everytoken.explain.evidence import Evidence
from everytoken.explain.history import owners_of
from everytoken.explain.names import named
from everytoken.explain.words import OUTSIDERS
from everytoken.store.ranks import Rank

_MOST_BLOCKS = 400
_MOST_LANES = 8


def _readers(evidence: Evidence, rank: Rank, starts: Floats, ends: Floats) -> list[Any]:
    """For each block, the request whose prompt took most of it, if any."""
    steps, reads = rank.steps, rank.reads
    step_of_read = np.ascontiguousarray(reads["step"])
    firsts = np.searchsorted(step_of_read, np.searchsorted(steps["end"], starts, side="right"))
    lasts = np.searchsorted(step_of_read, np.searchsorted(steps["start"], ends))
    tags, tokens = np.zeros(len(starts), np.int64), np.zeros(len(starts), np.int64)
    for block in np.flatnonzero(lasts > firsts):
        some = reads[firsts[block] : lasts[block]]
        known, places = np.unique(some["tag"], return_inverse=True)
        longest = np.bincount(places, some["share"] * steps["seconds"][some["step"]]).argmax()
        tags[block], tokens[block] = known[longest], some["tokens"][places == longest].sum()
    readers: list[Any] = []
    for row, count in zip(owners_of(tags, evidence.rows).tolist(), tokens.tolist(), strict=True):
        who = named(evidence, row)
        name = OUTSIDERS[who.id] if row < 0 else who.id
        readers.append({"name": name, "tenant": who.tenant, "tokens": count} if count else None)
    return readers


def _blocks(evidence: Evidence, rank: Rank, since: float, until: float) -> list[dict[str, Any]]:
    steps = rank.steps[(rank.steps["end"] > since) & (rank.steps["start"] < until)]
    starts, ends = steps["start"], steps["end"]
    if len(steps) > _MOST_BLOCKS:
        edges = np.linspace(since, until, _MOST_BLOCKS + 1)
        starts, ends = edges[:-1], edges[1:]

    def seconds(weights: Floats | float) -> Floats:
        return Curve.of(steps["start"], steps["end"], weights).area(starts, ends)

    busy_s = seconds(1.0)
    columns = {
        "start": starts,
        "end": ends,
        # Shares of the block. What the first two leave of the third is a freeze.
        "decode": ratio(seconds(steps["pace_share"].astype(float)), ends - starts).round(3),
        "read": ratio(seconds(steps["read_share"].astype(float)), ends - starts).round(3),
        "busy": ratio(busy_s, ends - starts).round(3),
        "steps": seconds(ratio(steps["count"] * 1.0, steps["seconds"])).round(),
        "running": ratio(seconds(steps["running"] * 1.0), busy_s).round(),
        "waiting": ratio(seconds(steps["waiting"] * 1.0), busy_s).round(),
    }
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    blocks = (dict(zip(columns, each, strict=True)) for each in values)
    readers = _readers(evidence, rank, starts, ends)
    return [
        {**block, "reader": reader}
        for block, reader in zip(blocks, readers, strict=True)
        if block["busy"]
    ]


def _name(evidence: Evidence, rank: Rank) -> str:
    rows = evidence.table["instance"].eq_missing(rank.instance).arg_true()
    replica = evidence.replicas[evidence.rows["engine"][rows[0]]] if len(rows) else None
    has_ranks = any(each.instance == rank.instance and each.rank for each in evidence.ranks)
    return ", ".join(filter(None, [replica, f"rank {rank.rank}" if has_ranks else None]))


def lanes_of(evidence: Evidence, since: float, until: float) -> dict[str, Any]:
    ranks = [
        rank
        for rank in evidence.ranks
        if rank.steps["start"][0] < until and rank.steps["end"][-1] > since
    ]
    lanes = [
        {
            "name": _name(evidence, rank),
            "blocks": _blocks(evidence, rank, since, until),
            "holes": [
                (max(start, since), min(end, until))
                for start, end in rank.holes.tolist()
                if start < until and end > since
            ],
        }
        for rank in ranks[:_MOST_LANES]
    ]
    return {"lanes": lanes, "more_lanes": len(ranks[_MOST_LANES:])}
