"""One request's explanation, what it cost others, and the requests that overlapped it."""

from collections import Counter
from math import inf, isnan
from typing import Any

import numpy as np
import polars as pl

from everytoken.explain import words
from everytoken.explain.account import LEAST_WAIT_S
from everytoken.explain.accounts import accounts, backlog_until
from everytoken.explain.curve import Bools, Curve, Ints
from everytoken.explain.evidence import OUTCOMES, Evidence, stall_from
from everytoken.explain.explanation import explain
from everytoken.explain.names import named
from everytoken.explain.result import Request
from everytoken.explain.scene import scenes
from everytoken.inspector.harm import Harm, ends_of, party
from everytoken.inspector.questions import ids_meant

_MOST_LANES = 40
_MOST_VICTIMS_ASKED = 200
_LEAST_S = 0.005
_JUST_BEFORE_S = 2.0

# From and to, in seconds after the subject's arrival, the seconds lost, and the victim's part.
Loss = tuple[float, float, float, str]


def row_of(table: pl.DataFrame, request_id: str, started_at: float | None) -> int | None:
    rows = table.select("id", "started_at").with_row_index()
    if started_at is not None:
        rows = rows.filter(started_at=started_at)
    for meant in ids_meant(request_id):
        if len(found := rows.filter(id=meant)):
            return int(found.sort("started_at")["index"][-1])
    return None


def _lane(evidence: Evidence, row: int, losses: list[Loss]) -> dict[str, object]:
    found = evidence.rows[row]
    return {
        "id": evidence.id_of(row),
        "tenant": evidence.tenants[found["tenant"]],
        "outcome": OUTCOMES[found["outcome"]],
        "started_at": float(found["started_at"]),
        "first_s": None if isnan(found["first_s"]) else float(found["first_s"]),
        "duration_s": float(found["duration_s"]),
        "losses": losses,
    }


def _cost(
    evidence: Evidence, row: int, others: Bools
) -> tuple[list[dict[str, Any]], dict[int, list[Loss]]]:
    """The delay that it caused to each tenant, and when it struck those who suffered most."""
    arrived = float(evidence.rows["started_at"][row])
    harm = Harm(evidence, others, (-inf, inf))
    by_tenant_s: Counter[int] = Counter()
    losses: dict[int, list[Loss]] = {}
    for account in accounts(evidence, others) if others.any() else ():
        for tenant, (culprits, seconds) in harm.of(account):
            by_tenant_s[tenant] += seconds[culprits == row].sum()
        if max(by_tenant_s.values(), default=0) < _LEAST_S:
            continue
        for victim in np.argsort(-account.suffered_s)[:_MOST_VICTIMS_ASKED].tolist():
            own = [each for each in account.charges(victim) if each.culprit == row]
            if sum(each.seconds for each in own) >= _LEAST_S:
                losses[int(account.rows[victim])] = [
                    (each.start - arrived, each.end - arrived, each.seconds, each.part)
                    for each in own
                ]
    cost = [
        {"victim": party(evidence, tenant), "seconds": float(seconds)}
        for tenant, seconds in by_tenant_s.most_common()
        if seconds >= _LEAST_S
    ]
    return cost, losses


def _ongoing(evidence: Evidence, row: int, others: Ints, request: Request) -> dict[str, Any] | None:
    """A wait for a first token that goes on, where no stream shows `explain` what the engine does.

    The first token of the request ahead of it will settle whether that one's prompt was the cause.
    """
    rows, is_stream = evidence.rows, evidence.table["stream"].to_numpy()
    waited_s = request.parts["unexplained"]
    others = others[rows["outcome"][others] == OUTCOMES.index(None)]
    is_waiting = not (request.outcome or rows["chunks"][row]) and is_stream[row]
    if not is_waiting or waited_s < LEAST_WAIT_S or rows["chunks"][others].any():
        return None
    ahead_s = rows["started_at"][row] - rows["started_at"][others]
    # One that is not streamed shows no first token, so only the time of its arrival speaks.
    suspects = others[(ahead_s > 0) & (is_stream[others] | (ahead_s < _JUST_BEFORE_S))]
    if not len(suspects):
        return None
    first = int(suspects[rows["started_at"][suspects].argmin()])
    return {"seconds": waited_s, "suspect": named(evidence, first), "more": len(suspects) - 1}


def _stalls(evidence: Evidence, is_subject: Bools, request: Request) -> dict[str, Any]:
    """What `explain` takes for a stall: a slow gap, unless it is steady and no one caused it."""
    scene = next(scenes(evidence, is_subject))
    (subject,), gaps = np.flatnonzero(scene.is_subject), scene.gaps
    is_steady = (gaps.owner == subject) & gaps.is_steady
    start, end = (each[is_steady] - scene.arrived[subject] for each in (gaps.start, gaps.end))
    halts = (each for each in request.culprits if each.cause != "bunching")  # which is a pace
    spans = np.array([span for each in halts for span in each.spans]).reshape(-1, 3)
    is_paced = Curve.of(spans[:, 0], spans[:, 1]).area(start, end) < (end - start) / 10
    return {
        "pace_s": float(scene.pace[subject]),
        "stall_from_s": float(stall_from(scene.pace)[subject]),
        "paced": np.column_stack([start, end])[is_paced].round(6).tolist(),
    }


def tell(evidence: Evidence, row: int) -> dict[str, Any]:
    rows = evidence.rows
    is_subject = np.arange(len(rows)) == row
    (request,) = explain(evidence, is_subject, slowest=1).requests
    started_at, ended_at = rows["started_at"], ends_of(evidence)
    overlap_s = np.minimum(ended_at, ended_at[row]) - np.maximum(started_at, started_at[row])
    is_beside = (rows["engine"] == rows["engine"][row]) & ~is_subject
    is_other = is_beside & (overlap_s > 0)
    is_behind = (started_at >= started_at[row]) & (started_at <= backlog_until(evidence, row))
    others = np.flatnonzero(is_other)
    cost, losses = _cost(evidence, row, is_other | is_beside & is_behind)
    blamed_s = {(each.id, each.started_at): each.seconds for each in reversed(request.culprits)}
    ranked = sorted(
        others.tolist(),
        key=lambda other: (
            -blamed_s.get((evidence.id_of(other), started_at[other]), 0)
            - sum(seconds for _, _, seconds, _ in losses.get(other, ())),
            -overlap_s[other],
        ),
    )
    return {
        "request": request,
        "sentences": [words.about_culprit(culprit) for culprit in request.culprits],
        "ongoing": _ongoing(evidence, row, others, request),
        "cost": cost,
        **_stalls(evidence, is_subject, request),
        "lanes": [
            _lane(evidence, each, losses.get(each, [])) for each in (row, *ranked[:_MOST_LANES])
        ],
        "overlapping": len(others),
        "has_open": bool((rows["outcome"][is_other | is_subject] == OUTCOMES.index(None)).any()),
    }
