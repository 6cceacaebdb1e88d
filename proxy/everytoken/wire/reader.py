"""Reads one response's JSON, and undoes what the proxy's added fields did to it."""

import json
from typing import Any

import msgspec

from everytoken.wire import messages, responses
from everytoken.wire.dialects import GENERIC, recognise
from everytoken.wire.dialects.generic import body_of
from everytoken.wire.prompt_ids import Lifted, is_lifted
from everytoken.wire.reading import Json, Reading, text_in
from everytoken.wire.request import MESSAGES, RESPONSES, Added, Request

_READ_OTHER_API = {RESPONSES: responses.read, MESSAGES: messages.read}


def _parse(text: bytes) -> Json:
    try:
        event = msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError):  # NaN, a lone surrogate, a broken character
        event = json.loads(text.decode("utf-8-sig", errors="replace"))
    if not isinstance(event, dict):
        raise ValueError("not a JSON object")
    return event


def _choices_of(event: Json) -> list[Json]:
    choices: Any = event.get("choices") or []
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise ValueError("`choices` is not a list of objects")
    return choices


def _count_lifted(event: Json, choices: list[Json]) -> int:
    return sum(
        is_lifted(owner.get("prompt_token_ids")) for owner in (event, *map(body_of, choices))
    )


class Reader:
    __slots__ = ("_hide_usage", "_request", "counts_unasked", "dialect", "hide_ids")

    def __init__(self, request: Request, added: Added, *, always_ids: bool) -> None:
        self._request = request
        self._hide_usage = added.usage
        self.hide_ids = added.ids and not always_ids
        self.dialect = GENERIC
        self.counts_unasked = False

    def read(self, text: bytes, *, streamed: bool) -> tuple[Reading, bytes | None]:
        """What the JSON says, and the client's version of it: None if it is not to be sent.

        Raises ValueError or RecursionError for JSON that it cannot read.
        """
        if read_other := _READ_OTHER_API.get(self._request.endpoint):
            return read_other(_parse(text)), text
        lifted = Lifted(text)
        short = lifted.text
        event = _parse(short)
        choices = _choices_of(event)
        if self.dialect is GENERIC:
            self.dialect = recognise(event, choices)
        dialect = self.dialect
        if lifted.lengths and (
            dialect is GENERIC or _count_lifted(event, choices) != len(lifted.lengths)
        ):  # the name belongs to a field that is not ours to touch
            short, event = text, _parse(text)
            choices = _choices_of(event)
        reading = Reading(
            pieces=tuple([dialect.piece(event, c, echo=self._request.echo) for c in choices]),
            usage=dialect.usage(event, streamed=streamed),
            model=text_in(event.get("model")),
            failed=bool(event.get("error")) or event.get("object") == "error",
        )
        if reading.usage and streamed and self._request.may_add_usage:
            # Usage that we ask for comes in a chunk of its own. Any other would have come anyway.
            if self._hide_usage and not choices and not reading.failed:
                return reading, None
            self._hide_usage = False
            self.counts_unasked = True
        if self.hide_ids:
            return reading, dialect.without_ids(short, event, choices)
        return reading, dialect.with_ids(text, choices)
