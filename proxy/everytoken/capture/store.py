"""The capture files that one proxy writes, under a cap on size and one on age. It all blocks.

Files are deleted whole, and each stands alone.
"""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from everytoken.capture.likeness import Likeness, Marks, marks_of
from everytoken.errors import UserError
from everytoken.store.books import Backlog, keep_stops, loss_of_file
from everytoken.store.captures.file import CONTENT, ENTRY, CaptureFile, RecentParts, opened_capture
from everytoken.store.captures.format import FRAME, SIGNATURE, Content, Entry, compress
from everytoken.store.captures.watch import Watch
from everytoken.store.folder import CAPTURES, CappedFolder, OpenFile, locked

_FILES_PER_CAP = 16
_LARGEST_FILE_BYTES = 1 << 30  # offsets have 32 bits
_FILES_PER_AGE = 8
_RECENT_BYTES = 32 << 20
_LONGEST_CHAIN = 256  # of bases, which a reader may have to walk


class _OpenCapture:
    def __init__(self, disk: OpenFile) -> None:
        self.disk = disk
        self._recent = RecentParts(_RECENT_BYTES)
        self.file = CaptureFile(disk.path, disk.descriptor, self._recent)
        self._likeness = Likeness()
        self._depths: dict[int, int] = {}

    def frame(self, entry: Entry, parts: tuple[bytes, bytes], marks: Marks) -> bytes:
        base = self._likeness.find(entry, marks)
        if self._depths.get(base, _LONGEST_CHAIN) >= _LONGEST_CHAIN:
            base = 0
        try:
            bases = (self.file.part(base, ENTRY), self.file.part(base, CONTENT))
        except ValueError:
            base, bases = 0, (b"", b"")
        return _frame(parts, base=base, bases=bases)

    def write(self, frame: bytes, entry: Entry, parts: tuple[bytes, bytes], marks: Marks) -> None:
        """On an OSError, nothing of the frame is left."""
        self.disk.append(frame if self.disk.size else SIGNATURE + frame)
        if entry.is_dropped:
            return
        offset = self.disk.size - len(frame)
        if len(self._depths) > 1 << 16:
            self._depths.clear()
        self._depths[offset] = self._depths.get(FRAME.unpack_from(frame)[0], 0) + 1
        self._likeness.note(entry, marks, offset)
        for which, part in enumerate(parts):
            self._recent.keep((self.file.path, offset, which), part)


def _frame(
    parts: tuple[bytes, bytes], *, base: int = 0, bases: tuple[bytes, bytes] = (b"", b"")
) -> bytes:
    entry, content = (compress(part, base=old) for part, old in zip(parts, bases, strict=True))
    return FRAME.pack(base, len(entry), len(content)) + entry + content


def _count_requests(path: Path) -> int:
    with contextlib.suppress(UserError), opened_capture(path) as file:
        if file:
            return sum(not file.is_erased(frame) for frame in file.frames() if frame.is_whole)
    return 0


class Store:
    def __init__(self, folder: Path, *, max_bytes: int, max_age_s: float | None) -> None:
        self._folder = CappedFolder(
            folder,
            holds="captured requests",
            suffixes=(CAPTURES,),
            max_bytes=max_bytes,
            file_bytes=min(max_bytes // _FILES_PER_CAP, _LARGEST_FILE_BYTES),
            delete=partial(self._delete, cause="cap"),
        )
        self.folder = self._folder.path
        self.backlog = Backlog(self.folder.parent)
        self.deleted_bytes = {"cap": 0, "age": 0}
        self._max_age_s = max_age_s
        self._open: _OpenCapture | None = None
        self._watch = Watch(self.folder, self.backlog)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """`append` is called within one."""
        if self._open and not self._open.disk.is_untouched:
            self.close()
        yield
        self._watch.look()
        self._enter_losses()

    def append(self, entry: Entry, content: Content) -> None:
        """Raises OSError, such as NoRoomError."""
        parts = (msgspec.msgpack.encode(entry), msgspec.msgpack.encode(content))
        marks = marks_of(content)
        frame = self._open.frame(entry, parts, marks) if self._open else b""
        if not self._open or self._open.disk.size + len(frame) > self._folder.file_bytes:
            frame = _frame(parts)
            self.close()
            keep_stops(self.folder.parent)
            first_bytes = len(SIGNATURE) + len(frame)
            self._open = _OpenCapture(self._folder.start(CAPTURES, first_bytes=first_bytes))
        try:
            self._open.write(frame, entry, parts, marks)
        except OSError:
            self.close()
            raise
        self._watch.sizes[self._open.disk.path.name] = self._open.disk.size

    def expire(self) -> None:
        """Delete each file whose first request is past the age."""
        if self._max_age_s is None or not self.folder.is_dir():
            return
        written_s = time.time() - self._open.disk.started_at if self._open else 0
        if written_s > self._max_age_s / _FILES_PER_AGE:
            self.close()
        with locked(self.folder):
            self._delete(self._folder.older_than(self._max_age_s), cause="age")

    def close(self) -> None:
        """The next request starts a new file, and nothing of this one stays in memory."""
        file, self._open = self._open, None
        if file:
            file.disk.close()

    def _enter_losses(self) -> None:
        with contextlib.suppress(OSError):  # they wait for the next batch
            self.backlog.enter()

    def _delete(self, paths: list[Path], *, cause: str) -> None:
        """Even if the ledger cannot be written, since an age is a promise to the tenants."""
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.deleted_bytes[cause] += path.stat().st_size
                self.backlog.lose(loss_of_file(path, "captures", cause, _count_requests(path)))
        self._enter_losses()
        for path in paths:
            path.unlink(missing_ok=True)
            self._watch.sizes.pop(path.name, None)
