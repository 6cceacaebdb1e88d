"""Reduces traces to a row for each request and its slow gaps, so that a million stay small."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite, nan
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from everytoken.errors import UserError
from everytoken.explain.curve import Floats, Ints, ratio, sum_by
from everytoken.meter.record import SCHEMA, Outcome
from everytoken.store.schema import read_records
from everytoken.wire.request import ENDPOINTS

OUTCOMES: tuple[Outcome | None, ...] = (*get_args(Outcome), None)
# A stream with fewer gaps may have spent them all behind prefills, so it has no pace of its own.
PACE_GAPS = 12
SLOW_PACES, SLOW_EXTRA_S = 2.0, 0.05  # a slow gap is so many paces long, and so much over one
TRAILING_PACES = 1.3  # or so many, right after one: a prefill's last step is often short

_BURST_US = 1000  # chunks that come closer together were sent at once
_SATURATED_PACES = 4.0
_BATCH_BYTES = 4 << 20
_NEIGHBOURS = np.array([-3, -2, -1, 1, 2, 3])
_OUTCOME_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}
_REFUSED = ("client_error", "rejected")
_UNSENT = ("engine_unreachable", "connect_timeout", "upload_timeout")

# Times but the first count from the arrival. NaN is unknown.
_COLUMNS = {
    "started_at": "d",
    "duration_s": "d",
    "first_s": "d",
    "last_s": "d",
    "held_back_s": "d",
    "queue_s": "d",
    "prompt_tokens": "d",
    "cached_tokens": "d",
    "chunks": "i",
    "tenant": "i",
    "engine": "i",
    "outcome": "b",
    "is_served": "?",  # it may have reached the engine's scheduler
    "is_witness": "?",  # its chunks came when the engine made them
}
ROW = np.dtype([(name, f"={code}") for name, code in _COLUMNS.items()])
_pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack
# A steady gap is like those around it: unless a prefill explains it, it is just a slower pace.
GAP = np.dtype([("end_s", "f4"), ("length_s", "f4"), ("is_steady", "?")])


class _Choice(msgspec.Struct, gc=False):
    chunk_at_us: list[int] = []
    gaps_observed: bool = True


class Sighting(msgspec.Struct, kw_only=True, gc=False):
    """The keys of a trace that tell where its time went."""

    schema: int = SCHEMA
    id: str
    started_at: float
    endpoint: str
    outcome: Outcome | None
    duration_s: float
    ttft_s: float | None = None
    held_back_s: float = 0.0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    queue_s: float | None = None
    misses: int = 0
    error: str | None = None
    tenant: str | None = None
    instance: str | None = None
    choices: list[_Choice] = []


decode_sighting = msgspec.json.Decoder(Sighting, strict=False).decode


@dataclass(frozen=True)
class Evidence:
    rows: NDArray[np.void]
    ids: list[str]
    tenants: list[str | None]
    paces_s: Floats  # a request's usual gap, or NaN if it has no gap
    gaps: NDArray[np.void]
    gap_offsets: Ints  # request i has the gaps from gap_offsets[i] to gap_offsets[i + 1]
    warnings: list[str]


def _times_us(trace: Sighting) -> list[int]:
    """Of several choices: the one that ended last, from the latest of their first tokens."""
    if len(trace.choices) == 1 and (times := trace.choices[0].chunk_at_us):
        return times
    if timed := [choice.chunk_at_us for choice in trace.choices if choice.chunk_at_us]:
        first = max(times[0] for times in timed)
        return [first, *(at for at in max(timed, key=lambda times: times[-1]) if at > first)]
    if trace.ttft_s is not None:
        return [round(trace.ttft_s * 1e6)]
    is_pooling = trace.endpoint not in ENDPOINTS and trace.outcome == "ok"
    return [round(trace.duration_s * 1e6)] if is_pooling else []  # an embedding is all prefill


def _or_nan(value: float | None) -> float:
    return nan if value is None else value


class Collector:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._rows = bytearray()
        self._ids: list[str] = []
        self._seen: set[int] = set()
        self._doubts: Counter[str] = Counter()
        self._tenants: dict[str | None, int] = {}
        self._engines: dict[object, int] = {}
        self._best_paces_us: dict[int, float] = {}
        self._times = bytearray()  # of the requests from `_reduced` on
        self._reduced = 0
        self._paces: list[Floats] = []
        self._gaps = bytearray()
        self._gap_counts: list[Ints] = []

    def read(self, files: list[Path]) -> Iterator[str]:
        """Add the files' requests, and yield the line of each."""
        for file in files:
            line = ""

            def decode(text: str) -> Sighting:
                nonlocal line
                line = text
                return decode_sighting(text)

            folder = str(file.resolve().parent)
            for number, trace in read_records(file, decode=decode, warnings=self.warnings):
                try:
                    if self.add(trace, place=folder):
                        yield line
                except (ValueError, OverflowError, struct.error) as error:
                    raise UserError(f"{file}, line {number}: not a trace record: {error}") from None

    def add(self, trace: Sighting, *, place: str = "") -> bool:
        """False for a repeat. Traces that name no instance are one engine's if in one `place`."""
        identity = hash((trace.id, trace.started_at))
        if identity in self._seen:
            self._doubts["appear twice, and are counted once"] += 1
            return False
        self._seen.add(identity)
        duration_s, queue_s = trace.duration_s, trace.queue_s or 0
        if not isfinite(trace.started_at + duration_s + trace.held_back_s + queue_s):
            raise ValueError("a time is not a finite number")
        times = _times_us(trace)
        counts = (trace.prompt_tokens or 0, trace.cached_tokens or 0, times[0] if times else 0)
        if min(duration_s, trace.held_back_s, queue_s, *counts) < 0:
            raise ValueError("a time or a count is negative")
        is_seen = not trace.misses and all(choice.gaps_observed for choice in trace.choices)
        self._rows += _pack_row(
            trace.started_at,
            duration_s,
            min(duration_s, times[0] / 1e6) if times else nan,
            min(duration_s, max(times[0], times[-1]) / 1e6) if times else nan,
            trace.held_back_s,
            _or_nan(trace.queue_s),
            _or_nan(trace.prompt_tokens),
            _or_nan(trace.cached_tokens),
            len(times),
            self._tenants.setdefault(trace.tenant, len(self._tenants)),
            self._engines.setdefault(trace.instance or (place,), len(self._engines)),
            _OUTCOME_CODES[trace.outcome],
            trace.outcome not in _REFUSED and trace.error not in _UNSENT,
            len(times) > 1 and is_seen and not trace.held_back_s,
        )
        self._ids.append(trace.id)
        self._times += struct.pack(f"{len(times)}q", *times)
        if len(self._times) > _BATCH_BYTES:
            self._reduce()
        return True

    def _reduce(self) -> None:
        """Keep the pace and the slow gaps of the waiting requests, and drop their chunks."""
        rows = np.frombuffer(self._rows[self._reduced * ROW.itemsize :], ROW)
        # The last entry belongs to no request, and spares every look-up a test for emptiness.
        times_us = np.append(np.frombuffer(self._times, np.int64), 0)
        self._times, self._reduced = bytearray(), len(self._ids)
        chunks = rows["chunks"].astype(np.int64)
        firsts = np.cumsum(chunks) - chunks
        owners = np.repeat(np.arange(len(rows)), chunks)
        gaps_us = np.diff(times_us, prepend=0).clip(0, (1 << 36) - 1)
        gaps_us[firsts] = 0
        own_us = gaps_us[:-1]

        is_apart = own_us >= _BURST_US
        apart = np.bincount(owners[is_apart], minlength=len(rows))
        ranked_us = np.append(np.sort(owners << 36 | own_us) & ((1 << 36) - 1), 0)
        quartiles_us = ranked_us[np.maximum(0, firsts + chunks - apart + (apart - 1) // 4)]
        paces_us = self._unsaturated(quartiles_us.astype(np.float64), rows, apart >= PACE_GAPS)

        limits_us = np.maximum(SLOW_PACES * paces_us, paces_us + SLOW_EXTRA_S * 1e6)
        limits_us[chunks <= PACE_GAPS] = SLOW_EXTRA_S * 1e6
        is_slow = own_us >= limits_us[owners]
        after = np.flatnonzero(is_slow[:-1]) + 1
        is_slow[after] |= own_us[after] >= paces_us[owners[after]] + SLOW_EXTRA_S * 1e6
        slow = np.flatnonzero(is_slow)
        counts = np.bincount(owners[slow], minlength=len(rows))
        usual = apart - counts
        usual_us = ratio(sum_by(owners, np.where(is_slow, 0.0, own_us), len(rows)), usual * 1.0)
        paces_us = np.where((usual >= PACE_GAPS // 2) & (chunks > PACE_GAPS), usual_us, paces_us)
        self._paces.append(np.where(chunks > 1, np.maximum(paces_us, _BURST_US) / 1e6, nan))
        self._gap_counts.append(counts)

        around = (slow[:, None] + _NEIGHBOURS).clip(0, len(owners) - 1)
        alike = (owners[around] == owners[slow, None]) & (2 * own_us[around] >= own_us[slow, None])
        gaps = np.empty(len(slow), GAP)
        gaps["end_s"], gaps["length_s"] = times_us[slow] / 1e6, own_us[slow] / 1e6
        gaps["is_steady"] = (alike & (around != slow[:, None])).sum(axis=1) >= 3
        self._gaps += gaps.tobytes()

    def _unsaturated(
        self, paces_us: Floats, rows: NDArray[np.void], has_pace: NDArray[np.bool_]
    ) -> Floats:
        """A stream far slower than its engine can go may have had a prefill in every step."""
        for engine in np.unique(rows["engine"][has_pace]).tolist():
            ours = has_pace & (rows["engine"] == engine)
            best_us = float(np.percentile(paces_us[ours], 10, method="lower"))
            best_us = min(best_us, self._best_paces_us.get(engine, best_us))
            self._best_paces_us[engine] = best_us
            is_saturated = paces_us > max(_SATURATED_PACES * best_us, best_us + 2e6 * SLOW_EXTRA_S)
            paces_us[ours & is_saturated] = best_us
        return paces_us

    def finish(self) -> Evidence:
        self._reduce()
        self._seen.clear()
        doubts = [f"{count:,} request(s) {what}" for what, count in self._doubts.items()]
        return Evidence(
            rows=np.frombuffer(self._rows, ROW),
            ids=self._ids,
            tenants=list(self._tenants),
            paces_s=np.concatenate(self._paces),
            gaps=np.frombuffer(self._gaps, GAP),
            gap_offsets=np.append(0, np.cumsum(np.concatenate(self._gap_counts))),
            warnings=self.warnings + doubts,
        )
