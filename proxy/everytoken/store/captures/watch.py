"""Notices capture files that go or shrink under a running proxy, for the ledger to tell of."""

import contextlib
import time
from pathlib import Path

from everytoken.store import books
from everytoken.store.folder import CAPTURES, made_at, suffix_of

_CLOCK_S = 0.02  # the times of files come from a coarser clock than their names


class Watch:
    def __init__(self, folder: Path, backlog: books.Backlog) -> None:
        self.sizes: dict[str, int] = {}  # the writer adds what it writes, less what it deletes
        self._folder, self._backlog = folder, backlog
        self._looked_at = time.time()
        self.look()

    def look(self) -> None:
        """A run's folder that is gone is not made anew only to say so."""
        with contextlib.suppress(OSError):
            if not self._folder.parent.is_dir():
                return
            now, sizes = time.time(), self._sizes()
            gone = {name: size for name, size in self.sizes.items() if sizes.get(name, 0) < size}
            told = self._deleted_by_proxies() if gone else []
            for name, size in gone.items():
                at = made_at(Path(name)) or 0
                if not any(loss.first_at <= at <= loss.last_at + _CLOCK_S for loss in told):
                    self._backlog.lose(books.removed("captures", name, size))
            self._looked_at, self.sizes = now, sizes

    def _sizes(self) -> dict[str, int]:
        sizes = {}
        for path in self._folder.glob(f"*{CAPTURES}"):
            with contextlib.suppress(FileNotFoundError):
                if suffix_of(path.name):
                    sizes[path.name] = path.stat().st_size
        return sizes

    def _deleted_by_proxies(self) -> list[books.Loss]:
        """Another that shares the folder enters a file before it deletes it."""
        read = books.readable_books(self._folder.parent, since_s=self._looked_at)
        losses = (loss for book in read.values() for loss in book.losses)
        return [loss for loss in losses if loss.kind == "captures" and loss.cause in ("cap", "age")]
