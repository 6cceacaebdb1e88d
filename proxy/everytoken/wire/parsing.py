"""An engine's JSON as Python objects, less the bulky parts that the proxy never looks into."""

import json
from typing import Any

import msgspec

from everytoken.wire import effort
from everytoken.wire.reading import Json

_WHOLE_BYTES = 1 << 15
# As objects, these take fifteen times their size. Only whether they are empty matters.
_BULKY = frozenset(
    (
        *("logprobs", "prompt_logprobs", "routed_experts", "hidden_states"),
        *("output", "tools", "instructions", "input_messages", "output_messages"),
    )
)
_LONGEST_EMPTY = 16

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_choices = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def _pruned(members: dict[str, msgspec.Raw], *, is_top: bool = False) -> Json:
    effort.spend(len(members))
    pruned: Json = {}
    for key, raw in members.items():
        if key in _BULKY and len(raw) > _LONGEST_EMPTY:
            pruned[key] = True
        elif is_top and key in ("choices", "response") and len(raw) > _WHOLE_BYTES:
            effort.skim(2 * len(raw))
            is_list = key == "choices"
            pruned[key] = (
                list(map(_pruned, _decode_choices(raw)))
                if is_list
                else _pruned(_decode_members(raw))
            )
        else:
            is_string = memoryview(raw)[0] == ord('"')
            (effort.skim if is_string else effort.decode)(len(raw))
            pruned[key] = msgspec.json.decode(raw)
    return pruned


def parse(text: bytes) -> Json:
    """Raises ValueError or RecursionError for what is not a JSON object."""
    event: Any
    try:
        if len(text) <= _WHOLE_BYTES:
            effort.decode(len(text))
            event = msgspec.json.decode(text)
        else:
            effort.skim(len(text))
            event = _pruned(_decode_members(text), is_top=True)
    except (ValueError, msgspec.DecodeError):  # NaN, a lone surrogate, a broken character
        effort.decode(2 * len(text))
        event = json.loads(text.decode("utf-8-sig", errors="replace"))
    if not isinstance(event, dict):
        raise ValueError("not a JSON object")
    return event
