"""Marks each answer: what can be said of it alone, and how it stands to its partner's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from everytoken.gate.likeness import Likeness, Pairing, is_unrelated, words_of
from everytoken.gate.matching import Runs, key_of
from everytoken.gate.sides import MARK
from everytoken.store.answers import Answer
from everytoken.store.run import IS_OK, Run

_TOOL_FINISHES = ["tool_calls", "tool_use", "function_call"]
_OWN_FINISHES = ["stop", "end_turn", "completed"]  # and not at a limit that sets the length
_STOCK_PROMPTS = 5
# In language, a few common words make up half of any text.
_COMMON_OF_DISTINCT, _LEAST_DISTINCT, _SAMPLED_ANSWERS = 0.15, 200, 2000
_TAIL_WORDS, _LEAST_WORDS, _LEAST_COMMON = 64, 16, 0.06
_STEADY_REPEATS, _STEADY_SHARE = 8, 0.9
_MATCHING_SHARE = 0.5  # of pairs with the very same answer, which sampling does not give


def _common_words(answers: Iterable[Answer]) -> set[int | str] | None:
    """None if these answers do not read like language."""
    counts: Counter[int | str] = Counter()
    for answer in answers:
        counts.update(words_of(answer[0]))
    common, left = set(), counts.total() / 2
    for word, count in counts.most_common():
        if left <= 0:
            break
        common.add(word)
        left -= count
    is_language = len(counts) >= _LEAST_DISTINCT and len(common) <= _COMMON_OF_DISTINCT * len(
        counts
    )
    return common if is_language else None


def _is_noise(answer: Answer | None, common: set[int | str] | None) -> bool | None:
    """Of its second half, since garbage often follows a good start."""
    words = words_of(answer[0]) if answer and common else ()
    if common is None or len(words) < _LEAST_WORDS:
        return None
    tail = words[-min(max(len(words) // 2, _LEAST_WORDS), _TAIL_WORDS) :]
    return sum(word in common for word in tail) < _LEAST_COMMON * len(tail)


def _marks(values: Sequence[bool | None]) -> pl.Series:
    return pl.Series(values, dtype=pl.Boolean)


def _own_marks(run: Run, common: set[int | str] | None) -> dict[str, pl.Expr | pl.Series]:
    said = pl.when(IS_OK, pl.col("prompt") != 0).then(
        pl.coalesce("answer", key_of("digest").replace(0, None))
    )
    rows = run.rows.select("prompt", "answer", said=said).with_columns(
        first=pl.col("answer").drop_nulls().first().over("prompt"),
        is_repeat=pl.col("said").is_not_null() & (pl.col("said").cum_count().over("prompt") > 1),
        is_steady=pl.col("said") == pl.col("said").drop_nulls().first().over("prompt"),
        prompts=pl.col("prompt").n_unique().over("said"),
    )
    kept = run.answers
    strays = [
        is_unrelated(kept[first], kept[own]) if is_repeat and {first, own} <= kept.keys() else None
        for own, first, is_repeat in rows.select("answer", "first", "is_repeat").iter_rows()
    ]
    repeats = rows.filter("is_repeat")["is_steady"]
    is_steady = len(repeats) >= _STEADY_REPEATS and repeats.sum() >= _STEADY_SHARE * len(repeats)
    is_forced = bool(run.replay and run.replay.is_greedy)
    # Without usage, a whole answer has no count of its tokens, whatever it shows.
    is_empty = (pl.col("output_tokens") == 0) & ~pl.col("no_usage").fill_null(False)
    is_blank = pl.when(is_empty).then(True).otherwise("blank")
    stock = pl.when(rows["said"].is_not_null()).then(rows["prompts"] >= _STOCK_PROMPTS)
    return {
        "tool_finish": pl.col("finish_reason").is_in(_TOOL_FINISHES),
        "tool_call": pl.col("called_tool"),
        "several_calls": pl.when(pl.col("calls") > 0).then(pl.col("calls") > 1),
        "invalid_call": pl.when(pl.col("calls") > 0).then("invalid"),
        "reasoning": pl.col("reasoned"),
        "blank": is_blank,
        "loop": pl.col("degenerate"),
        "not_language": _marks([_is_noise(kept.get(key), common) for key in rows["answer"]]),
        "stock": stock & ~is_blank.fill_null(False),
        "stray_repeat": _marks(strays),
        "calls_known": pl.when(pl.col("calls").is_not_null()).then(True),
        "unreadable": pl.col("misses") > 0,
        "no_usage": pl.col("no_usage"),
        "uncounted": pl.col("count_source") == "chunks",
        "ends_without_ids": pl.col("answer").is_null()
        & pl.col("finish_reason").is_in(_OWN_FINISHES),
        # Where a request names no temperature, the engine's default may be 0.
        "greedy": (pl.col("temperature") == 0).fill_null(pl.lit(is_steady or is_forced or None)),
        "forced": pl.lit(is_forced),
    }


def _pair_marks(runs: Runs, pairing: Pairing) -> dict[str, pl.Series]:
    names = (*Likeness._fields, "common")
    marks: list[tuple[bool | None, ...]] = [(None,) * len(names)] * len(runs.candidate.rows)
    for old, new, likeness in pairing:
        if likeness:
            marks[new.place] = (*likeness, pairing.is_common(old))
    return dict(zip(names, map(_marks, zip(*marks, strict=True)), strict=True))


def _with(run: Run, marks: dict[str, pl.Expr | pl.Series]) -> Run:
    return replace(run, rows=run.rows.with_columns(**{MARK + n: m for n, m in marks.items()}))


def _with_greedy_pairs(baseline: Run, candidate: Run) -> Run:
    """Marks the candidate's requests whose answer, like their partner's, was not sampled."""
    greedy, forced, changed = (pl.col(MARK + name) for name in ("greedy", "forced", "changed"))
    partners = baseline.rows.filter(pl.col("pair") > 0).select(
        "pair", was=greedy, was_forced=forced
    )
    rows = candidate.rows.join(partners, "pair", "left", maintain_order="left")
    was = pl.col("was")
    unsaid = rows.filter(was.is_null(), greedy.is_null()).select(changed.drop_nulls()).to_series()
    matches = len(unsaid) >= _STEADY_REPEATS and unsaid.sum() < _MATCHING_SHARE * len(unsaid)
    # The same request is as greedy as it was, unless a replay made only one of them so.
    is_greedy = was.fill_null(matches) & greedy.fill_null(~pl.col("was_forced"))
    return _with(candidate, {"greedy": rows.select(is_greedy.fill_null(False)).to_series()})


def with_marks(runs: Runs, pairing: Pairing) -> Runs:
    baseline, candidate = runs.both
    common = None
    if baseline.source == candidate.source:
        answers = list(baseline.answers.values())
        common = _common_words(answers[:: len(answers) // _SAMPLED_ANSWERS + 1])
    baseline = _with(baseline, _own_marks(baseline, common))
    candidate = _with(candidate, {**_own_marks(candidate, common), **_pair_marks(runs, pairing)})
    return replace(runs, baseline=baseline, candidate=_with_greedy_pairs(baseline, candidate))
