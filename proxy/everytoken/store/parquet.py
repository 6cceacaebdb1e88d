"""The table of requests as a Parquet file, written in parts."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import polars as pl

from everytoken.errors import UserError
from everytoken.files import writing
from everytoken.selection import Selection
from everytoken.store.billing import BILLED
from everytoken.store.columns import CHOICES
from everytoken.store.table import CHUNKS, read_table

_ARRIVED_US = (pl.col("started_at") * 1e6).round().cast(pl.Int64, strict=False)
_TIME = _ARRIVED_US.cast(pl.Datetime("us", "UTC"))  # Spark takes no nanoseconds


class _Outlet(io.RawIOBase):
    """Keeps the cause of a failed write, which Polars would call a fault of the format."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self.failure = error
            raise


def _write(rows: pl.LazyFrame, file: IO[bytes]) -> None:
    outlet: Any = _Outlet(file)
    try:
        rows.sink_parquet(outlet)
    except pl.exceptions.PolarsError as error:
        raise outlet.failure or error from None


def write_parquet(runs: Sequence[Path], chosen: Selection, out: Path) -> list[str]:
    """Returns the warnings. The file appears only once it is whole."""
    parts: list[Path] = []
    beside = None if out.exists() else out.resolve().parent  # there may be no other room
    with writing(out) as file, tempfile.TemporaryDirectory(prefix=".", dir=beside) as scratch:

        def spill(rows: pl.DataFrame) -> None:
            parts.append(Path(scratch, str(len(parts))))
            with parts[-1].open("wb") as part:
                _write(rows.lazy().cast({"folder": pl.String}).with_columns(time=_TIME), part)

        table = read_table(runs, chosen, derive=[CHOICES, BILLED], unread=CHUNKS, spill=spill)
        if not parts:
            nothing = f"the traces hold no {chosen.describe() or 'requests'}"
            raise UserError("; ".join([nothing, *table.warnings[:3]]))
        _write(pl.scan_parquet(parts, glob=False, hive_partitioning=False), file)
    return table.warnings
