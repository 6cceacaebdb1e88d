"""What is kept of each answer when two runs are compared."""

from array import array
from collections.abc import Sequence
from operator import sub
from typing import Any

import polars as pl

from everytoken.meter.record import CONTENT, REASONING, SILENT, TOOL_CALL, Choice, Record
from everytoken.store.columns import Derive
from everytoken.store.replayed import STOPPED, UNLIKE

Answer = tuple[Sequence[int] | str, ...]  # each choice's token ids, or a bench result's text

# Each is null if unknown.
ANSWER_COLUMNS: dict[str, pl.DataType] = {
    "answer": pl.Int64(),  # its key in `Answers.kept`
    "degenerate": pl.Boolean(),
    "called_tool": pl.Boolean(),
    "reasoned": pl.Boolean(),
    "blank": pl.Boolean(),  # none of its tokens reached the client as text or as a tool call
    "gap_s": pl.Float64(),  # the longest wait between two chunks that showed something
    "calls": pl.Int32(),
    "tools": pl.String(),  # the names of those called, in order; null for none
    "invalid": pl.Boolean(),  # any of the calls
    "digest": pl.String(),  # of all its choices
    "sketch": pl.String(),
    "unlike": pl.String(),  # as a replay labelled it
    "is_stopped": pl.Boolean(),
    "no_usage": pl.Boolean(),
}

_KEPT_BYTES = 128 << 20
_OVERHEAD_BYTES = 400
_TAIL_TOKENS, _TAIL_CHARACTERS, _CYCLES = 64, 240, 4


def _is_a_loop(choice: Sequence[int] | str) -> bool:
    """Whether it ends in one short piece many times over, such as `!!!!`."""
    if isinstance(choice, str):
        tail: Sequence[int] | str = choice[-_TAIL_CHARACTERS:]
    else:  # a last token that differs may be the one that ends an answer
        is_ended = len(choice) > _CYCLES
        tail = choice[-_TAIL_TOKENS - 1 : -1] if is_ended else choice
    longest = len(tail) // _CYCLES
    periods = range(max(len(set(tail)), 1), longest + 1)
    return any(tail[period:] == tail[:-period] for period in periods)


def is_degenerate(answer: Answer) -> bool:
    return any(map(_is_a_loop, answer))


def _answer_of(record: Record) -> Answer | None:
    if record.outcome != "ok" or not record.ids_complete:
        return None
    listed = [choice.token_ids for choice in sorted(record.choices, key=lambda one: one.index)]
    answer = tuple(array("i", ids) for ids in listed if ids is not None)
    return answer if answer and len(answer) == len(listed) else None


def _kinds(choices: list[Choice]) -> tuple[bool | None, ...]:
    """Only the chunks tell in a trace of release 0.2.0 or before."""
    is_told = all(choice.showed is not None for choice in choices)
    kinds = "".join((c.showed if is_told else c.chunk_kinds) or "" for c in choices).encode()
    if not (choices and (is_told or kinds)):
        return None, None, None
    return TOOL_CALL in kinds, REASONING in kinds, CONTENT not in kinds and TOOL_CALL not in kinds


def _longest_gap_s(record: Record) -> float | None:
    gaps_us = []
    for choice in () if record.held_back_s else record.choices:
        times_us, kinds = choice.chunk_at_us, choice.chunk_kinds.encode()
        if SILENT in kinds[:-1]:
            times_us = [at for at, kind in zip(times_us, kinds, strict=False) if kind != SILENT]
        gaps_us += [max(map(sub, times_us[1:], times_us))] if times_us[1:] else []
    return max(gaps_us) / 1e6 if gaps_us else None


def _calls(choices: list[Choice]) -> tuple[Any, ...]:
    if not choices or any(choice.tool_calls is None for choice in choices):
        return None, None, None
    calls = [call for choice in choices for call in choice.tool_calls or ()]
    names = " + ".join(call.name or "?" for call in calls)
    return len(calls), names or None, any(call.valid is False for call in calls)


def _hashes(choices: list[Choice]) -> tuple[str | None, str | None]:
    digests = [choice.digest or "" for choice in choices]
    if not (digests and all(digests)):
        return None, None
    if sketch := choices[0].sketch:
        bytes.fromhex(sketch)  # raises for a damaged one
    return " ".join(digests), sketch


class Answers:
    """A run's distinct answers by their hashes, in bounded memory."""

    def __init__(self) -> None:
        self.kept: dict[int, Answer] = {}
        self.dropped = 0
        self.derive = Derive(ANSWER_COLUMNS, self._of)
        self._bytes = 0

    def _of(self, record: Record) -> tuple[Any, ...]:
        answer = _answer_of(record)
        known = (self.add(answer), is_degenerate(answer)) if answer else (None, None)
        choices, labels = record.choices, record.labels or {}
        return (
            *known,
            *_kinds(choices),
            _longest_gap_s(record),
            *_calls(choices),
            *_hashes(choices),
            labels.get(UNLIKE) if record.replay_of else None,
            bool(record.replay_of) and STOPPED in labels,
            record.usage_missing,
        )

    def add(self, answer: Answer) -> int:
        """Returns its hash, which is the same for the same answer within this process."""
        parts = tuple(one.tobytes() if isinstance(one, array) else one for one in answer)
        key = hash(parts)
        if key in self.kept:
            return key
        if self._bytes > _KEPT_BYTES:
            self.dropped += 1
        else:
            self.kept[key] = answer
            self._bytes += _OVERHEAD_BYTES + sum(map(len, parts))
        return key
