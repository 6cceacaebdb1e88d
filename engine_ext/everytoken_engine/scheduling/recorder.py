"""Follows one rank's scheduler, and says what each step ran and what each request cost.

A step is planned, launched, and ends when its result is taken. Under asynchronous scheduling the
next is planned and launched before that, so a step starts when the one before it ends.

A step's time has two parts. Its pace is what decoding alone would have taken, and is shared equally
by all who were in it. The rest was caused by the prompts that it read.

This runs between the engine's steps. So no work in Python grows with the batch: it follows the
requests that come and go, and leaves the comparing of batches to sets.
"""

import secrets
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from everytoken_engine.scheduling.costs import Costs, work_of
from everytoken_engine.scheduling.events import Frame, Limit, Poll, Read, Stay, Step
from everytoken_engine.scheduling.journal import Journal
from everytoken_engine.scheduling.prefixes import Prefixes

_LONGEST_RUN_S = 1.0  # of steps that are told as one
_FREEZE_S, _FREEZE_PACES = 0.5, 4  # a step that only decodes froze if it is longer than both
_NO_WAIT = 0.1  # of a launch: a result that came so soon after it had been ready


class Progress(NamedTuple):
    """A request as the scheduler has it now."""

    computed: int  # tokens, with those of the steps under way
    known: int  # its prompt and its output so far
    hashes: Sequence[Hashable] | None  # None if it does not use the prefix cache


class Load(NamedTuple):
    """The scheduler, once it has planned a step."""

    running: int
    waiting: int
    cache: float
    is_cache_full: bool  # it refused a request room
    is_rationed: bool = False  # the pacer chose what to read, and had prompts to choose from


@dataclass(eq=False, slots=True)
class _Guest:
    stay: Stay
    progress: Callable[[], Progress]
    unread: int = 0
    offset: int = 0
    is_again: bool = False
    is_decoding: bool = False  # in the last step that ended


@dataclass(slots=True)
class _Plan:
    key: Hashable
    at: float
    launched: float
    step: Step
    reads: list[tuple[_Guest, Read, float]]  # each with its work
    admitted: list[_Guest]
    started: list[_Guest]  # decoding
    stopped: list[_Guest]
    preempted: list[_Guest]
    leaving: list[_Guest] = field(default_factory=list)


