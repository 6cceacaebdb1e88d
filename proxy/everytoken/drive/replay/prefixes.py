"""Which blocks of a recording's prompts are the same, and which cache hits no replay can give.

With token ids, a prompt's hashes say so. Without them, a prompt is taken to begin as an earlier one
did, its parent. The marks of its text name the parent, and the engine's count of cached tokens says
how far the two agree. Where one of these is missing, the other gives an estimate.
"""

import bisect
import sqlite3
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from everytoken.drive.replay.tokens import Answer, own_seed_of, seed_of, token_of
from everytoken.store.captures.blocks import BLOCK_TOKENS
from everytoken.store.captures.format import Entry
from everytoken.store.captures.index import Stored
from everytoken.store.captures.text_marks import Mark

_STRIDE = 4  # blocks between the hashes that are remembered
_FEW_TOKENS = 128
_FEW_SHARE = 0.1  # of the tokens that the engine had to read
_RECENT = 256
_LOOKED_UP_AT_ONCE = 900  # older SQLites take 999 values


class _Kin(NamedTuple):
    """A request without ids. Its first `shared` blocks are its parent's."""

    row: int
    parent: int
    shared: int
    seed: int  # of its own blocks
    prompt_tokens: int
    total_tokens: int  # with its answer
    ended_at: float
    model: str


def is_material(entry: Entry, *, offered_tokens: int) -> bool:
    """Whether the recorded hit was so much longer that the request's time would change."""
    cached = entry.cached_tokens or 0
    read = (entry.prompt_tokens or 0) - cached
    return cached - offered_tokens > max(_FEW_TOKENS, _FEW_SHARE * read)


