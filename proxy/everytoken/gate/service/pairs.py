"""The checks of each answer against its partner's, where one change cannot hide behind another."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from everytoken.gate.gate import TOLERANCE, Behaviour
from everytoken.gate.noise import FEWEST, Mask, chance_of_at_least, chance_of_excess
from everytoken.gate.service.behaviour import (
    is_counted_alike,
    prompts_in,
    rate_of,
    voices_of,
    weigh_flips,
)
from everytoken.gate.service.checks import Check
from everytoken.gate.sides import MARK, Rows, Sides

_FEW, _SEVERAL = 3, 5  # prompts
_SWEEPING = 0.9
_HALF, _FIFTH, _NOTICED_TOKENS = 0.5, 0.2, 8  # of an answer's length
_FORCED = 0.9  # of the tokens that a shape was to have
_TEMPLATE_TOKENS = 16  # by which two versions' templates may differ
_FLAWS = ("blank", "loop", "invalid_call")


def _is_cut(old: Rows, new: Rows, share: float = _HALF) -> Mask:
    lost = (old["output_tokens"] - new["output_tokens"]) * is_counted_alike(old, new)
    cut: Mask = (lost >= _NOTICED_TOKENS) & (lost >= share * old["output_tokens"])
    return cut


def _has(rows: Rows, name: str) -> Mask:
    has: Mask = rows[MARK + name] > 0
    return has


def _knows(rows: Rows, name: str) -> Mask:
    knows: Mask = rows[MARK + name] >= 0
    return knows


def _rate_by_prompt(rows: Rows, flips: Mask) -> float:
    """A prompt's repeats drift alike, so a few prompts say little of how rare a flip is."""
    return rate_of(np.isin(np.unique(rows["prompt"]), rows["prompt"][flips]))


def _begins_to_call(old: Rows, new: Rows) -> Mask:
    ends_alike = old["finish_reason"] == new["finish_reason"]
    begins: Mask = (old[MARK + "tool_call"] == 0) & _has(new, "tool_call") & ends_alike
    return begins