class Recorder:
    def __init__(self, *, rank: int, places: int, budget: int, prefixes: Prefixes) -> None:
        self.costs = Costs()
        self._run = secrets.token_hex(6)
        self._rank, self._places, self._budget = rank, places, budget
        self._prefixes = prefixes
        self._journal = Journal()
        self._joined = 0
        self._present: Counter[int] = Counter()
        self._guests: dict[str, _Guest] = {}
        # As of the last step that was planned.
        self._waiting: dict[str, _Guest] = {}
        self._reading: dict[str, _Guest] = {}
        self._decoding: set[str] = set()
        self._preempted: list[_Guest] = []
        self._plans: deque[_Plan] = deque()
        # As of the last step that ended.
        self._end = 0.0
        self._is_idle = True
        self._decoder_s = 0.0  # the share of one who had decoded in every step
        self._open: Step | None = None  # which the next may join

    def joined(
        self, name: str, *, tag: int, sent: float, prompt: int, progress: Callable[[], Progress]
    ) -> None:
        if name in self._guests:  # more input for a request that streams it
            return
        self._is_idle |= not (self._guests or self._plans)
        self._joined += 1
        stay = Stay(number=self._joined, tag=tag, sent=round(sent, 6), prompt_tokens=prompt)
        self._guests[name] = self._waiting[name] = _Guest(stay, progress)
        self._present[tag] += 1

    def preempted(self, name: str) -> None:
        if guest := self._guests.get(name):
            self._reading.pop(name, None)
            self._decoding.discard(name)
            self._waiting[name] = guest
            self._preempted.append(guest)

    def left(self, name: str, now: float) -> None:
        if not (guest := self._guests.pop(name, None)):
            return
        self._waiting.pop(name, None)
        self._reading.pop(name, None)
        self._decoding.discard(name)
        computed, known, hashes = guest.progress()
        self._prefixes.note(
            hashes or (), min(computed, known), cached=guest.stay.cached_tokens or 0
        )
        guest.stay.left = round(now, 6)
        guest.stay.output_tokens = known - guest.stay.prompt_tokens
        if self._plans:  # it may be in them, and then has its share
            self._plans[-1].leaving.append(guest)
        else:
            self._tell_of(guest)

    def planned(self, key: Hashable, tokens: Mapping[str, int], load: Load, now: float) -> None:
        """`tokens` are those of each request in the step, and `now` is when planning began."""
        guests = self._guests
        if not tokens.keys() <= guests.keys():
            tokens = {name: count for name, count in tokens.items() if name in guests}
        if not tokens:
            self._is_idle |= not self._plans
            return
        let_in = tokens.keys() & self._waiting.keys()
        admitted = [self._admit(name, tokens[name]) for name in let_in]
        readers = tokens.keys() & self._reading.keys()
        decoding = tokens.keys() - readers
        total = sum(tokens.values())
        is_left_out = load.waiting > 0 or load.running > len(tokens)
        limit: Limit = ""
        if load.is_cache_full:
            limit = "cache"
        elif load.running >= self._places:
            limit = "places"
        elif total >= self._budget or ((readers or load.is_rationed) and is_left_out):
            limit = "tokens"
        step = Step(
            start=now,
            end=now,
            pace_s=0.0,
            tokens=total,
            decoding=len(decoding),
            running=load.running,
            waiting=load.waiting,
            cache=round(load.cache, 3),
            limit=limit,
        )
        is_same = decoding == self._decoding
        plan = _Plan(
            key=key,
            at=now,
            launched=now,
            step=step,
            reads=[self._read(name, tokens[name]) for name in readers],
            admitted=admitted,
            started=[] if is_same else [guests[name] for name in decoding - self._decoding],
            stopped=[] if is_same else [guests[name] for name in self._decoding - decoding],
            preempted=self._preempted,
        )
        self._plans.append(plan)
        self._decoding, self._preempted = decoding, []

    def launched(self, key: Hashable, now: float) -> None:
        if self._plans and self._plans[-1].key == key:
            self._plans[-1].launched = now

    def ended(self, key: Hashable, now: float) -> None:
        """Call it before the scheduler takes the result, and so lets the finished leave."""
        if not (self._plans and self._plans[0].key == key):
            return
        plan = self._plans.popleft()
        step, last_end = plan.step, self._end
        step.start = round(max(last_end, plan.at), 6) if self._is_idle else last_end
        work = sum(work for _, _, work in plan.reads)
        guess = self._hidden_end(plan, work, now)
        step.end = self._end = max(step.start, round(guess or now, 6))
        self._is_idle = False
        self._price(plan, work, is_measured=guess is None)

        for guest in (*plan.stopped, *plan.preempted):
            self._stop_decoding(guest, last_end)
        for guest in plan.preempted:
            guest.stay.holds += [step.start] * (len(guest.stay.holds) % 2)
        for guest in plan.admitted:
            guest.stay.holds.append(step.start)
        for guest in plan.started:
            guest.is_decoding = True
            guest.stay.decodes.append(step.start)
            guest.stay.engine_s -= self._decoder_s
        read_s = sum(read.seconds for read in step.reads)
        each_s = (step.end - step.start - read_s) / (step.decoding + len(step.reads))
        self._decoder_s += each_s
        for guest, read, _ in plan.reads:
            guest.stay.engine_s += each_s + read.seconds
        self._tell_of_step(step)
        for guest in plan.leaving:
            self._tell_of(guest)

    def frame(self, poll: Poll, now: float) -> Frame:
        cursor = poll.cursors.get(self._run)
        if cursor is None:
            cursor = self._journal.cursor_at(now - poll.since_s)
        page = self._journal.page(cursor)
        return Frame(
            run=self._run,
            rank=self._rank,
            places=self._places,
            block_tokens=self._prefixes.block_tokens,
            now=now,
            next=page.next,
            lost=page.lost,
            has_more=page.has_more,
            present=list(self._present),
            steps=[event for event in page.events if isinstance(event, Step)],
            stays=[event for event in page.events if isinstance(event, Stay)],
        )

    def _admit(self, name: str, tokens: int) -> _Guest:
        guest = self._reading[name] = self._waiting.pop(name)
        computed, known, hashes = guest.progress()
        stay = guest.stay
        guest.offset = computed - tokens
        guest.unread = known - guest.offset
        guest.is_again = stay.cached_tokens is not None
        if not guest.is_again:
            stay.cached_tokens = cached = guest.offset
            if hashes is None:
                stay.miss = "off"
            else:
                found = self._prefixes.judge(hashes, prompt=stay.prompt_tokens, cached=cached)
                stay.seen_tokens, stay.miss = found
        return guest

    def _read(self, name: str, tokens: int) -> tuple[_Guest, Read, float]:
        guest = self._reading[name]
        work = work_of(offset=guest.offset, tokens=tokens)
        guest.offset += tokens
        guest.unread -= tokens
        if guest.unread <= 0:
            del self._reading[name]
            hashes = guest.progress().hashes or ()
            self._prefixes.note(hashes, guest.offset, cached=guest.stay.cached_tokens or 0)
        return guest, Read(guest.stay.number, guest.stay.tag, tokens, 0.0, guest.is_again), work

    def _hidden_end(self, plan: _Plan, work: float, now: float) -> float | None:
        """Launching a prefill can take the host longer than the step before it takes the card.

        That step's result then lies ready, and when it ended can only be estimated.
        """
        if not (self._plans and (after := self._plans[0]).reads):
            return None
        if now - after.launched > _NO_WAIT * (after.launched - after.at):
            return None
        likely_s = (self.costs.decode_s(plan.step.decoding) or 0.0) + self.costs.read_s(work)
        return min(now, max(after.at, plan.step.start + likely_s))

    def _price(self, plan: _Plan, work: float, *, is_measured: bool) -> None:
        step, costs = plan.step, self.costs
        seconds = step.pace_s = round(step.end - step.start, 6)
        if not plan.reads:
            if seconds > _FREEZE_S:
                usual_s = costs.decode_s(step.decoding) or seconds
                if seconds > max(usual_s + _FREEZE_S, usual_s * _FREEZE_PACES):
                    step.pace_s = round(usual_s, 6)
            if is_measured:
                costs.saw_decode(step.decoding, seconds)
            return
        pace_s = costs.decode_s(step.decoding)
        if pace_s is None:
            pace_s = seconds * step.decoding / step.tokens
        step.pace_s = round(min(seconds, pace_s), 6)
        costs.saw_read(work, seconds - step.pace_s)
        for _, read, its_work in plan.reads:
            read.seconds = round((seconds - step.pace_s) * its_work / work, 6)
        step.reads = tuple(read for _, read, _ in plan.reads)

    def _stop_decoding(self, guest: _Guest, at: float) -> None:
        if guest.is_decoding:
            guest.is_decoding = False
            guest.stay.decodes.append(at)
            guest.stay.engine_s += self._decoder_s

    def _tell_of_step(self, step: Step) -> None:
        is_plain = not step.reads and step.end - step.start - step.pace_s < _FREEZE_S / 2
        run = self._open
        if run and is_plain and run.end == step.start and step.end - run.start < _LONGEST_RUN_S:
            batch = (step.decoding, step.running, step.waiting, step.limit)
            if batch == (run.decoding, run.running, run.waiting, run.limit):
                run.end, run.cache = step.end, step.cache
                run.count += 1
                run.tokens += step.tokens
                return
        self._close_run()
        if is_plain:
            self._open = step
        else:
            self._journal.add(step)

    def _close_run(self) -> None:
        if run := self._open:
            run.pace_s = round(run.end - run.start, 6)
            self._journal.add(run)
            self._open = None

    def _tell_of(self, guest: _Guest) -> None:
        """After all of its steps."""
        stay = guest.stay
        self._stop_decoding(guest, self._end)
        if len(stay.holds) % 2:
            stay.holds.append(max(stay.left, stay.holds[-1]))
        stay.engine_s = round(stay.engine_s, 6)
        self._close_run()
        self._journal.add(stay)
        self._present[stay.tag] -= 1
        if not self._present[stay.tag]:
            del self._present[stay.tag]
