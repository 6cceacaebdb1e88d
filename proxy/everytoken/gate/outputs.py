"""Which answers changed between two runs of the same prompts, and where."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import msgspec

from everytoken.gate.likeness import Decode as Decode
from everytoken.gate.likeness import Pairing, Reply
from everytoken.gate.matching import Runs
from everytoken.store.answers import Answer
from everytoken.store.run import Tiers, tier_holding

LISTED = 100

_EXCERPT_CHARACTERS = 24
_LEAD_TOKENS, _NEXT_TOKENS = 16, 24
_CHARACTERS_PER_TOKEN = 5
_LETTER = "[A-Za-z0-9]"


class Excerpt(msgspec.Struct, kw_only=True):
    """An ellipsis marks where the answers go on."""

    lead_in: str
    baseline: str
    candidate: str


class Difference(msgspec.Struct, kw_only=True):
    tier: str | None
    baseline_request: str
    candidate_request: str
    choice: int
    position: int  # from 0, so also how much the two have in common
    baseline: int | str | None  # the token id or the text from there on; null where it had ended
    candidate: int | str | None
    text: Excerpt | None  # null for token ids without a tokenizer


class Outputs(msgspec.Struct, kw_only=True):
    unit: Literal["token", "character"]
    paired: int  # prompts
    changed: int
    unsteady: int  # prompts that the baseline itself answered in several ways
    answers: int  # the candidate's to those prompts, with every repeat
    changed_answers: int  # those that the baseline never gave to that prompt
    unrelated_answers: int  # those that begin otherwise and share few phrases, or are another's
    unmeasured_answers: int  # changed ones of which the traces do not show how far
    differences: list[Difference]  # those that part earliest, where their tokens are kept


class _Parting(NamedTuple):
    choice: int
    position: int
    old: Sequence[int] | str
    new: Sequence[int] | str


def _in_common(old: Sequence[object], new: Sequence[object]) -> int:
    shorter = min(len(old), len(new))
    return next((at for at in range(shorter) if old[at] != new[at]), shorter)


def _at(answer: Sequence[int] | str, position: int) -> int | str | None:
    if position >= len(answer):
        return None
    if isinstance(answer, str):
        return answer[position : position + _EXCERPT_CHARACTERS]
    return answer[position]


def _whole(text: str, *, is_cut_before: bool, is_cut_after: bool) -> str:
    """Without the parts of words, or of characters, at the ends where it was cut."""
    if is_cut_before:
        text = "…" + re.sub(rf"^(\ufffd+|{_LETTER}{{1,20}}(?= ))", "", text)
    if is_cut_after:
        text = re.sub(rf"(\ufffd+| {_LETTER}{{1,20}})\Z", "", text) + "…"
    return text


def _excerpt(parting: _Parting, decode: Decode | None) -> Excerpt | None:
    scale = _CHARACTERS_PER_TOKEN if isinstance(parting.old, str) else 1
    start = max(parting.position - _LEAD_TOKENS * scale, 0)
    end = parting.position + _NEXT_TOKENS * scale
    texts = []
    for answer in (parting.old, parting.new):
        if not isinstance(piece := answer[start:end], str):
            if decode is None:
                return None
            piece = decode(piece)
        texts.append(_whole(piece, is_cut_before=start > 0, is_cut_after=end < len(answer)))
    lead_in = texts[0][: _in_common(texts[0], texts[1])]
    if any(re.match(_LETTER, text[len(lead_in) :]) for text in texts):  # they part within a word
        lead_in = re.sub(rf"{_LETTER}{{1,20}}\Z", "", lead_in)
    before, after = (text[len(lead_in) :] for text in texts)
    return Excerpt(lead_in=lead_in, baseline=before, candidate=after)


def _parting(old: Answer, new: Answer) -> _Parting | None:
    """In the first choice that differs."""
    for choice, (before, after) in enumerate(zip_longest(old, new, fillvalue=())):
        if before != after:
            return _Parting(choice, _in_common(before, after), before, after)
    return None


def _difference(
    parting: _Parting, old: Reply, new: Reply, *, tiers: Tiers, decode: Decode | None
) -> Difference:
    return Difference(
        tier=tier_holding(old.size, tiers),
        baseline_request=old.id,
        candidate_request=new.id,
        choice=parting.choice,
        position=parting.position,
        baseline=_at(parting.old, parting.position),
        candidate=_at(parting.new, parting.position),
        text=_excerpt(parting, decode),
    )


def compare_outputs(
    runs: Runs,
    pairing: Pairing,
    tiers: Tiers,
    *,
    decode: Decode | None = None,
    listed: int = LISTED,
) -> Outputs | None:
    """None where no prompt has answers in both runs that can be compared."""
    compared = [(old, new, likeness) for old, new, likeness in pairing if likeness]
    if not compared:
        return None
    changed = [(old, new, likeness) for old, new, likeness in compared if likeness.changed]
    given: dict[int, set[object]] = defaultdict(set)
    for reply in pairing.before:
        given[reply.prompt].add(reply.answer or reply.digest)
    partings: dict[tuple[int, int | None], tuple[_Parting, Reply, Reply]] = {}
    for old, new, _ in changed:
        before = runs.baseline.answers.get(old.answer or 0)
        after = runs.candidate.answers.get(new.answer or 0)
        if before and after and (parting := _parting(before, after)):
            partings.setdefault((new.prompt, new.answer), (parting, old, new))
    earliest = sorted(partings.values(), key=lambda one: (one[0].position, one[1].id))[:listed]
    paired = {new.prompt for _, new, _ in compared}
    return Outputs(
        unit="token" if runs.baseline.source == "traces" else "character",
        paired=len(paired),
        changed=len({new.prompt for _, new, _ in changed}),
        unsteady=sum(len(given[prompt]) > 1 for prompt in paired),
        answers=len(compared),
        changed_answers=len(changed),
        unrelated_answers=sum(bool(likeness.unrelated) for *_, likeness in changed),
        unmeasured_answers=sum(likeness.unrelated is None for *_, likeness in changed),
        differences=[_difference(*one, tiers=tiers, decode=decode) for one in earliest],
    )
