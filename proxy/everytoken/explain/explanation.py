"""Explains the chosen requests of a run, account by account."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from msgspec.structs import asdict

from everytoken.explain import advice, reuse, words
from everytoken.explain.account import (
    BYPASSED,
    LEAST_WAIT_S,
    UNTRACED,
    Account,
    Blame,
    Blamed,
    Charge,
)
from everytoken.explain.accounts import accounts, replica_of
from everytoken.explain.curve import Bools, Floats, sum_by
from everytoken.explain.evidence import OUTCOMES, Evidence
from everytoken.explain.incidents import Incidents
from everytoken.explain.names import named
from everytoken.explain.result import (
    PARTS,
    Culprit,
    Explanation,
    Request,
    Tenant,
)
from everytoken.explain.reuse import Key, Reuse
from everytoken.selection import Selection

_INCIDENTS = 10
_LEAST_CHARGE_S = 0.005


def selected(evidence: Evidence, selection: Selection) -> Bools:
    started_at = evidence.rows["started_at"]
    wanted = [selection.has_tenant(name) for name in evidence.tenants]
    in_time = (selection.since_s <= started_at) & (started_at < selection.until_s)
    chosen: Bools = in_time & np.array(wanted, bool)[evidence.rows["tenant"]]
    return chosen


def _parts(evidence: Evidence, account: Account) -> Floats:
    """A row for each request, and a column for each of `PARTS`."""
    known = np.round(account.parts, 6)
    unexplained = np.round(evidence.rows["duration_s"][account.rows] - known.sum(axis=1), 6)
    parts = np.column_stack([known, unexplained])
    # What rounding leaves over is no finding: it goes to the largest part.
    dust = np.where(unexplained < 1e-5, unexplained, 0)
    parts[:, -1] -= dust
    parts[np.arange(len(parts)), parts.argmax(axis=1)] += dust
    return np.asarray(np.round(parts, 6) + 0.0, float)  # which also turns -0.0 into 0.0


def _spans(charges: list[Charge], arrived: float) -> list[tuple[float, float, float]]:
    """Those that touch are one."""
    spans: list[list[float]] = []
    for charge in sorted(charges, key=lambda charge: charge.start):
        if spans and charge.start <= spans[-1][1] + 1e-5:
            spans[-1][1:] = max(spans[-1][1], charge.end), spans[-1][2] + charge.seconds
        else:
            spans.append([charge.start, charge.end, charge.seconds])
    return [
        (round(start - arrived, 6), round(end - arrived, 6), round(seconds, 6))
        for start, end, seconds in spans
    ]


def _culprits(evidence: Evidence, arrived: float, charges: list[Charge]) -> list[Culprit]:
    grouped: dict[tuple[int, str, str], list[Charge]] = {}
    for charge in charges:
        grouped.setdefault((charge.culprit, charge.part, charge.cause), []).append(charge)
    culprits = [
        Culprit(
            **asdict(named(evidence, group[0].culprit, group[0].start)),
            part=group[0].part,
            cause=group[0].cause,
            seconds=round(seconds, 6),
            spans=_spans(group, arrived),
        )
        for group in grouped.values()
        if (seconds := sum(charge.seconds for charge in group)) >= _LEAST_CHARGE_S
    ]
    return sorted(culprits, key=lambda culprit: -culprit.seconds)


def _request(evidence: Evidence, account: Account, at: int, parts: Floats) -> Request:
    row = evidence.rows[account.rows[at]]
    seconds = dict(zip(PARTS, parts.tolist(), strict=True))
    is_reported = abs(row["queue_s"] - seconds["queue"]) < 1e-3
    inferred = () if account.is_told else ("decode", "stalled") if is_reported else PARTS[:4]
    paused_in = seconds["stalled" if account.is_told else "unexplained"]
    request = Request(
        **asdict(named(evidence, account.rows[at])),
        outcome=OUTCOMES[row["outcome"]],
        duration_s=float(row["duration_s"]),
        parts=seconds,
        inferred=[part for part in inferred if seconds[part]],
        paused_s=round(min(float(account.paused_s[at]), paused_in), 6),
        culprits=_culprits(evidence, float(row["started_at"]), account.charges(at)),
        is_told=account.is_told,
    )
    request.summary = words.about_request(request, is_timed=bool(row["chunks"]))
    return request


def _by_tenant(evidence: Evidence, blame: dict[Blamed, Blame]) -> Floats:
    """An entry for each tenant, and at the end for UNTRACED and BYPASSED, which so are indices."""
    size = len(evidence.tenants) + 2
    seconds = np.zeros(size)
    for culprit, caused_s in blame.values():
        whose = np.where(culprit < 0, size + culprit, evidence.rows["tenant"][culprit.clip(0)])
        seconds += sum_by(whose, caused_s, size)
    return seconds


def _tenants(
    evidence: Evidence, chosen: Bools, *, caused_s: Floats, suffered_s: Floats
) -> list[Tenant]:
    rows = {name: evidence.rows[name][chosen] for name in ("tenant", "engine_s")}
    size = len(evidence.tenants)
    counts = np.bincount(rows["tenant"], minlength=size)
    priced = np.bincount(rows["tenant"][~np.isnan(rows["engine_s"])], minlength=size)
    engine_s = sum_by(rows["tenant"], np.nan_to_num(rows["engine_s"]), size)
    tenants = [
        Tenant(
            tenant=name,
            requests=int(counts[at]),
            caused_s=round(float(caused_s[at]), 3),
            suffered_s=round(float(suffered_s[at]), 3),
            engine_s=round(float(engine_s[at]), 3) if priced[at] else None,
        )
        for at, name in enumerate(evidence.tenants)
        if counts[at] or caused_s[at] >= 0.0005
    ]
    return sorted(tenants, key=lambda each: (-each.caused_s, -each.suffered_s, -each.requests))


def _outsiders_may_lead(caused_s: Floats) -> bool:
    """What is untraced may be any tenant's."""
    second_s, first_s = np.sort(np.append(caused_s[:UNTRACED], [0, 0]))[-2:]
    is_much = max(caused_s[UNTRACED], caused_s[BYPASSED]) >= LEAST_WAIT_S
    return bool(is_much and first_s < max(second_s + caused_s[UNTRACED], caused_s[BYPASSED]))


