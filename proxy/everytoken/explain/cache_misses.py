"""What captured prompts could have taken from the engine's prefix cache."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from everytoken.explain.reuse import Key, Reuse
from everytoken.selection import Selection
from everytoken.store.captures.blocks import BLOCK_TOKENS, hashes_of, shape_tokens_at
from everytoken.store.captures.format import Content, Entry
from everytoken.store.captures.index import Index, Stored

_BLOCKS_REMEMBERED = 1 << 20  # 16M tokens at least, which is more than an engine's cache holds
_LARGEST_ENGINE_BLOCK = 4096
_LOOK_BACK_S = 3600
_PROBES = 16


class _Change(NamedTuple):
    at: int
    exact: bool
    reusable_tokens: int
    earlier: str


class _Seen(NamedTuple):
    """A request, before the engine's block size is known."""

    entry: Entry
    shared_tokens: int
    owner: str | None
    change: _Change | None


class _Blocks:
    """Which request last had each block. It forgets in two halves, so memory is bounded."""

    def __init__(self) -> None:
        self._new: dict[int, str] = {}
        self._old: dict[int, str] = {}

    def longest(self, chain: list[int]) -> tuple[int, str | None]:
        low, high, owner = 0, len(chain), None  # a hash covers all before it, so bisect
        while low < high:
            middle = (low + high) // 2
            if found := self._new.get(chain[middle]) or self._old.get(chain[middle]):
                low, owner = middle + 1, found
            else:
                high = middle
        return low, owner

    def note(self, chain: list[int], request: str) -> None:
        if len(self._new) > _BLOCKS_REMEMBERED:
            self._new, self._old = {}, self._new
        self._new.update(dict.fromkeys(chain, request))


