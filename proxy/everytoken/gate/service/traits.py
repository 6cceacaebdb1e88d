"""What can be said of each answer without knowing the question."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from everytoken.gate.matching import Rows, Runs, numbers
from everytoken.gate.outputs import is_unrelated, words_of
from everytoken.store.answers import Answer
from everytoken.store.run import Run

Marks = NDArray[np.int8]  # by request: 1 if it has the trait, 0 if not, and -1 if unknown

_TOOL_FINISHES = ["tool_calls", "tool_use", "function_call"]
_STOCK_PROMPTS = 5
# In language, a few common words make up half of any text.
_COMMON_OF_DISTINCT, _LEAST_DISTINCT, _SAMPLED_ANSWERS = 0.15, 200, 2000
_TAIL_WORDS, _LEAST_WORDS, _LEAST_COMMON = 64, 16, 0.06
_STEADY_REPEATS, _STEADY_SHARE = 8, 0.9


@dataclass(frozen=True)
class Traits:
    marks: dict[str, Marks]
    # By request: false for a changed answer that the run gave to that prompt before. Greedy text
    # drifts alike on each repeat, which is one piece of evidence and not many.
    counts: NDArray[np.bool_]
    is_greedy: bool  # as far as the run shows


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


def _is_noise(answer: Answer | None, common: set[int | str] | None) -> int:
    tail = words_of(answer[0])[-_TAIL_WORDS:] if answer and common else ()
    if common is None or len(tail) < _LEAST_WORDS:
        return -1
    return sum(word in common for word in tail) < _LEAST_COMMON * len(tail)


def _keys(rows: Rows) -> list[tuple[int, int]]:
    """A prompt with its answer, for which the length stands in where ids are missing."""
    answers = np.where(rows["answer"] != 0, rows["answer"], rows["output_tokens"])
    return list(zip(rows["prompt"].tolist(), answers.tolist(), strict=True))


def _traits(run: Run, other: Run, common: set[int | str] | None) -> Traits:
    rows = numbers(run.completed)
    keys, others = _keys(rows), set(_keys(numbers(other.completed)))
    prompts_of = Counter(answer for prompt, answer in set(keys) if prompt)
    firsts: dict[int, int] = {}
    seen: set[tuple[int, int]] = set()
    counts, strays, stock, noise = [], [], [], []
    repeats = steady = 0
    for key, has_answer in zip(keys, (rows["answer"] != 0).tolist(), strict=True):
        prompt, answer = key
        counts.append(not prompt or key in others or key not in seen)
        seen.add(key)
        kept = run.answers.get(answer) if has_answer else None
        noise.append(_is_noise(kept, common))
        is_known = has_answer and prompt
        stock.append(prompts_of[answer] >= _STOCK_PROMPTS if is_known else -1)
        first = run.answers.get(firsts[prompt]) if is_known and prompt in firsts else None
        strays.append(is_unrelated(first, kept) if first and kept else -1)
        if first:
            repeats, steady = repeats + 1, steady + (firsts[prompt] == answer)
        if is_known:
            firsts.setdefault(prompt, answer)
    calls = run.completed["finish_reason"].is_in(_TOOL_FINISHES)
    by_row: dict[str, ArrayLike] = {
        "tool_finish": calls.cast(int).fill_null(-1).to_numpy(),
        "tool_call": rows["called_tool"],
        "reasoning": rows["reasoned"],
        "blank": np.where(rows["output_tokens"] == 0, 1, rows["blank"]),
        "loop": rows["degenerate"],
        "not_language": noise,
        "stock": stock,
        "stray_repeat": strays,
    }
    marks: dict[str, Marks] = {name: np.full(len(run.rows), -1, np.int8) for name in by_row}
    for name, values in by_row.items():
        marks[name][rows["request"]] = values
    counted = np.zeros(len(run.rows), bool)
    counted[rows["request"]] = counts
    is_steady = repeats >= _STEADY_REPEATS and steady >= _STEADY_SHARE * repeats
    is_greedy = is_steady or bool(run.replay and run.replay.is_greedy)
    return Traits(marks=marks, counts=counted, is_greedy=is_greedy)


def traits_of(runs: Runs) -> tuple[Traits, Traits]:
    baseline, candidate = runs.both
    common = None
    if baseline.source == candidate.source:
        answers = list(baseline.answers.values())
        common = _common_words(answers[:: len(answers) // _SAMPLED_ANSWERS + 1])
    return _traits(baseline, candidate, common), _traits(candidate, baseline, common)
