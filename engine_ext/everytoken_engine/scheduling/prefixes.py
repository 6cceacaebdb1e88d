"""Which prefixes a rank has read, so that a miss of its cache gets its true cause.

It goes by the engine's own hashes, each of which covers the tokens, images, adapter and salt up to
its place. They never leave the process.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from everytoken_engine.scheduling.events import Miss

_GRAIN_TOKENS = 128  # one hash is kept for so many
_HALF = 1 << 16  # so at least 8M tokens are remembered, which is more than a cache holds


class _Memory:
    """It forgets in two halves, so that its size is bounded."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()

    def __contains__(self, item: Hashable) -> bool:
        return hash(item) in self._new or hash(item) in self._old

    def add(self, items: Sequence[Hashable]) -> None:
        if len(self._new) > _HALF:
            self._new, self._old = set(), self._new
        self._new.update(map(hash, items))


@dataclass(kw_only=True)
class Prefixes:
    hash_tokens: int  # there is a hash for every so many
    block_tokens: int  # a hit is a multiple of this
    # A hybrid model resumes only where it kept its state. Whether the cache has one at a hash now.
    has_state: Callable[[Hashable], bool] | None = None
    drops_last_block: bool = False  # as some drafts do
    _read: _Memory = field(default_factory=_Memory)
    _states: _Memory = field(default_factory=_Memory)

    @property
    def _stride(self) -> int:
        return max(1, _GRAIN_TOKENS // self.hash_tokens)

    def _grains(self, hashes: Sequence[Hashable], tokens: int) -> Sequence[Hashable]:
        return hashes[self._stride - 1 : tokens // self.hash_tokens : self._stride]

    def _between(self, hashes: Sequence[Hashable], since: int, until: int) -> Sequence[Hashable]:
        return hashes[since // self.hash_tokens : until // self.hash_tokens]

    def note(self, hashes: Sequence[Hashable], tokens: int, *, cached: int = 0) -> None:
        """So many tokens have been read. Where states are kept differs by version, so it asks."""
        self._read.add(self._grains(hashes, tokens))
        if self.has_state:
            self._states.add([*filter(self.has_state, self._between(hashes, cached, tokens))])

    def judge(self, hashes: Sequence[Hashable], *, prompt: int, cached: int) -> tuple[int, Miss]:
        """How much of a prompt was read before, and why not all of that was cached."""
        grains = self._grains(hashes, prompt - 1)  # the last token is always read
        found = bisect_left(grains, True, key=lambda grain: grain not in self._read)
        block = self.block_tokens
        seen = found * self._stride * self.hash_tokens // block * block
        if seen <= cached:
            return cached, ""
        usable = seen - block * self.drops_last_block
        if usable <= cached:
            return seen, "draft"
        if self.has_state and not self._had_state(hashes, cached, usable):
            return seen, "draft" if self._had_state(hashes, usable, seen) else "state"
        return seen, "evicted"

    def _had_state(self, hashes: Sequence[Hashable], since: int, until: int) -> bool:
        return any(each in self._states for each in self._between(hashes, since, until))
