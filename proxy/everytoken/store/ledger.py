"""Reads what a run's files no longer hold: usage by the hour, and what was deleted or dropped."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path

from msgspec.structs import replace

from everytoken.meter.record import Record
from everytoken.selection import EVERYTHING, Selection, local_time
from everytoken.store.books import (
    CLOCK,
    KILLED,
    REMOVED,
    UNVOUCHED,
    UNWRITTEN,
    Book,
    Loss,
    mark_of,
    merged,
    reaches,
    read_book,
)
from everytoken.store.copies import (
    Books,
    each_once,
    forks_in,
    overlaps_in,
    totals_in,
    without_needless_purges,
)
from everytoken.store.discovery import Found
from everytoken.store.folder import first_name, suffix_of
from everytoken.store.missing import missing_from, receipts_of
from everytoken.store.orders import ABANDONED, abandoned_in, sound_in
from everytoken.store.receipts import Receipt
from everytoken.store.schema import heads_in
from everytoken.store.stops import written_by_stops
from everytoken.store.usage import HOUR_S, RENAMED, Key, Total, Totals, Usage

# Nobody knows how many traces these took.
_UNCOUNTED = (KILLED, ABANDONED, UNWRITTEN, REMOVED, UNVOUCHED)
_TIMED = (KILLED, UNWRITTEN, "dropped", "purge", "set")  # others may have a file's times
_NOUNS = {"traces": "trace(s)", "captures": "captured request(s)", "steps": "line(s) of steps"}
_CAPS = {"captures": "--capture-max-bytes"}
_FATES = {
    "cap": "were deleted to stay under {cap}",
    "age": "were deleted for their age (--capture-max-age)",
    "dropped": "were dropped, for the cause in the proxy's log",
    "damaged": "were damaged, and then deleted",
    "missing": "had been taken out of their file before the cap deleted it",
    "purge": "were erased by `everytoken purge`",
}


def _sentence(loss: Loss) -> str:
    if loss.cause in (KILLED, ABANDONED):
        doubt = " or ran while their folder was copied" * (loss.cause == ABANDONED)
        return (
            f"{loss.count:,} proxy(s) did not stop cleanly{doubt}, last at "
            f"{local_time(loss.last_at)}: any requests that were open or had just ended have no "
            "trace"
        )
    if loss.cause == UNWRITTEN:
        return (
            f"{loss.count:,} proxy(s) could write neither traces nor their usage, as on a full "
            f"disk: some requests from {local_time(loss.first_at)} to {local_time(loss.last_at)} "
            "have no trace"
        )
    if loss.cause == REMOVED:
        what = "traces" if loss.kind == "traces" else f"{loss.count:,} file(s) of captured requests"
        return (
            f"{what} from before {local_time(loss.last_at)} went missing under a running proxy, "
            "as when a folder is deleted, emptied, moved or replaced"
        )
    if loss.cause == UNVOUCHED:
        return (
            f"the cap or a purge took traces that nothing vouched for from {loss.count:,} file(s), "
            f"such as {min(loss.files, default='one')}: requests from {local_time(loss.first_at)} "
            f"to {local_time(loss.last_at)} may count twice, or be missing"
        )
    fate = _FATES.get(loss.cause, "are gone").format(cap=_CAPS.get(loss.kind, "--trace-max-bytes"))
    period = f"from {local_time(loss.first_at)} to {local_time(loss.last_at)}"
    return f"{loss.count:,} {_NOUNS.get(loss.kind, loss.kind)} {period} {fate}"


def _loss_of(total: Total) -> Loss:
    return Loss("traces", total.cause, total.traces, total.first_at, total.last_at)


def _served_by(total: Total) -> Key:
    """Without its tenant and labels, which a copy that is to be shared may have lost."""
    return total.hour, total.model, total.endpoint, total.instance


@dataclass
class Ledger:
    """Usage is that of the traces that were found, plus `totals`."""

    totals: list[Total] = field(default_factory=list)
    incidents: list[Loss] = field(default_factory=list)  # losses in no total, each with its times
    straddling: int = 0  # requests in totals that a bound of the period cuts through
    unreadable: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # as warnings
    missing_traces: int = 0  # taken out of their files, or damaged in them
    orphans: list[Receipt] = field(default_factory=list)  # of files that may have been renamed
    receipts: dict[str, list[Receipt]] = field(default_factory=dict)  # by name, with their copies
    deleted: set[str] = field(default_factory=set)  # the marks of files that the cap totalled
    open_since: float = inf  # a running proxy has requests of then or later without a trace yet

    @property
    def untotalled(self) -> list[Loss]:
        return merged(self.incidents)

    def lost_between(self, since_s: float, until_s: float) -> list[Loss]:
        """What may have changed the usage of the requests that arrived then."""
        return merged(
            loss
            for loss in self.incidents
            if loss.kind in ("traces", CLOCK)
            # A proxy whose folder was copied may have served on.
            and (loss.cause != ABANDONED or loss.first_at < until_s)
            and (loss.cause not in _TIMED or loss.touches(since_s, until_s))
        )

    @property
    def losses(self) -> list[Loss]:
        return merged([*map(_loss_of, self.totals), *self.untotalled])

    @property
    def untraced_periods(self) -> list[tuple[float, float]]:
        """In which requests arrived, or may have, that have no trace."""
        losses = (*map(_loss_of, self.totals), *self.incidents)
        periods = [(each.first_at, each.last_at) for each in losses if each.kind == "traces"]
        return [*periods, (self.open_since, inf)]

    @property
    def gone(self) -> int:
        """How many traces are known to be."""
        losses = (each for each in self.losses if each.cause not in _UNCOUNTED)
        return self.missing_traces + sum(each.count for each in losses if each.kind == "traces")

    @property
    def mishaps(self) -> float:
        """How many traces went by accident or by hand, and so may be unlike the rest."""
        losses = [loss for loss in self.losses if loss.kind == "traces"]
        if self.unreadable or any(loss.cause in _UNCOUNTED for loss in losses):
            return inf
        counts = (loss.count for loss in losses if loss.cause in ("dropped", "damaged", "missing"))
        return self.missing_traces + sum(counts)

    def may_hold(self, record: Record) -> bool:
        """Whether totals of deleted traces that were served where it was span its arrival."""
        own = Total.of(record)
        spans = filter(None, map(self._spans.get, (own.place, _served_by(own))))
        is_spanned = any(first <= own.first_at <= last for first, last in spans)
        return is_spanned and not any(each.covers(own.first_at) for each in self.orphans)

    @cached_property
    def _spans(self) -> dict[Key, tuple[float, float]]:
        """A purge's go by tenant, since it leaves the others' traces of the same times."""
        spans: dict[Key, tuple[float, float]] = {}
        for total in self.totals:
            if total.cause != "dropped":
                key = total.place if total.cause == "purge" else _served_by(total)
                first, last = spans.get(key, (inf, -inf))
                spans[key] = min(first, total.first_at), max(last, total.last_at)
        return spans

    def warnings(self, kind: str, *, of_purges: bool = True) -> list[str]:
        def told(losses: Iterable[Loss]) -> list[str]:
            chosen = (each for each in losses if of_purges or each.cause != "purge")
            return [_sentence(loss) for loss in merged(chosen) if loss.kind == kind]

        said = told(loss for loss in self.untotalled if loss.cause == UNVOUCHED)
        certain = (loss for loss in self.untotalled if loss.cause != UNVOUCHED)
        said += [f"{sentence}, and are left out" for sentence in told(certain)]
        if kind == "traces":
            said += [
                f"{sentence}: `report` counts their usage, and all else leaves them out"
                for sentence in told(map(_loss_of, self.totals))
            ]
            if self.straddling:
                said.append(
                    f"the period cuts an hour of which {self.straddling:,} request(s) are left "
                    "only as totals, and a total counts where its first request arrived: for "
                    "exact usage, start and end the period on the hour (UTC)"
                )
            said += [
                "the system's clock was set under a running proxy, which keeps to the old time "
                f"until it is restarted: requests from {local_time(loss.first_at)} to "
                f"{local_time(loss.last_at)} may count in the wrong period"
                for loss in self.untotalled
                if loss.kind == CLOCK
            ]
            said += self.missing
        return said + self.unreadable


def _books(found: Found, chosen: Selection, unreadable: list[str]) -> Iterator[tuple[Path, Book]]:
    for path in (path for path in found.books if reaches(path, chosen.since_s)):
        try:
            yield path, read_book(path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else f"it is damaged ({error})"
            unreadable.append(f"cannot read {path}, so usage may be too low: {cause}")


def _take_off(totals: Totals, found: Found, books: Books, *, deleted: set[str]) -> None:
    """Traces that are in the totals, and in a file too, count by that file."""
    purging: dict[tuple[Path | None, str], set[str]] = {}
    for path, book in books:
        for mark, names in book.purging.items():
            for place in (None, path.resolve().parents[1]):
                purging.setdefault((place, mark), set()).update(names)
    rid_of_all = {  # marks and sizes. A purge of another copy may have taken other tenants
        (mark, book.purged_bytes.get(mark))
        for _, book in books
        for mark, names in book.purging.items()
        if purging[None, mark].issubset(names)
    }
    copies: dict[tuple[Path | None, str], list[Path]] = {}
    for path in found.traces if deleted or purging else ():
        # The proxy's names are unique, so such a file is known in any folder.
        place = None if suffix_of(first_name(path.name)) else path.resolve().parent
        key = (place, mark := mark_of(path.name))
        with contextlib.suppress(OSError):
            if mark not in deleted and (mark, path.stat().st_size) in rid_of_all:
                continue
        if mark in deleted or key in purging:
            copies.setdefault(key, []).append(path)
    for key, paths in copies.items():
        seen: set[tuple[str, float]] = set()  # a purge may have reached only some of the copies
        for path in paths:
            twice, own = Totals(), set()
            for record in heads_in([path]):
                if (identity := (record.id, record.started_at)) in seen:
                    continue
                own.add(identity)
                if record.tenant in purging.get(key, ()):
                    twice.add(record, cause="purge", source=key[1])
                elif key[1] in deleted:
                    twice.add(record, cause="cap")
            if not path.exists():
                found.traces.remove(path)
                continue
            seen |= own
            for total in twice.rows.values():
                # Only the totals of a proxy's own file name it.
                totals.subtract(total if total.key in totals.rows else replace(total, source=""))


def _is_made_good(loss: Loss, found: Found) -> bool:
    """Whether what was removed has only been moved, to a place that is being read too."""
    if loss.cause != REMOVED or not loss.files:
        return False
    there = {(name, 0) for name in sound_in(found.folders)}
    for path in found.captures:
        with contextlib.suppress(OSError):
            if path.stat().st_size >= (size := loss.files.get(path.name, 0)):
                there.add((path.name, size))
    return there.issuperset(loss.files.items())


def read_ledger(found: Found, chosen: Selection = EVERYTHING) -> Ledger:
    """Call it before reading the traces. It takes files that are gone by now out of `found`."""
    ledger, totals = Ledger(open_since=found.open_since), Totals()
    copies = without_needless_purges(list(_books(found, chosen, ledger.unreadable)))
    books = each_once(copies)
    within = [
        total
        for total in totals_in(books)
        if chosen.since_s - HOUR_S < total.hour < chosen.until_s and chosen.has_tenant(total.tenant)
    ]
    for total in within:
        totals.merge(replace(total, source="") if total.source == RENAMED else total)
    ledger.deleted = {mark for _, book in books for mark in book.deleted}
    _take_off(totals, found, copies, deleted=ledger.deleted)
    stopped = {folder: written_by_stops(folder) for folder in found.folders}  # before the receipts
    known = receipts_of(found)
    for path, receipt in known.items():
        if receipt:
            ledger.receipts.setdefault(path.name, []).append(receipt)
    missing = missing_from(
        found, books, chosen, known=known, deleted=ledger.deleted, stopped=stopped
    )
    ledger.missing_traces, ledger.orphans = missing.traces, missing.orphans
    ledger.missing = [*missing.warnings, *forks_in(copies), *overlaps_in(within)]
    ledger.unreadable += missing.unreadable
    for total in totals.rows.values():
        if any(total.first_at < at <= total.last_at for at in (chosen.since_s, chosen.until_s)):
            ledger.straddling += total.traces
        if chosen.holds(total.first_at, total.tenant):
            ledger.totals.append(total)
        elif chosen.holds(total.last_at, total.tenant):  # it counts earlier, but had usage here
            ledger.totals.append(replace(total, first_at=total.last_at, traces=0, usage=Usage()))
    losses = [loss for _, book in books for loss in book.losses if not _is_made_good(loss, found)]
    losses += abandoned_in({folder.resolve() for folder in found.folders})
    if chosen.tenants:
        losses = [loss for loss in losses if any(map(loss.may_be_of, chosen.tenants))]
    ledger.incidents = [loss for loss in losses if loss.touches(chosen.since_s, chosen.until_s)]
    return ledger
