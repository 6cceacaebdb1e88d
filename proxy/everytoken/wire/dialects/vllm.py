"""vLLM 0.18.1 and 0.35.0."""

import re

from everytoken.wire import jsonedit
from everytoken.wire.dialects.generic import Dialect
from everytoken.wire.prompt_ids import length_of
from everytoken.wire.reading import SILENT, Json, Piece, ids_in

_KEYS = ("prompt_token_ids", "token_ids")
_ID_MEMBER = re.compile(rb'(token_ids":)(?:\[[0-9,]*\]|-[0-9]+)')
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")

_IDS = rb"[0-9]{1,9}(?:,[0-9]{1,9}){0,63}"
match_ids = re.compile(_IDS).fullmatch
# Nearly every event of a stream, matched whole so that it needs neither framing nor parsing.
# Groups: all before the ids, the choice, whether it is reasoning, the text, the ids, and the rest.
match_event = re.compile(
    rb'(data: \{"id":"[^"\\\r\n]*","object":"[a-z._]*","created":[0-9]+,"model":"[^"\\\r\n]*",'
    rb'"choices":\[\{"index":([0-9]{1,6}),(?:"delta":\{"(?:content|(reasoning))"|"text"):'
    rb'"([^"\\\r\n]*(?:\\[^\r\n][^"\\\r\n]*)*)"\}?,"logprobs":null,"finish_reason":null,'
    rb'(?:"stop_reason":null,"prompt_token_ids":null,)?"token_ids":)\[(%b)\]'
    rb'((?:,"weight_versions":null)?\}\]'
    rb'(?:,"(?:usage|system_fingerprint|kv_transfer_params)":null)*\}\n\n)' % _IDS
).fullmatch


def _exists_for_its_ids(event: Json, choice: Json) -> bool:
    """A parser swallowed this token. 0.35.0, known by one more key, still sends its logprobs."""
    if choice.get("delta") != {} or choice.get("finish_reason") or not choice.get("token_ids"):
        return False
    return not (choice.get("logprobs") and "kv_transfer_params" in event)


class Vllm(Dialect):
    name = "vllm"
    checks_model = True

    def wrote(self, event: Json, choices: list[Json]) -> bool:
        # TensorRT-LLM's completions have a `token_ids` too, which is null.
        return "prompt_token_ids" in event or any(
            "prompt_token_ids" in choice or choice.get("token_ids") is not None
            for choice in choices
        )

    def piece(self, event: Json, choice: Json, *, echo: bool) -> Piece:
        piece = super().piece(event, choice, echo=echo)
        if echo and "token_ids" not in choice:  # the client's own words, sent back
            piece.kind = SILENT
        piece.ids = ids_in(choice.get("token_ids"))
        piece.prompt_tokens = length_of(
            event.get("prompt_token_ids") or choice.get("prompt_token_ids")
        )
        return piece

    def without_ids(self, text: bytes, event: Json, choices: list[Json]) -> bytes | None:
        if choices and all(_exists_for_its_ids(event, choice) for choice in choices):
            return None
        present = [owner[key] for owner in (event, *choices) for key in _KEYS if key in owner]
        wanted = len(present) - present.count(None)
        if not wanted:
            return text
        # Searching by name is exact if the name is spelled plainly and stands nowhere else.
        if text.count(b'token_ids"') == len(present) and not _ESCAPED_LETTER.search(text):
            edited, made = _ID_MEMBER.subn(rb"\1null", text)
            if made == wanted:
                return edited
        members = jsonedit.items(text)
        edits = jsonedit.setting(members, _KEYS, b"null")
        for choice in jsonedit.inside(text, members, "choices") if choices else ():
            edits += jsonedit.setting(jsonedit.within(text, choice), _KEYS, b"null")
        return jsonedit.apply(text, edits)
