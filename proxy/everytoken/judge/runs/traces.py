"""Reads trace files in one pass, keeping a row for each request and no chunk."""

import heapq
import struct
from array import array
from collections import Counter, defaultdict
from math import isfinite, isnan, nan
from pathlib import Path

import msgspec
import numpy as np

from everytoken.errors import UserError
from everytoken.judge.runs.gaps import Gaps
from everytoken.judge.runs.run import (
    ACCURACY_ID_PREFIX,
    EXTRA_CHOICE,
    OUTCOMES,
    ROW,
    SLO_CODES,
    TIER_RANGES,
    Output,
    Run,
    Slo,
    Tiers,
    pack_row,
    tier_name,
)
from everytoken.meter import formulas
from everytoken.meter.record import Choice, Record
from everytoken.traces._lines import read_records

_OUTCOME_CODES = {name: code for code, name in enumerate(OUTCOMES)}
_KEPT_OUTPUT_BYTES = 128 << 20
_OUTPUT_OVERHEAD_BYTES = 400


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


class _Collector:
    def __init__(self, slo: Slo, *, outputs: bool) -> None:
        self.rows = bytearray()
        self.gaps: dict[str, Gaps] = defaultdict(Gaps)
        self.outputs: dict[int, Output] = {}
        self.models: set[str] = set()
        self.doubts: Counter[str] = Counter()
        self._slo = slo
        self._keeps_outputs = outputs
        self._output_bytes = 0

    def add(self, record: _Record) -> None:
        if record.outcome is None:
            self.doubts["were still open, and are left out"] += 1
            return
        size = _size(record)
        if min(record.duration_s, record.output_tokens, record.ttft_s or 0, size) < 0:
            raise ValueError("a time or a count is negative")
        if not isfinite(record.started_at + record.duration_s + (record.ttft_s or 0)):
            raise ValueError("a time is not a finite number")
        ok = record.outcome == "ok"
        prompt = hash(record.prompt_hash or "")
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
        self.rows += pack_row(
            size,
            _or_nan(record.prompt_tokens),
            record.started_at,
            record.duration_s,
            _or_nan(record.ttft_s) if ok else nan,
            _or_nan(record.first_answer_s) if ok else nan,
            _or_nan(tpots_s[0]) if tpots_s else nan,
            record.output_tokens,
            prompt,
            _OUTCOME_CODES[record.outcome],
            SLO_CODES[met],
        )
        for tpot_s in tpots_s[1:]:
            self.rows += pack_row(
                *(size, nan, record.started_at, nan, nan, nan, _or_nan(tpot_s)),
                *(0, prompt, EXTRA_CHOICE, SLO_CODES[None]),
            )
        if ok:
            self._add_completed(record, size, prompt)

    def _add_completed(self, record: _Record, size: float, prompt: int) -> None:
        self.models.add(record.model)
        gaps = self.gaps[tier_name(size)]
        for choice in record.choices:
            gaps.add(choice.chunk_at_us, choice.chunk_tokens)
        if record.held_back_s > 0:
            self.doubts["were held back by a slow client, which adds to their times"] += 1
        if record.count_source == "chunks" and record.output_tokens:
            self.doubts["have token counts that are lower bounds: no ids and no usage"] += 1
        if record.misses:
            self.doubts["had events that the proxy could not measure"] += 1
        if self._keeps_outputs and prompt and record.ids_complete:
            self._keep_output(record, size, prompt)

    def _keep_output(self, record: _Record, size: float, prompt: int) -> None:
        known = self.outputs.get(prompt)
        if known is None and self._output_bytes > _KEPT_OUTPUT_BYTES:
            self.doubts["are not compared token by token, to bound memory"] += 1
            return
        ordered = sorted(record.choices, key=lambda choice: choice.index)
        listed = [_decode_ids(choice.token_ids) for choice in ordered]
        choices = tuple(array("i", ids) for ids in listed if ids is not None)
        if not choices or len(choices) < len(listed):
            return
        output = Output(record.started_at, size, record.id, choices)
        if known is None:
            self._output_bytes += _OUTPUT_OVERHEAD_BYTES + 4 * sum(map(len, choices))
        else:
            steady = known.steady and known.choices == choices
            output = min(known, output, key=lambda o: o.started_s)._replace(steady=steady)
        self.outputs[prompt] = output


def read_traces(
    path: Path,
    files: list[Path],
    *,
    skip: int,
    tiers: Tiers,
    slo: Slo,
    outputs: bool,
) -> Run:
    collector = _Collector(slo, outputs=outputs)
    warnings: list[str] = []
    seen: set[int] = set()
    # Lines are in order of ending, so each tier's earliest arrivals are known only at the end.
    earliest: dict[str, list[tuple[float, int, Path, int, _Record]]] = defaultdict(list)
    for file in files:
        for number, record in read_records(file, decode=_decode_record, warnings=warnings):
            if record.id.startswith(ACCURACY_ID_PREFIX):
                continue
            identity = hash((record.id, record.started_at))
            if identity in seen:
                collector.doubts["appear twice, and are counted once"] += 1
                continue
            seen.add(identity)
            source = file
            size = _size(record)
            # A failure without a tier may be any request, so it is never taken for a warm-up.
            if skip and (record.outcome == "ok" or not isnan(size)):
                held = earliest[tier_name(size, tiers)]
                heapq.heappush(held, (-record.started_at, -len(seen), file, number, record))
                if len(held) <= skip:
                    continue
                _, _, source, number, record = heapq.heappop(held)
            try:
                collector.add(record)
            except (ValueError, OverflowError, struct.error, msgspec.DecodeError) as error:
                raise UserError(f"{source}, line {number}: not a trace record: {error}") from None
    warnings += [f"{path}: {count:,} request(s) {what}" for what, count in collector.doubts.items()]
    return Run(
        path,
        "traces",
        np.frombuffer(collector.rows, ROW),
        gaps={tier: gaps.tally() for tier, gaps in collector.gaps.items()},
        outputs=collector.outputs,
        models=sorted(collector.models),
        slo=slo,
        skipped=sum(map(len, earliest.values())),
        warnings=warnings,
    )
