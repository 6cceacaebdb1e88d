"""What `explain` finds. As JSON, this is `explain --json`; docs/explain.md describes the keys."""

from typing import Literal

import msgspec

from everytoken.explain.cache_misses import Reuse
from everytoken.explain.ledger import Cause, Part

SCHEMA = 1
PARTS = ("queue", "prefill", "decode", "stalled", "client", "unexplained")
Kind = Literal["prefill", "full", "paused", "freeze"]


class Named(msgspec.Struct, kw_only=True):
    id: str
    tenant: str | None
    started_at: float
    prompt_tokens: int | None
    cached_tokens: int | None


class Culprit(Named, kw_only=True):
    part: Part
    seconds: float
    cause: Cause
    # From and to, in seconds after the victim's arrival, and the seconds that were this culprit's.
    spans: list[tuple[float, float, float]] = []


class Request(Named, kw_only=True):
    outcome: str | None
    duration_s: float
    parts: dict[str, float]
    inferred: list[str]  # the parts that no one reported: they follow from token times
    paused_s: float  # of `unexplained`: it got no tokens while other streams did
    culprits: list[Culprit]
    summary: str = ""
    cache: Reuse | None = None  # only for a captured request


class Incident(msgspec.Struct, kw_only=True):
    kind: Kind
    started_at: float
    seconds: float
    requests: int
    delay_s: float  # summed over those requests
    culprit: Named | None = None
    summary: str = ""


class Tenant(msgspec.Struct, kw_only=True):
    tenant: str | None
    requests: int
    caused_s: float
    suffered_s: float


class Explanation(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    selection: str | None
    request_count: int
    parts: dict[str, float]
    incident_count: int
    incidents: list[Incident]
    tenants: list[Tenant]
    cache: list[str] = []
    next_steps: list[str]
    warnings: list[str]
    requests: list[Request]
