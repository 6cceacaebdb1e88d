"""Which answers changed between two runs of the same prompts, and where."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import msgspec

from everytoken.gate.matching import Runs, numbers
from everytoken.gate.noise import pair_rows
from everytoken.store.answers import Answer
from everytoken.store.run import Tiers, tier_holding

LISTED = 100
Decode = Callable[[Sequence[int]], str]

_EXCERPT_CHARACTERS = 24
_LEAD_TOKENS, _NEXT_TOKENS = 16, 24
_CHARACTERS_PER_TOKEN = 5
_LETTER = "[A-Za-z0-9]"
_RELATED = 0.2  # the share of its words that an answer has in common with a related one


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
    unrelated_answers: int  # those that begin otherwise, and share few words
    differences: list[Difference]  # those that part earliest


class _Parting(NamedTuple):
    position: int
    baseline_request: str
    candidate_request: str
    choice: int
    size: float
    old: Sequence[int] | str
    new: Sequence[int] | str


def words_of(choice: Sequence[int] | str) -> Sequence[int] | Sequence[str]:
    return choice.split() if isinstance(choice, str) else choice


def is_unrelated(old: Answer, new: Answer) -> bool:
    """Drift keeps a lead-in, or at least the subject. This keeps neither."""
    for before, after in zip(map(words_of, old), map(words_of, new), strict=False):
        own: set[int | str] = set(after)
        if before[:1] != after[:1] and len(own.intersection(before)) <= _RELATED * len(own):
            return True
    return False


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


def _parts_at(
    old: Answer, new: Answer
) -> tuple[int, int, Sequence[int] | str, Sequence[int] | str]:
    """The first choice that differs, where, and its two forms."""
    choices = enumerate(zip_longest(old, new, fillvalue=()))
    choice, (before, after) = next(((n, p) for n, p in choices if p[0] != p[1]), (0, ((), ())))
    return choice, _in_common(before, after), before, after


class _Row(NamedTuple):
    prompt: int
    answer: int
    request: int
    size: float


def _answered(runs: Runs) -> tuple[list[_Row], Iterator[tuple[_Row, _Row]]]:
    """The baseline's answers, and each of the candidate's beside the one that it stands for."""
    sides = []
    for run in runs.both:
        rows = numbers(run.completed)
        sides.append(rows[(rows["answer"] != 0) & (rows["prompt"] != 0)])
    before, after = ([_Row(*row) for row in rows[list(_Row._fields)].tolist()] for rows in sides)
    firsts = {row.prompt: row for row in reversed(before)}
    left, right = pair_rows(sides[0]["pair"], sides[1]["pair"])
    partners = dict(zip(right.tolist(), left.tolist(), strict=True))
    pairs = (
        (before[partners[place]] if place in partners else firsts[row.prompt], row)
        for place, row in enumerate(after)
        if row.prompt in firsts
    )
    return before, pairs


def compare_outputs(
    runs: Runs, tiers: Tiers, *, decode: Decode | None = None, listed: int = LISTED
) -> Outputs | None:
    """None where no prompt has a recorded answer in both runs."""
    if not runs.has_answers:
        return None
    baseline, candidate = runs.both
    before, pairs = _answered(runs)
    given: dict[int, set[int]] = {}
    for row in before:
        given.setdefault(row.prompt, set()).add(row.answer)
    paired: set[int] = set()
    changed: set[int] = set()
    partings: dict[tuple[int, int], _Parting] = {}
    answers = changed_answers = unrelated_answers = 0
    for original, row in pairs:
        paired.add(row.prompt)
        answers += 1
        if row.answer in given[row.prompt]:
            continue
        changed.add(row.prompt)
        changed_answers += 1
        old, new = baseline.answers.get(original.answer), candidate.answers.get(row.answer)
        if old is None or new is None:
            continue
        unrelated_answers += is_unrelated(old, new)
        if (row.prompt, row.answer) not in partings:
            choice, position, old_form, new_form = _parts_at(old, new)
            partings[row.prompt, row.answer] = _Parting(
                position=position,
                baseline_request=baseline.rows["id"][original.request],
                candidate_request=candidate.rows["id"][row.request],
                choice=choice,
                size=original.size,
                old=old_form,
                new=new_form,
            )
    if not paired:
        return None
    differences = [
        Difference(
            tier=tier_holding(parting.size, tiers),
            baseline_request=parting.baseline_request,
            candidate_request=parting.candidate_request,
            choice=parting.choice,
            position=parting.position,
            baseline=_at(parting.old, parting.position),
            candidate=_at(parting.new, parting.position),
            text=_excerpt(parting, decode),
        )
        for parting in sorted(partings.values(), key=lambda parting: parting[:2])[:listed]
    ]
    return Outputs(
        unit="token" if baseline.source == "traces" else "character",
        paired=len(paired),
        changed=len(changed),
        unsteady=sum(len(given[prompt]) > 1 for prompt in paired),
        answers=answers,
        changed_answers=changed_answers,
        unrelated_answers=unrelated_answers,
        differences=differences,
    )
