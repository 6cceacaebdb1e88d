"""Reads one response's JSON, and undoes what the proxy's added fields did to it."""

from typing import Any

import msgspec

from everytoken.wire import added_usage, effort, messages, responses, said, sse
from everytoken.wire.dialects import GENERIC, recognise
from everytoken.wire.dialects.generic import body_of
from everytoken.wire.errors import Opening
from everytoken.wire.jsonedit import Text
from everytoken.wire.lens import Lens
from everytoken.wire.parsing import parse
from everytoken.wire.prompt_ids import Lifted, is_lifted
from everytoken.wire.reading import (
    MAX_CHOICES,
    MAX_KEPT_TOKENS,
    Json,
    Piece,
    Reading,
    count_in,
    name_in,
    object_in,
    queue_s_in,
)
from everytoken.wire.request import MESSAGES, RESPONSES, Added, Request

_CHOICE_STEPS = 20
_NOTHING = Reading()


def _choices_of(event: Json) -> list[Json]:
    choices: Any = event.get("choices") or []
    if not isinstance(choices, list):
        raise ValueError("`choices` is not a list")
    effort.spend(_CHOICE_STEPS * len(choices))
    if not all(isinstance(choice, dict) for choice in choices):
        raise ValueError("a choice is not an object")
    return choices


def _count_lifted(event: Json, choices: list[Json]) -> int:
    owners = {id(owner): owner for owner in (event, *choices, *map(body_of, choices))}
    return sum(is_lifted(owner.get("prompt_token_ids")) for owner in owners.values())


def _within_limits(pieces: list[Piece]) -> tuple[Piece, ...]:
    """Past the tokens that are kept, ids are only counted."""
    tokens = 0
    for piece in pieces:
        if piece.ids and (tokens := tokens + piece.ids.tokens) > MAX_KEPT_TOKENS:
            piece.ids.values = None
    return tuple(pieces)


class Read(msgspec.Struct, gc=False):
    """What came of one unit of a stream, or of a whole answer."""

    reader: "Reader"  # to go on with
    reading: Reading | None  # None if it could not be read
    is_event: bool = True  # else a comment or a spare line
    lacks_fingerprint: bool = False  # asking for usage may have moved it off this chunk
    fingerprint: bytes | None = None  # of the usage chunk that was dropped


