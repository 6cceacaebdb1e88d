"""Takes a tenant out of a book of the ledger."""

from pathlib import Path

from everytoken.errors import UserError
from everytoken.store import books
from everytoken.store.purge.search import Search


def _read(path: Path) -> books.Book:
    try:
        return books.read_book(path)
    except ValueError as error:
        raise UserError(f"it is damaged ({error}): restore or delete it") from None


def theirs(path: Path, search: Search, *, is_growing: bool = False) -> list[float]:
    """The first arrival of each of their totals, unless those are to be kept."""
    book = _read(path)
    arrivals = [t.first_at for t in book.totals if search.is_theirs(t.tenant, is_vouched_for=True)]
    marked = [0.0 for names in book.purging.values() if not search.tenants.isdisjoint(names)]
    return [] if search.keeps_usage else arrivals + marked


def erase(path: Path, search: Search) -> int:
    """Give the number of requests that their totals counted. Hold its folder's lock."""
    if not theirs(path, search):
        return 0
    book = _read(path)
    lost = [books.erased(t, search.lot_bits) for t in book.totals if search.is_theirs(t.tenant)]
    book.totals = [total for total in book.totals if not search.is_theirs(total.tenant)]
    book.losses = books.merged([*book.losses, *lost])
    book.purging = {
        mark: others
        for mark, names in book.purging.items()
        if (others := [name for name in names if name not in search.tenants])
    }
    books.write_book(path, book)
    return sum(loss.count for loss in lost)
