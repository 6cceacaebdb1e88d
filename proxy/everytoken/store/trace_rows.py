"""Reads trace files in one pass, keeping a row for each request and no chunk."""

import heapq
import re
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from math import inf, isfinite, isnan, nan
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from everytoken.errors import UserError
from everytoken.meter import formulas
from everytoken.meter.record import CONTENT, REASONING, TOOL_CALL, Choice, Record
from everytoken.selection import Selection, local_time
from everytoken.store.answers import Answer, Answers, is_degenerate
from everytoken.store.gaps import Gaps
from everytoken.store.run import (
    ACCURACY_ID_PREFIX,
    COMPARED_ROW,
    EXTRA_CHOICE,
    OUTCOMES,
    ROW,
    SLO_CODES,
    TIER_RANGES,
    Compared,
    Replay,
    Run,
    Slo,
    Tiers,
    Usage,
    pack_row,
    tier_name,
)
from everytoken.store.schema import read_records
from everytoken.wire.request import ENDPOINTS

_OUTCOME_CODES = {name: code for code, name in enumerate(OUTCOMES)}
_PROXYS_FILE = re.compile(r"everytoken-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.jsonl(\.gz)?")
_CLOCK_STEP_S = 1.0


class _Choice(Choice, kw_only=True, gc=False):
    # Parsed only if outputs are compared: they are half of a line's numbers.
    token_ids: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]


class _Record(Record, kw_only=True, gc=False):
    choices: list[_Choice] = []  # type: ignore[assignment]  # noqa: RUF012


# Not strict: a trace that went through a data frame has counts such as 6000.0.
_decode_record = msgspec.json.Decoder(_Record, strict=False).decode
_decode_ids = msgspec.json.Decoder(list[int] | None).decode


def _size(record: Record) -> float:
    if record.prompt_tokens is not None:
        return record.prompt_tokens
    return TIER_RANGES.get(record.tier, (nan, nan))[0]


def _or_nan(value: float | None) -> float:
    return nan if value is None else value


def _grouping(by: str) -> Callable[[Record], str | None]:
    kind, _, label = by.partition(":")
    if kind == "label" and label:
        return lambda record: record.labels.get(label) if record.labels else None
    if by not in ("tenant", "model", "session"):
        raise UserError(f"--by takes tenant, model, session or label:NAME, not {by!r}")
    return attrgetter(by)


def _cause(record: Record) -> str:
    status = f"HTTP {record.status}" if record.status and record.status >= 400 else None
    details = ", ".join(filter(None, (record.error, status)))
    return f"{record.outcome} ({details})" if details else str(record.outcome)


def _answer_of(record: _Record) -> Answer | None:
    if not record.ids_complete:
        return None
    ordered = sorted(record.choices, key=lambda choice: choice.index)
    listed = [_decode_ids(choice.token_ids) for choice in ordered]
    answer = tuple(array("i", ids) for ids in listed if ids is not None)
    return answer if answer and len(answer) == len(listed) else None


def _add_usage(usage: Usage, record: Record) -> None:
    usage.requests += 1
    usage.prompt_tokens += record.prompt_tokens or 0
    usage.cached_tokens += record.cached_tokens or 0
    usage.output_tokens += record.output_tokens
    was_served = record.outcome in ("ok", "cancelled") or record.output_tokens > 0
    is_lower_bound = record.count_source == "chunks" and record.output_tokens > 0
    if was_served and (record.prompt_tokens is None or record.output_unknown or is_lower_bound):
        usage.uncounted += 1


