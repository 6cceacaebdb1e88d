"""A reply as vLLM spells it on each route, streamed or whole."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from benchmarks.mutations.reply import Reply
from everytoken.wire.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES

Json = dict[str, Any]
MODEL = "m"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}


def _event(payload: Json) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    data = json.dumps(payload, separators=(",", ":"), ensure_ascii=False)
    return f"{name}data: {data}\n\n".encode()


def _usage(reply: Reply, route: str) -> Json | None:
    prompt, cached, output = reply.prompt_tokens, reply.cached_tokens, len(reply.ids)
    if not reply.has_usage:
        return None
    if route == MESSAGES:
        counts = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached}
        return {**counts, "output_tokens": output}
    names = ("input", "output") if route == RESPONSES else ("prompt", "completion")
    return {
        f"{names[0]}_tokens": prompt,
        f"{names[1]}_tokens": output,
        f"{names[0]}_tokens_details": {"cached_tokens": cached},
    }


def _choices(route: str, choices: list[Json], **more: Any) -> Json:
    kind = "chat.completion.chunk" if route == CHAT else "text_completion"
    return {"id": "c", "object": kind, "created": 1, "model": MODEL, "choices": choices, **more}


def _delta(kind: str, number: int, text: str) -> Json:
    if kind in ("name", "arguments"):
        return {"tool_calls": [{"index": number, "function": {kind: text}}]}
    return {"content" if kind == "text" else kind: text}


def _stream_of_choices(reply: Reply, route: str, body: Json) -> Iterator[bytes]:
    has_ids, ids = bool(body.get("return_token_ids")), reply.ids
    prompt = {"prompt_token_ids": [5] * reply.prompt_tokens if has_ids else None}
    pieces = [*reply.pieces(), ("text", 0, "")]
    for at, (kind, number, text) in enumerate(pieces):
        is_last = at == len(pieces) - 1
        choice: Json = {"index": 0}
        choice |= {"delta": _delta(kind, number, text)} if route == CHAT else {"text": text}
        choice |= {"logprobs": None, "finish_reason": reply.finish if is_last else None}
        if route == COMPLETIONS:
            choice |= {"stop_reason": None, **(prompt if at == 0 else {"prompt_token_ids": None})}
        choice["token_ids"] = (ids[at:] if is_last else ids[at : at + 1]) if has_ids else None
        chunk = _event(_choices(route, [choice]))
        if at == 0 and route == CHAT:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}}
            chunk = _event(_choices(route, [role], **prompt)) + chunk
        if is_last and (body.get("stream_options") or {}).get("include_usage") and reply.has_usage:
            chunk += _event(_choices(route, [], usage=_usage(reply, route)))
        yield chunk + b"data: [DONE]\n\n" * is_last


def _whole_choices(reply: Reply, route: str, body: Json) -> Json:
    has_ids = bool(body.get("return_token_ids"))
    prompt = {"prompt_token_ids": [5] * reply.prompt_tokens if has_ids else None}
    choice: Json = {"index": 0, "finish_reason": reply.finish}
    choice["token_ids"] = reply.ids if has_ids else None
    if route == COMPLETIONS:
        choice |= {"text": "".join(text for _, _, text in reply.pieces()), **prompt}
        return _choices(route, [choice], usage=_usage(reply, route))
    choice["message"] = {
        "content": "".join(reply.text) or None,
        "reasoning": "".join(reply.reasoning) or None,
        "tool_calls": [{"type": "function", "function": vars(call)} for call in reply.calls],
    }
    return _choices(route, [choice], usage=_usage(reply, route), **prompt)


def _blocks(reply: Reply) -> Iterator[tuple[str, list[str]]]:
    """The reasoning, the text and each call, with their tokens. A call's first is its name."""
    for (kind, _), pieces in groupby(
        reply.pieces(), key=lambda piece: (piece[0].replace("name", "arguments"), piece[1])
    ):
        yield kind, [text for _, _, text in pieces]


