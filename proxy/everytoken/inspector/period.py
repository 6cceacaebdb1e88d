"""Who hurt whom in a period, its incidents, and what the engine did meanwhile."""

from collections import Counter
from functools import partial
from typing import Any, cast

import numpy as np

from everytoken.explain import words
from everytoken.explain.account import Account, Kind, Prefills, Waits
from everytoken.explain.accounts import accounts, replica_of
from everytoken.explain.advice import Findings
from everytoken.explain.curve import Bools, Floats, sum_by
from everytoken.explain.evidence import Evidence
from everytoken.explain.incidents import Incidents
from everytoken.explain.names import named
from everytoken.explain.result import PARTS, Incident
from everytoken.inspector.harm import Harm, ends_of, party, tenants_of
from everytoken.inspector.lanes import lanes_of
from everytoken.inspector.listing import extent, matches, span_of
from everytoken.inspector.questions import Asked

_PAIRS, _CULPRITS, _INCIDENTS, _MARKS = 6, 6, 6, 1000
_LEAST_S = 0.005


class _Within:
    """An account, without the events that lie outside a period."""

    def __init__(self, account: Account, period: tuple[float, float]) -> None:
        self._account = account
        self._since, self._until = period

    def __getattr__(self, name: str) -> Any:
        return getattr(self._account, name)

    def _cut(self, events: Prefills | Waits) -> list[Any]:
        is_within = (events.end > self._since) & (events.start < self._until)
        return [column[is_within] for column in events]

    def prefills(self) -> Prefills:
        return Prefills(*self._cut(self._account.prefills()))

    def waits(self) -> dict[Kind, Waits]:
        return {kind: Waits(*self._cut(each)) for kind, each in self._account.waits().items()}


def _pairs(
    evidence: Evidence, pairs_s: Counter[tuple[int, int]], *, unknown_s: float
) -> dict[str, Any]:
    """`unknown_s` heads them, unless it is 0."""
    ranked = [(pair, seconds) for pair, seconds in pairs_s.most_common() if seconds >= _LEAST_S]
    shown = [
        (party(evidence, culprit), party(evidence, victim), float(seconds))
        for (culprit, victim), seconds in ranked[:_PAIRS]
    ]
    if unknown_s:
        shown.insert(0, ({"label": words.UNKNOWN}, {"label": "any tenant"}, unknown_s))
    return {
        "pairs": [dict(zip(("culprit", "victim", "seconds"), each, strict=True)) for each in shown],
        "more_pairs": len(ranked[_PAIRS:]),
        "more_pairs_s": float(sum(seconds for _, seconds in ranked[_PAIRS:])),
    }


def _culprits(evidence: Evidence, caused_s: Floats) -> list[dict[str, Any]]:
    return [
        {"request": named(evidence, row), "seconds": float(caused_s[row])}
        for row in np.argsort(-caused_s)[:_CULPRITS].tolist()
        if caused_s[row] >= _LEAST_S
    ]


def _incidents(groups: list[Incident]) -> dict[str, Any]:
    marks = [
        {"start": start, "end": end, "delay_s": delay_s, "kind": each.kind, "tenant": each.tenant}
        for each in groups
        for start, end, delay_s in each.spans
    ]
    marks.sort(key=lambda mark: -cast(float, mark["delay_s"]))
    for each in groups[:_INCIDENTS]:
        each.summary, each.spans = words.about_incident(each), []
    return {
        "incident_count": sum(each.count for each in groups),
        "incidents": groups[:_INCIDENTS],
        "more_incidents": sum(each.count for each in groups[_INCIDENTS:]),
        "marks": marks[:_MARKS],
    }


def about_period(
    evidence: Evidence, chosen: Bools, asked: Asked, *, is_bare: Bools | bool = False
) -> dict[str, Any]:
    """The victims are those of `chosen` that match and ran in it. A culprit may be any request.

    A bare request had token times, which were not kept.
    """
    rows, (since, until) = evidence.rows, asked.period
    victims = chosen & evidence.table.select(matches(asked)).to_series().to_numpy()
    victims &= (rows["started_at"] < until) & (ends_of(evidence) >= since)
    harm = Harm(evidence, victims, asked.period)
    incidents, findings = Incidents(evidence.tenants, rows["tenant"]), Findings(evidence)
    pairs_s: Counter[tuple[int, int]] = Counter()
    caused_s, parts_s = np.zeros(len(rows)), np.zeros(len(PARTS) - 1)
    is_told = np.zeros(len(rows), bool)
    for account in accounts(evidence, victims) if victims.any() else ():
        whole = account.blame(np.ones(len(account.rows), bool))
        replica = replica_of(evidence, account)
        incidents.add(cast(Account, _Within(account, asked.period)), whole, replica=replica)
        findings.add(account, whole)
        parts_s += account.parts.sum(axis=0)
        is_told[account.rows] = account.is_told
        for victim, (culprits, seconds) in harm.of(account):
            np.add.at(caused_s, culprits[culprits >= 0], seconds[culprits >= 0])
            tenants, places = np.unique(tenants_of(evidence, culprits), return_inverse=True)
            for tenant, its_s in zip(tenants.tolist(), np.bincount(places, seconds), strict=True):
                pairs_s[tenant, victim] += its_s

    unexplained_s = max(0.0, float(rows["duration_s"][victims].sum() - parts_s.sum()))
    parts = dict(zip(PARTS, [*parts_s.tolist(), unexplained_s], strict=True))
    is_lead_sure = findings.is_lead_sure(sum_by(rows["tenant"], caused_s, len(evidence.tenants)))
    return {
        "ran": int(victims.sum()),
        "told": int(is_told.sum()),
        "untimed": int((victims & is_bare & ~is_told).sum()),
        "delay_s": harm.delay_s,
        **_pairs(evidence, pairs_s, unknown_s=0.0 if is_lead_sure else findings.unknown_s()),
        "culprits": _culprits(evidence, caused_s),
        **_incidents(incidents.grouped(partial(named, evidence))),
        "cannot_tell": findings.cannot_tell(parts, is_lead_sure=is_lead_sure),
        "next_steps": findings.next_steps(parts),
        "warnings": evidence.warnings,
        **lanes_of(evidence, *span_of(extent(evidence.table.filter(chosen)), asked)),
    }
