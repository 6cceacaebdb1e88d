"""A trace of the field, in Mooncake's format or a near one, sent as made-up tokens.

Bailian's lines count in seconds and in blocks of 16, and link a conversation's requests. AIPerf's
add sessions: a line then holds only what its turn adds to the earlier turns and their answers.
"""

import time
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from everytoken.drive.replay.options import MOONCAKE_BLOCK_TOKENS, Options, Skip, TimeUnit
from everytoken.drive.replay.recording import (
    Outgoing,
    Recording,
    Target,
    shape_body,
)
from everytoken.drive.replay.tokens import make_prompt, own_seed_of, scaled, seed_of, token_of
from everytoken.errors import UserError
from everytoken.files import read_lines, read_start
from everytoken.store.captures.format import Entry
from everytoken.store.captures.index import Index, Stored
from everytoken.wire.request import COMPLETIONS

_MOST_TOKENS = 1 << 24
_BAILIAN_BLOCK_TOKENS = 16
# A unit that is wrong puts the rate off by a thousand. Fewer requests say nothing of a rate.
_ENOUGH_REQUESTS, _FASTEST_PER_S, _SLOWEST_PER_S = 20, 200.0, 0.01

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e20)]


class _Line(msgspec.Struct, kw_only=True, gc=False):
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] | None = None  # of its first blocks, of which the last may be partial
    timestamp: _Time | None = None
    session_id: str | int | None = None
    delay: _Time | None = None  # from the end of its session's last turn
    chat_id: str | int | None = None
    parent_chat_id: str | int | None = None


class _Turn(msgspec.Struct, array_like=True, gc=False):
    """What one line adds to a prompt."""

    before: int  # the row of the turn that it follows, or 0
    tokens: int
    hashes: list[int]
    seed: int
    answer_tokens: int
    keeps_time: bool


class _Session(NamedTuple):
    row: int
    started_at: float
    tokens: int  # so far, with the last answer


