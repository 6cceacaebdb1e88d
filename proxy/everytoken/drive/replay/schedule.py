"""When each request is sent: at its recorded time, or after its session's pause."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor
from time import monotonic
from typing import Any, NamedTuple

from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.recording import Outgoing, Recording, Target
from everytoken.store.captures.format import Entry
from everytoken.store.captures.index import Stored

_AHEAD_S = 1.0  # how long before its time a request is made ready
_MOST_AHEAD = 2048
_SESSION_PAGE = 4
# A client may act on the last token, and so send its next turn just before this one has ended.
_OVERLAP_S, _OVERLAP_SHARE = 0.05, 0.05


class _Ready(NamedTuple):
    stored: Stored
    outgoing: Outgoing | Skip


class _Sent(NamedTuple):
    entry: Entry
    ended: "asyncio.Task[float]"

    def had_ended_by(self, time_s: float) -> bool:
        slack_s = min(_OVERLAP_S, _OVERLAP_SHARE * self.entry.duration_s)
        return self.entry.started_at + self.entry.duration_s - slack_s <= time_s


async def _sleep_until(time_s: float) -> None:
    if (wait_s := time_s - monotonic()) > 0:
        await asyncio.sleep(wait_s)


class Schedule:
    """Requests are read and made on `worker`, so that a long prompt delays no other's clock."""

    def __init__(
        self,
        recording: Recording,
        *,
        options: Options,
        target: Target,
        worker: Executor,
        send: Callable[[Outgoing, float | None], Awaitable[None]],  # with the time it is due
        skip: Callable[[Entry, Skip], None],
    ) -> None:
        self._recording = recording
        self._options = options
        self._target = target
        self._worker = worker
        self._send = send
        self._skip = skip
        self._zero_s = 0.0  # when the first request is due
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Until every request has ended. If cancelled, it ends those that are open."""
        load = self._keep_busy() if self._options.concurrency else self._keep_time()
        try:
            self._start(load)
            while self._tasks and not self._failure.done():
                one = next(iter(self._tasks))
                await asyncio.wait((one, self._failure), return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                self._failure.result()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)

    async def _next(self, requests: Iterator[Stored]) -> _Ready | None:
        def read() -> _Ready | None:
            if (stored := next(requests, None)) is None:
                return None
            outgoing = self._recording.prepare(stored, options=self._options, target=self._target)
            return _Ready(stored, outgoing)

        return await asyncio.get_running_loop().run_in_executor(self._worker, read)

    async def _turns(self, opener: _Ready) -> AsyncIterator[_Ready]:
        stored = opener.stored
        yield opener
        del opener
        if stored.entry.session is not None:
            rest = self._recording.index.session(stored, page=_SESSION_PAGE)
            later = (turn for turn in rest if turn.row != stored.row)
            while turn := await self._next(later):
                yield turn

    async def _keep_busy(self) -> None:
        openers = self._recording.index.openers()

        async def one_after_another() -> None:
            while opener := await self._next(openers):
                async for turn in self._turns(opener):
                    if isinstance(turn.outgoing, Skip):
                        self._skip(turn.stored.entry, turn.outgoing)
                    else:
                        await self._send(turn.outgoing, None)

        for _ in range(min(self._options.concurrency or 1, self._recording.index.requests)):
            self._start(one_after_another())

    async def _keep_time(self) -> None:
        openers = self._recording.index.openers()
        room = asyncio.Semaphore(_MOST_AHEAD)
        self._zero_s = monotonic() + _AHEAD_S
        while opener := await self._next(openers):
            since_first_s = opener.stored.entry.started_at - self._recording.first_s
            due_s = self._zero_s + since_first_s / self._options.speed
            await _sleep_until(due_s - _AHEAD_S)
            await room.acquire()
            self._start(self._play(self._turns(opener), due_s=due_s, begun=room.release))

    async def _play(
        self, turns: AsyncIterator[_Ready], *, due_s: float, begun: Callable[[], None]
    ) -> None:
        """A turn waits for those that had ended before it in the recording, and for no other.

        Then it keeps its distance from the session's last event: an end, or failing that a start.
        """
        speed = self._options.speed
        under_way: list[_Sent] = []
        previous: Entry | None = None
        async for turn in turns:
            entry = turn.stored.entry
            if previous:
                before = [sent for sent in under_way if sent.had_ended_by(entry.started_at)]
                under_way = [sent for sent in under_way if sent not in before]
                ends_s = [await sent.ended for sent in before]
                recorded_s, replayed_s = max(
                    [(previous.started_at, due_s)]
                    + [
                        (sent.entry.started_at + sent.entry.duration_s, end_s)
                        for sent, end_s in zip(before, ends_s, strict=True)
                    ]
                )
                if isinstance(turn.outgoing, Outgoing) and turn.outgoing.keeps_time:
                    recorded_s, replayed_s = self._recording.first_s, self._zero_s
                due_s = max(replayed_s + (entry.started_at - recorded_s) / speed, due_s, *ends_s)
            await _sleep_until(due_s)
            if not previous:
                begun()
            if isinstance(turn.outgoing, Skip):
                self._skip(entry, turn.outgoing)
            else:
                under_way.append(_Sent(entry, self._start(self._sent(turn.outgoing, due_s))))
            previous = entry

    async def _sent(self, outgoing: Outgoing, due_s: float) -> float:
        await self._send(outgoing, due_s)
        return monotonic()
