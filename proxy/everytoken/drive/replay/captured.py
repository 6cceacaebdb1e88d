"""A recording that `--capture` made: bodies as they were, and shapes as made-up tokens."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from everytoken.drive.replay.bodies import is_greedy, prepare_body
from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.prefixes import Prefixes
from everytoken.drive.replay.recording import Outgoing, Recording, Target, shape_body
from everytoken.drive.replay.tokens import make_prompt, own_seed_of, seed_of, token_of
from everytoken.errors import UserError
from everytoken.meter.answer import key_of
from everytoken.selection import Selection
from everytoken.store.captures.blocks import BLOCK_TOKENS, hashes_of
from everytoken.store.captures.format import Content, Entry
from everytoken.store.captures.index import Stored, index_of
from everytoken.store.captures.text_marks import mark_text, marks_in
from everytoken.store.discovery import find
from everytoken.store.schema import heads_in
from everytoken.wire.request import COMPLETIONS, ENDPOINTS, MESSAGES


def _statuses_of_refusals(runs: Sequence[Path], period: Selection) -> dict[tuple[str, float], int]:
    """From the traces, since older captures do not have them. One that is missing stays unknown."""
    traces = heads_in(find(runs, period).traces)
    return {(t.id, t.started_at): t.status for t in traces if t.status and 400 <= t.status < 500}


class Captured(Recording):
    def __init__(self, runs: Sequence[Path], options: Options) -> None:
        if options.time_unit:
            raise UserError("--time-unit is for a Mooncake trace: a recording has its own clock")
        made_at, period = time.time(), replace(options.chosen, tenants=frozenset())
        super().__init__(runs, index_of(runs, chosen=period), made_at=made_at)
        try:
            self._prefixes = Prefixes(self.index.database)
            entries = (stored.entry for stored in self.index.by_arrival())
            lacks_status = any(e.outcome == "client_error" and not e.status for e in entries)
            self._statuses = _statuses_of_refusals(runs, period) if lacks_status else {}
            self._choose(options)
            if options.scale != 1 and self.modes["full"]:
                raise UserError("--scale is for shapes: a recorded body cannot be shortened")
            has_hits = any(stored.entry.cached_tokens for stored in self.index.by_arrival())
            for stored in self.index.by_arrival():
                if stored.entry.mode == "shape" or has_hits:
                    self._survey(stored, has_hits=has_hits)
        except BaseException:
            self.close()
            raise

    def is_refused(self, entry: Entry) -> bool:
        status = entry.status or self._statuses.get((entry.id, entry.started_at))
        return entry.outcome == "client_error" and status in (None, 401, 403, 407)

    def _survey(self, stored: Stored, *, has_hits: bool) -> None:
        entry, prefixes = stored.entry, self._prefixes
        content = self.index.content(stored) or Content()
        is_shape = entry.mode == "shape"
        repeats_answer = is_shape or is_greedy(content.body or b"")
        if len(content.prompt_lengths) == 1:
            (chain,), (tokens,) = hashes_of(content), content.prompt_lengths
            if has_hits:
                prefixes.note_hashes(stored, chain, repeats_answer=repeats_answer)
        elif not content.prompt_lengths and (tokens := entry.prompt_tokens or 0):
            marks = content.text_marks or mark_text(content.body or b"", key=content.scope)
            prefixes.note_without_ids(stored, marks_in(marks), repeats_answer=repeats_answer)
            chain = prefixes.chain_of(stored)
        else:
            return
        if is_shape:
            prefixes.note_answer(chain, prompt_tokens=tokens)

    def prepare(self, stored: Stored, *, options: Options, target: Target) -> Outgoing | Skip:
        entry = stored.entry
        if self.is_refused(entry):
            return Skip.REFUSED
        content = self.index.content(stored) or Content()
        if entry.mode == "shape":
            return self._prepare_shape(stored, content, options=options, target=target)
        if content.body is None or entry.endpoint not in ENDPOINTS:
            return Skip.NO_BODY
        takes_salt = entry.endpoint != MESSAGES or target.salts_messages
        prepared = prepare_body(content.body, options=options, takes_salt=takes_salt)
        if isinstance(prepared, Skip):
            return prepared
        body, is_sampled = prepared
        return Outgoing(
            entry=entry,
            endpoint=entry.endpoint,
            body=body,
            # An older capture has no key, but two replays of it must agree on one.
            answer_key=content.answer_key or key_of(content.scope),
            is_sampled=is_sampled,
            is_marked=bool(options.salt) and not takes_salt,
            lacks_prefix=self._prefixes.lacks_prefix(stored),
        )

    def _prepare_shape(
        self, stored: Stored, content: Content, *, options: Options, target: Target
    ) -> Outgoing | Skip:
        entry = stored.entry
        if content.prompt_lengths:
            shapes = list(zip(content.prompt_lengths, hashes_of(content), strict=True))
        elif entry.prompt_tokens:
            shapes = [(entry.prompt_tokens, self._prefixes.chain_of(stored))]
        else:
            return Skip.NO_LENGTH
        answers = self._prefixes.answers([value for _, chain in shapes for value in chain])
        own_seed = own_seed_of(entry.id, entry.started_at)
        prompts = [
            make_prompt(
                hashes,
                tokens=tokens,
                block_tokens=BLOCK_TOKENS,
                own_seed=own_seed + (number << 32),
                answers=answers,
                salt=seed_of(options.salt),
                scale=options.scale,
            )
            for number, (tokens, hashes) in enumerate(shapes)
        ]
        length, chain = shapes[0]
        after = chain[length // BLOCK_TOKENS :]
        answer = answers.get(after[0]) if after else None
        body = shape_body(
            entry,
            prompts,
            answer_token=answer.token if answer else token_of(own_seed),
            model=target.model_for(entry, options),
            options=options,
        )
        return Outgoing(
            entry=entry,
            endpoint=COMPLETIONS,
            body=body,
            lacks_ids=not content.prompt_lengths and length >= BLOCK_TOKENS,
            lacks_prefix=self._prefixes.lacks_prefix(stored),
        )
