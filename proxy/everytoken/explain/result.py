"""What `explain` finds. As JSON, this is `explain --json`; docs/explain.md describes the keys."""

import msgspec

from everytoken.explain.account import Cause, Kind, Part
from everytoken.explain.reuse import Reuse

SCHEMA = 1
PARTS = ("queue", "prefill", "decode", "stalled", "client", "unexplained")
# In place of the id of a culprit that has no trace. No real id has a bracket.
BYPASSED_ID, UNTRACED_ID = "(bypassed)", "(untraced)"


class Named(msgspec.Struct, kw_only=True):
    id: str
    tenant: str | None
    started_at: float
    prompt_tokens: int | None
    cached_tokens: int | None
    sequences: int = 1  # its choices and prompts
    # Of the uncached tokens of all those, by the engine's steps. It ended before the unread ones.
    read_tokens: int | None = None
    unread_tokens: int | None = None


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
    paused_s: float  # it got no tokens while other streams did
    culprits: list[Culprit]
    summary: str = ""
    cache: Reuse | None = None  # if it was captured, or the engine told its steps
    is_told: bool = False  # by the engine


class Incident(msgspec.Struct, kw_only=True):
    """All of one kind that one tenant caused on one replica. Its time is that of the worst."""

    kind: Kind
    started_at: float
    seconds: float
    requests: int
    delay_s: float  # summed over requests
    later_s: float = 0.0  # of that, through the backlog or the slower batch that a prompt left
    culprit: Named | None = None
    summary: str = ""
    count: int = 1
    tenant: str | None = None
    replica: str | None = None
    spans: list[tuple[float, float, float]] = []  # of the worst: Unix times, and the delay


class Tenant(msgspec.Struct, kw_only=True):
    tenant: str | None
    requests: int
    caused_s: float
    suffered_s: float
    engine_s: float | None = None


class Explanation(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    selection: str | None
    request_count: int
    told_count: int
    parts: dict[str, float]
    incident_count: int
    incidents: list[Incident]
    tenants: list[Tenant]
    bypassed_s: float  # the delay that they caused
    untraced_s: float
    unknown_s: float  # the delay whose culprit token times cannot tell
    is_lead_sure: bool  # neither that delay nor the outsiders' could put another first
    cannot_tell: list[str]
    cache: list[str] = []
    next_steps: list[str]
    warnings: list[str]
    requests: list[Request]
