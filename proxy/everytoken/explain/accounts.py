"""Gives each chosen request to one account: the engine's if it told all of its steps."""

from collections.abc import Iterator

import numpy as np

from everytoken.explain.account import Account
from everytoken.explain.curve import Bools, Ints
from everytoken.explain.evidence import Evidence
from everytoken.explain.history import History, are_whole, owners_of
from everytoken.explain.inferred import Inferred
from everytoken.explain.scene import scenes
from everytoken.explain.told import Told
from everytoken.store.ranks import Rank

_MOST_TOLD = 20_000  # requests to explain at once, which bounds memory


def _told_stays(evidence: Evidence, chosen: Bools) -> list[Ints]:
    """Of each rank. A request of several sequences is explained by the one that ended last."""
    ranks = evidence.ranks
    sizes = [len(rank.stays) for rank in ranks]
    owner = owners_of(np.concatenate([rank.stays["tag"] for rank in ranks]), evidence.rows)
    # Two proxies before one engine each keep all of its steps.
    instances = evidence.table["instance"].gather(owner.clip(0))
    firsts = (np.cumsum(sizes) - sizes).tolist()
    is_own = np.concatenate(
        [
            instances.slice(first, len(rank.stays)).eq_missing(rank.instance).to_numpy()
            for first, rank in zip(firsts, ranks, strict=True)
        ]
    )
    found = np.flatnonzero((owner >= 0) & is_own & chosen[owner.clip(0)])
    left = np.concatenate([rank.stays["left"] for rank in ranks])
    found = found[np.argsort(-left[found], kind="stable")]
    found = found[np.unique(owner[found], return_index=True)[1]]
    found = np.sort(found[np.concatenate([are_whole(rank) for rank in ranks])[found]])
    by_rank = np.split(found, found.searchsorted(firsts[1:]))
    return [each - first for each, first in zip(by_rank, firsts, strict=True)]


def told_accounts(evidence: Evidence, chosen: Bools) -> Iterator[Told]:
    if not evidence.ranks:
        return
    for rank, stays in zip(evidence.ranks, _told_stays(evidence, chosen), strict=True):
        if not len(stays):
            continue
        history = History(rank, evidence.rows)
        for first in range(0, len(stays), _MOST_TOLD):
            some = stays[first : first + _MOST_TOLD]
            yield Told(history, evidence.rows, rows=history.owners[some], stays=some)


def accounts(evidence: Evidence, chosen: Bools) -> Iterator[Account]:
    untold = chosen.copy()
    for told in told_accounts(evidence, chosen):
        untold[told.rows] = False
        yield told
        del told  # the next needs its room
    yield from map(Inferred, scenes(evidence, untold))


def backlog_until(evidence: Evidence, row: int) -> float:
    """Those who arrived until then may blame this request, even if they never met it."""
    tag = evidence.rows["tag"][row]
    ranks = [rank for rank in evidence.ranks if tag and (rank.stays["tag"] == tag).any()]
    if not ranks:
        (scene,) = scenes(evidence, np.arange(len(evidence.rows)) == row)
        return scene.origin + Inferred(scene).backlogs.owing_until(scene.is_subject)
    return max(History(rank, evidence.rows).owing_until(row) for rank in ranks)


def ranks_of(evidence: Evidence, account: Account) -> list[Rank]:
    """Those of its engine that told any steps, if not all that it needed."""
    instance = evidence.table["instance"][int(account.rows[0])]
    return [rank for rank in evidence.ranks if rank.instance == instance]


def replica_of(evidence: Evidence, account: Account) -> str | None:
    """Its name as the operator knows it, with the rank if it has several."""
    row = int(account.rows[0])
    name = evidence.replicas[int(evidence.rows["engine"][row])]
    if account.rank is None or len({rank.rank for rank in ranks_of(evidence, account)}) < 2:
        return name
    return f"{name}, rank {account.rank}" if name else f"rank {account.rank}"
