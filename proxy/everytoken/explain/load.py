"""Reads the evidence for a selection of requests."""

from collections.abc import Sequence

from everytoken.errors import UserError
from everytoken.explain.curve import Bools
from everytoken.explain.evidence import KEYS, Collector, Evidence
from everytoken.explain.explanation import selected
from everytoken.selection import Selection, local_time
from everytoken.store.columns import Derive
from everytoken.store.discovery import Found
from everytoken.store.ranks import read_ranks
from everytoken.store.table import read_table

_TENANTS_NAMED = 10


def load(
    found: Found, selection: Selection, *, derive: Sequence[Derive] = (), keys: Sequence[str] = ()
) -> tuple[Evidence, Bools]:
    """All requests around the period, as any may be a culprit, and the selected: at least one."""
    collector = Collector()
    unread = ("token_ids", "chunk_tokens", "chunk_kinds") if not derive else ()
    table = read_table(
        found,
        selection,
        keys=(*KEYS, *keys),
        derive=[*derive, collector.derive],
        unread=unread,
        with_neighbours=True,
    )
    if table.rows.is_empty():
        what = f"{found.runs[0]} holds no {selection.describe() or 'requests'}"
        raise UserError("; ".join([what, *table.warnings[:3]]))
    warnings = [*table.warnings, *table.ledger.warnings("steps")]
    ranks = read_ranks(found.steps, table.rows, warnings=warnings)
    evidence = collector.finish(table.rows, ranks, warnings)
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
    return evidence, chosen
