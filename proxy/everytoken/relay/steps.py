"""Fetches the engine's steps, and gives each request what it cost there.

Every request goes to the engine with a random tag, which no client sees. The plugin answers polls
with what its scheduler did under those tags. A request's record waits for the first poll after its
end, and only then reaches the observers that want `engine_s`. No response waits for it.

The engine answers only between two steps, so one that takes a poll and is silent is waited for.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote

import httpx
import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter, Gauge

from everytoken.errors import UserError
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.meter.record import Record
from everytoken.relay.pacing import GapWatch
from everytoken.relay.turns import Turns
from everytoken.store.steps import SCHEMA, Frame, Stay
from everytoken.timeouts import timeout

logger = logging.getLogger(__name__)

VARIABLE = "EVERYTOKEN_STEPS_KEY"
TAG_HEADER = b"x-everytoken-tag"
_PATH, _KEY = "/everytoken/steps", "x-everytoken-key"
_POLL_S = 0.5
_REFUSED_POLL_S = 5.0  # each leaves a line in the engine's log
_ASK_AGAIN_S = 30.0  # a new connection shows whether a silent engine is still there
# vLLM gives a worker as long for a step. Readers allow a trace to be twice as late.
_LONGEST_WAIT_S = 300.0
_LAST_POLL_S = 2.0
_MOST_FAILED_POLLS = 3  # that a record waits through: one may have met a closing connection
_MOST_ANSWERED_POLLS = 60  # that still show it in the engine, as if it ran in the background
_MOST_HELD = 10_000
_MOST_RUNS = 256
_CLOCK_SAMPLES = 120

_decode_frames = msgspec.json.Decoder(list[Frame]).decode


class NoStepsError(Exception):
    """The engine answered, but not with steps. The message says what to do."""


def read_steps_key(env: Mapping[str, str], *, default: str = "") -> str | None:
    key = env.get(VARIABLE, "").strip() or default
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{VARIABLE} goes in a header, so it takes printable ASCII alone")
    return None if key.lower() in ("", "off") else key


def new_tag() -> int:
    """One that no client can guess, and that JavaScript's numbers hold."""
    return secrets.randbits(53) or 1


def poll_request(
    client: httpx.Client | httpx.AsyncClient, key: str, *, cursors: dict[str, int], since_s: float
) -> httpx.Request:
    poll = quote(msgspec.json.encode({"cursors": cursors, "since_s": since_s}))
    return client.build_request("GET", f"{_PATH}?{poll}", headers={_KEY: key}, timeout=_ASK_AGAIN_S)


def frames_in(response: httpx.Response) -> list[Frame]:
    if response.status_code == 403:
        raise NoStepsError(f"the engine has another {VARIABLE}")
    if response.status_code in (401, 404, 405):
        raise NoStepsError(
            f"start vLLM with everytoken installed and {VARIABLE} set. If it was, see its log"
        )
    if response.status_code != 200:
        raise NoStepsError(f"{_PATH} answers {response.status_code}: see the engine's log")
    with contextlib.suppress(msgspec.DecodeError):
        frames = _decode_frames(response.content)
        if frames and all(frame.schema == SCHEMA for frame in frames):
            return frames
    raise NoStepsError("they cannot be read: install the same everytoken on both sides")


@dataclass
class _Run:
    cursor: int = 0
    # An answer is stamped before it is sent, so the quickest shows best how the clocks differ.
    offsets_s: deque[float] = field(default_factory=lambda: deque(maxlen=_CLOCK_SAMPLES))


