"""A session's turns as token sequences for training."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.captures.format import Content, Entry
from everytoken.store.captures.index import Index, Stored
from everytoken.store.captures.media import marked, media_of

GapCause = Literal["missing_turns", "dropped", "no_ids", "no_logprobs", "unfinished", "media"]

_TURNS_TO_CONTINUE = 64  # within which an answer that broke off must go on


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


class _Builder:
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self._marked: list[list[int]] = []  # each segment's ids, in which two images differ

    def _segment_for(self, prompt: list[int], marked_prompt: list[int]) -> int:
        """The longest segment that the prompt goes on from, or else a new one."""
        known, segments = list(enumerate(self._marked)), self.episode.segments
        if prefixes := [(len(ids), -n) for n, ids in known if marked_prompt[: len(ids)] == ids]:
            return -max(prefixes)[1]
        segment = Segment()
        if known:
            at, number = max((_shared(ids, marked_prompt), n) for n, ids in known)
            segment.divergence = Divergence(
                segment=number,
                at=at,
                earlier_id=segments[number].token_ids[at],
                id=prompt[at] if at < len(prompt) else None,
            )
        segments.append(segment)
        self._marked.append([])
        return len(segments) - 1

    def add(self, entry: Entry, content: Content) -> Iterator[GapCause]:
        """Adds its answers, and gives what they lack."""
        if not content.prompts or not content.outputs or None in content.outputs:
            yield "no_ids"
            return
        media, lacks_logprobs = media_of(content), False
        answers = zip(content.outputs, content.logprobs, strict=True)
        for choice, (text, packed) in enumerate(answers):
            ids = content.prompts[choice * len(content.prompts) // len(content.outputs)]
            prompt, output = _parsed(ids), _parsed(text or b"")
            marked_prompt = _parsed(marked(ids, media)) if media else prompt
            logprobs: list[float | None] = list(array("f", packed or b""))
            if len(logprobs) != len(output):
                logprobs, lacks_logprobs = [None] * len(output), entry.wants_logprobs
            number = self._segment_for(prompt, marked_prompt)
            self._marked[number] = marked_prompt + output
            segment = self.episode.segments[number]
            given = prompt[len(segment.token_ids) :]
            segment.token_ids += given + output
            segment.loss_mask += [0] * len(given) + [1] * len(output)
            segment.logprobs += [None] * len(given) + logprobs
            segment.turns.append(Turn(entry.id, choice, len(prompt), len(segment.token_ids)))
        if lacks_logprobs:
            yield "no_logprobs"
        if media:
            yield "media"


def _is_continued(entry: Entry, content: Content, later: Iterable[Content | None]) -> bool:
    """Whether a later prompt holds all that the engine gave before it broke off."""
    if len(content.prompts) != 1 or len(content.outputs) > 1:
        return False
    answer = [ids for ids in content.outputs if ids]
    if entry.output_tokens and not answer:
        return False
    so_far = b",".join((marked(content.prompts[0], media_of(content)), *answer, b""))
    return any(
        (marked(ids, media_of(other)) + b",").startswith(so_far)
        for other in filter(None, later)
        for ids in other.prompts
    )


def _episode(index: Index, session: list[Stored]) -> Episode:
    first = session[0].entry
    episode = Episode(
        session=first.session, tenant=first.tenant, model=first.model, started_at=first.started_at
    )
    builder = _Builder(episode)
    numbers: defaultdict[str | None, set[int]] = defaultdict(set)
    for stored in session:
        numbers[stored.entry.instance].add(stored.entry.turn)
    for place, stored in enumerate(session):
        entry = stored.entry
        if entry.turn and entry.turn - 1 not in numbers[entry.instance]:
            episode.gaps.append(Gap(entry.id, "missing_turns"))
        # Nothing was generated, or only a token that no client saw.
        if entry.outcome in ("client_error", "rejected") or entry.leg == "prefill":
            continue
        causes: Iterable[GapCause] = ["unfinished"]
        if (content := index.content(stored)) is None:
            causes = ["dropped"]
        elif entry.outcome == "ok":
            causes = builder.add(entry, content)
        elif entry.outcome == "truncated":  # as when a trainer aborts it to load new weights
            later = map(index.content, session[place + 1 : place + 1 + _TURNS_TO_CONTINUE])
            if _is_continued(entry, content, later):
                causes = builder.add(entry, content) if entry.output_tokens else []
        episode.gaps += [Gap(entry.id, cause) for cause in causes]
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
