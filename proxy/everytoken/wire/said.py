"""The words of an event or a whole answer, on each route: text, reasoning and tool calls.

They are read only for a request that leaves a trace, and live no longer than it is open.
"""

import json
from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec

from everytoken.wire import effort
from everytoken.wire.dialects.generic import body_of
from everytoken.wire.reading import (
    CONTENT,
    MAX_SAID_BYTES,
    REASONING,
    TOOL_CALL,
    Json,
    Said,
    count_in,
    list_in,
    object_in,
    text_in,
)

_PART_STEPS = 4
_MOST_PARTS = 4096


class _Part(TypedDict, total=False):
    text: Any
    refusal: Any


class _Item(TypedDict, total=False):
    type: Any
    name: Any
    arguments: Any
    input: Any
    content: list[_Part] | None
    summary: list[_Part] | None


class _Response(TypedDict):
    output: list[_Item]


_decode_response = msgspec.json.Decoder(_Response).decode


def _objects(value: Any) -> list[Json]:
    values = list_in(value) or ()
    effort.spend(_PART_STEPS * len(values))
    return [object_in(one) for one in values]


def _text(kind: int, *values: Any, choice: int = 0) -> Iterator[Said]:
    """The first that holds any: engines that renamed a field send it under both names."""
    if text := next(filter(None, map(text_in, values)), None):
        yield Said(choice, kind, text)


def _arguments(value: Any) -> str:
    """Most engines give a text. Messages, and some others, give the object."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def of_choices(choices: list[Json]) -> Iterator[Said]:
    for choice in choices:
        index, body = count_in(choice.get("index")) or 0, body_of(choice)
        reasoning = body.get("reasoning"), body.get("reasoning_content")
        yield from _text(REASONING, *reasoning, choice=index)
        content = body.get("content"), body.get("text"), body.get("refusal")
        yield from _text(CONTENT, *content, choice=index)
        calls = _objects(body.get("tool_calls"))
        if body.get("function_call"):
            calls = [{"function": body["function_call"]}]
        for place, call in enumerate(calls):
            custom = object_in(call.get("custom"))
            function = custom or object_in(call.get("function"))
            number = count_in(call.get("index")) if "delta" in choice else None
            yield Said(
                index,
                TOOL_CALL,
                _arguments(function.get("input" if custom else "arguments")),
                call=place if number is None else number,
                name=text_in(function.get("name")) or "",
            )


def _of_block(block: Json, place: int, *, is_whole: bool) -> Iterator[Said]:
    yield from _text(REASONING, block.get("thinking"))
    yield from _text(CONTENT, block.get("text"))
    if block.get("type") == "tool_use":
        # In a stream, an empty input is a placeholder for the deltas that follow.
        arguments = _arguments(block.get("input") if is_whole else block.get("input") or None)
        yield Said(0, TOOL_CALL, arguments, call=place, name=text_in(block.get("name")) or "")
    elif partial := text_in(block.get("partial_json")):
        yield Said(0, TOOL_CALL, partial, call=place)


def of_messages(event: Json) -> Iterator[Said]:
    if event.get("type") in ("content_block_start", "content_block_delta"):
        block = object_in(event.get("delta") or event.get("content_block"))
        yield from _of_block(block, count_in(event.get("index")) or 0, is_whole=False)
    for place, block in enumerate(_objects(event.get("content"))):
        yield from _of_block(block, place, is_whole=True)


def _of_call(item: Json, place: int, *, is_whole: bool) -> Iterator[Said]:
    if item.get("type") in ("function_call", "custom_tool_call"):
        arguments = _arguments(item.get("arguments", item.get("input")))
        name = text_in(item.get("name")) or ""
        yield Said(0, TOOL_CALL, arguments, call=place, name=name, is_restated=is_whole)


def of_responses(event: Json, text: bytes) -> Iterator[Said]:
    """`text` is the event's, of which `parse` leaves a large `output` out."""
    name, place = text_in(event.get("type")) or "", count_in(event.get("output_index")) or 0
    if name in ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta"):
        yield Said(0, TOOL_CALL, _arguments(event.get("delta")), call=place)
    elif name.endswith(".delta") and "call" not in name and "audio" not in name:
        yield from _text(REASONING if "reasoning" in name else CONTENT, event.get("delta"))
    elif name in ("response.output_item.added", "response.output_item.done"):
        yield from _of_call(object_in(event.get("item")), place, is_whole=name.endswith("done"))
    elif not name:
        output = event.get("output")
        if output is True:
            effort.decode(len(text))
            output = _decode_response(text)["output"]
        for place, item in enumerate(_objects(output)):
            yield from _of_call(item, place, is_whole=False)
            kind = REASONING if item.get("type") == "reasoning" else CONTENT
            for part in _objects(item.get("summary")) + _objects(item.get("content")):
                yield from _text(kind, part.get("text"), part.get("refusal"))


def within_limits(parts: Iterator[Said]) -> tuple[Said, ...] | None:
    """None if they cannot be read, or are more than is kept."""
    kept: list[Said] = []
    size = 0
    try:
        for part in parts:
            kept.append(part)
            size += len(part.text) + len(part.name)
            if size > MAX_SAID_BYTES or len(kept) > _MOST_PARTS:
                return None
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    return tuple(kept)
