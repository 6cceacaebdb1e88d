"""Finds the stored request that a new one repeats most of, with or without a session."""

import zlib
from itertools import accumulate, pairwise

from everytoken.store.captures.format import Content, Entry

_MOST_MARKS = 100_000
_MESSAGES_READ = 64  # from a body's end
_SLICE_BYTES = 512

Marks = list[list[int]]  # of each kind, in order: the later, the more a match is worth


def _marks_of_body(body: bytes) -> list[int]:
    """One for each pair of messages. Unlike a prefix, they survive a change further up."""
    sums = map(zlib.crc32, body.rsplit(b'"role"', _MESSAGES_READ))
    return [first << 32 | second for first, second in pairwise(sums)]


def _marks_of_ids(ids: bytes) -> list[int]:
    slices = (ids[at : at + _SLICE_BYTES] for at in range(0, len(ids), _SLICE_BYTES))
    sums = accumulate(slices, lambda total, part: zlib.crc32(part, total), initial=0)
    return list(sums)[1:]


def marks_of(content: Content) -> Marks:
    if content.hashes:
        return [memoryview(content.hashes[0]).cast("q").tolist()]
    if content.text_marks:
        return [memoryview(content.text_marks).cast("q").tolist()]
    return [_marks_of_body(content.body or b""), *map(_marks_of_ids, content.prompts[:1])]


class Likeness:
    """The marks of one file's frames. A wrong guess costs space and nothing else."""

    def __init__(self) -> None:
        self._tenants: dict[str | None, dict[int | str | None, int]] = {}
        self._count = 0

    def find(self, entry: Entry, marks: Marks) -> int:
        """The offset of a frame of the same tenant, or 0."""
        known = self._tenants.get(entry.tenant, {})
        for kind in marks:
            if offset := next(filter(None, map(known.get, reversed(kind))), 0):
                return offset
        return known.get(entry.session) or known.get(None, 0)

    def note(self, entry: Entry, marks: Marks, offset: int) -> None:
        if self._count > _MOST_MARKS:
            self._tenants, self._count = {}, 0
        known = self._tenants.setdefault(entry.tenant, {})
        self._count -= len(known)
        known[entry.session] = known[None] = offset
        for kind in marks:
            # Dense at both ends, where a system prompt and a last turn end.
            for step in (1 << power for power in range(len(kind).bit_length())):
                known[kind[step - 1]] = known[kind[-step]] = offset
        self._count += len(known)
