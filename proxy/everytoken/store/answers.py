"""What is kept of each answer when two runs are compared."""

from array import array
from collections.abc import Sequence
from typing import Any

import polars as pl

from everytoken.meter.record import CONTENT, REASONING, TOOL_CALL, Record
from everytoken.store.columns import Derive

Answer = tuple[Sequence[int] | str, ...]  # each choice's token ids, or a bench result's text

# Each is null if unknown.
ANSWER_COLUMNS: dict[str, pl.DataType] = {
    "answer": pl.Int64(),  # its key in `Answers.kept`
    "degenerate": pl.Boolean(),
    "called_tool": pl.Boolean(),
    "reasoned": pl.Boolean(),
    "blank": pl.Boolean(),  # none of its tokens reached the client as text or as a tool call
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
        if not (kinds := "".join(choice.chunk_kinds for choice in record.choices).encode()):
            return *known, None, None, None
        is_blank = CONTENT not in kinds and TOOL_CALL not in kinds
        return *known, TOOL_CALL in kinds, REASONING in kinds, is_blank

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