@dataclass
class _Cost:
    """Of a request's stays. Its choices run side by side, but beams and tools run in rounds."""

    seconds: float = 0.0
    tokens: int = 0
    _earlier_tokens: int = 0  # of the rounds before the last
    _left: float = 0.0
    _prompt_tokens: int = 0
    _cached_tokens: int = 0
    _least_cached: dict[int, int] = field(default_factory=dict)  # by the prompt's length

    def add(self, stay: Stay) -> None:
        if stay.sent >= self._left:
            self._earlier_tokens = self.tokens
        self.seconds += stay.engine_s
        self.tokens = max(self.tokens, self._earlier_tokens + stay.output_tokens)
        self._left = max(self._left, stay.left)
        if (cached := stay.cached_tokens) is not None:
            self._prompt_tokens += (length := stay.prompt_tokens)
            self._cached_tokens += cached
            self._least_cached[length] = min(cached, self._least_cached.get(length, cached))

    def cached_of(self, prompt_tokens: int) -> int | None:
        """Usage adds up several prompts, but counts once one that choices share.

        Later choices hit what the first has just read, which spared the request nothing.
        """
        if prompt_tokens == self._prompt_tokens:
            return self._cached_tokens
        return self._least_cached.get(prompt_tokens)


@dataclass
class _Held:
    record: Record
    tell: Callable[[Record], Iterator[None]]
    until_s: float
    failed_polls: int = 0
    answered_polls: int = 0

    @property
    def is_overdue(self) -> bool:
        return monotonic() > self.until_s or self.answered_polls >= _MOST_ANSWERED_POLLS


