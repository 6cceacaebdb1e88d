"""Counts the prompt's ids without parsing them. At 32K tokens they are 220 KB of one event."""

from typing import Any

from everytoken.wire import effort

_KEY = b'"prompt_token_ids":['


class Lifted:
    """An event's text with each array of prompt ids replaced by minus its length."""

    __slots__ = ("lengths", "text")

    def __init__(self, text: bytes) -> None:
        self.lengths: list[int] = []
        parts: list[bytes] = []
        at = 0
        while (start := text.find(_KEY, at)) > 0 and text[start - 1] in b",{":
            effort.spend(4)
            start += len(_KEY)
            end = text.find(b"]", start)
            is_flat = end > start and all(text.find(mark, start, end) < 0 for mark in b'["{')
            if not (is_flat and text[start : start + 1].isdigit()):
                break
            self.lengths.append(text.count(b",", start, end) + 1)
            parts += (text[at : start - 1], b"-%d" % self.lengths[-1])
            at = end + 1
        self.text = b"".join((*parts, text[at:])) if parts else text


def is_lifted(value: Any) -> bool:
    return type(value) is int and value < 0


def length_of(prompt_ids: Any) -> int | None:
    if isinstance(prompt_ids, list):
        return len(prompt_ids)
    return -prompt_ids if is_lifted(prompt_ids) else None
