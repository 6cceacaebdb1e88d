"""The process that answers for a running proxy, from a copy of its store. See `analyst`."""

import sys
from typing import Any

import msgspec
import numpy as np

from everytoken.explain.evidence import evidence_of
from everytoken.inspector.listing import KEYS, listing
from everytoken.inspector.period import about_period
from everytoken.inspector.questions import ENDED, OPEN, STEPS, Question
from everytoken.inspector.store import without_chunks
from everytoken.inspector.story import row_of, tell
from everytoken.meter.record import Record
from everytoken.store.columns import CHOICES, frame_of

_decode = msgspec.json.Decoder(Record).decode


def _is_bare(record: Record) -> bool:
    is_timed = any(choice.chunk_at_us for choice in record.choices)
    return record.stream and record.output_tokens > 1 and not is_timed


class Mirror:
    def __init__(self) -> None:
        self._ended: list[Record] = []
        self._open: list[Record] = []
        self._frames: list[bytes] = []

    def take(self, line: bytes) -> bytes | None:
        """Only a question has an answer."""
        kind, body = line[:1], line[1:]
        if kind == STEPS:
            self._frames.append(body)
        elif kind in (ENDED, OPEN):
            (self._ended if kind == ENDED else self._open).append(_decode(body))
        else:
            question = msgspec.json.decode(body, type=Question)
            self._forget(question)
            records, self._open = [*self._ended, *self._open], []
            return msgspec.json.encode(self._answer(question, records))
        return None

    def _forget(self, kept: Question) -> None:
        del self._frames[: len(self._frames) - kept.frames]
        del self._ended[: len(self._ended) - kept.requests]
        for place, record in enumerate(self._ended[: kept.requests - kept.timed_requests]):
            if any(choice.chunk_at_us or choice.token_ids for choice in record.choices):
                self._ended[place] = without_chunks(record)

    def _answer(self, question: Question, records: list[Record]) -> dict[str, Any] | None:
        asked = question.asked
        if question.topic == "requests":
            return listing(frame_of(records, keys=KEYS, derive=[CHOICES]), asked)
        if not records:
            return None
        evidence = evidence_of(records, self._frames, keys=KEYS)
        if question.topic == "period":
            is_bare = np.array([_is_bare(record) for record in records])
            return about_period(evidence, np.ones(len(records), bool), asked, is_bare=is_bare)
        row = row_of(evidence.table, asked.request, asked.at)
        return None if row is None else tell(evidence, row)


if __name__ == "__main__":
    mirror = Mirror()
    for received in sys.stdin.buffer:
        if (answer := mirror.take(received)) is not None:
            sys.stdout.buffer.write(answer + b"\n")
            sys.stdout.buffer.flush()
