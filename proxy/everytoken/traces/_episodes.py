"""A session's turns as token sequences for training."""

import os
import warnings
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.traces._capture_format import Content, Entry
from everytoken.traces._capture_index import Index, Stored, index_of
from everytoken.traces._reader import ReadWarning

GapCause = Literal["missing_turns", "dropped", "no_ids", "no_logprobs", "unfinished"]


class Gap(msgspec.Struct, frozen=True):
    """Something that the episode lacks. For `missing_turns`, `request` is the one after them."""

    request: str
    cause: GapCause


class Turn(msgspec.Struct, frozen=True):
    """One answer: `token_ids[start:end]` of its segment."""

    request: str
    choice: int
    start: int
    end: int


class Divergence(msgspec.Struct, frozen=True):
    """Where a prompt left the earlier segment that it shares most with."""

    segment: int
    at: int  # the first position that differs
    earlier_id: int
    id: int | None  # None if the prompt ends there


class Segment(msgspec.Struct, kw_only=True):
    """Turns of which each is a token prefix of the next. The three lists have one length."""

    token_ids: list[int] = []
    loss_mask: list[int] = []  # 1 where the engine sampled the token in one of `turns`
    logprobs: list[float | None] = []  # None where the mask is 0, or where none was captured
    turns: list[Turn] = []
    divergence: Divergence | None = None  # None for an episode's first


class Episode(msgspec.Struct, kw_only=True):
    """One session, or one request that had none."""

    schema: int = 1
    session: str | None
    tenant: str | None
    model: str
    started_at: float
    complete: bool = True  # whether `gaps` is empty
    gaps: list[Gap] = []
    segments: list[Segment] = []


def _parsed(ids: bytes) -> list[int]:
    return list(map(int, ids.split(b","))) if ids else []


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _segment_for(prompt: list[int], segments: list[Segment]) -> Segment:
    """The longest segment that the prompt goes on from, or else a new one."""
    prefixes = [s for s in segments if prompt[: len(s.token_ids)] == s.token_ids]
    if prefixes:
        return max(prefixes, key=lambda segment: len(segment.token_ids))
    segment = Segment()
    if segments:
        at, number = max((_shared(s.token_ids, prompt), n) for n, s in enumerate(segments))
        segment.divergence = Divergence(
            segment=number,
            at=at,
            earlier_id=segments[number].token_ids[at],
            id=prompt[at] if at < len(prompt) else None,
        )
    segments.append(segment)
    return segment


def _add(episode: Episode, entry: Entry, content: Content | None) -> GapCause | None:
    if content is None:
        return "dropped"
    if entry.outcome != "ok":
        return "unfinished"
    if not content.prompts or not content.outputs or None in content.outputs:
        return "no_ids"
    cause: GapCause | None = None
    for choice, (text, packed) in enumerate(zip(content.outputs, content.logprobs, strict=True)):
        prompt = _parsed(content.prompts[choice * len(content.prompts) // len(content.outputs)])
        output = _parsed(text or b"")
        logprobs: list[float | None] = list(array("f", packed or b""))
        if len(logprobs) != len(output):
            logprobs = [None] * len(output)
            cause = "no_logprobs" if entry.wants_logprobs else None
        segment = _segment_for(prompt, episode.segments)
        given = prompt[len(segment.token_ids) :]
        segment.token_ids += given + output
        segment.loss_mask += [0] * len(given) + [1] * len(output)
        segment.logprobs += [None] * len(given) + logprobs
        segment.turns.append(Turn(entry.id, choice, len(prompt), len(segment.token_ids)))
    return cause


def _episode(index: Index, session: list[Stored]) -> Episode:
    first = session[0].entry
    episode = Episode(
        session=first.session, tenant=first.tenant, model=first.model, started_at=first.started_at
    )
    numbers: defaultdict[str | None, set[int]] = defaultdict(set)
    for stored in session:
        numbers[stored.entry.instance].add(stored.entry.turn)
    for stored in session:
        entry = stored.entry
        if entry.turn and entry.turn - 1 not in numbers[entry.instance]:
            episode.gaps.append(Gap(entry.id, "missing_turns"))
        was_refused = entry.outcome in ("client_error", "rejected")  # so nothing was generated
        if not was_refused and (cause := _add(episode, entry, index.content(stored))):
            episode.gaps.append(Gap(entry.id, cause))
    episode.complete = not episode.gaps
    return episode


def episodes_of(index: Index, *, chosen: Selection = EVERYTHING) -> Iterator[Episode]:
    """`chosen` is asked about a session's first request, so that no episode is cut by it."""
    is_full = False
    for opener in index.openers():
        session = list(index.session(opener))
        if any(stored.entry.mode == "full" for stored in session):
            is_full = True
            if chosen.holds(opener.entry.started_at, opener.entry.tenant):
                episode = _episode(index, session)
                if episode.segments or episode.gaps:
                    yield episode
    if not is_full:
        raise UserError("episodes need token ids, which `shape` does not keep: use --capture full")


def episodes(run: str | os.PathLike[str]) -> Iterator[Episode]:
    """Each session of a run recorded with `--capture full`, by its start, one at a time."""
    index = index_of(Path(run))
    try:
        for warning in index.warnings:
            warnings.warn(warning, ReadWarning, stacklevel=2)
        yield from episodes_of(index)
    finally:
        index.close()