class _Collector:
    def __init__(self, *, slo: Slo, by: str | None, is_compared: bool) -> None:
        self.rows = bytearray()
        self.gaps: dict[str, Gaps] = defaultdict(Gaps)
        self.names: dict[int, str] = {}
        self.ids: list[str] = []
        self.answers = Answers()
        self.models: set[str] = set()
        self.causes: Counter[str] = Counter()
        self.doubts: Counter[str] = Counter()
        self.usage: dict[int, Usage] = defaultdict(Usage)
        self.is_capture = False
        self.replay: Replay | None = None
        self._slo = slo
        self._counts_usage = by is not None
        self._group_of = _grouping(by or "model")
        self._is_compared = is_compared

    def _key(self, name: str | None) -> int:
        key = hash(name := name or "")
        self.names[key] = name
        return key

    def add(self, record: _Record) -> None:
        if record.outcome is None:
            self.doubts["were still open, and are left out"] += 1
            return
        size = _size(record)
        if min(record.duration_s, record.output_tokens, record.ttft_s or 0, size) < 0:
            raise ValueError("a time or a count is negative")
        if not isfinite(record.started_at + record.duration_s + (record.ttft_s or 0)):
            raise ValueError("a time is not a finite number")
        group = self._key(self._group_of(record))
        if self._counts_usage:
            _add_usage(self.usage[group], record)
        if record.endpoint not in ENDPOINTS:
            self.doubts["generate nothing, as embeddings do, and count only as usage"] += 1
            return
        ok = record.outcome == "ok"
        tpots_s = [choice.tpot_s for choice in record.choices] if ok else []
        met = formulas.meets_slo(
            record.outcome,
            record.duration_s,
            record.ttft_s,
            tpots_s,
            streamed=record.stream,
            ttft_limit_s=self._slo.ttft_s,
            tpot_limit_s=self._slo.tpot_s,
            status=record.status,
            held_back_s=record.held_back_s,
        )
        compared = self._compared(record).pack() if self._is_compared else b""
        self.rows += pack_row(
            size,
            _or_nan(record.prompt_tokens),
            record.started_at,
            record.duration_s,
            _or_nan(record.ttft_s) if ok else nan,
            _or_nan(record.first_answer_s) if ok else nan,
            _or_nan(tpots_s[0]) if tpots_s else nan,
            record.output_tokens,
            group,
            _OUTCOME_CODES[record.outcome],
            SLO_CODES[met],
        )
        self.rows += compared
        for tpot_s in tpots_s[1:]:
            times_s = (record.started_at, nan, nan, nan, _or_nan(tpot_s))
            self.rows += pack_row(size, nan, *times_s, 0, group, EXTRA_CHOICE, SLO_CODES[None])
            self.rows += compared
        if ok:
            self._add_completed(record, size)
        else:
            self.causes[_cause(record)] += 1

    def _add_completed(self, record: _Record, size: float) -> None:
        self.models.add(record.model)
        gaps = self.gaps[tier_name(size)]
        for choice in record.choices:
            if choice.gaps_observed:
                gaps.add(choice.chunk_at_us, choice.chunk_tokens)
        if record.held_back_s > 0:
            self.doubts["were held back by a slow client, which adds to their times"] += 1
        if record.count_source == "chunks" and record.output_tokens:
            self.doubts["have token counts that are lower bounds: no ids and no usage"] += 1
        if record.misses:
            self.doubts["had events that the proxy could not measure"] += 1

    def _compared(self, record: _Record) -> Compared:
        self.is_capture |= record.capture is not None
        if record.replay_of is not None and self.replay is None:
            labels = record.labels or {}
            self.replay = Replay(
                load=labels.get("replay_load", "recorded"),
                is_greedy=labels.get("replay_greedy") == "true",
                is_of_shapes=record.capture == "shape",
                scale=labels.get("replay_scale", "1"),
            )
        self.ids.append(record.id)
        answer = _answer_of(record) if record.outcome == "ok" else None
        kinds = "".join(choice.chunk_kinds for choice in record.choices).encode()
        prompt = hash(record.prompt_hash or "")
        return Compared(
            request=len(self.ids) - 1,
            prompt=prompt,
            pair=prompt,
            fingerprint=hash(record.fingerprint or ""),
            replay_of=hash(record.replay_of or ""),
            answer=self.answers.add(answer) if answer else 0,
            finish=self._key(record.choices[0].finish_reason if record.choices else None),
            streamed=record.stream,
            degenerate=is_degenerate(answer) if answer else -1,
            called_tool=TOOL_CALL in kinds if kinds else -1,
            reasoned=REASONING in kinds if kinds else -1,
            blank=CONTENT not in kinds and TOOL_CALL not in kinds if kinds else -1,
        )


