"""The definitions that the proxy and the judge share."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from everytoken.meter.record import Outcome, Record

UNKNOWN = "unknown"
SLO_RESULTS = ("met", "missed", UNKNOWN)
FAILURES: tuple[Outcome, ...] = ("engine_error", "truncated", "timeout", "rejected")
TIERS = ("0-4K", "4-8K", "8-16K", "16-32K", "32K+")
_TIER_STARTS = (4 * 1024, 8 * 1024, 16 * 1024, 32 * 1024)


def tier_of(prompt_tokens: float | None) -> str:
    """A tier holds its lower edge: 4,096 tokens are `4-8K`."""
    return UNKNOWN if prompt_tokens is None else TIERS[bisect_right(_TIER_STARTS, prompt_tokens)]


def time_per_output_token(first_s: float, last_s: float, tokens: int) -> float | None:
    return (last_s - first_s) / (tokens - 1) if tokens > 1 else None


def longest_answer(output_tokens: int, choice_tokens: Sequence[int]) -> int:
    """Choices are made side by side. Where only their sum was counted, their mean stands in."""
    return max([*choice_tokens, -(-output_tokens // max(len(choice_tokens), 1))])


def allowed_duration_s(
    tokens: int, *, ttft_limit_s: float | None, tpot_limit_s: float | None
) -> float | None:
    """What the limits give a whole answer. None if it has no count, or needs a missing limit."""
    if tokens < 1 or ttft_limit_s is None or (tokens > 1 and tpot_limit_s is None):
        return None
    return ttft_limit_s + (tokens - 1) * (tpot_limit_s or 0.0)


def most_tokens(
    *, max_tokens: int | None, max_model_len: int | None, engine_tokens: int | None
) -> int:
    """How many tokens a client that left can have been waiting for. 0 if nothing bounds them."""
    the_next = None if engine_tokens is None else engine_tokens + 1
    return min(filter(None, (max_tokens, max_model_len, the_next)), default=0)


def _is_4xx(status: int | None) -> bool:
    return status is not None and 400 <= status < 500


def is_failure(outcome: str | None, status: int | None) -> bool:
    """Whether the service failed. A 4xx, such as for too slow an upload, is the client's doing."""
    return outcome in FAILURES and not _is_4xx(status)


def meets_slo(
    outcome: str | None,
    duration_s: float,
    ttft_s: float | None,
    tpots_s: Iterable[float | None],
    *,
    streamed: bool,
    ttft_limit_s: float | None,
    tpot_limit_s: float | None,
    status: int | None = None,
    upload_s: float = 0.0,
    held_back_s: float = 0.0,
    tokens: int = 0,
) -> bool | None:
    """Whether a request met the limits, or None where that is not shown.

    A failure is a miss. A client's own mistake is not judged, nor is the time of its upload, nor
    the pace of a stream that it held back. An answer that came whole is judged by its duration and
    `tokens`, its `longest_answer`. A client that left is a miss only if it was already kept too
    long: for its stream's first token, or for a whole answer of `tokens`, then its `most_tokens`.
    """
    if is_failure(outcome, status):
        return False
    if outcome not in ("ok", "cancelled") or _is_4xx(status):
        return None
    waited_s = (duration_s if ttft_s is None else ttft_s) - upload_s
    late = streamed and ttft_limit_s is not None and waited_s > ttft_limit_s
    if outcome == "ok" and ttft_s is not None:
        slow = tpot_limit_s is not None and max(filter(None, tpots_s), default=0) > tpot_limit_s
        return not (late or (slow and not held_back_s))
    limit_s = allowed_duration_s(tokens, ttft_limit_s=ttft_limit_s, tpot_limit_s=tpot_limit_s)
    in_time = None if limit_s is None else duration_s - upload_s - held_back_s <= limit_s
    if outcome == "ok":
        return in_time
    return False if late or in_time is False else None


def _tokens_seen(record: Record) -> int:
    return longest_answer(record.output_tokens, [c.output_tokens for c in record.choices])


def record_meets_slo(
    record: Record, *, ttft_limit_s: float | None, tpot_limit_s: float | None
) -> bool | None:
    tokens = 0  # which a whole stream does not need
    if record.outcome == "cancelled":
        tokens = most_tokens(
            max_tokens=record.max_tokens,
            max_model_len=record.max_model_len,
            engine_tokens=record.engine_tokens,
        )
    elif record.ttft_s is None:
        tokens = _tokens_seen(record)
    return meets_slo(
        record.outcome,
        record.duration_s,
        record.ttft_s,
        [choice.tpot_s for choice in record.choices],
        streamed=record.stream,
        ttft_limit_s=ttft_limit_s,
        tpot_limit_s=tpot_limit_s,
        status=record.status,
        upload_s=record.upload_s or 0.0,
        held_back_s=record.held_back_s,
        tokens=tokens,
    )


def slo_result(
    record: Record, *, ttft_limit_s: float | None, tpot_limit_s: float | None
) -> str | None:
    """One of `SLO_RESULTS`. None for a client's mistake, and for a client that left in good time.

    It is unknown if it may have missed, but the count or the limit that would show it is lacking.
    """
    met = record_meets_slo(record, ttft_limit_s=ttft_limit_s, tpot_limit_s=tpot_limit_s)
    if met is not None:
        return "met" if met else "missed"
    if record.outcome != "cancelled":
        return UNKNOWN if record.outcome == "ok" else None
    if record.engine_tokens is not None or not (record.output_unknown or record.output_tokens):
        return None
    limit_s = allowed_duration_s(
        _tokens_seen(record) + 1, ttft_limit_s=ttft_limit_s, tpot_limit_s=tpot_limit_s
    )
    served_s = record.duration_s - (record.upload_s or 0.0) - record.held_back_s
    return UNKNOWN if limit_s and served_s > limit_s else None
