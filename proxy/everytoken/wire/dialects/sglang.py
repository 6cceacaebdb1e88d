"""SGLang 1.0, as its source has it. It gives ids everywhere but on streamed chat."""

from everytoken.wire import jsonedit
from everytoken.wire.dialects.generic import Dialect
from everytoken.wire.prompt_ids import length_of
from everytoken.wire.reading import Json, Piece, ids_in

_KEYS = ("prompt_token_ids", "token_ids", "response_token_ids")


class Sglang(Dialect):
    name = "sglang"

    def wrote(self, event: Json, choices: list[Json]) -> bool:
        return any("matched_stop" in choice or "response_token_ids" in choice for choice in choices)

    def piece(self, event: Json, choice: Json, *, echo: bool) -> Piece:
        piece = super().piece(event, choice, echo=echo)
        piece.ids = ids_in(choice.get("token_ids", choice.get("response_token_ids")))
        piece.prompt_tokens = length_of(choice.get("prompt_token_ids"))
        return piece

    def without_ids(self, text: bytes, event: Json, choices: list[Json]) -> bytes | None:
        """Where vLLM leaves null, SGLang leaves the key out."""
        if not any(key in choice for choice in choices for key in _KEYS):
            return text
        edits = []
        for choice in jsonedit.inside(text, jsonedit.items(text), "choices"):
            members = jsonedit.within(text, choice)
            edits += jsonedit.removing(members, [item for item in members if item.key in _KEYS])
        return jsonedit.apply(text, edits)
