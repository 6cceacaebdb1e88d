"""The delay that `explain` blames on each culprit, cut to a period, by the victim's tenant."""

from collections.abc import Iterator

import numpy as np

from everytoken.explain.account import JOINT, Account, Blame
from everytoken.explain.curve import Bools, Floats, Ints, sum_by
from everytoken.explain.evidence import Evidence
from everytoken.explain.names import outsider
from everytoken.explain.words import OUTSIDERS

OTHERS = -3  # the victims' tenants that are summed as one. It differs from every culprit
_TENANTS_APART = 24  # each takes another pass over an account


def ends_of(evidence: Evidence) -> Floats:
    ends: Floats = evidence.rows["started_at"] + evidence.rows["duration_s"]
    return ends


def tenants_of(evidence: Evidence, culprits: Ints) -> Ints:
    """A culprit that has no trace stands for itself."""
    return np.where(culprits < 0, culprits, evidence.rows["tenant"][culprits.clip(0)])


def party(evidence: Evidence, tenant: int) -> dict[str, str]:
    """A tenant's name, or else our own words, which the page sets apart so that none is forged."""
    if tenant < 0:
        return {"label": "other tenants" if tenant == OTHERS else OUTSIDERS[outsider(tenant)]}
    name = evidence.tenants[tenant]
    return {"label": "no tenant"} if name is None else {"tenant": name}


class Harm:
    def __init__(self, evidence: Evidence, victims: Bools, period: tuple[float, float]) -> None:
        rows = evidence.rows
        self._since, self._until = period
        self.delay_s = 0.0  # of the accounts so far, with a wait that two are blamed for as one
        self._is_inside = (rows["started_at"] >= self._since) & (ends_of(evidence) <= self._until)
        size = len(evidence.tenants)
        spent_s = sum_by(rows["tenant"][victims], rows["duration_s"][victims], size)
        is_apart = np.isin(rows["tenant"], np.argsort(-spent_s)[:_TENANTS_APART])
        self._tenant = np.where(is_apart, rows["tenant"], OTHERS)

    def of(self, account: Account) -> Iterator[tuple[int, Blame]]:
        """A victim's tenant comes more than once."""
        tenants, is_inside = self._tenant[account.rows], self._is_inside[account.rows]
        has_suffered = account.suffered_s > 0
        for tenant in np.unique(tenants[has_suffered & is_inside]).tolist():
            for kind, blame in account.blame(is_inside & (tenants == tenant)).items():
                self.delay_s += float(blame.seconds.sum()) * (kind != JOINT)
                yield tenant, blame
        for victim in np.flatnonzero(has_suffered & ~is_inside).tolist():
            if charges := account.charges(victim):
                start, end, seconds = np.array([(c.start, c.end, c.seconds) for c in charges]).T
                within_s = np.minimum(end, self._until) - np.maximum(start, self._since)
                share = within_s.clip(0) / np.maximum(end - start, 1e-9)
                culprits = np.array([charge.culprit for charge in charges])
                once = min(1.0, account.suffered_s[victim] / seconds.sum())
                self.delay_s += float(seconds @ share * once)
                yield int(tenants[victim]), Blame(culprits, seconds * share)
