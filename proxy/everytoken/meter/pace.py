"""Whether a choice's chunks showed the pace of its tokens. What they did not is never reported.

A parser can hold back a whole tool call, and an engine can hide its reasoning. Without ids, the
only sign is a usage that counts more tokens than there were chunks.
"""

from everytoken.meter.formulas import time_per_output_token
from everytoken.meter.track import Track
from everytoken.wire.reading import TOOL_CALL

_UNSEEN_TOKENS, _UNSEEN_SHARE = 2, 0.05  # the end token, and now and then half a character
_STEP_TOKENS, _STEP_CHARACTERS = 16, 64  # more than one step of speculation gives
_FASTEST_S = 1e-4  # for a token, on any engine


def saw_nearly_all(seen: int, counted: int) -> bool:
    return counted - seen <= max(_UNSEEN_TOKENS, _UNSEEN_SHARE * counted)


def observed_tpot_s(
    track: Track, *, tokens: int | None, saw_all: bool, hid_reasoning: bool
) -> float | None:
    """`tokens` is the choice's count, or None if nothing better than its chunks gives one."""
    if len(track.at_us) < 2:
        return None
    first_s, last_s = track.at_us[0] / 1e6, track.at_us[-1] / 1e6
    if tokens is None:
        is_plain = saw_all and TOOL_CALL not in track.kinds
        return time_per_output_token(first_s, last_s, track.tokens) if is_plain else None
    if track.sizes[0] > _STEP_TOKENS:  # made before the first time that was seen
        tokens -= track.sizes[0] - 1
    tpot_s = time_per_output_token(first_s, last_s, tokens)
    if saw_all or tpot_s is None:
        return tpot_s
    # Unseen tokens do no harm between the first chunk and the last, only before the first.
    began_unseen = (
        hid_reasoning or track.kinds[0] == TOOL_CALL or track.first_characters > _STEP_CHARACTERS
    )
    return None if began_unseen or tpot_s < _FASTEST_S else tpot_s