class PairChecks:
    def __init__(self, sides: Sides, whole: Sides, limits: Behaviour) -> None:
        self._old, self._new = sides.answered_pairs
        self._whole, self._limits = whole, limits
        self._is_greedy = _has(self._new, "greedy")
        # Long reasoning drifts so far that what follows it is as good as sampled.
        self._is_settled = self._is_greedy & ~_has(self._old, "reasoning")

    def _at_most(
        self,
        figure: str,
        key: str,
        words: str,
        *,
        marks: Mask,
        among: Mask,
        by_chance: float = 0.0,
        is_certain: bool = False,
    ) -> Iterator[Check]:
        """A share of the pairs. `by_chance` is what equal services would give, and is allowed too.

        A mark `is_certain` if no drift can cause it.
        """
        if not among.any():
            return
        rows, marks = self._old[among], marks[among]
        allowed = by_chance + getattr(self._limits, key) * (1 - by_chance)
        check = Check("behaviour", figure, key=f"behaviour.{key}")
        if (share := float(marks.mean())) > allowed + TOLERANCE:
            check.breach = (
                f"{marks.sum():,} of {len(marks):,} {words}, past the limit of {allowed:.0%}"
            )
            prompts = prompts_in(rows[marks])
            check.chance = chance_of_excess(marks, voices_of(rows), allowed)
            check.alarm = chance_of_at_least(prompts, prompts_in(rows), allowed)
            if prompts >= (_FEW if is_certain else _SEVERAL) and not by_chance:
                check.alarm = 0.0
            is_sweeping = share >= _SWEEPING and allowed <= _HALF
            if prompts >= FEWEST and (is_certain or is_sweeping):
                check.chance = 0.0
        yield check

    def _one_way(
        self, figure: str, key: str, words: str, *, worse: Mask, better: Mask, rate: float
    ) -> Iterator[Check]:
        """For what drift or sampling does both ways. The masks are false outside their scope."""
        allowed = getattr(self._limits, key)
        check = Check("behaviour", figure, key=f"behaviour.{key}")
        if worse.mean() - better.mean() > allowed + TOLERANCE:
            check.breach = (
                f"{worse.sum():,} of {len(worse):,} {words}, past the limit of {allowed:.0%} "
                f"({better.sum():,} went the other way)"
            )
            weigh_flips(check, self._old, worse, better, rate=rate)
        yield check

    def of_prompts(self) -> Iterator[Check]:
        """For pairs that were sent the very same body."""
        old, new = self._old["prompt_tokens"], self._new["prompt_tokens"]
        known, most = (old >= 0) & (new >= 0), self._limits.prompt_ratio
        for figure, words, short, long in (
            ("prompt_cut", "prompts were cut short", new, old),
            ("prompt_grown", "prompts grew", old, new),
        ):
            marks = (long - short > _TEMPLATE_TOKENS) & (long / np.maximum(short, 1) > most)
            first = int(np.argmax(marks)) if len(marks) else 0
            example = (
                f", as from {old[first]:,.0f} tokens to {new[first]:,.0f}" if marks.any() else ""
            )
            for check in self._at_most(
                figure, "broken_share", words + example, marks=marks, among=known, is_certain=True
            ):
                check.key = "behaviour.prompt_ratio"
                yield check

    def of_shapes(self) -> Iterator[Check]:
        """A replay of shapes asks for each answer's length."""
        yield from self._at_most(
            "ends_early",
            "broken_share",
            "answers ended before the length that was asked for",
            marks=self._new["output_tokens"] < _FORCED * self._old["output_tokens"] - 1,
            among=self._new["ok"],
            is_certain=True,
        )

    def _of_lengths(self) -> Iterator[Check]:
        old, new = self._old, self._new
        cut, grown = _is_cut(old, new), _is_cut(new, old)
        all_old, all_new = self._whole.answered_pairs
        for figure, words, worse, better, reverse in (
            ("ends_early", "end at under half", cut, grown, _is_cut(all_new, all_old)),
            ("runs_on", "run to over twice", grown, cut, _is_cut(all_old, all_new)),
        ):
            words = f"answers {words} of the baseline's length"
            yield from self._one_way(
                figure, "length_shift", words, worse=worse, better=better, rate=rate_of(reverse)
            )
        if self._is_greedy.any():
            is_greedy = _has(all_new, "greedy")
            # Greedy answers stray less than samples do, so a smaller change tells.
            less, more = (
                _is_cut(*two, _FIFTH) & self._is_greedy for two in ((old, new), (new, old))
            )
            for figure, words, worse, better, (long, short) in (
                ("ends_sooner", "a fifth shorter", less, more, (all_new, all_old)),
                ("ends_later", "a quarter longer", more, less, (all_old, all_new)),
            ):
                yield from self._one_way(
                    figure,
                    "length_shift",
                    f"answers are at least {words} than the baseline's at temperature 0",
                    worse=worse,
                    better=better,
                    rate=_rate_by_prompt(
                        all_old[is_greedy], _is_cut(long, short, _FIFTH)[is_greedy]
                    ),
                )
            lead = (old["output_tokens"] - new["output_tokens"]) * self._is_greedy
            lead *= is_counted_alike(old, new)
            yield from self._one_way(
                "shorter",
                "changed_share",
                "answers are shorter than the baseline's at temperature 0",
                worse=lead > 0,
                better=lead < 0,
                rate=rate_of(all_new["output_tokens"] > all_old["output_tokens"]),
            )

    def _of_tools(self, names: Mapping[int, str]) -> Iterator[Check]:
        old, new = self._old, self._new
        calls = old["tools"] != 0, new["tools"] != 0
        differs = old["tools"] != new["tools"]
        known = _knows(old, "several_calls") | _knows(new, "several_calls")
        known &= _knows(old, "calls_known") & _knows(new, "calls_known")
        sampled = ~self._is_settled & calls[0] & calls[1]
        counts = np.unique(old["first_tool"][sampled], return_counts=True)[1]
        for figure, among, marks, by_chance in (
            ("other_tool", self._is_settled & known, differs, 0.0),
            # Two samples differ at most as often as calls that were drawn for other prompts do.
            (
                "other_sampled_tool",
                sampled,
                old["first_tool"] != new["first_tool"],
                1 - float(counts @ counts) / max(sampled.sum(), 1) ** 2,
            ),
        ):
            moves = Counter(
                zip(*(s["tools"][among & marks].tolist() for s in (old, new)), strict=True)
            )
            example = ""
            for move, _ in moves.most_common(1):
                was, now = (f"`{names[key]}`" if key else "none" for key in move)
                example = f", most often {now} in place of {was}"
            words = f"answers call other tools{example}"
            yield from self._at_most(
                figure, "tool_shift", words, marks=marks, among=among, by_chance=by_chance
            )

    def _of_turns(self) -> Iterator[Check]:
        """Whether a turn calls or answers, where the finish reason does not tell."""
        if not (_has(self._old, "tool_call") | _has(self._new, "tool_call")).any():
            return
        old, new = self._old, self._new
        all_old, all_new = self._whole.answered_pairs
        began, ceased = _begins_to_call(old, new), _begins_to_call(new, old)
        for figure, words, worse, better, reverse in (
            ("now_calls", "a tool where the baseline's did not", began, ceased, (all_new, all_old)),
            ("now_answers", "no tool where the baseline's did", ceased, began, (all_old, all_new)),
        ):
            yield from self._one_way(
                figure,
                "finish_shift",
                f"answers call {words}",
                worse=worse,
                better=better,
                rate=_rate_by_prompt(all_old, _begins_to_call(*reverse)),
            )

    def _of_equal_lengths(self, names: Mapping[int, str]) -> Iterator[Check]:
        """Drift seldom keeps the count of tokens, and a fault of a parser always does.

        Such a fault may touch only one tool, or only parallel calls, so each is judged apart.
        """
        old, new = self._old, self._new
        marks = _has(new, "changed") & (old["output_tokens"] == new["output_tokens"])
        alike = self._is_greedy & _knows(new, "changed") & (old["tools"] == new["tools"])
        calls = alike & (old["tools"] != 0)
        kinds = {"the same tools": calls, "several tools": calls & _has(old, "several_calls")}
        keys, counts = np.unique(old["tools"][calls], return_counts=True)
        for key in keys[(counts >= FEWEST) & (counts < calls.sum())].tolist():
            kinds[f"`{names[key]}`"] = calls & (old["tools"] == key)
        for kind, among in kinds.items():
            words = f"answers call {kind} in as many tokens, but with other arguments or text"
            yield from self._at_most(
                "other_arguments", "changed_share", words, marks=marks, among=among
            )
        yield from self._at_most(
            "other_text",
            "changed_share",
            "answers have as many tokens as the baseline's, but other text",
            marks=marks,
            among=alike & ~calls & _has(new, "ends_without_ids"),
        )

    def _of_words(self) -> Iterator[Check]:
        old, new = self._old, self._new
        yield from self._at_most(
            "retold",
            "broken_share",
            "answers have the same tokens, but reach the client as other text or calls",
            marks=_has(new, "retold"),
            among=_knows(new, "retold"),
            is_certain=True,
        )
        if (compared := _knows(new, "swapped")).any():
            yield from self._at_most(
                "swapped",
                "broken_share",
                "answers are unrelated to the baseline's, and are its answers to other prompts",
                marks=_has(new, "swapped"),
                among=compared,
                by_chance=float(_has(new, "common")[compared].mean()),
            )
        measured = self._is_greedy & _knows(new, "departed")
        yield from self._at_most(
            "unrelated",
            "unrelated_share",
            "answers are unrelated to the baseline's",
            marks=_has(new, "unrelated") & ~_has(new, "swapped"),
            among=measured,
        )
        yield from self._at_most(
            "departed",
            "changed_share",
            "answers begin otherwise, keep little of the baseline's, or are of another length",
            marks=_has(new, "departed") | _is_cut(old, new) | _is_cut(new, old),
            among=self._is_greedy,
        )
        was, now = (np.logical_or.reduce([_has(s, name) for name in _FLAWS]) for s in (old, new))
        if was.any():  # otherwise each flaw's own share tells as much
            yield from self._at_most(
                "newly_flawed",
                "unrelated_share",
                "answers that were sound now loop, show nothing or make an invalid call",
                marks=now,
                among=self._is_settled & ~was,
            )

    def of_answers(self, names: Mapping[int, str]) -> Iterator[Check]:
        if len(self._old):
            yield from self._of_lengths()
            yield from self._of_tools(names)
            yield from self._of_turns()
            yield from self._of_equal_lengths(names)
            yield from self._of_words()
