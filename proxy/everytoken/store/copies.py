"""Counts once what several copies of a run's folder have in their ledgers, or says that it cannot.

Copies of a book only grow, so the larger of each count is the later. A purge may reach the copies
at different times, so its totals name their file. The cap's do not, to stay small: where it has
run in two copies, their totals cannot be told apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from everytoken.store.books import Book
from everytoken.store.folder import first_name
from everytoken.store.usage import RENAMED, Key, Total

Books = Sequence[tuple[Path, Book]]


def _largest(totals: Iterable[Total]) -> list[Total]:
    return list({each.key: each for each in sorted(totals, key=lambda t: t.traces)}.values())


def _joined(copies: Books) -> tuple[Path, Book]:
    path, latest = max(copies, key=lambda copy: (copy[1].additions, copy[1].revision))
    if len(copies) == 1:
        return path, latest
    books = [book for _, book in copies]
    losses = sorted((loss for book in books for loss in book.losses), key=lambda loss: loss.count)
    return path, replace(
        latest,
        totals=_largest(total for book in books for total in book.totals),
        losses=list({(loss.kind, loss.cause): loss for loss in losses}.values()),
        deleted=list({mark for book in books for mark in book.deleted}),
    )


def _by_name(books: Books) -> list[Books]:
    copies = defaultdict(list)
    for path, book in books:
        copies[first_name(path.name)].append((path, book))
    return list(copies.values())


def each_once(books: Books) -> Books:
    return list(map(_joined, _by_name(books)))


def without_needless_purges(books: Books) -> Books:
    """Less what a purge totalled of a file that the cap, in another copy, totalled with them."""
    spared: dict[str, set[str]] = {}  # by the cap, of each file that it deleted
    purged = {mark for _, book in books for mark in book.purging}
    for _, book in books:
        for mark in purged.intersection(book.deleted):
            names = set(book.purging.get(mark, ()))
            spared[mark] = spared.get(mark, names) & names

    def counts(mark: str, tenant: str | None) -> bool:
        return mark not in spared or tenant in spared[mark] or (not tenant and bool(spared[mark]))

    def pruned(book: Book) -> Book:
        return replace(
            book,
            totals=[total for total in book.totals if counts(total.source, total.tenant)],
            purging={m: [n for n in names if counts(m, n)] for m, names in book.purging.items()},
        )

    return [(path, pruned(book)) for path, book in books] if spared else books


def totals_in(books: Books) -> Iterator[Total]:
    """Give each book once."""
    purged = []
    for _, book in books:
        for total in book.totals:
            if total.source in ("", RENAMED):
                yield total
            else:
                purged.append(total)
    yield from _largest(purged)


def forks_in(books: Books) -> Iterator[str]:
    """A warning of each two folders that began as copies, and in which the cap has run since."""
    forks = set()
    entered: dict[str, Path] = {}
    for copies in _by_name(books):
        path, longest = max(copies, key=lambda copy: len(copy[1].deleted))
        others = [at for at, b in copies if b.deleted != longest.deleted[: len(b.deleted)]]
        others += [entered.setdefault(mark, path) for mark in longest.deleted[longest.carried :]]
        forks |= {tuple(sorted((path.parent, at.parent))) for at in others if at != path}
    for first, second in sorted(forks):
        yield (
            f"{first} and {second} began as copies, and proxies have added to both, so their usage "
            "cannot be summed: read each folder alone"
        )


def overlaps_in(totals: Sequence[Total]) -> Iterator[str]:
    """A warning of purged files that may have been copies of traces that were totalled before."""
    renamed = [total for total in totals if total.source == RENAMED]
    others: dict[Key, list[Total]] = defaultdict(list)
    for total in totals if renamed else ():
        if total.source != RENAMED and total.cause != "dropped":
            others[total.place].append(total)
    if count := sum(t.traces for t in renamed if any(map(t.overlaps, others[t.place]))):
        yield (
            f"{count:,} request(s) that `everytoken purge` totalled were in what may have been a "
            "copy of deleted traces, so usage may be too high"
        )
