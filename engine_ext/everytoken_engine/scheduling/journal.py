"""The latest events, which wait to be fetched. A reader that is late loses the oldest."""

from collections import deque
from itertools import islice, takewhile
from typing import NamedTuple

from everytoken_engine.scheduling.events import Stay, Step

_KEPT = 20_000  # minutes of a busy engine
_AT_ONCE = 500  # the next step waits while they are encoded


class Page(NamedTuple):
    events: list[Step | Stay]
    next: int
    lost: int
    has_more: bool


class Journal:
    def __init__(self) -> None:
        self._events: deque[Step | Stay] = deque(maxlen=_KEPT)
        self._count = 0

    def add(self, event: Step | Stay) -> None:
        self._events.append(event)
        self._count += 1

    def cursor_at(self, time: float) -> int:
        """That of the first event since then."""

        def is_later(event: Step | Stay) -> bool:
            return (event.end if isinstance(event, Step) else event.left) >= time

        return self._count - sum(1 for _ in takewhile(is_later, reversed(self._events)))

    def page(self, cursor: int) -> Page:
        cursor = min(max(0, cursor), self._count)
        first = max(cursor, self._count - len(self._events))
        newest_first = list(islice(reversed(self._events), self._count - first))
        events = newest_first[: -_AT_ONCE - 1 : -1]
        return Page(events, first + len(events), first - cursor, len(newest_first) > _AT_ONCE)
