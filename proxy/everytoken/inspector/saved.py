"""The inspector of saved traces."""

import asyncio
import os
import secrets
from collections import defaultdict
from functools import lru_cache
from typing import IO, Any

import msgspec
import polars as pl

from everytoken.errors import UserError
from everytoken.explain.load import load
from everytoken.inspector.listing import KEYS, listing
from everytoken.inspector.names import NamesUnavailable, TokenNames
from everytoken.inspector.period import about_period
from everytoken.inspector.questions import Asked, Topic, UnavailableError
from everytoken.inspector.site import Site
from everytoken.inspector.story import row_of, tell
from everytoken.meter.record import Record
from everytoken.selection import Selection
from everytoken.store.columns import CHOICES, Derive
from everytoken.store.discovery import Found
from everytoken.tokenizer import Tokenizer

_PERIODS_REMEMBERED = 16  # so that going back, or showing all again, is at once


class SavedRun:
    """Traces are copied to `scratch`, since their files may be zipped, or be deleted meanwhile."""

    def __init__(
        self,
        found: Found,
        selection: Selection,
        *,
        name: str,
        tokenizer: Tokenizer | None,
        scratch: IO[bytes],
    ) -> None:
        self._name = " · ".join(filter(None, [name, selection.describe()]))
        self._tokenizer = tokenizer
        self._scratch = scratch
        places = Derive({"offset": pl.Int64(), "length": pl.Int64()}, self._keep)
        try:
            self._evidence, self._chosen = load(
                found, selection, derive=[CHOICES, places], keys=KEYS
            )
            scratch.flush()
        except OSError as error:
            raise UserError(f"cannot copy the traces: {error.strerror} (see TMPDIR)") from None
        self._run = secrets.token_hex(8)
        self._table = self._evidence.table.filter(self._chosen)
        self._period = lru_cache(_PERIODS_REMEMBERED)(self._about_period)
        # One of each topic at a time: a long period must hold up neither the list nor a story.
        self._turns: defaultdict[Topic, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.count = int(self._chosen.sum())
        self.warnings = self._evidence.warnings
        self.app = Site(self, TokenNames(self._detokenize)).app

    def _keep(self, record: Record) -> tuple[int, int]:
        return self._scratch.tell(), self._scratch.write(msgspec.json.encode(record))

    async def _detokenize(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            raise NamesUnavailable("start the inspector with --tokenizer")
        try:
            return await asyncio.to_thread(self._tokenizer.decode, ids)
        except UserError as error:
            raise NamesUnavailable(str(error)) from None

    async def state(self) -> dict[str, Any]:
        return {"run": self._run, "saved": self._name, "open_count": 0, "ended_count": self.count}

    def _find(self, request_id: str, started_at: float | None) -> int:
        if (row := row_of(self._evidence.table, request_id, started_at)) is not None:
            return row
        raise UnavailableError(
            f"These traces do not hold the request {request_id}. It may be in another replica's "
            "folder, or have ended after they were opened."
        )

    def _about_period(self, asked: Asked) -> dict[str, Any]:
        return about_period(self._evidence, self._chosen, asked)

    def _answer(self, topic: Topic, asked: Asked) -> dict[str, Any]:
        if topic == "story":
            return tell(self._evidence, self._find(asked.request, asked.at))
        return listing(self._table, asked) if topic == "requests" else self._period(asked)

    async def answer(self, topic: Topic, asked: Asked) -> bytes:
        async with self._turns[topic]:
            return msgspec.json.encode(await asyncio.to_thread(self._answer, topic, asked))

    async def timeline(self, request_id: str, started_at: float | None) -> bytes:
        row = self._find(request_id, started_at)
        offset, length = (self._evidence.table[name][row] for name in ("offset", "length"))
        return os.pread(self._scratch.fileno(), length, offset)

    async def engine_changed_at(self) -> float | None:
        return None
