"""What each request is billed for, as columns: of its trace, or of the total that outlived it."""

from collections.abc import Sequence

import msgspec
import polars as pl
from msgspec.structs import astuple, fields

from everytoken.store.columns import Derive
from everytoken.store.usage import Total, Usage, billed_for

_TYPES = {int: pl.Int64(), float: pl.Float64()}
BILLED = Derive({f"billed_{field.name}": _TYPES[field.type] for field in fields(Usage)}, billed_for)


def with_totals(rows: pl.DataFrame, totals: Sequence[Total]) -> pl.DataFrame:
    """Adds a row for each total, where `untraced` counts its requests and `last_at` is set."""
    types = {
        **dict.fromkeys(("tenant", "model", "endpoint", "instance", "labels"), pl.String()),
        **dict.fromkeys(("started_at", "last_at"), pl.Float64()),
        "untraced": pl.Int64(),
        **BILLED.columns,
    }
    values = []
    for total in totals:
        labels = msgspec.json.encode(total.labels).decode() if total.labels else None
        names = total.tenant, total.model, total.endpoint, total.instance, labels
        values.append((*names, total.first_at, total.last_at, total.traces, *astuple(total.usage)))
    added = pl.DataFrame(values, types, orient="row")
    added = added.select(name for name in types if name in (*rows.columns, "last_at", "untraced"))
    return pl.concat([rows, added], how="diagonal", rechunk=False)
