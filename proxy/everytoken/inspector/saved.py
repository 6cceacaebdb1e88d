"""The inspector of saved traces."""

import asyncio
import os
import secrets
from typing import IO, Any

import msgspec
import numpy as np
import polars as pl

from everytoken.errors import UserError
from everytoken.explain.curve import Floats, Ints
from everytoken.explain.evidence import OUTCOMES
from everytoken.explain.load import load
from everytoken.inspector.names import NamesUnavailable, TokenNames
from everytoken.inspector.site import Asked, Site, Unavailable
from everytoken.inspector.store import MAX_REQUESTS, summarise
from everytoken.inspector.story import tell
from everytoken.meter.record import Record
from everytoken.selection import Selection
from everytoken.store.columns import Derive
from everytoken.store.discovery import Found
from everytoken.tokenizer import Tokenizer

_decode = msgspec.json.Decoder(Record, strict=False).decode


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
            self._evidence, self._chosen = load(found, selection, derive=[places])
            scratch.flush()
        except OSError as error:
            raise UserError(f"cannot copy the traces: {error.strerror} (see TMPDIR)") from None
        self._run = secrets.token_hex(8)
        self.count = int(self._chosen.sum())
        self.warnings = self._evidence.warnings
        self.app = Site(self, TokenNames(self._detokenize)).app

    def _keep(self, record: Record) -> tuple[int, int]:
        return self._scratch.tell(), self._scratch.write(msgspec.json.encode(record))

    def _record(self, row: int) -> Record:
        offset, length = (self._evidence.table[name][row] for name in ("offset", "length"))
        return _decode(os.pread(self._scratch.fileno(), length, offset))

    async def _detokenize(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            raise NamesUnavailable("start `everytoken inspect` with --tokenizer")
        try:
            return await asyncio.to_thread(self._tokenizer.decode, ids)
        except UserError as error:
            raise NamesUnavailable(str(error)) from None

    def _matching(self, asked: Asked) -> Ints:
        rows, tenants = self._evidence.rows, self._evidence.tenants
        matches = self._chosen.copy()
        if asked.since is not None:
            matches &= rows["started_at"] >= asked.since
        if asked.until is not None:
            matches &= rows["started_at"] < asked.until
        if asked.tenant:
            matches &= np.array([name == asked.tenant for name in tenants])[rows["tenant"]]
        if asked.outcome:
            failed = asked.outcome == "not ok"
            wanted = [
                each not in ("ok", None) if failed else (each or "open") == asked.outcome
                for each in OUTCOMES
            ]
            matches &= np.array(wanted)[rows["outcome"]]
        return np.flatnonzero(matches)

    def _ranks(self, order: str) -> Floats:
        rows = self._evidence.rows
        has_failed = rows["outcome"] != OUTCOMES.index("ok")
        ranks: dict[str, Floats] = {
            "newest": rows["started_at"],
            "duration": rows["duration_s"],
            "ttft": np.fmin(rows["first_s"], np.where(has_failed, rows["duration_s"], np.nan)),
            "tpot": (rows["last_s"] - rows["first_s"]) / np.maximum(1, rows["chunks"] - 1),
        }
        return ranks[order]

    async def listing(self, asked: Asked) -> dict[str, Any]:
        """The first of the requests that pass the page's filters, in its order."""
        rows, matching = self._evidence.rows, self._matching(asked)
        listed = matching[np.argsort(-self._ranks(asked.order)[matching])[:MAX_REQUESTS]]
        tenants = [self._evidence.tenants[each] for each in np.unique(rows["tenant"][self._chosen])]
        return {
            "run": self._run,
            "saved": {
                "name": self._name,
                "matching": len(matching),
                "tenants": [tenant for tenant in tenants if tenant is not None],
            },
            "open_count": 0,
            "ended_count": self.count,
            "kept_count": len(listed),
            "open": [],
            "ended": [msgspec.Raw(summarise(self._record(row))) for row in listed.tolist()],
        }

    def _find(self, request_id: str, started_at: float | None) -> int:
        arrivals = self._evidence.rows["started_at"]
        named = [row for row, each in enumerate(self._evidence.ids) if each == request_id]
        if found := [row for row in named if started_at in (None, arrivals[row])]:
            return max(found, key=lambda row: arrivals[row])
        raise Unavailable(
            f"These traces do not hold the request {request_id}. It may be in another replica's "
            "folder, or have ended after they were opened."
        )

    async def timeline(self, request_id: str, started_at: float | None) -> bytes:
        return msgspec.json.encode(self._record(self._find(request_id, started_at)))

    async def story(self, request_id: str, started_at: float | None) -> bytes:
        return tell(self._evidence, self._find(request_id, started_at))

    async def engine_changed_at(self) -> float | None:
        return None
