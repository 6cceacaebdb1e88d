"""A folder of capture files, under a cap on size and one on age. Everything here blocks.

Files are deleted whole, and each stands alone. A writer holds a lock on its open file, which tells
other proxies to leave it be and count it as full. The folder's lock is held for each batch, so a
purge never meets half a batch.
"""

import contextlib
import fcntl
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from everytoken.capture.likeness import Likeness, Marks, marks_of
from everytoken.errors import UserError
from everytoken.traces._capture_file import CONTENT, ENTRY, CaptureFile, RecentParts
from everytoken.traces._capture_format import FRAME, SIGNATURE, SUFFIX, Content, Entry, compress

_FILES_PER_CAP = 16
_LARGEST_FILE_BYTES = 1 << 30  # offsets have 32 bits
_FILES_PER_AGE = 8
_RECENT_BYTES = 32 << 20
_LONGEST_CHAIN = 256  # of bases, which a reader may have to walk
_TIME = "%Y%m%dT%H%M%S.%f"
_NAME = re.compile(r"everytoken-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}" + re.escape(SUFFIX))


class NoRoomError(Exception):
    """The frame does not fit under the cap, whatever is deleted."""


def _lock(descriptor: int, operation: int) -> bool:
    """False if another process holds the lock. A file system without locks always grants it."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _lock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _started_at(path: Path) -> float | None:
    """When a file was made, by its name."""
    try:
        made = datetime.strptime(path.name.split("-")[1], f"{_TIME}Z")
    except ValueError:
        return None
    return made.replace(tzinfo=timezone.utc).timestamp()


def is_being_written(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return not _lock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


class _OpenFile:
    def __init__(self, folder: Path, recent: RecentParts) -> None:
        now = datetime.now(timezone.utc)
        path = folder / f"everytoken-{now:{_TIME}}Z-{secrets.token_hex(4)}{SUFFIX}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        _lock(descriptor, fcntl.LOCK_EX)
        self.file = CaptureFile(path, descriptor, recent)
        self.started_at = now.timestamp()
        self.size = 0
        self._recent = recent
        self._likeness = Likeness()
        self._depths: dict[int, int] = {}

    @property
    def is_untouched(self) -> bool:
        """Whether nobody has moved, deleted, cut or purged it. A purge adds to its size."""
        try:
            named = self.file.path.stat()
        except FileNotFoundError:
            return False
        is_same = os.path.samestat(named, os.fstat(self.file.descriptor))
        return is_same and named.st_size == self.size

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
        data = frame if self.size else SIGNATURE + frame
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self.file.descriptor, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.file.descriptor, self.size)
            raise
        self.size += len(data)
        if entry.is_dropped:
            return
        offset = self.size - len(frame)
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


class Store:
    def __init__(self, folder: Path, *, max_bytes: int, max_age_s: float | None) -> None:
        self.folder = folder.absolute()
        self.deleted_bytes = {"cap": 0, "age": 0}
        self._max_bytes = max_bytes
        self._max_age_s = max_age_s
        self._file_bytes = min(max_bytes // _FILES_PER_CAP, _LARGEST_FILE_BYTES)
        self._recent = RecentParts(_RECENT_BYTES)
        self._open: _OpenFile | None = None
        try:
            self._make_folder()
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(f"cannot write captured requests to {folder}: {cause}") from None

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """`append` and `expire` are called within one."""
        if not self.folder.is_dir():
            self._make_folder()
        with locked(self.folder):
            if self._open and not self._open.is_untouched:
                self.close()
            yield

    def append(self, entry: Entry, content: Content) -> None:
        """Raises OSError or NoRoomError."""
        parts = (msgspec.msgpack.encode(entry), msgspec.msgpack.encode(content))
        marks = marks_of(content)
        frame = self._open.frame(entry, parts, marks) if self._open else b""
        if not self._open or self._open.size + len(frame) > self._file_bytes:
            frame = _frame(parts)
            self.close()
            self._make_room(max(len(SIGNATURE) + len(frame), self._file_bytes))
            self._open = _OpenFile(self.folder, self._recent)
        try:
            self._open.write(frame, entry, parts, marks)
        except OSError:
            if not self._open.size:
                self._open.file.path.unlink(missing_ok=True)
            self.close()
            raise

    def expire(self) -> None:
        """Delete each file whose first request is past the age."""
        if self._max_age_s is None:
            return
        now = time.time()
        if self._open and now - self._open.started_at > self._max_age_s / _FILES_PER_AGE:
            self.close()
        for path, size, is_open in self._files():
            if not is_open and now - (_started_at(path) or now) > self._max_age_s:
                self._delete(path, size, reason="age")

    def close(self) -> None:
        file, self._open = self._open, None
        if file:
            os.close(file.file.descriptor)

    def _make_folder(self) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _make_room(self, needed_bytes: int) -> None:
        """Delete the oldest finished files. Delete nothing if that would not be enough."""
        files = list(self._files())
        reserved_bytes = sum(max(size, self._file_bytes) for _, size, is_open in files if is_open)
        if reserved_bytes + needed_bytes > self._max_bytes:
            raise NoRoomError
        finished = [(path, size) for path, size, is_open in files if not is_open]
        used_bytes = reserved_bytes + sum(size for _, size in finished)
        for path, size in finished:
            if used_bytes + needed_bytes <= self._max_bytes:
                break
            self._delete(path, size, reason="cap")
            used_bytes -= size

    def _delete(self, path: Path, size: int, *, reason: str) -> None:
        path.unlink(missing_ok=True)
        self.deleted_bytes[reason] += size

    def _files(self) -> Iterator[tuple[Path, int, bool]]:
        """Each file of ours, oldest first, with its size and whether a proxy is writing to it."""
        for path in sorted(self.folder.iterdir()):
            if _NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    yield path, path.stat().st_size, is_being_written(path)
