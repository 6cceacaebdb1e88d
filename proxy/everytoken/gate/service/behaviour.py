"""The checks of what the answers are like, as shares of a group. Drift breaks none of them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everytoken.gate.gate import TOLERANCE, Behaviour
from everytoken.gate.noise import (
    FEWEST,
    Blocks,
    Mask,
    chance_of_at_least,
    chance_of_counts,
    chance_of_signs,
)
from everytoken.gate.service.checks import Check
from everytoken.gate.sides import MARK, Rows, Sides
from everytoken.gate.verdict import Trait
from everytoken.store.stats import Ints
from everytoken.units import share

LABELS = {
    "length": "typical tokens in an answer",
    "tool_finish": "answers that end in a tool call",
    "tool_call": "answers that call a tool",
    "several_calls": "tool-calling answers with several calls",
    "invalid_call": "tool-calling answers with an invalid call",
    "reasoning": "answers that show reasoning",
    "blank": "answers that show nothing",
    "loop": "answers that loop",
    "not_language": "answers without the baseline's common words",
    "stock": "answers that many prompts get alike",
    "stray_repeat": "repeats unrelated to their prompt's first answer",
    "unreadable": "answers with events that could not be read",
    "no_usage": "answers that lack their usage",
    "within_slo": "requests within the SLO",
}
_FINISH, _TOOL = "finish:", "tool:"
_SWEEPING, _SWEEPING_LENGTH = 0.9, 3.0  # more than drift or sampling can give
_CERTAIN = 1e-6
_VANISHED = 5  # sessions with a trait, of which the other run has none

Marks = NDArray[np.int8]  # 1 if a request has the trait, 0 if not, and -1 if unknown
Marker = Callable[[Rows], Marks]


def label_of(name: str) -> str:
    if name.startswith(_TOOL):
        return f"tool-calling answers that call `{name.removeprefix(_TOOL)}`"
    return LABELS.get(name) or f"answers that finish with `{name.removeprefix(_FINISH)}`"


def voices_of(rows: Rows) -> Ints:
    """What counts as one piece of evidence: a session, or else a prompt with all its repeats.

    Greedy text drifts alike on each repeat. Outside a session, `unit` is a small number.
    """
    is_alone = np.abs(rows["unit"]) < 1 << 40
    voices: Ints = np.where(is_alone & (rows["prompt"] != 0), rows["prompt"], rows["unit"])
    return voices


def prompts_in(rows: Rows) -> int:
    return len(np.unique(rows["prompt"]))


def is_counted_alike(old: Rows, new: Rows) -> Mask:
    """A count of chunks is only a lower bound, and cannot be set against one of tokens."""
    alike: Mask = (old[MARK + "uncounted"] > 0) == (new[MARK + "uncounted"] > 0)
    return alike


class Rule(NamedTuple):
    key: str  # in a gate file
    limit: str  # in words
    is_breach: Callable[[float, float], bool]
    is_harm: bool = False  # so that only a rise counts, and under any mix of traffic


def _shift(key: str, limits: Behaviour) -> Rule:
    most = getattr(limits, key)
    return Rule(key, f"{most * 100:g} points", lambda old, new: abs(new - old) > most + TOLERANCE)


def _rise(key: str, limits: Behaviour) -> Rule:
    most = getattr(limits, key)
    return Rule(key, f"{most * 100:g} points", lambda old, new: new - old > most + TOLERANCE, True)


def _scale(key: str, limits: Behaviour) -> Rule:
    most = getattr(limits, key)

    def is_breach(old: float, new: float) -> bool:
        return math.isfinite(most) and max(old, new) > most * min(old, new) + TOLERANCE

    return Rule(key, f"{most:g} times", is_breach)


def _rules(limits: Behaviour) -> dict[str, Rule]:
    flaws = ("blank", "loop", "not_language", "stock", "unreadable", "no_usage")
    return {
        **dict.fromkeys(
            ("tool_finish", "tool_call", "several_calls"), _scale("tool_call_ratio", limits)
        ),
        "invalid_call": _rise("invalid_call_rise", limits),
        "reasoning": _shift("reasoning_shift", limits),
        **dict.fromkeys(flaws, _rise("degenerate_rise", limits)),
        "stray_repeat": _rise("repeat_rise", limits),
    }


def weigh_flips(check: Check, rows: Rows, worse: Mask, better: Mask, *, rate: float) -> None:
    """`rate` is how often pairs flip the other way in the whole run, as they do by chance."""
    check.chance = chance_of_signs(worse, better, voices_of(rows))
    if better.sum() <= worse.sum() / 10:
        check.alarm = chance_of_at_least(prompts_in(rows[worse]), prompts_in(rows), rate)


def rate_of(flips: Mask) -> float:
    return (float(flips.sum()) + 0.5) / (len(flips) + 1)


class Conduct:
    """The checks and figures of one group. `whole` is the run that it is a part of."""

    def __init__(self, sides: Sides, whole: Sides, limits: Behaviour) -> None:
        self._sides, self._whole, self._limits = sides, whole, limits
        self._rows = sides.answered_pairs if sides.is_paired else sides.completed_rows
        self.figures: dict[str, Trait] = {}

    def _weigh_pairs(self, check: Check, marker: Marker, *, has_risen: bool) -> None:
        def flips(pairs: tuple[Rows, Rows]) -> tuple[Rows, Mask, Mask, Mask]:
            old, new = map(marker, pairs)
            known = (old >= 0) & (new >= 0)
            old, new = (old[known] == has_risen, new[known] == has_risen)
            return pairs[0][known], ~old & new, old & ~new, ~old

        rows, worse, better, could = flips(self._rows)
        weigh_flips(check, rows, worse, better, rate=rate_of(flips(self._whole.answered_pairs)[2]))
        is_sweeping = prompts_in(rows[worse]) >= FEWEST and worse.sum() >= _SWEEPING * could.sum()
        if is_sweeping and check.alarm < _CERTAIN:
            check.chance = min(check.chance, check.alarm)

    def _weigh_others(self, check: Check, marker: Marker, *, has_risen: bool) -> None:
        sides = [rows[marker(rows) >= 0] for rows in self._rows]
        marks = [marker(rows) > 0 for rows in sides]
        counts = [(int(side.sum()), len(side)) for side in marks]
        # Other traffic comes in spells, such as one agent's session, which counts overstate.
        blocks = Blocks(sides[0]["unit"], sides[1]["unit"])
        by_blocks = blocks.shift(marks[0].astype(float), marks[1].astype(float))[1]
        order = slice(None, None, 1 if has_risen else -1)
        check.chance = max(by_blocks, chance_of_counts(*counts[order]))
        sessions = [
            (len(np.unique(voices_of(rows[side]))), len(np.unique(voices_of(rows))))
            for rows, side in zip(sides, marks, strict=True)
        ][order]
        check.alarm = chance_of_counts(*sessions)
        if not sessions[0][0] and sessions[1][0] >= _VANISHED and check.alarm < 2.0**-_VANISHED:
            check.alarm = 0.0

    def _share(self, name: str, marker: Marker, rule: Rule) -> Iterator[Check]:
        marks = [marker(rows) for rows in self._rows]
        if self._sides.is_paired:
            marks = [side[(marks[0] >= 0) & (marks[1] >= 0)] for side in marks]
        before, after = (side[side >= 0] for side in marks)
        if not len(before) or not len(after) or not (before.any() or after.any()):
            return
        old, new = float(before.mean()), float(after.mean())
        self.figures[name] = Trait(baseline=old, candidate=new)
        check = Check("behaviour", name, key=f"behaviour.{rule.key}")
        if rule.is_breach(old, new):
            check.breach = (
                f"{label_of(name)} went from {share(old)} to {share(new)}, past the limit of "
                f"{rule.limit} ({before.sum():,} of {len(before):,}, then {after.sum():,} of "
                f"{len(after):,})"
            )
            weigh = self._weigh_pairs if self._sides.is_paired else self._weigh_others
            weigh(check, marker, has_risen=new > old)
            check.chance *= 1 if rule.is_harm else 2  # it could have gone either way
        yield check

    def _length(self) -> Iterator[Check]:
        before, after = self._rows
        if self._sides.is_paired:
            alike = is_counted_alike(before, after)
            before, after = before[alike], after[alike]
        elif not all((rows[MARK + "uncounted"] > 0).any() for rows in self._rows):
            before, after = (rows[rows[MARK + "uncounted"] <= 0] for rows in self._rows)
        if not (len(before) and len(after)):
            return
        logs = [np.log(np.maximum(rows["output_tokens"], 1)) for rows in (before, after)]
        old, new = (math.exp(side.mean()) for side in logs)
        self.figures["length"] = Trait(baseline=old, candidate=new)
        rule = _scale("length_ratio", self._limits)
        check = Check("behaviour", "length", key="behaviour.length_ratio")
        if rule.is_breach(old, new):
            check.breach = (
                f"{LABELS['length']} went from {old:,.0f} to {new:,.0f}, past the limit of "
                f"{rule.limit}"
            )
            if min(len(before), len(after)) >= FEWEST:
                check.chance = 2 * Blocks(before["unit"], after["unit"]).shift(*logs)[1]
                voices = min(len(np.unique(voices_of(rows))) for rows in self._rows)
                is_telling = self._sides.is_paired or voices >= FEWEST
                if is_telling and max(old, new) > _SWEEPING_LENGTH * min(old, new):
                    check.alarm = 0.0
        yield check

    def _kinds(
        self, column: str, prefix: str, rule: Rule, names: Mapping[int, str]
    ) -> Iterator[Check]:
        """The share of each value of a column. One too rare to break the limit is passed over."""
        shares: dict[int, float] = {}
        for rows in self._rows:
            keys, counts = np.unique(rows[column][rows[column] != 0], return_counts=True)
            for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
                shares[key] = max(shares.get(key, 0), count / int(counts.sum()))
        for key in sorted(shares, key=names.__getitem__):

            def marker(rows: Rows, key: int = key) -> Marks:
                return np.where(rows[column] == 0, -1, rows[column] == key).astype(np.int8)

            if prefix == _FINISH or rule.is_breach(0, shares[key]):
                yield from self._share(prefix + names[key], marker, rule)

    def checks(self, names: Mapping[int, str], *, has_same_mix: bool) -> Iterator[Check]:
        """`names` has the text of each finish reason and list of tools."""
        if not all(map(len, self._rows)):
            return
        if has_same_mix:
            yield from self._length()
            limits = self._limits
            yield from self._kinds("finish_reason", _FINISH, _shift("finish_shift", limits), names)
            yield from self._kinds("tools", _TOOL, _shift("tool_shift", limits), names)
        for name, rule in _rules(self._limits).items():
            if has_same_mix or rule.is_harm:
                yield from self._share(name, lambda rows, name=name: rows[MARK + name], rule)  # type: ignore[misc]
