"""Which answers changed between two runs of the same prompts, and where."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

import msgspec

from everytoken.judge.gate import Gate
from everytoken.judge.runs.run import Output, Run, tier_holding

_LISTED = 100
_EXCERPT_CHARACTERS = 24


class Difference(msgspec.Struct, kw_only=True):
    tier: str | None
    baseline_request: str
    candidate_request: str
    choice: int
    position: int  # from 0, so also how much the two have in common
    baseline: int | str | None  # the token id or the text from there on; null where it had ended
    candidate: int | str | None


class Outputs(msgspec.Struct, kw_only=True):
    unit: Literal["token", "character"]
    paired: int
    changed: int
    unsteady: int  # prompts that the baseline itself answered in several ways
    differences: list[Difference]  # those that part earliest


def _at(answer: Sequence[int] | str, position: int) -> int | str | None:
    if position >= len(answer):
        return None
    if isinstance(answer, str):
        return answer[position : position + _EXCERPT_CHARACTERS]
    return answer[position]


def _difference(before: Output, after: Output, gate: Gate) -> Difference:
    choices = enumerate(zip_longest(before.choices, after.choices, fillvalue=()))
    choice, (old, new) = next(((n, p) for n, p in choices if p[0] != p[1]), (0, ((), ())))
    shorter = min(len(old), len(new))
    position = next((at for at in range(shorter) if old[at] != new[at]), shorter)
    return Difference(
        tier=tier_holding(before.size, gate.named_ranges),
        baseline_request=before.request,
        candidate_request=after.request,
        choice=choice,
        position=position,
        baseline=_at(old, position),
        candidate=_at(new, position),
    )


def compare_outputs(baseline: Run, candidate: Run, gate: Gate) -> Outputs | None:
    """None where no prompt has a recorded answer in both runs."""
    pairs = [
        (before, candidate.outputs[prompt])
        for prompt, before in baseline.outputs.items()
        if prompt in candidate.outputs
    ]
    if not pairs:
        return None
    differences = [_difference(old, new, gate) for old, new in pairs if old.choices != new.choices]
    differences.sort(key=lambda difference: (difference.position, difference.baseline_request))
    return Outputs(
        unit="token" if baseline.source == "traces" else "character",
        paired=len(pairs),
        changed=len(differences),
        unsteady=sum(not before.steady for before, _ in pairs),
        differences=differences[:_LISTED],
    )