def _first_difference(first: npt.NDArray[Any], second: npt.NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _change_of_shape(now: Content, before: Content, earlier: str) -> _Change | None:
    """Hashes cannot show what follows a change, so a session's longer prompt is taken to repeat
    the last one. Its answer is not counted: a template may drop the reasoning on purpose."""
    hashes = [np.array(hashes_of(content)[0], np.int64) for content in (now, before)]
    at = _first_difference(*hashes) * BLOCK_TOKENS
    if not at + shape_tokens_at(at) <= before.prompt_lengths[0] < now.prompt_lengths[0]:
        return None
    return _Change(at, False, before.prompt_lengths[0], earlier)


def _change_of_ids(now: Content, before: Content, earlier: str) -> _Change | None:
    """It is a change if what followed it is still there; otherwise the prompt is simply new."""
    if now.scope != before.scope:
        return None
    prompt = now.prompts[0] + b","
    old = b",".join(filter(None, (before.prompts[0], *before.outputs[:1]))) + b","
    old_bytes = np.frombuffer(old, np.uint8)
    starts = np.concatenate([[0], np.flatnonzero(old_bytes == ord(",")) + 1])
    differs = _first_difference(np.frombuffer(prompt, np.uint8), old_bytes)
    at = int(np.searchsorted(starts, differs, side="right")) - 1
    rest = len(starts) - 1 - at
    if rest <= BLOCK_TOKENS:
        return None
    probes = {at + 1 + (rest - BLOCK_TOKENS) * (2 * n + 1) // (2 * _PROBES) for n in range(_PROBES)}
    found = sum(
        prompt.find(old[starts[p] : starts[p + BLOCK_TOKENS]], differs) >= 0 for p in probes
    )
    if not (kept := rest * found // len(probes)):
        return None
    return _Change(at, True, at + kept, earlier)


def _change(
    index: Index, stored: Stored, content: Content, previous: Stored | None
) -> _Change | None:
    """Against the session's last request, and under `full` also the one that is most alike."""
    changes = []
    for earlier in (previous, index.most_alike(stored) if content.prompts else None):
        before = earlier and index.content(earlier)
        if not earlier or not before or earlier.entry.model != stored.entry.model:
            continue
        if content.prompts and before.prompts:
            changes.append(_change_of_ids(content, before, earlier.entry.id))
        elif content.hashes and before.hashes:
            changes.append(_change_of_shape(content, before, earlier.entry.id))
    return max(filter(None, changes), key=lambda change: change.reusable_tokens, default=None)


def _walk(index: Index) -> dict[tuple[str | None, str], list[_Seen]]:
    """By engine: each proxy instance stands before one, and each has its own cache."""
    engines: defaultdict[tuple[str | None, str], list[_Seen]] = defaultdict(list)
    blocks: defaultdict[str | None, _Blocks] = defaultdict(_Blocks)
    latest: dict[tuple[str | None, ...], Stored] = {}
    for stored in index.by_arrival():
        entry, content = stored.entry, index.content(stored)
        if not content or len(content.prompt_lengths) != 1:
            continue
        entry.prompt_tokens = tokens = content.prompt_lengths[0]
        (chain,) = hashes_of(content)
        # The engine always reads the last token itself.
        shared, owner = blocks[entry.instance].longest(chain[: (tokens - 1) // BLOCK_TOKENS])
        blocks[entry.instance].note(chain, entry.id)
        session = (entry.instance, entry.tenant, entry.session)
        change = _change(index, stored, content, latest.get(session))
        if entry.session is not None:
            latest[session] = stored
        if entry.outcome == "ok" and entry.leg != "decode":  # the rest have no count of hits
            seen = _Seen(entry, shared * BLOCK_TOKENS, owner, change)
            engines[entry.instance, entry.model].append(seen)
    return engines


def _judge(seen: _Seen, *, block_tokens: int) -> Reuse:
    entry, change = seen.entry, seen.change
    tokens, cached = entry.prompt_tokens or 0, entry.cached_tokens
    shared = seen.shared_tokens // block_tokens * block_tokens
    reuse = Reuse(
        prompt_tokens=tokens,
        cached_tokens=cached,
        reusable_tokens=max(shared, cached or 0),
        earlier=seen.owner if shared else None,
    )
    unchanged = min(change.reusable_tokens, tokens - 1) if change else 0
    lost_to_change = unchanged // block_tokens * block_tokens - reuse.reusable_tokens
    missed = 0 if cached is None else shared - cached
    # A prompt that goes on from another request past the change did not suffer from it.
    if change and change.at >= seen.shared_tokens and lost_to_change > max(missed, 0):
        reuse.cause, reuse.missed_tokens, reuse.earlier = "changed", lost_to_change, change.earlier
        reuse.changed_at_token, reuse.exact = change.at, change.exact
        reuse.reusable_tokens += lost_to_change
    elif missed > 0:
        # Only the engine knows whether it evicted them, or never had them on that rank.
        reuse.cause, reuse.missed_tokens = "missed", missed
    elif not reuse.reusable_tokens:
        reuse.cause, reuse.missed_tokens = "cold", tokens
    elif cached is not None:
        reuse.cause = "hit"
    return reuse


def sharing_a_cache(chosen: Selection) -> Selection:
    """Every tenant's requests of the chosen times, and of the hour before."""
    return Selection(since_s=chosen.since_s - _LOOK_BACK_S, until_s=chosen.until_s)


def find(captures: Index) -> dict[Key, Reuse]:
    """For each finished request that was captured with one prompt's ids."""
    reuses = {}
    for requests in _walk(captures).values():
        # The engine caches whole blocks of its own size. vLLM 0.18.1 leaves a count of 0 out.
        common = math.gcd(*(seen.entry.cached_tokens or 0 for seen in requests))
        # But one route may count hits where another never does.
        counting = {seen.entry.endpoint for seen in requests if seen.entry.cached_tokens}
        for seen in requests:
            if seen.entry.endpoint in counting:
                seen.entry.cached_tokens = seen.entry.cached_tokens or 0
        block_tokens = common if 0 < common <= _LARGEST_ENGINE_BLOCK else BLOCK_TOKENS
        for seen in requests:
            key = (seen.entry.id, seen.entry.started_at)
            reuses[key] = _judge(seen, block_tokens=block_tokens)
    return reuses
