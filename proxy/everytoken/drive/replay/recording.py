"""A recording or a Mooncake trace, and the request to send for each of its entries."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everytoken.drive.replay import mooncake
from everytoken.drive.replay.bodies import prepare_body
from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.tokens import Answer, make_prompt, scaled, seed_of, token_of
from everytoken.errors import UserError
from everytoken.files import read_start
from everytoken.store.captures.blocks import BLOCK_TOKENS, hashes_of
from everytoken.store.captures.format import SUFFIX, Content, Entry
from everytoken.store.captures.index import Index, Stored, index_of
from everytoken.wire.request import COMPLETIONS, Request, read_request

_LOOKED_UP_AT_ONCE = 900  # older SQLites take 999 values


class Target(NamedTuple):
    """What the engine says of itself."""

    models: dict[str, int | None]  # the context of each, in tokens

    def model_for(self, entry: Entry, options: Options) -> str:
        """A Mooncake trace names no model."""
        return options.model or entry.alias or entry.model or next(iter(self.models), "")


class Outgoing(NamedTuple):
    entry: Entry
    body: bytes
    request: Request
    is_sampled: bool = False
    lacks_ids: bool = False  # a shape that is known by its length alone


class Recording:
    """Blocks, and belongs to one thread at a time."""

    def __init__(self, run: Path, options: Options) -> None:
        self.run = run
        self.is_mooncake = run.is_file() and run.suffix != SUFFIX
        if self.is_mooncake and not mooncake.is_mooncake(read_start(run)):
            raise UserError(f"{run} is no Mooncake trace. For a recording, give its whole folder")
        if self.is_mooncake and options.chosen:
            raise UserError("a Mooncake trace has no dates or tenants: cut it with `head` instead")
        self.index = Index() if self.is_mooncake else index_of(run, chosen=options.chosen)
        self.modes: Counter[str] = Counter()
        self.models: set[str] = set()
        self.first_s, self.last_s = math.inf, -math.inf  # arrivals
        self._database = self.index.database
        self._database.executescript(
            "CREATE TABLE hashes (request INTEGER PRIMARY KEY, chain BLOB);"
            "CREATE TABLE answers (hash INTEGER PRIMARY KEY, start INT, token INT);"
        )
        try:
            self._survey(options)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.index.close()

    def _survey(self, options: Options) -> None:
        if self.is_mooncake:
            for entry, chain in mooncake.read_mooncake(self.run, block_tokens=options.block_tokens):
                values = (self.index.add(entry), msgspec.msgpack.encode(chain))
                self._database.execute("INSERT INTO hashes VALUES (?, ?)", values)
        for stored in self.index.by_arrival():
            entry = stored.entry
            self.modes[entry.mode] += 1
            if entry.outcome == "ok" and entry.model:
                self.models.add(entry.alias or entry.model)
            self.first_s, self.last_s = min(self.first_s, entry.started_at), entry.started_at
            if entry.mode == "shape" and not self.is_mooncake:
                self._note_answer(self.index.content(stored))
        if options.scale != 1 and self.modes["full"]:
            raise UserError("--scale is for shapes: a recorded body cannot be shortened")

    def _note_answer(self, content: Content | None) -> None:
        """A next turn quotes the answer, and finds it cached. It must do so in the replay too."""
        if not content or len(content.hashes) != 1:
            return
        first, start = divmod(content.prompt_lengths[0], BLOCK_TOKENS)
        if not (blocks := hashes_of(content)[0][first:]):
            return
        known = self._answers(blocks[:1]).get(blocks[0])
        token = known.token if known else token_of(blocks[0])
        rows = [(value, 0 if at else start, token) for at, value in enumerate(blocks)]
        self._database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", rows)

    def _answers(self, hashes: list[int]) -> dict[int, Answer]:
        found = {}
        for at in range(0, len(hashes), _LOOKED_UP_AT_ONCE):
            some = hashes[at : at + _LOOKED_UP_AT_ONCE]
            query = f"SELECT * FROM answers WHERE hash IN ({','.join('?' * len(some))})"
            for value, start, token in self._database.execute(query, some):
                found[value] = Answer(start, token)
        return found

    def prepare(self, stored: Stored, *, options: Options, target: Target) -> Outgoing | Skip:
        entry = stored.entry
        if entry.mode == "shape":
            return self._prepare_shape(stored, options=options, target=target)
        content = self.index.content(stored)
        if not content or content.body is None:
            return Skip.NO_BODY
        prepared = prepare_body(content.body, endpoint=entry.endpoint, options=options)
        if isinstance(prepared, Skip):
            return prepared
        body, is_sampled = prepared
        request = read_request(entry.endpoint, body, hash_prompt=True)
        return Outgoing(entry, body, request, is_sampled=is_sampled)

    def _shapes(self, stored: Stored) -> list[tuple[int, list[int]]]:
        """Each prompt's length and hashes."""
        tokens = stored.entry.prompt_tokens
        if self.is_mooncake:
            query = "SELECT chain FROM hashes WHERE request = ?"
            (chain,) = self._database.execute(query, (stored.row,)).fetchone()
            return [(tokens, msgspec.msgpack.decode(chain))] if tokens else []
        if (content := self.index.content(stored)) and content.prompt_lengths:
            return list(zip(content.prompt_lengths, hashes_of(content), strict=True))
        return [(tokens, [])] if tokens else []

    def _prepare_shape(
        self, stored: Stored, *, options: Options, target: Target
    ) -> Outgoing | Skip:
        entry = stored.entry
        if not (shapes := self._shapes(stored)):
            return Skip.NO_LENGTH
        length, chain = shapes[0]
        model = target.model_for(entry, options)
        output_tokens = max(
            1, scaled(math.ceil(entry.output_tokens / entry.choices), options.scale)
        )
        # What production held, a candidate must hold: only a stranger's trace is excused.
        context_tokens = (self.is_mooncake and target.models.get(model)) or math.inf
        if scaled(length, options.scale) + output_tokens > context_tokens:
            return Skip.TOO_LONG
        answers = {} if self.is_mooncake else self._answers([h for _, c in shapes for h in c])
        own_seed = seed_of(f"{entry.id} {entry.started_at}")
        prompts = [
            make_prompt(
                hashes,
                tokens=tokens,
                block_tokens=options.block_tokens if self.is_mooncake else BLOCK_TOKENS,
                own_seed=own_seed + (number << 32),
                answers=answers,
                salt=seed_of(options.salt),
                scale=options.scale,
            )
            for number, (tokens, hashes) in enumerate(shapes)
        ]
        after = chain[length // BLOCK_TOKENS :]
        answer = answers.get(after[0]) if after else None
        fields: dict[str, Any] = {
            "model": model,
            "prompt": prompts[0] if len(prompts) == 1 else prompts,
            # The client left before the end, so there must be more to come when the replay does.
            "max_tokens": output_tokens + (entry.outcome == "cancelled") * BLOCK_TOKENS,
            "stream": entry.stream,
            "ignore_eos": True,
            "allowed_token_ids": [answer.token if answer else token_of(own_seed)],
        }
        if (choices := entry.choices // len(prompts)) > 1:
            fields |= {"n": choices, "temperature": 1}
        else:
            fields["temperature"] = 0
        lacks_ids = not chain and length >= BLOCK_TOKENS
        body = msgspec.json.encode(fields)
        return Outgoing(entry, body, read_request(COMPLETIONS, body), lacks_ids=lacks_ids)


def check_recording(run: Path) -> None:
    """Raise UserError if it cannot be replayed."""
    Recording(run, Options()).close()
