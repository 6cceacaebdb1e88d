"""The times for which a bill lacks the evidence to be called whole, though nothing shows a loss.

They weaken only a bill. What judges or explains the requests that are there has no use for them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from everytoken.selection import Selection, local_time
from everytoken.store.books import (
    ENDS,
    HISTORY,
    STOPPED,
    has_lost_stops,
    mark_of,
    traceless_captures,
)
from everytoken.store.discovery import Found
from everytoken.store.history import unrecorded_in
from everytoken.store.ledger import Ledger
from everytoken.store.receipts import file_of, receipts_in
from everytoken.store.stops import vanished_from, written_by_stops
from everytoken.store.usage import HOUR_S


class Unproven(NamedTuple):
    since_s: float
    until_s: float
    why: str

    def touches(self, since_s: float, until_s: float) -> bool:
        return max(self.since_s, since_s) < min(self.until_s, until_s)


def _until(known_s: float, ledger: Ledger, why: str) -> Unproven:
    """It advises a period that cuts no total."""
    since_s = known_s = math.ceil(known_s)
    if any(total.first_at < known_s <= total.last_at for total in ledger.totals):
        since_s = math.ceil(known_s / HOUR_S) * HOUR_S
    since = datetime.fromtimestamp(since_s, timezone.utc)
    return Unproven(-math.inf, known_s, f"{why}: give --since {since:%Y-%m-%dT%H:%M:%SZ}")


def _early(found: Found, ledger: Ledger, *, from_s: float) -> Iterator[Unproven]:
    files = defaultdict(list)
    for file in (*found.traces, *found.pruned):
        files[file.parent].append(file)
    losses = [loss for loss in ledger.incidents if loss.kind == HISTORY]
    for folder, own in files.items():
        losses += unrecorded_in(folder, own, since_s=from_s)
    if losses:
        why = (
            "release 0.2.0 or earlier kept no record of what its cap deleted, so usage before its "
            "oldest trace is not known to be whole"
        )
        yield _until(max(loss.last_at for loss in losses), ledger, why)


def _without_ends(found: Found, ledger: Ledger) -> list[Path]:
    """The folders whose newest files could have gone unseen, unless another tells of them."""
    sound = {folder.resolve() for folder in found.folders if not has_lost_stops(folder)}
    homes = {path: path.parent.resolve().parent for path in (*found.books, *found.captures)}
    told = {mark_of(path.name) for path, home in homes.items() if home in sound} | ledger.deleted
    newest = {homes[book]: book for book in found.books if homes[book] not in sound}
    bare = [folder for folder in found.folders if folder.resolve() not in sound]
    lasts = [*newest.items()]
    lasts += [(folder, file_of(path)) for folder in bare for path in receipts_in(folder)[-1:]]
    lasts += [(folder, path) for folder in bare for path in traceless_captures(folder)[-1:]]
    for folder in sound if lasts else ():
        told.update(file.mark for file in written_by_stops(folder))
        for path in receipts_in(folder):
            told.add(mark_of(file_of(path).name))
            told.update(each.previous for each in ledger.receipts.get(path.name, ()))
    return [folder for folder, last in lasts if mark_of(last.name) not in told]


def _unended(found: Found, ledger: Ledger) -> Iterator[Unproven]:
    doubt = "so the newest traces may have gone unseen"
    for folder in _without_ends(found, ledger)[:1]:
        why = f"{folder / STOPPED} was not read, {doubt}: give the whole folder, with hidden files"
        yield Unproven(-math.inf, math.inf, why)
    for file in [folder / name for folder in found.folders for name in vanished_from(folder)][:1]:
        why = f"{file} is gone, and its proxy has not stopped cleanly, so requests may be missing"
        yield Unproven(-math.inf, math.inf, f"{why}: a start there sets an end to this doubt")
    if times := [loss.last_at for loss in ledger.incidents if loss.kind == ENDS]:
        yield _until(
            max(times), ledger, f"a proxy missed {STOPPED} or another hidden file, {doubt}"
        )


def still_open(ledger: Ledger) -> Unproven:
    return Unproven(
        ledger.open_since,
        math.inf,
        f"a running proxy may have requests from {local_time(ledger.open_since)} on that are still "
        "open or unwritten, so usage may be too low: report again once they have ended",
    )


def unproven_in(
    found: Found, chosen: Selection, ledger: Ledger, *, unreceipted: Sequence[Path]
) -> list[Unproven]:
    """Those that touch the period. One without an end is of the requests that have ended."""
    times = [*_early(found, ledger, from_s=chosen.since_s), *_unended(found, ledger)]
    if chosen.until_s < math.inf:
        times.append(still_open(ledger))
    if unreceipted:
        more = f" and {len(unreceipted) - 1:,} more" * (len(unreceipted) > 1)
        why = (
            f"no receipt vouches for {unreceipted[0]}{more}, so usage is not known to be whole: "
            "read the proxy's own folder, or a copy with its ledger and hidden files"
        )
        times.append(Unproven(-math.inf, math.inf, why))
    return [each for each in times if each.touches(chosen.since_s, chosen.until_s)]
