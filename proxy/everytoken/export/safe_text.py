"""Makes text from outside fit for a log, a label or a span."""

import json
import logging
import re

_WORD = re.compile(r"\S+")
_USER = re.compile(r"(?<=://)[^/]*@")
_QUERY = re.compile(r"[?#].*")


def escaped(text: str) -> str:
    """With JSON's escape for each character that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def without_credentials(text: str) -> str:
    """Each URL loses its user, password, query and fragment: any name there may hold a key."""

    def clean(word: re.Match[str]) -> str:
        return _QUERY.sub("", _USER.sub("", word[0])) if "/" in word[0] else word[0]

    return _WORD.sub(clean, text)


class SafeFormatter(logging.Formatter):
    """Libraries quote URLs and answers in their warnings, as an exporter of spans does."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(escaped, without_credentials(super().format(record)).split("\n")))
