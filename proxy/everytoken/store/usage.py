"""What requests are billed for, and its sums by the hour."""

import msgspec

from everytoken.meter.record import Record

HOUR_S = 3600
RENAMED = "renamed"  # the source of a total whose file nothing shows to be a proxy's own

Key = tuple[object, ...]


class Usage(msgspec.Struct, gc=False):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    uncounted: int = 0  # requests of which some tokens are not known
    engine_s: float = 0.0
    untimed: int = 0  # those that an engine worked on without telling their `engine_s`
    cache_unknown: int = 0  # and those of which it did not tell the cached tokens

    def merge(self, other: "Usage", *, sign: int = 1) -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + sign * getattr(other, name))


def billed_for(record: Record) -> tuple[int, int, int, int, int, float, int, int]:
    """The fields of its `Usage`. One that is still open has none yet."""
    outcome, output, cached = record.outcome, record.output_tokens, record.cached_tokens
    if outcome is None:
        return 0, 0, 0, 0, 0, 0.0, 0, 0
    was_served = output > 0 or record.output_unknown or outcome == "ok"
    was_served |= outcome == "cancelled" and not record.unsent
    engine_s, untimed = record.engine_s or 0.0, int(was_served and record.engine_s is None)
    unknown = int(was_served and cached is None and record.leg != "decode")
    if record.leg == "prefill":  # the decoding engine's trace has the same request, in full
        return 0, 0, cached or 0, 0, 0, engine_s, untimed, unknown
    is_uncounted = was_served and (
        record.prompt_tokens is None
        or record.output_unknown
        or (record.count_source == "chunks" and output > 0)
        # Cache hits are told with the usage, at the very end.
        or (outcome != "ok" and cached is None)
    )
    prompt = record.prompt_tokens or 0
    return 1, prompt, cached or 0, output, int(is_uncounted), engine_s, untimed, unknown


class Total(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The requests of one hour that have the same names, and whose traces are gone."""

    hour: int  # its start, in Unix time
    tenant: str | None = None
    model: str
    endpoint: str
    instance: str | None = None
    labels: dict[str, str] | None = None
    cause: str  # of their traces' going: cap, dropped or purge
    source: str = ""  # of a purge's total: the mark of the file that held them
    traces: int
    first_at: float  # arrivals
    last_at: float
    usage: Usage

    @classmethod
    def of(cls, record: Record, *, cause: str = "", source: str = "") -> "Total":
        return cls(
            hour=int(record.started_at // HOUR_S) * HOUR_S,
            # Totals are kept for good, and a stranger can claim any number of names.
            tenant=None if record.status in (401, 403) else record.tenant,
            model=record.model,
            endpoint=record.endpoint,
            instance=record.instance,
            labels=record.labels,
            cause=cause,
            source=source,
            traces=1,
            first_at=record.started_at,
            last_at=record.started_at,
            usage=Usage(*billed_for(record)),
        )

    @property
    def place(self) -> Key:
        names = (self.tenant, self.model, self.endpoint, self.instance)
        return (self.hour, *names, *sorted((self.labels or {}).items()))

    @property
    def key(self) -> Key:
        return (self.cause, self.source, *self.place)

    def overlaps(self, other: "Total") -> bool:
        return self.first_at <= other.last_at and other.first_at <= self.last_at


class Totals:
    def __init__(self) -> None:
        self.rows: dict[Key, Total] = {}

    def add(self, record: Record, *, cause: str, source: str = "") -> None:
        self.merge(Total.of(record, cause=cause, source=source))

    def merge(self, total: Total) -> None:
        if (known := self.rows.get(key := total.key)) is None:
            self.rows[key] = msgspec.structs.replace(
                total, usage=msgspec.structs.replace(total.usage)
            )
            return
        known.traces += total.traces
        known.first_at = min(known.first_at, total.first_at)
        known.last_at = max(known.last_at, total.last_at)
        known.usage.merge(total.usage)

    def subtract(self, total: Total) -> None:
        if known := self.rows.get(key := total.key):
            known.traces -= total.traces
            known.usage.merge(total.usage, sign=-1)
            if known.traces <= 0:
                del self.rows[key]
