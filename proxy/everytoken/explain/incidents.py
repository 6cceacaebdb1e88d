"""The events that delayed requests, grouped by their kind, whose doing they were, and where."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from everytoken.explain.account import Account, Blame, Blamed, Kind, Waits
from everytoken.explain.curve import Bools, Floats, Ints, sum_by
from everytoken.explain.result import Incident, Named

_MOST = 2 / 3  # a full batch is the doing of the tenant that caused so much of its delay
_SPANS = 100

_Events = NDArray[np.void]
_EVENT = np.dtype(
    [(name, int) for name in ("culprit", "victims")]
    + [(name, float) for name in ("start", "end", "delay_s", "later_s")]
)


def _events(**columns: Floats | Ints | list[float]) -> _Events:
    events = np.zeros(len(columns["start"]), _EVENT)
    for name, column in columns.items():
        events[name] = column
    return events


def _joined(events: _Events, keys: NDArray[np.number], *, victims: np.ufunc = np.add) -> _Events:
    """Those with the same key become one, in the place of the first. It takes over `events`."""
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    is_later = firsts[places] != np.arange(len(keys))
    ways = {"start": np.minimum, "end": np.maximum, "delay_s": np.add, "later_s": np.add}
    for name, way in (*ways.items(), ("victims", victims)):
        way.at(events[name], firsts[places[is_later]], events[name][is_later])
    return events.compress(~is_later)


def _by_culprit(prefills: _Events) -> Floats:
    """Or else by time."""
    return np.where(prefills["culprit"] < 0, prefills["start"], prefills["culprit"])


def _follows_a_lull(starts: Floats, ends: Floats) -> Bools:
    """`starts` are in order."""
    return starts > np.append(-np.inf, np.maximum.accumulate(ends)[:-1])


def _overlapping(waits: Waits) -> _Events:
    """Waits that overlap are one event."""
    order = np.argsort(waits.start)
    firsts = np.flatnonzero(_follows_a_lull(waits.start[order], waits.end[order]))
    events = np.split(order, firsts[1:])
    return _events(
        start=waits.start[order[firsts]],
        end=np.maximum.reduceat(waits.end[order], firsts),
        victims=[len(set(waits.victim[some].tolist())) for some in events],
        delay_s=[waits.delay_s[some].sum() for some in events],
    )


def _across_accounts(kind: Kind, events: _Events) -> _Events:
    """One event may have victims in several."""
    if kind == "prefill":
        return _joined(events, _by_culprit(events))
    events = events[np.argsort(events["start"], kind="stable")]
    return _joined(events, np.cumsum(_follows_a_lull(events["start"], events["end"])))


class Incidents:
    def __init__(self, tenants: list[str | None], tenant_of_row: Ints) -> None:
        self._tenants, self._tenant_of_row = tenants, tenant_of_row
        self._groups: dict[tuple[Kind, int | None, str | None], list[_Events]] = defaultdict(list)

    def add(self, account: Account, blame: dict[Blamed, Blame], *, replica: str | None) -> None:
        prefills = _events(**account.prefills()._asdict())
        culprits = prefills["culprit"]
        tenants = np.where(culprits < 0, culprits, self._tenant_of_row[culprits.clip(0)])
        order = np.argsort(tenants, kind="stable")
        groups = np.split(order, np.unique(tenants[order], return_index=True)[1])[1:]
        for some in sorted(groups, key=lambda some: some[0]):
            theirs = prefills.take(some)
            # A request's prompts mostly have the same victims, as have those that begin together.
            events = _joined(theirs, _by_culprit(theirs), victims=np.maximum)
            self._groups["prefill", int(tenants[some[0]]), replica].append(events)
        for kind, waits in account.waits().items():
            if len(waits.start):
                holder = self._mostly(blame[kind]) if kind in blame else None
                self._groups[kind, holder, replica].append(_overlapping(waits))

    def _mostly(self, blame: Blame) -> int | None:
        traced = blame.culprit >= 0
        tenants = self._tenant_of_row[blame.culprit[traced]]
        seconds = sum_by(tenants, blame.seconds[traced], len(self._tenants))
        return int(seconds.argmax()) if seconds.max() > _MOST * blame.seconds.sum() else None

    def grouped(self, name: Callable[[int, float], Named]) -> list[Incident]:
        """Worst first. `name` takes a culprit, and when it struck."""
        incidents = []
        for (kind, whose, replica), group in self._groups.items():
            events = _across_accounts(kind, np.concatenate(group))
            worst = events[np.argsort(-events["delay_s"], kind="stable")[:_SPANS]]
            spans = worst[["start", "end", "delay_s"]].tolist()
            since, until, _ = spans[0]
            incident = Incident(
                kind=kind,
                started_at=since,
                seconds=until - since,
                requests=int(events["victims"].sum()),
                delay_s=sum(events["delay_s"].tolist()),
                later_s=sum(events["later_s"].tolist()),
                culprit=name(int(worst["culprit"][0]), since) if kind == "prefill" else None,
                count=len(events),
                tenant=None if whose is None or whose < 0 else self._tenants[whose],
                replica=replica,
                spans=[(start, end, round(delay_s, 3)) for start, end, delay_s in spans],
            )
            incidents.append(incident)
        return sorted(incidents, key=lambda incident: -incident.delay_s)