def _message(reply: Reply, content: list[Json], *, is_whole: bool) -> Json:
    message = {"id": "c", "type": "message", "role": "assistant", "content": content}
    reason = _STOP_REASONS[reply.finish] if is_whole else None
    return {**message, "model": MODEL, "stop_reason": reason, "usage": _usage(reply, MESSAGES)}


def _stream_of_messages(reply: Reply) -> Iterator[bytes]:
    held = _event({"type": "message_start", "message": _message(reply, [], is_whole=False)})
    for index, (kind, tokens) in enumerate(_blocks(reply)):
        name = {"reasoning": "thinking", "text": "text", "arguments": "partial_json"}[kind]
        block: Json = {"type": name, name: ""}
        if kind == "arguments":
            block = {"type": "tool_use", "id": "t", "name": tokens.pop(0), "input": {}}
        held += _event({"type": "content_block_start", "content_block": block, "index": index})
        for token in tokens:
            delta = {"type": f"{name.replace('partial', 'input')}_delta", name: token}
            yield held + _event({"type": "content_block_delta", "delta": delta, "index": index})
            held = b""
        held += _event({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": _STOP_REASONS[reply.finish]}, "usage": _usage(reply, MESSAGES)}
    yield held + _event({"type": "message_delta", **end}) + _event({"type": "message_stop"})


def _whole_message(reply: Reply) -> Json:
    """Raises ValueError for arguments that are no JSON, which vLLM answers with an error."""
    content: list[Json] = []
    for kind, tokens in _blocks(reply):
        if kind == "arguments":
            call = {"name": tokens[0], "input": json.loads("".join(tokens[1:]))}
            content.append({"type": "tool_use", "id": "t", **call})
        else:
            name = "thinking" if kind == "reasoning" else "text"
            content.append({"type": name, name: "".join(tokens)})
    return _message(reply, content, is_whole=True)


def _item(kind: str, tokens: list[str]) -> Json:
    if kind == "arguments":
        return {"type": "function_call", "name": tokens[0], "arguments": "".join(tokens[1:])}
    part = {"type": "output_text" if kind == "text" else "reasoning_text", "text": "".join(tokens)}
    return {"type": "message" if kind == "text" else kind, "content": [part]}


def _response(reply: Reply) -> Json:
    status = "incomplete" if reply.finish == "length" else "completed"
    output = [_item(kind, tokens) for kind, tokens in _blocks(reply)]
    usage = _usage(reply, RESPONSES)
    return {"id": "r", "model": MODEL, "status": status, "output": output, "usage": usage}


def _stream_of_responses(reply: Reply) -> Iterator[bytes]:
    opening = {"id": "r", "model": MODEL, "status": "in_progress"}
    held = _event({"type": "response.created", "response": opening})
    for index, (kind, tokens) in enumerate(_blocks(reply)):
        at, is_call = {"output_index": index}, kind == "arguments"
        name = {"reasoning": "reasoning_text", "text": "output_text"}.get(kind)
        item = _item(kind, tokens[:is_call])
        held += _event({"type": "response.output_item.added", "item": item, **at})
        for token in tokens[is_call:]:
            delta = {"type": f"response.{name or 'function_call_arguments'}.delta", "delta": token}
            yield held + _event({**delta, **at})
            held = b""
        held += _event({"type": "response.output_item.done", "item": _item(kind, tokens), **at})
    yield held + _event({"type": "response.completed", "response": _response(reply)})


def chunks(reply: Reply, route: str, body: Json) -> list[bytes]:
    """A stream, with about a chunk for each token."""
    if route == MESSAGES:
        return list(_stream_of_messages(reply))
    if route == RESPONSES:
        return list(_stream_of_responses(reply))
    return list(_stream_of_choices(reply, route, body))


def whole(reply: Reply, route: str, body: Json) -> Json:
    if route == MESSAGES:
        return _whole_message(reply)
    return _response(reply) if route == RESPONSES else _whole_choices(reply, route, body)
