"""FastDeploy, as its source has it.

A skipped frame bears no mark on the wire. It is one that has ids and shows nothing.
"""

from everytoken.wire import effort, jsonedit
from everytoken.wire.dialects.generic import Dialect, body_of
from everytoken.wire.jsonedit import Edit, Item
from everytoken.wire.prompt_ids import length_of
from everytoken.wire.reading import CONTENT, SILENT, Json, Piece, Usage, ids_in, list_in, object_in

_IDS = "completion_token_ids"
_ID_KEYS = ("prompt_token_ids", _IDS)
_TEXT_KEYS = ("prompt_tokens", "completion_tokens")  # the ids' text, sent beside them
_PARTS = "multimodal_content"


def _parts(body: Json) -> list[Json]:
    parts = list_in(body.get(_PARTS)) or ()
    effort.spend(len(parts))
    return [object_in(part) for part in parts]


def _is_blank(part: Json) -> bool:
    return part.get("type") in (None, "text") and not any(
        value for key, value in part.items() if key not in ("type", _IDS)
    )


def _ids_part(body: Json) -> Json | None:
    return next((part for part in _parts(body)[:1] if _IDS in part), None)


def _members_of_body(text: bytes, choice: Json, at: Item) -> list[Item]:
    members = jsonedit.within(text, at)
    for key in ("delta", "message"):
        if choice.get(key):
            return jsonedit.inside(text, members, key)
    return members


def _edit_part(text: bytes, body: Json, members: list[Item], *, keep_ids: bool) -> list[Edit]:
    """Give a skipped multimodal item its type and text, and take its ids out if need be."""
    part = _ids_part(body)
    if part is None:
        return []
    item = jsonedit.inside(text, members, _PARTS)[0]
    fields = jsonedit.within(text, item)
    if _is_blank(part) and (part.get("type"), part.get("text")) != ("text", ""):
        dropped = ("type", "text") if keep_ids else ("type", "text", _IDS)
        kept = [text[field.start : field.end] for field in fields if field.key not in dropped]
        return [(item.start, item.end, b"{%b}" % b",".join((b'"type":"text","text":""', *kept)))]
    return [] if keep_ids else jsonedit.removing(fields, [f for f in fields if f.key == _IDS])


class FastDeploy(Dialect):
    name = "fastdeploy"

    def wrote(self, event: Json, choices: list[Json]) -> bool:
        return any(
            _IDS in body or _PARTS in body or "prompt_tokens" in body
            for body in map(body_of, choices)
        )

    def kind(self, body: Json) -> int:
        kind = super().kind(body)
        shows_more = body.get("audio_content") or not all(map(_is_blank, _parts(body)))
        return CONTENT if kind == SILENT and shows_more else kind

    def piece(self, event: Json, choice: Json, *, echo: bool) -> Piece:
        body = body_of(choice)
        piece = super().piece(event, choice, echo=echo)
        piece.ids = ids_in((_ids_part(body) or body).get(_IDS))
        piece.prompt_tokens = length_of(body.get("prompt_token_ids"))
        return piece

    def usage(self, event: Json, *, streamed: bool) -> Usage | None:
        usage = super().usage(event, streamed=streamed)
        if usage and streamed and event.get("object") != "chat.completion.chunk":
            usage.per_choice = True
        return usage

    def _exists_for_its_ids(self, choice: Json) -> bool:
        piece = self.piece({}, choice, echo=False)
        shows = piece.kind != SILENT or choice.get("logprobs") or body_of(choice).get("role")
        has_ids = piece.ids is not None or piece.prompt_tokens is not None
        return has_ids and not shows and not piece.finish_reason

    def without_ids(self, text: bytes, event: Json, choices: list[Json]) -> bytes | None:
        if not choices:
            return text
        skipped = [self._exists_for_its_ids(choice) for choice in choices]
        if all(skipped):
            return None
        places = jsonedit.inside(text, jsonedit.items(text), "choices")
        edits = jsonedit.removing(places, (p for p, s in zip(places, skipped, strict=True) if s))
        for choice, place, is_skipped in zip(choices, places, skipped, strict=True):
            if is_skipped:
                continue
            members = _members_of_body(text, choice, place)
            edits += jsonedit.setting(members, _ID_KEYS, b"null")
            if "delta" in choice:  # a delta leaves out the keys that were never set
                edits += jsonedit.removing(members, [m for m in members if m.key in _TEXT_KEYS])
            else:
                edits += jsonedit.setting(members, _TEXT_KEYS, b"null")
            edits += _edit_part(text, body_of(choice), members, keep_ids=False)
        return jsonedit.apply(text, edits)

    def with_ids(self, text: bytes, choices: list[Json]) -> bytes:
        if not any(_ids_part(body_of(choice)) for choice in choices):
            return text
        places = jsonedit.inside(text, jsonedit.items(text), "choices")
        edits = []
        for choice, place in zip(choices, places, strict=True):
            members = _members_of_body(text, choice, place)
            edits += _edit_part(text, body_of(choice), members, keep_ids=True)
        return jsonedit.apply(text, edits)
