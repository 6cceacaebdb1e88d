"""Reads the evidence for a selection of requests."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import polars as pl

from everytoken.errors import UserError
from everytoken.explain.cache_misses import sharing_a_cache
from everytoken.explain.curve import Bools
from everytoken.explain.evidence import KEYS, Collector, Evidence
from everytoken.explain.explanation import selected
from everytoken.selection import Selection, local_time
from everytoken.store.captures.index import Index
from everytoken.store.columns import Derive
from everytoken.store.discovery import Found
from everytoken.store.ranks import read_ranks, stepless
from everytoken.store.table import read_table
from everytoken.store.vouched import lacking, settled_at, was_captured

_TENANTS_NAMED = 10
_VOUCHING = ("started_at", "duration_s", "engine_s", "steps_tag", "was_captured")
_CAPTURED = Derive({"was_captured": pl.Boolean()}, lambda trace: (was_captured(trace),))


def load(
    found: Found,
    selection: Selection,
    *,
    captures: Index | None = None,
    derive: Sequence[Derive] = (),
    keys: Sequence[str] = (),
) -> tuple[Evidence, Bools]:
    """All requests around the period, as any may be a culprit, and the selected: at least one.

    It fills `captures`, if given, with those that could have shared a cache with the selected.
    Without `keys`, its table keeps only the columns that `explain` reads.
    """
    collector, until_s = Collector(), settled_at(found)
    unread = ("token_ids", "chunk_tokens", "chunk_kinds") if not derive else ()
    table = read_table(
        found,
        selection,
        keys=(*KEYS, *keys),
        derive=[*derive, _CAPTURED, collector.derive],
        unread=unread,
        with_neighbours=True,
    )
    if table.rows.is_empty():
        what = f"{found.runs[0]} holds no {selection.describe() or 'requests'}"
        raise UserError("; ".join([what, *table.warnings[:3]]))
    lost = (*table.ledger.warnings("steps"), *table.ledger.warnings("captures", of_purges=False))
    warnings = list(dict.fromkeys([*table.warnings, *lost]))
    evidence, losses = collector.finish(table.rows, warnings), table.ledger.untotalled
    evidence = replace(evidence, untraced_periods=table.ledger.untraced_periods)
    del table, collector
    if not keys:  # the rows have the rest, and the steps need its room
        kept = evidence.table.select("id", pl.col("instance").cast(pl.Categorical), *_VOUCHING)
        evidence = replace(evidence, table=kept)
    ranks = read_ranks(found.steps, evidence.table, warnings=warnings)
    evidence = evidence.with_steps(ranks)
    chosen = selected(evidence, selection)
    if not chosen.any():
        started_at = evidence.rows["started_at"]
        which = "those nearest in time" if found.pruned or found.from_s else "they"
        held = f"{which} run from {local_time(started_at.min())} to {local_time(started_at.max())}"
        if selection.tenants:
            names = sorted(name for name in evidence.tenants if name is not None)
            listed = ", ".join(map(repr, names[:_TENANTS_NAMED]))
            held += f", with tenants such as {listed}" if names else ", and name no tenant"
        what = f"the traces hold no {selection.describe()}: {held}"
        raise UserError("; ".join([what, *evidence.warnings[:3]]))
    rows = evidence.table.select(*_VOUCHING).filter(chosen)
    tags = np.concatenate([np.zeros(0, np.int64), *(rank.stays["tag"] for rank in ranks)])
    due = rows.select("started_at", "duration_s", "was_captured").filter("was_captured")
    with nullcontext(captures) if captures else closing(Index()) as index:
        index.add_captures(found.captures, chosen=sharing_a_cache(selection))
        uncaptured = ((at, took_s) for at, took_s, _ in due.iter_rows() if not index.has(at))
        for kind, requests in (("steps", stepless(rows, tags)), ("captures", uncaptured)):
            evidence.warnings.extend(lacking(kind, requests, losses=losses, until_s=until_s))
    if not keys:
        evidence = replace(evidence, table=evidence.table.select("id", "instance", "engine_s"))
    return evidence, chosen