class StepFeed(Observer):
    """`observers` are given the steps, and those of them in `waiting` hear of an end late."""

    takes_other_routes = True

    def __init__(
        self,
        key: str,
        client: httpx.AsyncClient,
        *,
        instance: str,
        now: Callable[[], float],
        turns: Turns,
        observers: list[Observer],
        waiting: list[Observer],
        registry: CollectorRegistry,
        max_gap_s: float | None,
    ) -> None:
        self.waiting = waiting
        self._key, self._client, self._instance = key, client, instance
        self._now, self._turns, self._observers = now, turns, observers
        self._started_s = monotonic()
        self._runs: dict[str, _Run] = {}
        self._costs: dict[int, _Cost | None] = {}  # by tag; None until a stay is told
        self._doubted: set[int] = set()  # open while events were lost
        self._held: dict[int, _Held] = {}
        self._is_refused = False  # the engine said that it has no steps, or it hangs
        self._said = ""
        self._gap = GapWatch(max_gap_s)
        registry.register(self._gap)
        self._up = Gauge(
            "everytoken_steps_up", "1 while the engine tells its steps.", registry=registry
        )
        self._lost = Counter(
            "everytoken_steps_lost_total",
            "Steps and stays that the engine dropped before the proxy had fetched them.",
            registry=registry,
        )
        self._busy = Counter(
            "everytoken_engine_busy_seconds_total",
            "Time that the engine spent in steps.",
            ["rank"],
            registry=registry,
        )

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        request.facts.steps_tag = tag = new_tag()
        headers[:] = [header for header in headers if header[0] != TAG_HEADER]
        headers.append((TAG_HEADER, b"%d" % tag))
        self._costs[tag] = None

    def hold(self, record: Record, tell: Callable[[Record], Iterator[None]]) -> Iterator[None]:
        """Run `tell` on an ended request's record, once the engine has said what it cost."""
        held = _Held(record, tell, monotonic() + _LONGEST_WAIT_S)
        can_wait = not (record.unsent or self._is_refused) and len(self._held) < _MOST_HELD
        if record.steps_tag and can_wait:
            self._held[record.steps_tag] = held
        else:
            yield from self._settle(held, is_whole=False)

    async def follow(self) -> None:
        while True:
            try:
                pause_s = await self._poll()
            except Exception:
                logger.exception("the engine's steps could not be taken in")
                pause_s = _REFUSED_POLL_S
                await self._give_up()
            await asyncio.sleep(pause_s)

    async def finish(self) -> None:
        """The proxy is stopping, and `follow` has been cancelled."""
        if not self._is_refused:
            with contextlib.suppress(asyncio.TimeoutError):
                async with timeout(_LAST_POLL_S):
                    await self._poll()
        if unpriced := len(self._held):
            logger.warning("requests that lack `engine_s`, as the engine was silent: %d", unpriced)
        await self._give_up()

    async def _poll(self) -> float:
        """It returns how long to wait before the next."""
        ended = list(self._held)
        request = poll_request(
            self._client,
            self._key,
            cursors={name: run.cursor for name, run in self._runs.items()},
            since_s=monotonic() - self._started_s,
        )
        try:
            response = await self._client.send(request)
            heard_at = self._now()
            frames = frames_in(response)
        except httpx.ReadTimeout:  # a long step, unless it outlasts a record's wait
            is_hung = any(held.is_overdue for held in self._held.values())
            await (self._give_up() if is_hung else self._go_without([]))
            return 0.0
        except httpx.HTTPError:  # others say that the engine is down
            self._is_refused = False  # the one that starts next may tell them
            await self._fail(ended)
            return _POLL_S
        except NoStepsError as trouble:
            if self._said != (said := str(trouble)):
                self._said = said
                logger.warning("the engine tells no steps, so `explain` must infer: %s", said)
                self._gap.say_unknown()
            await self._give_up()
            return _REFUSED_POLL_S
        self._is_refused, self._said = False, ""
        self._up.set(1)
        self._gap.take(frames)
        for frame in frames:
            self._take(frame, heard_at)
        if any(frame.has_more for frame in frames):
            return 0.0
        present = {tag for frame in frames for tag in frame.present}
        await self._turns.run_steps(self._release(ended, present))
        return _POLL_S

    def _take(self, frame: Frame, heard_at: float) -> None:
        run = self._runs[frame.run] = self._runs.pop(frame.run, _Run())  # the latest goes last
        if len(self._runs) > _MOST_RUNS:
            del self._runs[next(iter(self._runs))]
        run.cursor = frame.next
        run.offsets_s.append(heard_at - frame.now)
        self._busy.labels(frame.rank).inc(sum(step.end - step.start for step in frame.steps))
        if frame.lost:
            self._lost.inc(frame.lost)
            self._doubted.update(self._costs)
        for stay in frame.stays:
            if stay.tag in self._costs:
                cost = self._costs[stay.tag] = self._costs[stay.tag] or _Cost()
                cost.add(stay)
        if frame.steps or frame.stays:
            offset_s = round(min(run.offsets_s), 6)
            kept = replace(
                frame, has_more=False, present=[], instance=self._instance, offset_s=offset_s
            )
            line = msgspec.json.encode(kept) + b"\n"
            for observer in self._observers:
                observer.put_steps(line)

    def _release(self, tags: list[int], present: set[int] | None) -> Iterator[None]:
        """Without `present`, the engine has not answered."""
        for tag in tags:
            if not (held := self._held.get(tag)):
                continue
            is_whole = present is not None and tag not in present
            held.answered_polls += 1
            if is_whole or present is None or held.is_overdue:
                yield from self._settle(held, is_whole=is_whole)
                self._held.pop(tag, None)
            yield

    def _settle(self, held: _Held, *, is_whole: bool) -> Iterator[None]:
        record, tag = held.record, held.record.steps_tag or 0
        cost = self._costs.get(tag)
        is_whole &= tag not in self._doubted
        if cost and is_whole:
            record = replace(record, engine_s=round(cost.seconds, 6), engine_tokens=cost.tokens)
        # Of several choices, only the first shows what was cached, and its stay may be missing.
        # A decoding engine counts what another sent it as cached.
        shows_hits = (is_whole or len(record.choices) == 1) and record.leg != "decode"
        if cost and shows_hits and record.cached_tokens is None and record.prompt_tokens:
            record = replace(record, cached_tokens=cost.cached_of(record.prompt_tokens))
        yield from held.tell(record)
        self._costs.pop(tag, None)
        self._doubted.discard(tag)

    async def _give_up(self) -> None:
        self._is_refused = True
        await self._go_without(list(self._held))

    async def _fail(self, ended: list[int]) -> None:
        tired = []
        for tag in ended:
            if held := self._held.get(tag):
                held.failed_polls += 1
                if held.failed_polls >= _MOST_FAILED_POLLS or held.is_overdue:
                    tired.append(tag)
        await self._go_without(tired)

    async def _go_without(self, tags: list[int]) -> None:
        self._up.set(0)
        self._gap.take([])
        await self._turns.run_steps(self._release(tags, None))
