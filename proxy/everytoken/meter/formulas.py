"""The definitions that the proxy and the judge share."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import sub, truediv

UNKNOWN = "unknown"
TIERS = ("0-4K", "4-8K", "8-16K", "16-32K", "32K+")
_TIER_STARTS = (4 * 1024, 8 * 1024, 16 * 1024, 32 * 1024)


def tier_of(prompt_tokens: float | None) -> str:
    """A tier holds its lower edge: 4,096 tokens are `4-8K`."""
    return UNKNOWN if prompt_tokens is None else TIERS[bisect_right(_TIER_STARTS, prompt_tokens)]


def time_per_output_token(first_s: float, last_s: float, tokens: int) -> float | None:
    return (last_s - first_s) / (tokens - 1) if tokens > 1 else None


def inter_token_gaps(at: Sequence[int], tokens: Sequence[int]) -> Iterator[float]:
    """For each chunk after the first, its gap over its tokens. It is a sample for each of them."""
    return map(truediv, map(sub, at[1:], at), tokens[1:])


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
    held_back_s: float = 0.0,
) -> bool | None:
    """Whether a request met the limits, or None where it says nothing about the service.

    A failure is a miss. A client's own mistake is not judged, nor is an answer that has no
    timings, nor the pace of a stream that its client held back. A client that left is a miss
    only if its first token was already late.
    """
    if outcome in (None, "client_error") or (status is not None and 400 <= status < 500):
        return None
    waited_s = duration_s if ttft_s is None else ttft_s
    late = streamed and ttft_limit_s is not None and waited_s > ttft_limit_s
    if outcome == "cancelled":
        return False if late else None
    if outcome != "ok":
        return False
    if ttft_s is None:
        return None
    slow = tpot_limit_s is not None and any(t is not None and t > tpot_limit_s for t in tpots_s)
    return not (late or (slow and not held_back_s))
