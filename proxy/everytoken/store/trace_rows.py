"""Makes a run of the table of traces: which requests are its load, and what each is billed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.errors import UserError
from everytoken.meter.formulas import record_meets_slo, tier_of
from everytoken.meter.record import Record
from everytoken.selection import Selection, local_time
from everytoken.store.answers import Answers
from everytoken.store.billing import BILLED, with_totals
from everytoken.store.columns import CHOICES, Derive
from everytoken.store.discovery import Found, find
from everytoken.store.gaps import Gaps
from everytoken.store.ranks import stepless
from everytoken.store.run import (
    ACCURACY_ID_PREFIX,
    BENCH_COLUMNS,
    IS_OK,
    RUN_COLUMNS,
    TIER_RANGES,
    Replay,
    Run,
    Slo,
    Tiers,
    tier_column,
)
from everytoken.store.table import CHUNKS, bundles_of, read_table
from everytoken.store.unproven import unproven_in
from everytoken.store.vouched import lacking, settled_at
from everytoken.wire.request import ENDPOINTS

# What a run's figures are made from.
_KEYS = (
    *("endpoint", "model", "stream", "outcome", "error", "status", "duration_s", "ttft_s"),
    *("first_answer_s", "prompt_tokens", "output_tokens", "held_back_s", "count_source", "misses"),
    *("upload_s", "leg", "steps_tag"),
)
# A report needs these only for its doubts.
_DOUBTED = {"id", "endpoint", "upload_s", "held_back_s", "count_source", "misses", "leg"}
_READINGS = 3
_SLOW_UPLOAD_S = 0.25
_DOUBTS = {
    "were held back by a slow client, which adds to their times": (
        (pl.col("held_back_s") > 0) | (pl.col("upload_s") > _SLOW_UPLOAD_S)
    ),
    "have token counts that are lower bounds: no ids and no usage": (
        (pl.col("count_source") == "chunks") & (pl.col("output_tokens") > 0)
    ),
    "had events that the proxy could not measure": pl.col("misses") > 0,
}


class _Load:
    """Tells which requests are the load, and tallies the gaps of those that completed."""

    def __init__(self, slo: Slo, warm_ups: set[tuple[str, float]]) -> None:
        self.gaps: dict[str, Gaps] = defaultdict(Gaps)
        self.replay: Replay | None = None
        self.derive = Derive({**RUN_COLUMNS, "is_load": pl.Boolean()}, self._of)
        self._slo, self._warm_ups = slo, warm_ups

    def _of(self, record: Record) -> tuple[Any, ...]:
        if (
            record.outcome is None
            or record.endpoint not in ENDPOINTS
            or record.id.startswith(ACCURACY_ID_PREFIX)
            or (self._warm_ups and (record.id, record.started_at) in self._warm_ups)
        ):
            return None, None, False
        size: float | None = record.prompt_tokens
        if size is None and record.tier in TIER_RANGES:
            size = TIER_RANGES[record.tier][0]
        if record.outcome == "ok":
            for choice in record.choices:
                if choice.gaps_observed:
                    self.gaps[tier_of(size)].add(choice.chunk_at_us, bundles_of(choice))
        if record.replay_of is not None and self.replay is None:
            labels = record.labels or {}
            self.replay = Replay(
                load=labels.get("replay_load", "recorded"),
                is_greedy=labels.get("replay_greedy") == "true",
                is_of_shapes=record.capture == "shape",
                scale=labels.get("replay_scale", "1"),
            )
        met = record_meets_slo(record, ttft_limit_s=self._slo.ttft_s, tpot_limit_s=self._slo.tpot_s)
        return size, met, True


def _warm_ups(
    found: Found, chosen: Selection, *, skip: int, tiers: Tiers
) -> set[tuple[str, float]]:
    """Lines are in order of ending, so it takes a reading to know each tier's first arrivals."""
    load = _Load(Slo(), set())
    rows = read_table(found, chosen, keys=["outcome"], derive=[load.derive], unread=CHUNKS).rows
    # A failure without a tier may be any request, so it is never taken for a warm-up.
    rows = rows.filter("is_load", IS_OK | pl.col("size").is_not_null())
    rows = rows.sort("started_at", maintain_order=True).with_columns(tier=tier_column(tiers))
    return set(rows.group_by("tier").head(skip).select("id", "started_at").iter_rows())