class Prefixes:
    """It is told of requests by arrival, and keeps what it learns on disk."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._recent: deque[_Kin] = deque(maxlen=_RECENT)
        database.executescript(
            "CREATE TABLE answers (hash INTEGER PRIMARY KEY, start INT, token INT);"
            "CREATE TABLE seen (hash INTEGER PRIMARY KEY);"
            "CREATE TABLE marks (hash INTEGER PRIMARY KEY, request INT, tokens INT);"
            "CREATE TABLE kin (row INTEGER PRIMARY KEY, parent, shared, seed, prompt, total,"
            " ended_at, model);"
            "CREATE TABLE last_turns (session INTEGER PRIMARY KEY, request INT);"
            "CREATE TABLE lacking (request INTEGER PRIMARY KEY);"
        )

    def _one(self, table: str, column: str, value: int) -> tuple[int, ...] | None:
        found: tuple[int, ...] | None = self._database.execute(
            f"SELECT * FROM {table} WHERE {column} = ?", (value,)
        ).fetchone()
        return found

    def _known(self, table: str, hashes: Sequence[int]) -> int:
        """How many of these are there. Each covers those before it, so they are the first ones."""
        return bisect.bisect_left(hashes, True, key=lambda h: not self._one(table, "hash", h))

    def lacks_prefix(self, stored: Stored) -> bool:
        return self._one("lacking", "request", stored.row) is not None

    def _note_lack(self, stored: Stored) -> None:
        self._database.execute("INSERT OR IGNORE INTO lacking VALUES (?)", (stored.row,))

    def note_hashes(self, stored: Stored, chain: list[int], *, repeats_answer: bool) -> None:
        """`chain` covers a prompt and its answer. A sampled answer will not come again."""
        end = None if repeats_answer else (stored.entry.prompt_tokens or 0) // BLOCK_TOKENS
        hashes = chain[_STRIDE - 1 : end : _STRIDE]
        known = self._known("seen", hashes)
        if is_material(stored.entry, offered_tokens=known * _STRIDE * BLOCK_TOKENS):
            self._note_lack(stored)
        self._database.executemany("INSERT OR IGNORE INTO seen VALUES (?)", zip(hashes[known:]))

    def note_answer(self, chain: list[int], *, prompt_tokens: int) -> None:
        """A next turn quotes the answer, and finds it cached. It must do so in the replay too."""
        first, start = divmod(prompt_tokens, BLOCK_TOKENS)
        if not (blocks := chain[first:]):
            return
        known = self.answers(blocks[:1]).get(blocks[0])
        token = known.token if known else token_of(blocks[0])
        rows = [(value, 0 if at else start, token) for at, value in enumerate(blocks)]
        self._database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", rows)

    def answers(self, hashes: list[int]) -> dict[int, Answer]:
        found = {}
        for at in range(0, len(hashes), _LOOKED_UP_AT_ONCE):
            some = hashes[at : at + _LOOKED_UP_AT_ONCE]
            query = f"SELECT * FROM answers WHERE hash IN ({','.join('?' * len(some))})"
            for value, start, token in self._database.execute(query, some):
                found[value] = Answer(start, token)
        return found

    def note_without_ids(self, stored: Stored, marks: list[Mark], *, repeats_answer: bool) -> None:
        entry, tokens = stored.entry, stored.entry.prompt_tokens or 0
        session = seed_of(repr((entry.tenant, entry.session))) if entry.session else None
        if marks:
            parent, shared = self._by_text(stored, marks)
        else:
            parent, shared = self._by_count(entry, session), 0
        shared = (
            min(entry.cached_tokens or shared, parent.total_tokens, tokens - 1) if parent else 0
        )
        is_unknown = not marks and entry.cached_tokens is None and tokens > _FEW_TOKENS
        if is_unknown or is_material(entry, offered_tokens=shared):
            self._note_lack(stored)
        blocks = shared // BLOCK_TOKENS
        while parent and parent.shared >= blocks:  # so that no walk is longer than its prompt
            parent = self._kin(parent.parent)
        kin = _Kin(
            row=stored.row,
            parent=parent.row if parent else 0,
            shared=blocks,
            seed=own_seed_of(entry.id, entry.started_at) % 2**63,
            prompt_tokens=tokens,
            total_tokens=tokens + entry.output_tokens * (repeats_answer and entry.choices == 1),
            ended_at=entry.started_at + entry.duration_s,
            model=entry.model,
        )
        self._database.execute("INSERT INTO kin VALUES (?, ?, ?, ?, ?, ?, ?, ?)", kin)
        self._recent.appendleft(kin)
        if session is not None:
            self._database.execute("REPLACE INTO last_turns VALUES (?, ?)", (session, stored.row))

    def _kin(self, row: int) -> _Kin | None:
        found = self._one("kin", "row", row)
        return _Kin._make(found) if found else None

    def _by_text(self, stored: Stored, marks: list[Mark]) -> tuple[_Kin | None, int]:
        """The first request that had the most of this text, and about how many tokens that is."""
        tokens = stored.entry.prompt_tokens or 0
        known = self._known("marks", [mark.hash for mark in marks])
        _, row, start = (known and self._one("marks", "hash", marks[known - 1].hash)) or (0, 0, 0)
        start, ends = min(start, tokens), list(accumulate(m.piece_bytes for m in marks[known:]))
        rows = (
            (mark.hash, stored.row, start + (tokens - start) * end // ends[-1])
            for mark, end in zip(marks[known:], ends, strict=True)
        )
        self._database.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?, ?)", rows)
        parent = self._kin(row)
        if parent and start == parent.prompt_tokens and tokens > parent.total_tokens:
            return parent, parent.total_tokens  # it has room to quote the answer too
        return parent, start

    def _by_count(self, entry: Entry, session: int | None) -> _Kin | None:
        """Its session's last turn, or else the latest request that was long enough for its hit."""
        if not (cached := entry.cached_tokens):
            return None
        found = self._one("last_turns", "session", session) if session is not None else None
        last = self._kin(found[1]) if found else None
        for kin in (last, *self._recent):
            if kin and kin.model == entry.model:
                has_ended = kin is last or kin.ended_at <= entry.started_at
                if (kin.total_tokens if has_ended else kin.prompt_tokens) >= cached:
                    return kin
        return last

    def chain_of(self, stored: Stored) -> list[int]:
        """Made-up hashes for the blocks of a request without ids, and of its answer."""
        kin, parts = self._kin(stored.row), []
        end = kin.total_tokens // BLOCK_TOKENS if kin else 0
        while kin:
            parts.append(range(kin.seed + kin.shared, kin.seed + end))
            end, kin = kin.shared, self._kin(kin.parent)
        return [value for part in reversed(parts) for value in part]
