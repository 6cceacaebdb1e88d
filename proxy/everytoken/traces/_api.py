"""The functions behind the public names."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, datetime, time
from pathlib import Path

from everytoken.errors import UserError
from everytoken.meter.record import Record
from everytoken.selection import Selection, select
from everytoken.store.captures.episodes import Episode, episodes_of
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.ledger import read_ledger
from everytoken.store.schema import Records, decode_trace

_Run = str | os.PathLike[str]
_Time = str | float | date | None


class ReadWarning(UserWarning):
    """Something is left out, because it was deleted, dropped, cut short or damaged."""


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, ReadWarning, stacklevel=3)


def _unix_s(moment: _Time, otherwise: float) -> float:
    if isinstance(moment, date):
        day_or_time = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        return day_or_time.timestamp()
    return otherwise if moment is None or isinstance(moment, str) else float(moment)


def _selection(since: _Time, until: _Time, tenant: str | Iterable[str] | None) -> Selection:
    spelt = select(
        since=since if isinstance(since, str) else None,
        until=until if isinstance(until, str) else None,
        tenants=[tenant] if isinstance(tenant, str) else tenant,
    )
    since_s, until_s = _unix_s(since, spelt.since_s), _unix_s(until, spelt.until_s)
    if not since_s < until_s:
        raise UserError(f"since ({since}) must be earlier than until ({until})")
    if tenant is not None and not spelt.tenants:
        raise UserError("tenant is empty: leave it out to read every tenant")
    return Selection(since_s=since_s, until_s=until_s, tenants=spelt.tenants)


def read(
    run: _Run,
    *more: _Run,
    since: _Time = None,
    until: _Time = None,
    tenant: str | Iterable[str] | None = None,
) -> Iterator[Record]:
    """The traces of files and folders: file by file, and in each in the order that they ended.

    They are those that arrived from `since` and before `until`, each a datetime, a date, Unix
    seconds, or text as `--since` takes it. A path that holds no traces raises `ReadError` at once.
    A key that an earlier release did not write has its default, which is None where unknown.
    """
    chosen = _selection(since, until, tenant)
    found = find(map(Path, (run, *more)), chosen)
    found.require_traces()
    _warn([*found.warnings, *read_ledger(found, chosen).warnings("traces", of_purges=False)])
    return _traces(found.traces, chosen)


def _traces(files: list[Path], chosen: Selection) -> Iterator[Record]:
    for file in files:
        left_out: list[str] = []
        try:
            for _, record in Records(file, decode_trace, warnings=left_out):
                if chosen.holds(record.started_at, record.tenant):
                    yield record
        except FileNotFoundError:
            left_out.append(f"{file} was deleted before it was reached, and is left out")
        _warn(left_out)


def episodes(run: _Run, *more: _Run) -> Iterator[Episode]:
    """Each session of runs recorded with `--capture full`, by its start, one at a time."""
    with closing(index_of(map(Path, (run, *more)), of_purges=False)) as index:
        _warn(index.warnings)
        yield from episodes_of(index)
