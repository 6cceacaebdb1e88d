"""Finds steps and captured requests that are gone, though traces show that they were recorded."""

import contextlib
import time
from collections.abc import Iterable
from math import inf

from everytoken.meter.record import Record
from everytoken.selection import local_time
from everytoken.store.books import REMOVED, Loss
from everytoken.store.discovery import Found
from everytoken.store.folder import is_held
from everytoken.wire.request import ENDPOINTS

_LAG_S = 30.0  # by which a running proxy may write them after the trace
_SLACK_S = 2.0  # a loss's times are those of a file, or of a write
_WHAT = {"steps": "the engine's steps", "captures": "the captures"}


def was_captured(record: Record) -> bool:
    """Certainly: a failure may not have been admitted, and a replay only repeats the mode."""
    is_served = record.status == 200 and record.endpoint in ENDPOINTS
    return is_served and record.capture is not None and record.replay_of is None


def settled_at(found: Found) -> float:
    """All is on the disk of the requests that had ended by then. Ask before reading any file."""
    if not found.folders:  # files were named one by one, so others may be left out on purpose
        return -inf
    for path in found.traces:
        with contextlib.suppress(OSError):
            if is_held(path):
                return time.time() - _LAG_S
    return inf


def lacking(
    kind: str, requests: Iterable[tuple[float, float]], *, losses: Iterable[Loss], until_s: float
) -> list[str]:
    """A warning of those that ended before `until_s`, unless the ledger tells of their loss.

    `requests` are the arrival and the duration of each whose steps or capture was not found.
    """
    told = [
        (-inf if loss.cause in (REMOVED, "cap", "age") else loss.first_at, loss.last_at)
        for loss in losses
        if loss.kind == kind and loss.cause != "purge"  # which takes the traces too
    ]
    count, first, last = 0, inf, -inf
    for at, took_s in requests:
        is_told = any(since - _SLACK_S - took_s <= at <= until + _SLACK_S for since, until in told)
        if at + took_s < until_s and not is_told:
            count, first, last = count + 1, min(first, at), max(last, at)
    if not count:
        return []
    return [
        f"{_WHAT[kind]} of {count:,} traced request(s) from {local_time(first)} to "
        f"{local_time(last)} are missing, and are left out: a file was cut, moved or deleted"
    ]
