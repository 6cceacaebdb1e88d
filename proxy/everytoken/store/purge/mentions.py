"""Looks for a tenant's name in a file that is not as everytoken stores it, and in its path."""

import html
import json
import re
from pathlib import Path

from everytoken.store.purge.search import Search

_SHORT_CHARACTERS = 3


def _spellings(name: str) -> bytes:
    """A pattern for it in plain text, JSON, HTML and CSV."""
    in_json = (json.dumps(name, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
    in_html = html.escape(name)
    in_pages = in_html.replace("&quot;", "&#34;").replace("&#x27;", "&#39;")  # as Jinja has it
    texts = {name, *in_json, in_html, in_pages, name.replace('"', '""')}
    return b"(?:%b)" % b"|".join(re.escape(text.encode(errors="replace")) for text in texts)


def _mention(tenants: set[str], *, in_cells: bool) -> re.Pattern[bytes]:
    """A short name may be any word, so it counts only as a whole cell or the value of `tenant`."""
    patterns = []
    for name in tenants:
        text = _spellings(name)
        if len(name) > _SHORT_CHARACTERS:
            patterns.append(rb"(?<![\w-])%b(?![\w-])" % text)
            patterns.append(re.escape(name.encode("utf-16-le", "replace")[:-1]))
        else:
            patterns.append(rb"""tenant["']?[:= ]\s*["']?%b(?![\w-])""" % text)
            patterns += [rb"""[\n\t,;">]%b(?:[\r\n\t,;"<]|  |$)""" % text] * in_cells
    return re.compile(b"|".join(patterns))


def _longer_names(search: Search) -> list[str]:
    """The other tenants whose names are words that hold one of theirs, the longest first."""
    words = (other for other in search.vouched if re.fullmatch(r"[\w-]+", other))
    holders = (word for word in words if any(name in word for name in search.tenants - {word}))
    return sorted(set(holders) - search.tenants, key=len, reverse=True)


def is_named_after_them(path: Path, search: Search) -> bool:
    """An extract may name them nowhere else. A letter or two count only as a whole stem."""
    text = str(path)
    for other in _longer_names(search):
        text = re.sub(rf"{re.escape(other)}(?![A-Za-z0-9])", "*", text)
    for name in search.tenants:
        is_short = len(name.encode(errors="replace")) < _SHORT_CHARACTERS
        before, after = ("[^/]", "[^./]") if is_short else ("[a-z0-9]",) * 2
        if re.search(f"(?<!{before}){re.escape(name)}(?!{after})", text, re.IGNORECASE):
            return True
    return False


class Mentions:
    """Give it the pieces of one file, in their order."""

    def __init__(self, search: Search) -> None:
        # An ASCII name's end shows, but bytes cannot tell a letter of another script from a comma.
        others = (name for name in _longer_names(search) if not name.isascii())
        self._others = b"|".join(map(_spellings, others))
        self._patterns = [_mention(search.tenants, in_cells=each) for each in (False, True)]
        self._speaks_of_tenants = False

    def are_in(self, piece: bytes) -> bool:
        texts = [re.sub(self._others, b"_", piece) if self._others else piece]
        if texts[0].count(0) > len(texts[0]) // 3:  # UTF-16
            texts.append(texts[0].replace(b"\0", b""))
        self._speaks_of_tenants |= b"tenant" in texts[-1].lower()
        return any(map(self._patterns[self._speaks_of_tenants].search, texts))
