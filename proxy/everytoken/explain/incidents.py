"""The events that delayed requests, grouped by their kind, whose doing they were, and where."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from everytoken.explain.account import Account, Blame, Blamed, Kind, Waits
from everytoken.explain.curve import Ints, sum_by
from everytoken.explain.result import Incident, Named

_MOST = 2 / 3  # a full batch is the doing of the tenant that caused so much of its delay
_SPANS = 100


class _Event(NamedTuple):
    delay_s: float
    start: float
    end: float
    victims: int
    culprit: int | None = None
    later_s: float = 0.0

    def joined(self, other: "_Event") -> "_Event":
        return self._replace(
            delay_s=self.delay_s + other.delay_s,
            later_s=self.later_s + other.later_s,
            start=min(self.start, other.start),
            end=max(self.end, other.end),
            victims=self.victims + other.victims,
        )


@dataclass
class _Group:
    """One event may have victims in several accounts."""

    prefills: dict[float, _Event] = field(default_factory=dict)  # by culprit, or else by time
    waits: list[_Event] = field(default_factory=list)

    def add_prefill(self, event: _Event, culprit: int) -> None:
        key = event.start if culprit < 0 else culprit
        if old := self.prefills.get(key):
            event = old.joined(event)
        self.prefills[key] = event

    def events(self) -> list[_Event]:
        waits: list[_Event] = []
        for event in sorted(self.waits, key=lambda event: event.start):
            if waits and event.start <= waits[-1].end:
                event = waits.pop().joined(event)
            waits.append(event)
        return [*self.prefills.values(), *waits]


def _overlapping(waits: Waits) -> list[_Event]:
    """Waits that overlap are one event."""
    order = np.argsort(waits.start)
    reach = np.maximum.accumulate(waits.end[order])
    firsts = np.flatnonzero(waits.start[order] > np.append(-np.inf, reach[:-1]))
    return [
        _Event(
            delay_s=float(waits.delay_s[some].sum()),
            start=float(waits.start[some[0]]),
            end=float(waits.end[some].max()),
            victims=len(set(waits.victim[some].tolist())),
        )
        for some in np.split(order, firsts[1:])
        if len(some)
    ]


class Incidents:
    def __init__(self, tenants: list[str | None], tenant_of_row: Ints) -> None:
        self._tenants, self._tenant_of_row = tenants, tenant_of_row
        self._groups: defaultdict[tuple[Kind, int | None, str | None], _Group] = defaultdict(_Group)

    def add(self, account: Account, blame: dict[Blamed, Blame], *, replica: str | None) -> None:
        prefills = account.prefills()
        culprits = prefills.culprit
        tenants = np.where(culprits < 0, culprits, self._tenant_of_row[culprits.clip(0)])
        # A request's prompts mostly have the same victims, as have those that begin together.
        met: dict[tuple[int, float], int] = {}
        columns = (column.tolist() for column in (tenants, *prefills))
        for whose, culprit, start, end, victims, delay_s, later_s in zip(*columns, strict=True):
            key = culprit, start if culprit < 0 else 0.0
            known = met.get(key, 0)
            met[key] = max(known, victims)
            event = _Event(delay_s, start, end, met[key] - known, culprit, later_s)
            self._groups["prefill", whose, replica].add_prefill(event, culprit)
        for kind, waits in account.waits().items():
            holder = self._mostly(blame[kind]) if kind in blame else None
            if events := _overlapping(waits):
                self._groups[kind, holder, replica].waits += events

    def _mostly(self, blame: Blame) -> int | None:
        traced = blame.culprit >= 0
        tenants = self._tenant_of_row[blame.culprit[traced]]
        seconds = sum_by(tenants, blame.seconds[traced], len(self._tenants))
        return int(seconds.argmax()) if seconds.max() > _MOST * blame.seconds.sum() else None

    @property
    def count(self) -> int:
        return sum(len(group.events()) for group in self._groups.values())

    def grouped(self, name: Callable[[int, float], Named]) -> list[Incident]:
        """Worst first. `name` takes a culprit, and when it struck."""
        incidents = []
        for (kind, whose, replica), group in self._groups.items():
            events = group.events()
            worst = heapq.nlargest(_SPANS, events, key=lambda event: event.delay_s)
            first = worst[0]
            incident = Incident(
                kind=kind,
                started_at=first.start,
                seconds=first.end - first.start,
                requests=sum(event.victims for event in events),
                delay_s=sum(event.delay_s for event in events),
                later_s=sum(event.later_s for event in events),
                culprit=None if first.culprit is None else name(first.culprit, first.start),
                count=len(events),
                tenant=None if whose is None or whose < 0 else self._tenants[whose],
                replica=replica,
                spans=[(event.start, event.end, round(event.delay_s, 3)) for event in worst],
            )
            incidents.append(incident)
        return sorted(incidents, key=lambda incident: -incident.delay_s)