def _doubts(rows: pl.DataFrame) -> dict[str, int]:
    is_open, generates = pl.col("outcome").is_null(), pl.col("endpoint").is_in(list(ENDPOINTS))
    kinds = {
        "were still open, and are left out": is_open,
        "generate nothing, as embeddings do, and count only as usage": ~is_open & ~generates,
        "are `everytoken accuracy`'s, and count only as usage": pl.col("id").str.starts_with(
            ACCURACY_ID_PREFIX
        ),
        "only read a prompt for another engine: usage counts such a request once, and the other "
        "figures at each engine": pl.col("leg") == "prefill",
        **{what: pl.col("is_load") & IS_OK & holds for what, holds in _DOUBTS.items()},
    }
    return rows.select(**{what: holds.sum() for what, holds in kinds.items()}).row(0, named=True)


class _Parts:
    """Divides the rows as they come, so that the whole table is never copied."""

    def __init__(self, keys: Sequence[str], *, is_compared: bool) -> None:
        self.rows: list[pl.DataFrame] = []
        self.billed: list[pl.DataFrame] = []
        self.timed: list[pl.DataFrame] = []  # by the engine's steps
        self.doubts: Counter[str] = Counter()
        self._billed = {"started_at", *keys, *BILLED.columns}
        spare = () if is_compared else _DOUBTED - {*keys}
        self._unused = {"is_load", *BILLED.columns, *spare, *{"steps_tag"} - {*keys}}

    def add(self, part: pl.DataFrame) -> None:
        self.doubts.update(_doubts(part))
        self.billed.append(part.select(sorted(self._billed)))
        timed = part.select("started_at", "duration_s", "steps_tag", engine_s="billed_engine_s")
        self.timed.append(timed.filter(pl.col("engine_s") > 0))
        absent = (pl.lit(None, kind).alias(name) for name, kind in BENCH_COLUMNS.items())
        self.rows.append(part.filter("is_load").drop(self._unused).with_columns(absent))


def read_traces(
    name: str,
    found: Found,
    *,
    skip: int,
    tiers: Tiers,
    slo: Slo,
    selection: Selection,
    keys: Iterable[str],
    outputs: bool,
) -> Run:
    keys = list(keys)
    until_s = min(settled_at(found), selection.until_s)  # later steps are not read
    for _ in range(_READINGS):
        warm_ups = _warm_ups(found, selection, skip=skip, tiers=tiers) if skip else set()
        load, answers = _Load(slo, warm_ups), Answers()
        parts = _Parts(keys, is_compared=outputs)
        table = read_table(
            found,
            selection,
            keys=(*_KEYS, *keys),
            derive=[CHOICES, BILLED, *[answers.derive] * outputs, load.derive],
            unread=() if outputs else ("token_ids", "chunk_tokens"),
            spill=parts.add,
        )
        if not table.vanished:
            break
        # The ledger now has what the cap took.
        found = replace(find(found.runs, selection), without_traces=[])
    if not parts.rows and not table.ledger.totals and selection:
        first, last = map(local_time, table.passed_over or (0, 0))
        is_known = table.passed_over and not (found.pruned or found.from_s)
        span = f": its requests arrived from {first} to {last}" if is_known else ""
        raise UserError(
            "; ".join([f"{name} holds no {selection.describe()}{span}", *table.warnings])
        )
    if not parts.rows:
        parts.add(table.rows)  # which is empty, and has the columns
    doubts = parts.doubts
    doubts["are not compared token by token, to bound memory"] = answers.dropped
    rows, billed = (pl.concat(each, rechunk=False) for each in (parts.rows, parts.billed))
    first_at, last_at = rows.select(a=pl.min("started_at"), b=pl.max("started_at")).row(0)
    timed, losses = pl.concat(parts.timed, rechunk=False), table.ledger.untotalled

    def missing_steps(tags: NDArray[np.int64]) -> list[str]:
        return lacking("steps", stepless(timed, tags), losses=losses, until_s=until_s)

    return Run(
        name=name,
        source="traces",
        rows=rows,
        gaps={tier: gaps.tally() for tier, gaps in load.gaps.items()},
        files=table.files,
        answers=answers.kept,
        billed=with_totals(billed, table.ledger.totals),
        step_files=found.steps,
        missing_steps=missing_steps,
        is_whole=table.is_whole,
        unproven=unproven_in(found, selection, table.ledger, unreceipted=table.unreceipted),
        ledger=table.ledger,
        dates=(local_time(first_at), local_time(last_at)) if len(rows) else None,
        selection=selection.describe(),
        replay=load.replay,
        models=sorted(rows.select(pl.col("model").filter(IS_OK).unique()).to_series()),
        slo=slo,
        skipped=len(warm_ups),
        warnings=table.warnings
        + [f"{name}: {count:,} request(s) {what}" for what, count in doubts.items() if count],
    )
