"""The events that delayed requests: a long prefill, a full batch, pauses and freezes."""

import numpy as np

from everytoken.explain.curve import Floats, Ints
from everytoken.explain.ledger import LEAST_WAIT_S, Ledger
from everytoken.explain.result import Incident, Kind

_LEAST_GAP_S = 0.5


class Incidents:
    """Counts them all, and keeps the worst."""

    def __init__(self, requests: int, *, keep: int) -> None:
        self.delays_s: dict[Kind, float] = {"prefill": 0, "full": 0, "paused": 0, "freeze": 0}
        self._keep = keep
        self._count = 0
        self._worst: list[Incident] = []
        # By culprit, whose victims may be in several scenes.
        self._read_at = np.zeros(requests)
        self._read_s = np.zeros(requests)
        self._victims = np.zeros(requests, np.int64)
        self._read_delay_s = np.zeros(requests)

    def add(self, ledger: Ledger, by_read_s: Floats) -> None:
        scene, gaps = ledger.scene, ledger.scene.gaps
        self._add_prefills(ledger, by_read_s)
        shut_out = np.flatnonzero((ledger.suffered_s > 0) & (ledger.slot_s >= LEAST_WAIT_S))
        self._add_overlapping(
            "full",
            owner=shut_out,
            start=scene.origin + scene.arrived[shut_out],
            end=scene.origin + scene.arrived[shut_out] + ledger.queue_s[shut_out],
            delay_s=np.minimum(ledger.slot_s, ledger.queue_s)[shut_out],
        )
        is_long = (ledger.gap_unknown_s >= _LEAST_GAP_S) & scene.is_subject[gaps.owner]
        is_long &= (ledger.client_s == 0)[gaps.owner]
        kinds: dict[Kind, Ints] = {
            "paused": np.flatnonzero(is_long & ledger.gap_is_pause & scene.is_witness[gaps.owner]),
            "freeze": np.flatnonzero(is_long & ~ledger.gap_is_pause & scene.is_witness[gaps.owner]),
        }
        for kind, found in kinds.items():
            self._add_overlapping(
                kind,
                owner=gaps.owner[found],
                start=scene.origin + gaps.start[found],
                end=scene.origin + gaps.end[found],
                delay_s=ledger.gap_unknown_s[found],
            )

    def _add_prefills(self, ledger: Ledger, delay_s: Floats) -> None:
        scene, reads, read_s = ledger.scene, ledger.reads, ledger.read_s
        self.delays_s["prefill"] += float(delay_s.sum())
        start, end = np.full(len(scene), np.inf), np.full(len(scene), -np.inf)
        np.minimum.at(start, reads.owner, reads.start)
        np.maximum.at(end, reads.owner, reads.end)
        found = np.flatnonzero((read_s >= LEAST_WAIT_S) & (delay_s >= LEAST_WAIT_S))
        blames = ledger.suffered_s > 0
        victims = np.searchsorted(scene.arrived[blames], end[found]) - blames[found]
        victims -= np.searchsorted(np.sort(scene.ended[blames]), start[found] + scene.pace[found])
        culprits = scene.members[found]
        self._read_at[culprits], self._read_s[culprits] = scene.origin + start[found], read_s[found]
        self._victims[culprits] += victims.clip(1)
        self._read_delay_s[culprits] += delay_s[found]

    def _add_overlapping(
        self, kind: Kind, *, owner: Ints, start: Floats, end: Floats, delay_s: Floats
    ) -> None:
        """Waits that overlap are one incident."""
        if not len(owner):
            return
        order = np.argsort(start)
        reach = np.maximum.accumulate(end[order])
        firsts = np.flatnonzero(start[order] > np.append(-np.inf, reach[:-1]))
        stops = np.append(firsts[1:], len(order))
        delays_s = np.add.reduceat(delay_s[order], firsts)
        self._count += len(firsts)
        self.delays_s[kind] += float(delays_s.sum())
        for each in np.argsort(-delays_s)[: self._keep]:
            began_at = float(start[order[firsts[each]]])
            self._worst.append(
                Incident(
                    kind=kind,
                    started_at=began_at,
                    seconds=float(reach[stops[each] - 1]) - began_at,
                    requests=len(np.unique(owner[order[firsts[each] : stops[each]]])),
                    delay_s=float(delays_s[each]),
                )
            )

    @property
    def count(self) -> int:
        return self._count + int(np.count_nonzero(self._victims))

    def worst(self) -> list[tuple[Incident, int | None]]:
        """Each with the row of its culprit, if it has one."""
        found: list[tuple[Incident, int | None]] = [(each, None) for each in self._worst]
        for row in np.argsort(-self._read_delay_s)[: self._keep].tolist():
            if self._victims[row]:
                incident = Incident(
                    kind="prefill",
                    started_at=float(self._read_at[row]),
                    seconds=float(self._read_s[row]),
                    requests=int(self._victims[row]),
                    delay_s=float(self._read_delay_s[row]),
                )
                found.append((incident, row))
        return sorted(found, key=lambda pair: -pair[0].delay_s)[: self._keep]