def _records(files: list[Path], warnings: list[str]) -> Iterator[tuple[Path, int, _Record]]:
    for file in files:
        # A proxy writes each line as its request ends, so in its files the ends only go forward.
        is_watched, latest_s = _PROXYS_FILE.fullmatch(file.name) is not None, -inf
        for number, record in read_records(file, decode=_decode_record, warnings=warnings):
            # A proxy that names its instance keeps a clock that cannot step.
            if is_watched and record.instance is None:
                end_s = record.started_at + record.duration_s
                if latest_s - end_s > _CLOCK_STEP_S:
                    is_watched = False
                    warnings.append(
                        f"{file}, line {number}: the clock stepped back by {latest_s - end_s:.1f} "
                        "s, so requests seem to overlap, and throughput reads too high"
                    )
                latest_s = end_s
            yield file, number, record


def read_traces(
    name: str,
    files: list[Path],
    *,
    skip: int,
    tiers: Tiers,
    slo: Slo,
    selection: Selection,
    by: str | None,
    is_compared: bool,
) -> Run:
    collector = _Collector(slo=slo, by=by, is_compared=is_compared)
    warnings: list[str] = []
    seen: set[int] = set()
    selects, first_s, last_s = bool(selection), inf, -inf
    # Lines are in order of ending, so each tier's earliest arrivals are known only at the end.
    earliest: dict[str, list[tuple[float, int, Path, int, _Record]]] = defaultdict(list)
    for file, number, record in _records(files, warnings):
        if record.id.startswith(ACCURACY_ID_PREFIX):
            continue
        if selects and not selection.holds(record.started_at, record.tenant):
            first_s, last_s = min(first_s, record.started_at), max(last_s, record.started_at)
            continue
        identity = hash((record.id, record.started_at))
        if identity in seen:
            collector.doubts["appear twice, and are counted once"] += 1
            continue
        seen.add(identity)
        size = _size(record)
        # A failure without a tier may be any request, so it is never taken for a warm-up.
        if skip and record.endpoint in ENDPOINTS and (record.outcome == "ok" or not isnan(size)):
            held = earliest[tier_name(size, tiers)]
            heapq.heappush(held, (-record.started_at, -len(seen), file, number, record))
            if len(held) <= skip:
                continue
            _, _, file, number, record = heapq.heappop(held)
        try:
            collector.add(record)
        except (ValueError, OverflowError, struct.error, msgspec.DecodeError) as error:
            raise UserError(f"{file}, line {number}: not a trace record: {error}") from None
    if not seen and first_s <= last_s:
        raise UserError(
            f"{name} holds no {selection.describe()}: its requests arrived from "
            f"{local_time(first_s)} to {local_time(last_s)}"
        )
    if dropped := collector.answers.dropped:
        collector.doubts["are not compared token by token, to bound memory"] = dropped
    warnings += [f"{name}: {count:,} request(s) {what}" for what, count in collector.doubts.items()]
    rows = np.frombuffer(collector.rows, COMPARED_ROW if is_compared else ROW)
    starts_s = rows["started_s"]
    return Run(
        name=name,
        source="traces",
        rows=rows,
        gaps={tier: gaps.tally() for tier, gaps in collector.gaps.items()},
        files=files,
        names=collector.names,
        ids=collector.ids,
        answers=collector.answers.kept,
        causes=collector.causes,
        usage=dict(collector.usage),
        dates=(local_time(starts_s.min()), local_time(starts_s.max())) if len(rows) else None,
        selection=selection.describe(),
        is_capture=collector.is_capture,
        replay=collector.replay,
        models=sorted(collector.models),
        slo=slo,
        skipped=sum(map(len, earliest.values())),
        warnings=warnings,
    )
