"""Makes text from outside fit for a log, a label or a span."""

import json
import logging
import re

_WORD = re.compile(r"\S+")
_USER = re.compile(r"(?<=://)[^/]*@")
_QUERY = re.compile(r"[?#].*")
SECRET_VALUE = re.compile(
    r"\b(Bearer|Basic) [\w+/=.~-]{4}|-----BEGIN|\beyJ[\w-]{8,}\.[\w-]{8}|\bA[KS]IA[A-Z0-9]{12}"
    r"|\b(sk|pk|rk|gsk|gh[pousr]|github_pat|glpat|hf|nvapi|xox[a-z])[-_][\w-]{12}|\bAIza[\w-]{20}"
)
_NAMED_SECRET = re.compile(
    r"""(?i)(passw(or)?d|secret|token|api.?key)["']?\s?[=:]\s?["']?[^\s"']{6}|\bbearer \S{8}"""
)
_SHORT_WORDS = re.compile(r"(?!Bearer )(?:[A-Z]?[a-z]{1,11}[0-9]{0,2}(?:[-_. ]|$))+")


def looks_secret(name: str) -> bool:
    """Whether a client's name for something is a credential. `hf-research-team` is none."""
    is_suspect = SECRET_VALUE.search(name) or _NAMED_SECRET.search(name)
    return bool(is_suspect) and not _SHORT_WORDS.fullmatch(name)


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