def explain(
    evidence: Evidence,
    chosen: Bools,
    *,
    slowest: int,
    selection: str | None = None,
    captured: Mapping[Key, Reuse] | None = None,
) -> Explanation:
    """Totals are over the chosen requests. Their culprits may be any request of the evidence."""
    rows, tenant_count = evidence.rows, len(evidence.tenants)
    is_shown = np.zeros(len(rows), bool)
    candidates = np.flatnonzero(chosen)
    is_shown[candidates[np.argsort(-rows["duration_s"][candidates], kind="stable")[:slowest]]] = 1
    totals_s, prefill_s = np.zeros(len(PARTS)), np.zeros(len(rows))
    caused_s, suffered_s = np.zeros(tenant_count + 2), np.zeros(tenant_count)
    incidents = Incidents(evidence.tenants, rows["tenant"])
    findings = advice.Findings(evidence)
    requests: dict[int, Request] = {}
    told_count = 0
    for account in accounts(evidence, chosen):
        parts, blame = _parts(evidence, account), account.blame(np.ones(len(account.rows), bool))
        replica = replica_of(evidence, account)
        totals_s += parts.sum(axis=0)
        prefill_s[account.rows] = parts[:, PARTS.index("prefill")]
        told_count += len(account.rows) * account.is_told
        caused_s += _by_tenant(evidence, blame)
        suffered_s += sum_by(rows["tenant"][account.rows], account.suffered_s, tenant_count)
        incidents.add(account, blame, replica=replica)
        findings.add(account, blame)
        for at in np.flatnonzero(is_shown[account.rows]).tolist():
            requests[int(account.rows[at])] = _request(evidence, account, at, parts[at])
        del account, blame  # the next account, or the cache's misses, need their room

    caused_s[caused_s < 0] = 0  # rounding leaves dust of blame that was passed on
    reuses = reuse.Reuses(evidence, captured, prefill_s=prefill_s)
    for row, request in requests.items():
        request.cache = reuses.of(row)
    grouped = incidents.grouped(partial(named, evidence))
    for incident in grouped[:_INCIDENTS]:
        incident.summary = words.about_incident(incident)
    totals = dict(zip(PARTS, totals_s.round(6).tolist(), strict=True))
    tenants = _tenants(evidence, chosen, caused_s=caused_s, suffered_s=suffered_s)
    is_lead_sure = findings.is_lead_sure(caused_s[:tenant_count])
    return Explanation(
        selection=selection,
        request_count=len(candidates),
        told_count=told_count,
        parts=totals,
        incident_count=sum(incident.count for incident in grouped),
        incidents=grouped[:_INCIDENTS],
        tenants=tenants,
        bypassed_s=round(float(caused_s[BYPASSED]), 3),
        untraced_s=round(float(caused_s[UNTRACED]), 3),
        unknown_s=round(findings.unknown_s(), 3),
        is_lead_sure=is_lead_sure and not _outsiders_may_lead(caused_s),
        cannot_tell=findings.cannot_tell(totals, is_lead_sure=is_lead_sure),
        cache=reuses.summary(candidates),
        next_steps=findings.next_steps(
            totals, leader=tenants[0] if tenants and is_lead_sure else None
        ),
        warnings=list(evidence.warnings),
        requests=sorted(requests.values(), key=lambda each: (-each.duration_s, each.started_at)),
    )