class Reader:
    """Small and picklable: for a large text, a copy of it runs in a helper process."""

    __slots__ = (
        "_hides_usage",
        "_lens",
        "_request",
        "_runs_usage",
        "answer_id",
        "counts_unasked",
        "dialect",
        "hide_ids",
        "opening",
    )

    def __init__(
        self, request: Request, added: Added, *, always_ids: bool, lens: Lens | None = None
    ) -> None:
        self._request = request
        self._lens = lens
        self._hides_usage = added.usage
        self._runs_usage = False  # our asking put usage on every chunk
        self.hide_ids = added.ids and not always_ids
        self.dialect = GENERIC
        self.counts_unasked = False
        self.opening = Opening()
        self.answer_id: str | None = None

    def unit(self, unit: Text) -> tuple[Read, Text]:
        """What a unit of a stream says, and the client's version of it: empty if not to be sent."""
        effort.skim(len(unit) // 2)
        whole = bytes(unit)
        data = sse.data_of(whole)
        if not data or data.isspace():
            return Read(self, _NOTHING, is_event=False), unit
        if data.startswith(b"[DONE]"):
            return Read(self, Reading(last=True)), unit
        read, edited = self._try(data, streamed=True)
        if edited is data:
            return read, unit
        return read, sse.with_data(whole, edited) if edited else b""

    def answer(self, body: Text) -> tuple[Read, Text]:
        """The same for an answer that was not streamed."""
        effort.skim(len(body) // 2)
        text = bytes(body)
        read, edited = self._try(text, streamed=False)
        return read, body if edited is text or not edited else edited

    def _try(self, text: bytes, *, streamed: bool) -> tuple[Read, bytes | None]:
        try:
            if self._lens is None:
                return self._read(text, streamed=streamed)
            effort.skim(2 * len(text))
            seen, finding = self._lens.reads(text)
            read, edited = self._read(seen, streamed=streamed)
        except (ValueError, RecursionError):
            return Read(self, None), text
        if read.reading:
            read.reading.finding = finding
        return read, edited

    def _read(self, text: bytes, *, streamed: bool) -> tuple[Read, bytes | None]:
        is_traced = self._request.is_traced
        if self._request.endpoint == MESSAGES:
            reading = messages.read(event := parse(text))
            self.answer_id = self.answer_id or name_in(
                object_in(event.get("message", event)).get("id")
            )
            if is_traced:
                reading.said = said.within_limits(said.of_messages(event))
            return Read(self, reading), text
        if self._request.endpoint == RESPONSES:
            event = parse(text)
            self._note_opening(event)
            self.answer_id = self.answer_id or self.opening.id or name_in(event.get("id"))
            reading = responses.read(event)
            if is_traced:
                reading.said = said.within_limits(said.of_responses(event, text))
            return Read(self, reading), text
        lifted = Lifted(text)
        short = lifted.text
        event = parse(short)
        choices = _choices_of(event)
        self.answer_id = self.answer_id or name_in(event.get("id"))
        if self.dialect.name is None:
            self.dialect = recognise(event, choices)
        dialect = self.dialect
        if lifted.lengths and (
            dialect.name is None or _count_lifted(event, choices) != len(lifted.lengths)
        ):  # the name belongs to a field that is not ours to touch
            short, event = text, parse(text)
            choices = _choices_of(event)
        pieces = [dialect.piece(event, c, echo=self._request.echo) for c in choices[:MAX_CHOICES]]
        reading = Reading(
            pieces=_within_limits(pieces),
            usage=dialect.usage(event, streamed=streamed),
            model=name_in(event.get("model")),
            failed=bool(event.get("error")) or event.get("object") == "error",
            queue_s=queue_s_in(event),
            is_partial=len(choices) > MAX_CHOICES,
        )
        if not streamed:
            reading.hands_nothing_over = event.get("kv_transfer_params", True) is None
        if is_traced:
            reading.said = said.within_limits(said.of_choices(choices))
        if self.hide_ids:
            edited = dialect.without_ids(short, event, choices)
        else:
            edited = dialect.with_ids(text, choices)
        if streamed and self._request.may_add_usage:
            return self._undo_usage(event, reading, edited)
        return Read(self, reading), edited

    def _undo_usage(
        self, event: Json, reading: Reading, text: bytes | None
    ) -> tuple[Read, bytes | None]:
        usage, is_vllm = reading.usage, self.dialect.name == "vllm"
        finishes = any(piece.finish_reason for piece in reading.pieces)
        if not self._hides_usage or reading.failed:
            self.counts_unasked |= bool(usage and usage.output_tokens)
            return Read(self, reading), text
        if usage and not reading.pieces:
            return Read(self, reading, fingerprint=added_usage.fingerprint_of(event)), None
        if usage and text and event.get("usage"):
            is_placeholder = not (usage.prompt_tokens or usage.output_tokens)
            if self._request.asks_running_usage and self.dialect.name == "sglang":
                return Read(self, reading), text
            # Ollama and TensorRT-LLM answer our asking so. vLLM does it only if it is set to.
            if is_placeholder or self._runs_usage or not (finishes or is_vllm):
                text, self._runs_usage = added_usage.without_usage(text), True
                return Read(self, reading), text
        if usage:  # it would have come anyway
            self._hides_usage, self.counts_unasked = False, True
            return Read(self, reading), text
        lacks = is_vllm and finishes and not event.get("system_fingerprint")
        return Read(self, reading, lacks_fingerprint=lacks), text

    def _note_opening(self, event: Json) -> None:
        opening = self.opening
        if opening.id is None and (response := object_in(event.get("response"))):
            opening = Opening(
                id=name_in(response.get("id")),
                created_at=count_in(response.get("created_at")),
                model=name_in(response.get("model")),
            )
        if (number := count_in(event.get("sequence_number"))) is not None:
            opening = opening._replace(next_number=number + 1)
        self.opening = opening
