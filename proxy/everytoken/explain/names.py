"""Says which request a row is, and what the engine read for it."""

from math import isnan

from everytoken.explain.account import BYPASSED
from everytoken.explain.evidence import Evidence
from everytoken.explain.result import BYPASSED_ID, UNTRACED_ID, Named


def outsider(culprit: int) -> str:
    return BYPASSED_ID if culprit == BYPASSED else UNTRACED_ID


def named(evidence: Evidence, row: int, at: float = 0.0) -> Named:
    """`at` stands in for the arrival of a culprit that has no trace."""
    if row < 0:
        return Named(
            id=outsider(row), tenant=None, started_at=at, prompt_tokens=None, cached_tokens=None
        )
    found = evidence.rows[row]
    prompt, cached = found["prompt_tokens"], found["cached_tokens"]
    sequences, read, unread = evidence.reading[row].tolist() if evidence.ranks else (0, 0, 0)
    return Named(
        id=evidence.id_of(row),
        tenant=evidence.tenants[found["tenant"]],
        started_at=float(found["started_at"]),
        prompt_tokens=None if isnan(prompt) else int(prompt),
        cached_tokens=None if isnan(cached) else int(cached),
        sequences=sequences or int(found["places"]),
        read_tokens=read if sequences else None,
        unread_tokens=unread if sequences else None,
    )
