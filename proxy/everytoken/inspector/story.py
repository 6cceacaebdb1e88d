"""One request's explanation, with the requests that overlapped it.

As a program, it reads traces from standard input, and tells the story of the first.
"""

import sys
from math import isnan

import msgspec
import numpy as np

from everytoken.explain.evidence import OUTCOMES, Evidence, evidence_of
from everytoken.explain.explanation import explain
from everytoken.explain.words import about_culprit
from everytoken.meter.record import Record

_MOST_LANES = 40


def _lane(evidence: Evidence, row: int) -> dict[str, object]:
    found = evidence.rows[row]
    return {
        "id": evidence.ids[row],
        "tenant": evidence.tenants[found["tenant"]],
        "outcome": OUTCOMES[found["outcome"]],
        "started_at": float(found["started_at"]),
        "first_s": None if isnan(found["first_s"]) else float(found["first_s"]),
        "duration_s": float(found["duration_s"]),
    }


def tell(evidence: Evidence, row: int) -> bytes:
    rows = evidence.rows
    (request,) = explain(evidence, np.arange(len(rows)) == row, slowest=1).requests
    started_at, ended_at = rows["started_at"], rows["started_at"] + rows["duration_s"]
    overlap_s = np.minimum(ended_at, ended_at[row]) - np.maximum(started_at, started_at[row])
    others = np.flatnonzero((overlap_s > 0) & (rows["engine"] == rows["engine"][row]))
    others = others[others != row]
    blamed_s = {(each.id, each.started_at): each.seconds for each in reversed(request.culprits)}
    ranked = sorted(
        others.tolist(),
        key=lambda other: (
            -blamed_s.get((evidence.ids[other], started_at[other]), 0),
            -overlap_s[other],
        ),
    )
    story = {
        "request": request,
        "sentences": [about_culprit(culprit) for culprit in request.culprits],
        "lanes": [_lane(evidence, each) for each in (row, *ranked[:_MOST_LANES])],
        "overlapping": len(others),
    }
    return msgspec.json.encode(story)


if __name__ == "__main__":
    records = map(msgspec.json.Decoder(Record).decode, sys.stdin.buffer)
    sys.stdout.buffer.write(tell(evidence_of(records), 0))
