"""Looks for what another encoding may have made of a name that is not ASCII.

No encoding is guessed. They all keep ASCII, so any other character may have become anything else.
What then looks like the name counts as it, unless a proxy wrote that as another tenant's.
"""

import html
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from urllib.parse import unquote

from everytoken.files import read_pieces
from everytoken.store.purge.lines import is_wide, tenants_in
from everytoken.store.purge.search import Search

# `?` stands for what an encoding lacks, and in some the second byte of a character is ASCII.
_ODD = r"(?:[^\t-\r ->@-~][!->@-~]??)"
_MOST_ODD = 16  # for one character, which may have been garbled twice
_TELLING_CHARACTERS = 2
_OVERLAP_CHARACTERS = 4096
_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|(["\\]))')
_STORED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")  # of a header that was not UTF-8
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # as bytes that are not UTF-8 are read


def _likeness(name: str) -> str:
    def odd(run: re.Match[str]) -> str:
        letter = "[A-Za-z]??"  # which its accent may have been parted from
        return f"{letter}{_ODD}{{{len(run[0])},{len(run[0]) * _MOST_ODD}}}?"

    return re.sub(r"[^\0-\x7f]+", odd, re.escape(name))


def _pattern(name: str, *, is_utf8: bool) -> str:
    """A name with hardly any ASCII looks like any word of its script, so in UTF-8 only cells do."""
    if is_utf8 and len(re.findall("[A-Za-z0-9]", name)) < _TELLING_CHARACTERS:
        return rf"""(?:^|[\t,;">]|  |tenant[:= ] *)({_likeness(name)})(?=[\t,;"<]|  |$)"""
    return rf"(?<![\w-])({_likeness(name)})(?![\w-])"


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: escape[2] or chr(int(escape[1], 16)), text)
    text = _STORED_BYTE.sub("\ufffd", text)
    return unquote(html.unescape(text))


def _likenesses_in(path: Path, names: list[str]) -> Iterator[str]:
    before, is_utf8 = "", not is_wide(path)
    for piece in read_pieces(path):
        is_utf8 = is_utf8 and not _NOT_TEXT.search(piece)
        whole = _unescaped(before + piece)
        for name, text in product(names, {whole, whole.replace("\0", "")}):  # UTF-16 has zeros
            yield from re.findall(_pattern(name, is_utf8=is_utf8), text, re.ASCII | re.MULTILINE)
        before = piece[-_OVERLAP_CHARACTERS:]


def in_text(path: Path, search: Search) -> str | None:
    """The first likeness in a file that is not as everytoken stores it."""
    names = [name for name in search.tenants if not name.isascii()]
    found = _likenesses_in(path, names) if names else ()
    return next((text for text in found if text not in search.vouched), None)


def in_traces(path: Path, search: Search) -> str | None:
    """The first tenant that is a likeness. Ask once the search has met those of this file."""
    alike = {
        other
        for name in search.tenants
        if not name.isascii()
        for other in search.others - search.vouched
        if re.fullmatch(_likeness(name), other)
    }
    return next(filter(alike.__contains__, tenants_in(path)), None) if alike else None
