"""Compares what a client saw, and what the proxy recorded, with what the engine was to send."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from benchmarks.relay.client import Reply
from benchmarks.soak.plan import Plan
from everytoken.meter.record import Record


class Seen(NamedTuple):
    """A response, as the client saw it."""

    outcome: str
    text: str = ""
    ids: tuple[int, ...] = ()


def read(plan: Plan, reply: Reply, *, left: bool) -> Seen:
    if reply.status != 200:
        is_ours = b"scripted" not in b"".join(reply.parts)
        by_status = {400: "rejected" if is_ours else "client_error", 413: "rejected"}
        by_status |= {502: "engine_error", 504: "timeout"}
        return Seen("cancelled" if left else by_status.get(reply.status or 0, f"{reply.status}"))
    try:
        events = (
            reply.events() if plan.kind.stream else [msgspec.json.decode(b"".join(reply.parts))]
        )
    except msgspec.DecodeError:
        return Seen("a broken event")
    chunks = [event for event in events if isinstance(event, dict)]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    text = "".join(
        choice["delta" if plan.kind.stream else "message"]["content"] for choice in choices
    )
    ids = tuple(token for choice in choices for token in choice.get("token_ids") or ())
    errors = [chunk["error"] for chunk in chunks if "error" in chunk]
    if left:
        outcome = "cancelled"
    elif plan.kind.stream and not b"".join(reply.parts[-2:]).endswith(b"\n\n"):
        outcome = "half an event"
    elif plan.kind.stream and any("usage" in chunk for chunk in chunks):
        outcome = "usage that it did not ask for"
    elif errors and errors[0]["message"] == "scripted":
        outcome = "engine_error"
    elif errors:
        outcome = "timeout" if errors[0]["code"] == 504 else "truncated"
    elif reply.whole and choices and choices[-1]["finish_reason"] != "length":
        outcome = "truncated"
    elif reply.whole and (not plan.kind.stream or events[-1] == "[DONE]"):
        outcome = "ok"
    else:
        outcome = "an end with no error"
    return Seen(outcome, text, ids)


def problems(plan: Plan, seen: Seen, record: Record | None, *, disturbed: bool) -> Iterator[str]:
    """`disturbed` says that the engine was killed, or was down, while the request was open."""
    kind, script = plan.kind, plan.script
    allowed = {kind.outcome, "engine_error", "truncated"} if disturbed else {kind.outcome}
    if seen.outcome not in allowed:
        yield f"the client saw {seen.outcome}, not {kind.outcome}"
    if record is None:
        # One that leaves before its body is read has a trace without a hash.
        if kind.habit not in ("leaves_uploading", "leaves_waiting") and kind.outcome != "rejected":
            yield "it has no trace"
        return
    # A client can leave just as the engine dies, and then either may be noticed first.
    if record.outcome not in (allowed if seen.outcome == "cancelled" else {seen.outcome}):
        yield f"the client saw {seen.outcome}, but the trace says {record.outcome}"

    count = record.output_tokens
    if seen.outcome == "ok" and record.model != script.model and not disturbed:
        yield f"the trace's model is {record.model}, not {script.model}"
    if seen.outcome == "ok" or (kind.fault in ("unfinished", "abort") and not disturbed):
        sent = script.tokens
    elif kind.fault in ("cut", "error_event", "hang") and kind.habit == "reads" and not disturbed:
        sent = script.fault_after
    else:  # a reset discards what is on its way
        sent = min(count, script.tokens)
    text, ids = script.text(0, sent), script.ids(0, sent)
    traced = [token for choice in record.choices for token in choice.token_ids or ()]
    if count != sent or traced != ids:
        yield f"the trace counts {count} tokens and has {len(traced)} ids, not the {sent} sent"
    timed = sum(size for choice in record.choices for size in choice.chunk_tokens)
    if kind.stream and timed != sent:
        yield f"the trace times {timed} tokens of {sent}"
    if record.misses:
        yield f"{record.misses} events were not measured"

    if seen.outcome == "cancelled":
        text, ids = text[: len(seen.text)], ids[: len(seen.ids)]
    if seen.text != text:
        yield "the client's text is not what was sent"
    if list(seen.ids) != (ids if plan.asks_ids else []):
        yield "the client's ids are not what was sent" if plan.asks_ids else "ids leaked"
