"""Shares the event loop: other work gets a few milliseconds, then the sockets are read again."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic_ns
from typing import TypeVar

_T = TypeVar("_T")

_TURN_NS = 3_000_000
_WAKING_NS = 300_000  # what a task goes on to do once its work is done, which cannot be timed here


class Turns:
    """Work runs at once while this turn of the loop has time left, and else in order of arrival."""

    def __init__(self) -> None:
        self._queue: deque[Callable[[], object]] = deque()
        self._spent_ns = 0
        self._is_due = False

    @property
    def _has_time(self) -> bool:
        return self._spent_ns < _TURN_NS and not self._queue

    def call(self, work: Callable[[], object]) -> None:
        if self._has_time:
            self._time(work)
        else:
            self.call_later(work)

    def call_later(self, work: Callable[[], object]) -> None:
        self._queue.append(work)
        self._ask_for_a_turn()

    async def run(self, work: Callable[[], _T]) -> _T:
        if self._has_time:
            self._spent_ns += _WAKING_NS
            return self._time(work)
        result: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self.call_later(partial(self._settle, work, result))
        return await result

    async def run_steps(self, steps: Iterator[object]) -> None:
        while await self.run(partial(self._advance, steps)):
            pass

    @staticmethod
    def _advance(steps: Iterator[object]) -> bool:
        """True if steps may be left."""
        deadline_ns = monotonic_ns() + _TURN_NS
        return any(monotonic_ns() > deadline_ns for _ in steps)

    def _settle(self, work: Callable[[], _T], result: "asyncio.Future[_T]") -> None:
        if not result.cancelled():
            self._spent_ns += _WAKING_NS
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
                del result  # the traceback holds this frame, and would close a cycle

    def _time(self, work: Callable[[], _T]) -> _T:
        self._ask_for_a_turn()
        started_ns = monotonic_ns()
        try:
            return work()
        finally:
            self._spent_ns += monotonic_ns() - started_ns

    def _ask_for_a_turn(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._is_due, self._spent_ns = False, 0
        while self._queue and self._spent_ns < _TURN_NS:
            self._time(self._queue.popleft())
