"""Plans what each step reads, so that open streams wait no longer than the gap.

`allowance` says how much, `shares` whose, and `admission` which of those that wait may begin. The
engine's scheduler still runs the step: it may give a prompt less than was planned, but no more.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from everytoken_engine.scheduling.admission import Door, have_in_common
from everytoken_engine.scheduling.allowance import LEAST_TOKENS, Allowance, Limits
from everytoken_engine.scheduling.events import Pacing
from everytoken_engine.scheduling.forecast import Shape
from everytoken_engine.scheduling.shares import Prompt, Share, Shares, Turn

_SHORT_GAPS, _CREDIT_GAPS = 2, 4  # what a short prompt takes, and how far it may go before its turn
_MOST_IDLE_TURNS = 16  # in a step, of prompts that cannot take theirs
_STEPS_BETWEEN_PAUSES = 8
_MOST_DOUBLINGS = 4  # of the steps after which a refused prompt is tried again
_JUDGED_STEPS = 16
_SAY_EVERY_S = 600.0


class Batch(NamedTuple):
    """The scheduler, before it plans a step."""

    decodes: Shape
    streams: int
    budget: int  # tokens
    places: int  # that are free
    free_blocks: int


class Engine(Protocol):
    hash_tokens: int

    def blocks_for(self, tokens: int) -> int:
        """What a request of that length holds in the cache."""

    def cached_tokens(self, prompt: Prompt) -> int: ...

    def cut(self, prompt: Prompt, tokens: int) -> int:
        """The most, up to so many, that the engine would read of it now. Else the least."""


class Pacer:
    def __init__(
        self, max_gap_s: float, engine: Engine, *, graph_tokens: int, say: Callable[[str], None]
    ) -> None:
        self.status = Pacing(max_gap_s=max_gap_s)
        self.is_short_of_cache = False  # that is why most of those who wait were not let in
        self._engine, self._say = engine, say
        self._allowance = Allowance(max_gap_s, graph_tokens=graph_tokens)
        self._forecast = self._allowance.forecast
        self._shares = Shares(credit_s=_CREDIT_GAPS * max_gap_s, is_short=self._is_short)
        self._arrivals = itertools.count()
        self._step = self._paused_at = 0
        self._has_first_token = False  # the step that was planned last
        self._turns: dict[Prompt, tuple[Turn, float]] = {}
        self._door: Door | None = None
        self._last_reads: list[tuple[Prompt, int, int]] = []  # each from where to where
        self._were_late: deque[bool] = deque(maxlen=_JUDGED_STEPS)
        self._said_at: float | None = None

    def prompt(self, name: str, share: Share, *, is_stream: bool) -> Prompt:
        return Prompt(name, share, next(self._arrivals), is_stream)

    def plan(self, batch: Batch, prompts: Sequence[Prompt]) -> dict[Prompt, int]:
        """The tokens of each prompt, in the order in which those that wait should be admitted."""
        self._step += 1
        self._turns, self._door = {}, None
        self._tell_the_followers(prompts)
        waiting = sum(not prompt.is_admitted for prompt in prompts)
        self.is_short_of_cache &= waiting > 0  # a pause changes nothing else
        if not prompts or self._should_pause(batch):
            return {}
        self._door = door = Door(
            prompts,
            step=self._step,
            places=batch.places,
            free_blocks=batch.free_blocks,
            blocks_for=self._engine.blocks_for,
        )
        # With nothing else to read, it costs nothing to ask the engine again.
        able = [*door.readers, *door.hopeful] or door.kept_out[:1]
        if not able:
            return {}
        plan = self._fill(batch, door, self._shares.turns(able))
        self._shares.settle(able)
        for_room = waiting - len(door.hopeful or [each for each in plan if not each.is_admitted])
        for_a_turn = sum(prompt not in plan for prompt in door.hopeful)
        self.is_short_of_cache = bool(door.kept_out) and for_room >= max(1, for_a_turn)
        return plan

    def planned(
        self,
        key: Hashable,
        batch: Batch,
        reads: Mapping[Prompt, int],
        now: float,
        *,
        has_images: bool = False,
    ) -> None:
        """What the engine made of the plan. Each prompt's offset is still that before the step."""
        self._last_reads = [(each, each.offset, each.offset + n) for each, n in reads.items()]
        shape = batch.decodes
        for prompt, tokens in reads.items():
            shape = shape.with_read(offset=prompt.offset, tokens=tokens, is_scored=prompt.is_scored)
            if self._door and not prompt.is_admitted:
                for other in self._door.kept_out:
                    other.overtaken += prompt.length * (other.number < prompt.number)
        unread = [prompt for prompt in self._turns if prompt not in reads]
        for turn, seconds in map(self._turns.__getitem__, unread):
            self._shares.charge(turn, -seconds)
        # The engine stops at the first that it refuses. Asking again costs the others a turn.
        if refused := next((prompt for prompt in unread if not prompt.is_admitted), None):
            refused.retry_at = self._step + 2 ** min(refused.refusals, _MOST_DOUBLINGS)
            refused.refusals += 1
        self._has_first_token = any(p.is_stream and n >= p.unread for p, n in reads.items())
        if shape.tokens:
            is_paced = batch.streams > 0
            self._allowance.planned(key, shape, now, is_paced=is_paced, has_images=has_images)

    def ended(self, key: Hashable, now: float) -> None:
        timing, status = self._allowance.ended(key, now), self.status
        if not timing:
            return
        if timing.lap.limit_s is None:
            self._were_late.clear()
            status.is_held = True
            return
        self._were_late.append(is_late := timing.gap_s > status.max_gap_s)
        status.steps += 1
        status.late_steps += is_late
        late = self._were_late.count(True)
        status.is_held = late <= _JUDGED_STEPS * (1 / 4 if status.is_held else 1 / 8)
        if not status.is_held and (self._said_at is None or now - self._said_at > _SAY_EVERY_S):
            self._said_at = now
            self._say(self._why_late(timing.lap.shape, timing.gap_s))

    def _tell_the_followers(self, prompts: Sequence[Prompt]) -> None:
        """Once a prompt's prefix has been read for it, it has less left, and so goes sooner."""
        size = self._engine.hash_tokens
        for reader, start, end in self._last_reads:
            for prompt in prompts:
                if (
                    not prompt.is_admitted
                    and have_in_common(reader, prompt, block=start // size)
                    and not have_in_common(reader, prompt, block=end // size)
                ):
                    prompt.offset = self._engine.cached_tokens(prompt)

    def _read_s(self, prompt: Prompt, tokens: int) -> float:
        return self._forecast.read_s(
            offset=prompt.offset, tokens=tokens, is_scored=prompt.is_scored
        )

    def _is_short(self, prompt: Prompt) -> bool:
        return self._read_s(prompt, prompt.unread) <= _SHORT_GAPS * self.status.max_gap_s

    def _should_pause(self, batch: Batch) -> bool:
        """A first token lies ready until the next step is launched, which a decode is quickly."""
        if not (self._has_first_token and self._allowance.overlaps and batch.streams):
            return False
        is_slow = self._allowance.floor_s(batch.decodes) > 2 * self._forecast.seconds(batch.decodes)
        if not is_slow or self._step - self._paused_at < _STEPS_BETWEEN_PAUSES:
            return False
        self._paused_at = self._step
        return True

    def _fill(self, batch: Batch, door: Door, turns: Iterator[Turn]) -> dict[Prompt, int]:
        plan: dict[Prompt, int] = {}
        shape, has_first_token, idle_turns = batch.decodes, False, 0
        limits = self._allowance.limits(shape) if batch.streams else None
        while idle_turns < _MOST_IDLE_TURNS and (turn := next(turns, None)):
            prompt = self._reader_for(turn.prompt, door, plan)
            if prompt is None or prompt in plan:
                idle_turns += 1
                continue
            most = batch.budget - shape.tokens
            most = min(most, self._most(prompt, shape, limits, has_first_token=has_first_token))
            tokens = self._cut(prompt, most)
            if plan and tokens > most:
                break
            plan[prompt] = tokens
            if not prompt.is_admitted:
                door.let_in(prompt)
            self._turns[prompt] = turn, self._read_s(prompt, tokens)
            self._shares.charge(*self._turns[prompt])
            shape = shape.with_read(offset=prompt.offset, tokens=tokens, is_scored=prompt.is_scored)
            has_first_token |= prompt.is_stream and tokens == prompt.unread
            # What a block's end leaves over is worth another prompt only if it is much.
            if most < prompt.unread and (not limits or 4 * (most - tokens) < most):
                break
        return plan

    def _reader_for(self, prompt: Prompt, door: Door, plan: Mapping[Prompt, int]) -> Prompt | None:
        """A prompt gives its turn to one that is reading their common prefix, and later hits it."""
        if prompt.is_admitted:
            return prompt
        hash_tokens = self._engine.hash_tokens
        if leader := door.leader_of(prompt, planned=plan, hash_tokens=hash_tokens):
            return leader
        prompt.offset = self._engine.cached_tokens(prompt)
        return prompt if not door.readers or door.has_room_for(prompt) else None

    def _most(
        self, prompt: Prompt, shape: Shape, limits: Limits | None, *, has_first_token: bool
    ) -> int:
        most, offset, is_scored = prompt.unread, prompt.offset, prompt.is_scored
        if limits:
            most = min(
                most, self._allowance.tokens(shape, limits, offset=offset, is_scored=is_scored)
            )
        if has_first_token and not (most == prompt.unread and self._is_short(prompt)):
            # It would keep that token waiting, so it gets only the time that the launch takes.
            free_s = (limits.free_s if limits else 0.0) - self._forecast.seconds(shape)
            most = min(most, self._forecast.tokens_in(free_s, offset=offset, is_scored=is_scored))
        return most

    def _cut(self, prompt: Prompt, most: int) -> int:
        """Chunks end on round numbers, so that no crumb is left before a block's end."""
        if most < prompt.unread:
            most = max(LEAST_TOKENS, most - (prompt.offset + most) % LEAST_TOKENS)
        return self._engine.cut(prompt, min(most, prompt.unread))

    def _why_late(self, shape: Shape, gap_s: float) -> str:
        decodes = Shape(shape.decoding, shape.context)
        decode_s, least_s = self._forecast.seconds(decodes), self._allowance.least_s(decodes)
        if not shape.reading or decode_s > self.status.max_gap_s:
            why = f"decoding alone takes {1e3 * (decode_s if shape.reading else gap_s):.0f} ms"
        elif least_s > self.status.max_gap_s:
            why = f"the smallest step that reads a prompt takes {1e3 * least_s:.0f} ms"
        else:
            why = f"a step that reads {shape.reading:,} tokens takes {1e3 * gap_s:.0f} ms"
        limit_ms = 1e3 * self.status.max_gap_s
        return f"the gap of {limit_ms:g} ms cannot be held: {why}. Prompts still advance"