class TraceFile(Recording):
    def __init__(self, path: Path, options: Options) -> None:
        start = read_start(path)
        if '"input_length"' not in start or '"started_at"' in start:
            raise UserError(
                f"{path} is no Mooncake trace: its lines need `input_length`. "
                "For a recording, give its whole folder"
            )
        if options.chosen:
            raise UserError("a Mooncake trace has no dates or tenants: use --sample, or `head`")
        super().__init__([path], Index(), made_at=time.time())
        is_bailian = '"parent_chat_id"' in start
        self._unit = options.time_unit or (TimeUnit.S if is_bailian else TimeUnit.MS)
        self._block_tokens = options.block_tokens or (
            _BAILIAN_BLOCK_TOKENS if is_bailian else MOONCAKE_BLOCK_TOKENS
        )
        self._sessions: dict[str, _Session] = {}
        self._roots: dict[str | int | None, str] = {}
        try:
            self.index.database.execute("CREATE TABLE turns (request INTEGER PRIMARY KEY, turn)")
            self._read(path, options)
            self._choose(options)
        except BaseException:
            self.close()
            raise

    def _read(self, path: Path, options: Options) -> None:
        decode = msgspec.json.Decoder(_Line, strict=False).decode  # as AIPerf, it takes 5.0 and "5"
        timed, first_s, last_s = 0, float("inf"), 0.0
        for number, text in read_lines(path):
            try:
                line = decode(text)
                self._add(line, needs_time=not options.concurrency)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: not a Mooncake request: {error}") from None
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
            if line.timestamp is not None:
                at_s = line.timestamp / self._unit.per_s
                timed, first_s, last_s = timed + 1, min(first_s, at_s), max(last_s, at_s)
        self.has_clock = timed == self.index.requests
        if options.time_unit or options.concurrency or timed < _ENOUGH_REQUESTS:
            return
        span_s = last_s - first_s
        if span_s and not _SLOWEST_PER_S <= timed / span_s <= _FASTEST_PER_S:
            raise UserError(
                f"{path}: with `timestamp` in {self._unit.value}, {timed:,} requests would arrive "
                f"in {span_s:,.3g} s, or {timed / span_s:,.3g} a second. Give the unit with "
                f"--time-unit, such as s, or {self._unit.value} if this is right"
            )

    def _add(self, line: _Line, *, needs_time: bool) -> None:
        hash_ids = line.hash_ids or []
        if len(hash_ids) > -(-line.input_length // self._block_tokens) + 1:  # AIPerf allows one
            raise UserError(
                f"{len(hash_ids)} hash_ids are too many for {line.input_length:,} tokens "
                f"in blocks of {self._block_tokens}; set --block-tokens"
            )
        session = None if line.session_id in (None, "") else str(line.session_id)
        last = self._sessions.get(session or "")
        if line.timestamp is not None:
            started_at = max(line.timestamp / self._unit.per_s, last.started_at if last else 0)
        elif last:
            started_at = last.started_at + (line.delay or 0) / self._unit.per_s
        elif needs_time:
            raise UserError("it has no `timestamp`, and follows no turn: give --concurrency N")
        else:
            started_at = 0.0
        if (tokens := line.input_length + (last.tokens if last else 0)) > _MOST_TOKENS:
            raise UserError(f"its session is over the limit of {_MOST_TOKENS:,} tokens")
        entry = Entry(
            id=f"request-{self.index.requests + 1}",
            started_at=started_at,
            duration_s=0.0,
            prompt_tokens=tokens,
            output_tokens=line.output_length,
            mode="shape",
            endpoint=COMPLETIONS,
            model="",
            session=session or self._conversation(line),
        )
        turn = _Turn(
            before=last.row if last else 0,
            tokens=line.input_length,
            hashes=[seed_of(str(value)) for value in hash_ids],
            seed=own_seed_of(entry.id, started_at),
            answer_tokens=max(1, line.output_length),
            keeps_time=line.timestamp is not None,
        )
        row = self.index.add(entry)
        values = (row, msgspec.msgpack.encode(turn))
        self.index.database.execute("INSERT INTO turns VALUES (?, ?)", values)
        if session:
            self._sessions[session] = _Session(row, started_at, tokens + turn.answer_tokens)

    def _conversation(self, line: _Line) -> str | None:
        if line.chat_id is None:
            return None
        root = self._roots[line.chat_id] = self._roots.get(line.parent_chat_id, str(line.chat_id))
        return root

    def _turns(self, row: int) -> list[_Turn]:
        """The first turn of its session, and so on up to its own."""
        turns: list[_Turn] = []
        while row:
            query = "SELECT turn FROM turns WHERE request = ?"
            (encoded,) = self.index.database.execute(query, (row,)).fetchone()
            turns.append(msgspec.msgpack.decode(encoded, type=_Turn))
            row = turns[-1].before
        return turns[::-1]

    def prepare(self, stored: Stored, *, options: Options, target: Target) -> Outgoing | Skip:
        entry, scale = stored.entry, options.scale
        if not entry.prompt_tokens:
            return Skip.NO_LENGTH
        turns, model = self._turns(stored.row), target.model_for(entry, options)
        # What production held, a candidate must hold: only a stranger's trace is excused.
        tokens = sum(scaled(t.tokens, scale) + scaled(t.answer_tokens, scale) for t in turns)
        if tokens > (target.models.get(model) or tokens):
            return Skip.TOO_LONG
        prompt: list[int] = []
        for turn in turns:
            prompt += make_prompt(
                turn.hashes,
                tokens=turn.tokens,
                block_tokens=self._block_tokens,
                own_seed=turn.seed,
                answers={},
                salt=seed_of(options.salt),
                scale=scale,
            )
            if turn is not turns[-1]:
                prompt += [token_of(turn.seed)] * scaled(turn.answer_tokens, scale)
        body = shape_body(
            entry, [prompt], answer_token=token_of(turn.seed), model=model, options=options
        )
        return Outgoing(entry=entry, endpoint=COMPLETIONS, body=body, keeps_time=turn.keeps_time)
