"""Gives each chosen request to one account: the engine's if it told all of its steps."""

from collections.abc import Iterator

import numpy as np

from everytoken.explain.account import Account
from everytoken.explain.curve import Bools
from everytoken.explain.evidence import Evidence
from everytoken.explain.history import History, are_whole, owners_of
from everytoken.explain.inferred import Inferred
from everytoken.explain.scene import scenes
from everytoken.explain.told import Told
from everytoken.store.ranks import Rank

_MOST_TOLD = 40_000  # requests to explain at once, which bounds memory


def told_accounts(evidence: Evidence, chosen: Bools) -> Iterator[Told]:
    """A request of several sequences is explained by the one that ended last."""
    rows, ranks = evidence.rows, evidence.ranks
    if not ranks:
        return
    stays = np.concatenate([rank.stays[["tag", "left"]] for rank in ranks])
    rank_of = np.repeat(np.arange(len(ranks)), [len(rank.stays) for rank in ranks])
    place = np.concatenate([np.arange(len(rank.stays)) for rank in ranks])
    owner = owners_of(stays["tag"], rows)
    # Two proxies before one engine each keep all of its steps.
    instances = evidence.table["instance"].gather(owner.clip(0)).to_numpy()
    is_own = instances == np.array([rank.instance for rank in ranks], object)[rank_of]
    found = np.flatnonzero((owner >= 0) & is_own & chosen[owner.clip(0)])
    found = found[np.argsort(-stays["left"][found], kind="stable")]
    found = found[np.unique(owner[found], return_index=True)[1]]
    found = found[np.concatenate([are_whole(rank) for rank in ranks])[found]]
    for number, rank in enumerate(ranks):
        ours = np.sort(found[rank_of[found] == number])
        if not len(ours):
            continue
        history = History(rank, rows)
        for first in range(0, len(ours), _MOST_TOLD):
            some = ours[first : first + _MOST_TOLD]
            yield Told(history, rows, rows=owner[some], stays=place[some])


def accounts(evidence: Evidence, chosen: Bools) -> Iterator[Account]:
    untold = chosen.copy()
    for told in told_accounts(evidence, chosen):
        untold[told.rows] = False
        yield told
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
