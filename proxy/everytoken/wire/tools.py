"""The tools that a request offers, as far as it takes to tell whether a call of one is valid."""

import msgspec

from everytoken.wire import effort

# By name: the members that its arguments must have, or None for a tool that takes free text.
Tools = dict[str, tuple[str, ...] | None]

_MOST_NAMES = 1 << 14  # of tools and of their members, together
_MOST_CHARACTERS = 1 << 20


class _Schema(msgspec.Struct, gc=False):
    required: list[str] | None = None


class _Tool(msgspec.Struct, gc=False):
    type: str | None = None
    name: str | None = None
    parameters: _Schema | None = None
    input_schema: _Schema | None = None  # Messages
    function: "_Tool | None" = None  # chat
    custom: "_Tool | None" = None
    tools: "list[_Tool] | None" = None  # a namespace of Responses


_decode = msgspec.json.Decoder(list[_Tool] | None).decode


def offered(text: msgspec.Raw | None) -> Tools | None:
    """None if they cannot be read, or are more than is kept."""
    if not text:
        return {}
    effort.skim(4 * len(text))
    try:
        pending = _decode(text) or []
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    tools: Tools = {}
    names = characters = 0
    while pending:
        effort.spend(2)
        outer = pending.pop()
        pending += outer.tools or ()
        tool = outer.function or outer.custom or outer
        schema = tool.parameters or tool.input_schema
        required = tuple((schema and schema.required) or ())
        names += 1 + len(required)
        if names > _MOST_NAMES:
            return None
        characters += len(tool.name or "") + sum(map(len, required))
        if tool.name and outer.tools is None:
            tools[tool.name] = None if outer.type == "custom" and not schema else required
    return tools if characters <= _MOST_CHARACTERS else None
