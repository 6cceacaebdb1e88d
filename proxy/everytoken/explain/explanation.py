"""Explains the chosen requests of a run, scene by scene."""

from collections.abc import Mapping
from math import isnan
from typing import Any

import numpy as np

from everytoken.explain import cache_misses, words
from everytoken.explain.curve import Bools, Floats, Ints, sum_by
from everytoken.explain.evidence import OUTCOMES, Evidence
from everytoken.explain.incidents import Incidents
from everytoken.explain.ledger import Charge, Ledger
from everytoken.explain.result import PARTS, Culprit, Explanation, Named, Request, Tenant
from everytoken.explain.scene import scenes
from everytoken.selection import Selection

_INCIDENTS = 10
_LEAST_CHARGE_S = 0.005


def selected(evidence: Evidence, selection: Selection) -> Bools:
    started_at = evidence.rows["started_at"]
    wanted = [not selection.tenants or name in selection.tenants for name in evidence.tenants]
    in_time = (selection.since_s <= started_at) & (started_at < selection.until_s)
    chosen: Bools = in_time & np.array(wanted, bool)[evidence.rows["tenant"]]
    return chosen


def _names(evidence: Evidence, row: int) -> dict[str, Any]:
    """The fields of `Named`."""
    found = evidence.rows[row]
    counts = {name: found[name] for name in ("prompt_tokens", "cached_tokens")}
    return {
        "id": evidence.ids[row],
        "tenant": evidence.tenants[found["tenant"]],
        "started_at": float(found["started_at"]),
        **{name: None if isnan(count) else int(count) for name, count in counts.items()},
    }


def _parts(ledger: Ledger) -> Floats:
    """A row for each request, and a column for each of `PARTS`."""
    known = [ledger.queue_s, ledger.prefill_s, ledger.decode_s, ledger.stalled_s, ledger.client_s]
    rounded = np.round(known, 6)
    unexplained = np.round(ledger.scene.rows["duration_s"] - rounded.sum(axis=0), 6)
    parts = np.column_stack([*rounded, unexplained])
    # What rounding leaves over is no finding: it goes to the largest part.
    dust = np.where(unexplained < 1e-5, unexplained, 0)
    parts[:, -1] -= dust
    parts[np.arange(len(parts)), parts.argmax(axis=1)] += dust
    tidy: Floats = np.round(parts, 6) + 0.0  # which also turns -0.0 into 0.0
    return tidy


def _culprits(
    evidence: Evidence, members: Ints, arrived: float, charges: list[Charge]
) -> list[Culprit]:
    grouped: dict[tuple[int, str, str], list[Charge]] = {}
    for charge in charges:
        grouped.setdefault((charge.culprit, charge.part, charge.cause), []).append(charge)
    culprits = [
        Culprit(
            **_names(evidence, members[group[0].culprit]),
            part=group[0].part,
            cause=group[0].cause,
            seconds=round(sum(charge.seconds for charge in group), 6),
            spans=[
                (round(c.start - arrived, 6), round(c.end - arrived, 6), round(c.seconds, 6))
                for c in group
            ],
        )
        for group in grouped.values()
    ]
    felt = [culprit for culprit in culprits if culprit.seconds >= _LEAST_CHARGE_S]
    return sorted(felt, key=lambda culprit: -culprit.seconds)


def _requests(evidence: Evidence, ledger: Ledger, parts: Floats, shown: Ints) -> list[Request]:
    scene, gaps = ledger.scene, ledger.scene.gaps
    paused_s = sum_by(gaps.owner, ledger.gap_unknown_s * ledger.gap_is_pause, len(scene))
    requests = []
    for member, charges in zip(shown.tolist(), ledger.charges(shown), strict=True):
        row = scene.rows[member]
        seconds = dict(zip(PARTS, parts[member].tolist(), strict=True))
        is_reported = abs(row["queue_s"] - seconds["queue"]) < 1e-3
        request = Request(
            **_names(evidence, scene.members[member]),
            outcome=OUTCOMES[row["outcome"]],
            duration_s=float(row["duration_s"]),
            parts=seconds,
            inferred=[
                part
                for part in (("decode", "stalled") if is_reported else PARTS[:4])
                if seconds[part]
            ],
            paused_s=round(min(float(paused_s[member]), seconds["unexplained"]), 6),
            culprits=_culprits(evidence, scene.members, float(scene.arrived[member]), charges),
        )
        request.summary = words.about_request(request, is_timed=bool(scene.is_timed[member]))
        requests.append(request)
    return requests


def explain(
    evidence: Evidence,
    chosen: Bools,
    *,
    slowest: int,
    selection: str | None = None,
    reuses: Mapping[str, cache_misses.Reuse] | None = None,
) -> Explanation:
    """Totals are over the chosen requests. Their culprits may be any request of the evidence."""
    rows, tenant_count = evidence.rows, len(evidence.tenants)
    is_shown = np.zeros(len(rows), bool)
    candidates = np.flatnonzero(chosen)
    is_shown[candidates[np.argsort(-rows["duration_s"][candidates], kind="stable")[:slowest]]] = 1
    totals_s = np.zeros(len(PARTS))
    caused_s, suffered_s = np.zeros(tenant_count), np.zeros(tenant_count)
    incidents = Incidents(len(rows), keep=_INCIDENTS)
    requests = []
    for scene in scenes(evidence, chosen):
        ledger = Ledger(scene)
        parts, tenants = _parts(ledger), scene.rows["tenant"]
        totals_s += parts[scene.is_subject].sum(axis=0)
        by_read_s, by_slot_s = ledger.caused()
        caused_s += sum_by(tenants, by_read_s + by_slot_s, tenant_count)
        suffered_s += sum_by(tenants, ledger.suffered_s, tenant_count)
        incidents.add(ledger, by_read_s)
        if len(shown := np.flatnonzero(scene.is_subject & is_shown[scene.members])):
            requests += _requests(evidence, ledger, parts, shown)

    cache = []
    if reuses:
        for request in requests:
            request.cache = reuses.get(request.id)
        ids = (evidence.ids[row] for row in candidates)
        cache = cache_misses.summary(reuses[each] for each in ids if each in reuses)
    worst = []
    for incident, row in incidents.worst():
        incident.culprit = None if row is None else Named(**_names(evidence, row))
        incident.summary = words.about_incident(incident)
        worst.append(incident)
    counts = np.bincount(rows["tenant"][chosen], minlength=tenant_count)
    balances = [
        Tenant(tenant=name, requests=int(count), caused_s=caused, suffered_s=suffered)
        for name, count, caused, suffered in zip(
            evidence.tenants,
            counts,
            caused_s.round(3).tolist(),
            suffered_s.round(3).tolist(),
            strict=True,
        )
        if count or caused
    ]
    balances.sort(key=lambda each: (-each.caused_s, -each.suffered_s, -each.requests))
    totals = dict(zip(PARTS, totals_s.round(6).tolist(), strict=True))
    return Explanation(
        selection=selection,
        request_count=len(candidates),
        parts=totals,
        incident_count=incidents.count,
        incidents=worst,
        tenants=balances,
        cache=cache,
        next_steps=words.next_steps(totals, incidents.delays_s, balances, worst),
        warnings=list(evidence.warnings),
        requests=sorted(requests, key=lambda request: (-request.duration_s, request.started_at)),
    )
