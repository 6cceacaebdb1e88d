"""How each of the candidate's answers stands to the baseline's answer to the same prompt."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from everytoken.gate.matching import Runs
from everytoken.meter import answer as digests
from everytoken.store.answers import Answer
from everytoken.store.run import IS_OK

Decode = Callable[[Sequence[int]], str]

_OPENING, _READ = 2, 256  # words, or tokens
_LONG_ENOUGH = 8  # tokens. A shorter answer has too few pairs to share
_OWN_TOKENS = 16  # a shorter answer may fit several prompts
_RELATED = 0.05  # the share of their pairs of words that related answers have in common


class Reply(NamedTuple):
    """A completed request's answer, as far as its trace tells."""

    place: int
    id: str
    prompt: int
    pair: int
    unit: int
    size: float | None
    output_tokens: int
    prompt_hash: str | None
    answer: int | None  # the key of its ids, or of a benchmark's text
    digest: str | None
    sketch: str | None


class Likeness(NamedTuple):
    """Each is None where the traces cannot tell."""

    changed: bool
    retold: bool | None = None  # the same tokens came out as other text
    swapped: bool | None = None  # it is the baseline's answer to another prompt
    unrelated: bool | None = None  # that, or it begins otherwise and has little in common
    departed: bool | None = None  # any one of those


def words_of(choice: Sequence[int] | str) -> Sequence[int] | Sequence[str]:
    return choice.split() if isinstance(choice, str) else choice


def _alike(old: Answer, new: Answer) -> tuple[bool, float]:
    """As `meter.answer.likeness`, but exact, and of tokens."""
    before, after = (words_of(answer[0])[:_READ] for answer in (old, new))
    pairs: list[set[object]] = [set(pairwise(before)), set(pairwise(after))]
    shared = len(pairs[0] & pairs[1]) / max(len(pairs[0] | pairs[1]), 1)
    return before[:_OPENING] == after[:_OPENING], shared


def is_unrelated(old: Answer, new: Answer) -> bool:
    """Drift keeps the opening, or at least some phrases. This keeps neither."""
    opens_alike, shared = _alike(old, new)
    return not opens_alike and shared <= _RELATED


def have_one_key(old: Reply, new: Reply) -> bool:
    return bool(old.digest and new.digest) and (
        digests.key_in(old.digest or "") == digests.key_in(new.digest or "")
    )


def _replies(rows: pl.DataFrame) -> list[Reply]:
    rows = rows.with_row_index("place").filter(IS_OK, pl.col("prompt") != 0)
    rows = rows.filter(pl.col("answer").is_not_null() | pl.col("digest").is_not_null())
    return [Reply(*row) for row in rows.select(*Reply._fields).iter_rows()]


class Pairing:
    """The answers that stand for each other, with their likeness if they can be compared."""

    def __init__(self, runs: Runs, decode: Decode | None = None) -> None:
        self._decode = decode
        self._answers = runs.baseline.answers, runs.candidate.answers
        self.before, after = (_replies(run.rows) if runs.has_answers else [] for run in runs.both)
        self._askers: dict[int | str, dict[int, int]] = defaultdict(dict)  # prompts and their units
        for reply in self.before:
            for name in (reply.answer, reply.digest):
                if name:
                    self._askers[name][reply.prompt] = reply.unit
        partners = {reply.pair: reply for reply in self.before if reply.pair}
        firsts = {reply.prompt: reply for reply in reversed(self.before)}
        self._pairs = [
            (old, new, self._likeness(old, new))
            for new in after
            if (old := partners.get(new.pair) or firsts.get(new.prompt))
        ]

    def is_common(self, old: Reply) -> bool:
        """Whether the baseline itself gave this answer to several prompts."""
        return len(self._askers[old.answer or old.digest or 0]) > 1

    def __iter__(self) -> Iterator[tuple[Reply, Reply, Likeness | None]]:
        return iter(self._pairs)

    def _read_alike(self, old: Answer | None, new: Answer | None) -> bool:
        if not (self._decode and old and new) or isinstance(old[0], str):
            return False
        return list(map(self._decode, old)) == list(map(self._decode, new))  # type: ignore[arg-type]

    def _text_hides(
        self, old: Reply, new: Reply, before: Answer | None, after: Answer | None
    ) -> bool:
        """Whether equal text would not prove an equal answer, as when most tokens are hidden."""
        if len(self._askers.get(new.digest or 0, ())) > 1:
            return True
        is_long = min(old.output_tokens, new.output_tokens) >= _LONG_ENOUGH
        return bool(is_long and before and after and is_unrelated(before, after))

    def _likeness(self, old: Reply, new: Reply) -> Likeness | None:
        has_text, has_ids = have_one_key(old, new), bool(old.answer and new.answer)
        if not (has_text or has_ids):
            return None
        kept = self._answers[0].get(old.answer or 0), self._answers[1].get(new.answer or 0)
        has_both = has_text and has_ids
        if has_both and old.answer != new.answer and self._text_hides(old, new, *kept):
            has_text = False
        askers = self._askers.get((new.digest if has_text else new.answer) or 0, {})
        # The baseline may have given it on a repeat, or in other tokens.
        if new.prompt in askers or (not has_text and self._read_alike(*kept)):
            return Likeness(False, False if has_both else None, False, False, False)
        retold = old.answer == new.answer if has_both else None
        is_others = bool(askers) and any(unit != old.unit for unit in askers.values())
        if is_others and new.output_tokens >= _OWN_TOKENS:
            return Likeness(True, retold, swapped=True, unrelated=True, departed=True)
        if kept[0] and kept[1]:
            opens_alike, shared = _alike(kept[0], kept[1])
        elif has_text and old.sketch and new.sketch and old.prompt_hash == new.prompt_hash:
            opens_alike, shared = digests.likeness(old.sketch, new.sketch)
        else:
            return Likeness(True, retold, swapped=False)
        is_apart = shared <= _RELATED and min(old.output_tokens, new.output_tokens) >= _LONG_ENOUGH
        return Likeness(
            changed=True,
            retold=retold,
            swapped=False,
            unrelated=is_apart and not opens_alike,
            departed=is_apart or not opens_alike,
        )
