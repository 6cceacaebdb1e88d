"""The checks of what the answers are like. Answers that merely drift break none of them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from everytoken.gate.changes import chance_of_shift
from everytoken.gate.gate import TOLERANCE, Behaviour
from everytoken.gate.matching import numbers
from everytoken.gate.noise import FEWEST, chance_of_counts
from everytoken.gate.outputs import Outputs
from everytoken.gate.part import Part
from everytoken.gate.service.checks import Check
from everytoken.gate.service.traits import Marks, Traits
from everytoken.gate.verdict import Trait
from everytoken.units import share

LABELS = {
    "length": "typical tokens in an answer",
    "tool_finish": "answers that end in a tool call",
    "tool_call": "answers that stream a tool call",
    "reasoning": "answers that show reasoning",
    "blank": "answers that show nothing",
    "loop": "answers that loop",
    "not_language": "answers without the baseline's common words",
    "stock": "answers that many prompts get alike",
    "stray_repeat": "repeats unrelated to their prompt's first answer",
}
_FINISH = "finish:"
_SWEEPING, _SWEEPING_LENGTH = 0.5, 3.0  # more than a few prompts' drift can give
_VANISHED = 5  # answers with a trait, of which the other run has none
_CERTAIN = 1e-4

_IsBreach = Callable[[float, float], bool]


class Conduct(NamedTuple):
    checks: list[Check]
    figures: dict[str, Trait]


def label_of(name: str) -> str:
    return LABELS.get(name) or f"answers that finish with `{name.removeprefix(_FINISH)}`"


def _shifts(most: float) -> _IsBreach:
    return lambda old, new: abs(new - old) > most + TOLERANCE


def _rises(most: float) -> _IsBreach:
    return lambda old, new: new - old > most + TOLERANCE


def _scales(most: float) -> _IsBreach:
    return lambda old, new: math.isfinite(most) and max(old, new) > most * min(old, new) + TOLERANCE


def _chance_of_marks(before: Marks, after: Marks) -> float:
    """In the direction in which the shares differ."""
    low, high = sorted(((int(m.sum()), len(m)) for m in (before, after)), key=lambda c: c[0] / c[1])
    return chance_of_counts(low, high)


class _Answers:
    def __init__(self, part: Part, traits: tuple[Traits, Traits]) -> None:
        self.rows = [numbers(run.completed) for run in part.runs]
        self._traits = traits
        self._counts = [
            t.counts[rows["request"]] for t, rows in zip(traits, self.rows, strict=True)
        ]
        prompts = [rows["prompt"] for rows in self.rows]
        self._is_paired = bool(np.mean(np.isin(prompts[1], prompts[0]) & (prompts[1] != 0)) >= 0.5)
        self.conduct = Conduct(checks=[], figures={})

    def marks(self, name: str) -> list[Marks]:
        sides = zip(self._traits, self.rows, strict=True)
        return [traits.marks[name][rows["request"]] for traits, rows in sides]

    def check_share(self, name: str, marks: list[Marks], is_breach: _IsBreach) -> None:
        before, after = (side[side >= 0] for side in marks)
        if not len(before) or not len(after) or not (before.any() or after.any()):
            return
        old, new = float(before.mean()), float(after.mean())
        self.conduct.figures[name] = Trait(baseline=old, candidate=new)
        self.conduct.checks.append(check := Check("behaviour", name))
        if not is_breach(old, new):
            return
        check.breach = (
            f"{label_of(name)} went from {share(old)} to {share(new)} "
            f"({before.sum():,} of {len(before):,}, then {after.sum():,} of {len(after):,})"
        )
        if abs(new - old) > _SWEEPING:
            check.chance = _chance_of_marks(before, after)
        else:
            kept = [(side >= 0) & counts for side, counts in zip(marks, self._counts, strict=True)]
            before, after = marks[0][kept[0]], marks[1][kept[1]]
            if not len(before) or not len(after):
                return
            check.chance = _chance_of_marks(before, after)
        fewer, more = sorted((int(before.sum()), int(after.sum())))
        is_telling = check.chance < 2.0 ** -(_VANISHED - 0.5)
        check.is_alarming = (not fewer and more >= _VANISHED and is_telling) or (
            check.chance < _CERTAIN
        )
        if (
            abs(new - old) <= _SWEEPING
            and not self._is_paired
            and len(before) >= FEWEST <= len(after)
        ):
            # Other traffic comes in spells, such as one agent's session, which counts overstate.
            keys = self.rows[0]["pair"][kept[0]], self.rows[1]["pair"][kept[1]]
            values = before.astype(float), after.astype(float)
            check.chance = max(check.chance, chance_of_shift(keys=keys, values=values))
        if is_breach(new, old):  # it could have gone either way
            check.chance *= 2

    def check_length(self, most_ratio: float) -> None:
        logs = [np.log(np.maximum(rows["output_tokens"], 1)) for rows in self.rows]
        old, new = (math.exp(side.mean()) for side in logs)
        self.conduct.figures["length"] = Trait(baseline=old, candidate=new)
        self.conduct.checks.append(check := Check("behaviour", "length"))
        if not _scales(most_ratio)(old, new):
            return
        check.breach = f"{LABELS['length']} went from {old:,.0f} to {new:,.0f}"
        before, after = self._counts
        is_sweeping = _scales(_SWEEPING_LENGTH)(old, new) and min(map(len, logs)) >= FEWEST
        if min(before.sum(), after.sum()) >= FEWEST:
            keys = self.rows[0]["pair"][before], self.rows[1]["pair"][after]
            check.chance = 2 * chance_of_shift(keys=keys, values=(logs[0][before], logs[1][after]))
        check.is_alarming = is_sweeping


def conduct_of(part: Part, traits: tuple[Traits, Traits], limits: Behaviour) -> Conduct:
    if not part.detailed or not part.before.completed or not part.after.completed:
        return Conduct(checks=[], figures={})
    answers = _Answers(part, traits)
    answers.check_length(limits.length_ratio)
    if all(run.source == "traces" for run in part.runs):
        finishes = [run.completed["finish_reason"].fill_null("") for run in part.runs]
        for finish in sorted({*finishes[0].unique(), *finishes[1].unique()}):
            marks = [(side == finish).to_numpy().astype(np.int8) for side in finishes]
            name = _FINISH + (finish or "none")
            answers.check_share(name, marks, _shifts(limits.finish_shift))
    rules = {
        "tool_finish": _scales(limits.tool_call_ratio),
        "tool_call": _scales(limits.tool_call_ratio),
        "reasoning": _shifts(limits.reasoning_shift),
        **dict.fromkeys(("blank", "loop", "not_language", "stock"), _rises(limits.degenerate_rise)),
        "stray_repeat": _rises(limits.repeat_rise),
    }
    for name, is_breach in rules.items():
        answers.check_share(name, answers.marks(name), is_breach)
    return answers.conduct


def unrelated_checks(
    outputs: Outputs | None, *, is_greedy: bool, limits: Behaviour
) -> Iterator[Check]:
    """Sampled answers can be unrelated by right, so only a greedy baseline can fail them."""
    if outputs and outputs.unrelated_answers > limits.unrelated_share * outputs.answers:
        breach = (
            f"{outputs.unrelated_answers:,} of {outputs.answers:,} answers are unrelated to the "
            "baseline's"
        )
        is_clear = is_greedy and outputs.unrelated_answers >= _VANISHED
        yield Check("behaviour", "unrelated", breach=breach, chance=0.0 if is_clear else 1.0)
