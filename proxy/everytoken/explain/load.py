"""Reads the evidence for a selection of requests."""

from collections.abc import Callable
from pathlib import Path

from everytoken.errors import UserError
from everytoken.explain.curve import Bools
from everytoken.explain.evidence import Collector, Evidence
from everytoken.explain.explanation import selected
from everytoken.selection import Selection, local_time

_TENANTS_NAMED = 10


def load(
    files: list[Path], selection: Selection, *, keep: Callable[[str], object] | None = None
) -> tuple[Evidence, Bools]:
    """All the requests, since any may be a culprit, and which are selected: at least one.

    `keep` is given the line of each request, in the order of the rows.
    """
    collector = Collector()
    for line in collector.read(files):
        if keep:
            keep(line)
    evidence = collector.finish()
    if not evidence.ids:
        raise UserError("; ".join([f"{files[0]} holds no requests", *evidence.warnings[:1]]))
    chosen = selected(evidence, selection)
    if not chosen.any():
        started_at = evidence.rows["started_at"]
        held = f"they run from {local_time(started_at.min())} to {local_time(started_at.max())}"
        if selection.tenants:
            names = sorted(name for name in evidence.tenants if name is not None)
            listed = ", ".join(map(repr, names[:_TENANTS_NAMED]))
            held += f", with tenants such as {listed}" if names else ", and name no tenant"
        raise UserError(f"the traces hold no {selection.describe()}: {held}")
    return evidence, chosen
