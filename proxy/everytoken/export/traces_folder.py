"""A folder of trace files under a size cap. Everything here blocks.

A writer holds a lock on its open file, which tells other proxies to leave that file alone and to
count it as full. So room has to be made only when a file is started.
"""

import contextlib
import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from everytoken.errors import UserError

_FILES_PER_CAP = 64
_NAME = re.compile(r"everytoken-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.jsonl")


def _new_name() -> str:
    """Names sort by age."""
    return f"everytoken-{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}.jsonl"


def _lock(descriptor: int, operation: int) -> bool:
    """False if another process holds the lock. A file system without locks always grants it."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(part.count(b"\n") for part in iter(partial(file.read, 1 << 18), b""))


class TraceFolder:
    def __init__(
        self, directory: Path, max_bytes: int, *, on_deleted: Callable[[int], None]
    ) -> None:
        self.directory = directory.absolute()
        self._on_deleted = on_deleted
        self._max_bytes = max_bytes
        self._file_bytes = max_bytes // _FILES_PER_CAP
        self._descriptor: int | None = None
        self._path = self.directory
        self._size = 0
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.listdir(self.directory)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(f"cannot write traces to {directory}: {cause}") from None

    def append(self, lines: Sequence[bytes | bytearray], start: int) -> int:
        """Write `lines[start:]`, as many as the current file takes, and return how many.

        That is at least one. On an OSError, none of them is left in the file.
        """
        first_bytes = len(lines[start])
        if self._descriptor is not None and self._takes(self._descriptor, first_bytes):
            return self._write(self._descriptor, lines, start)
        self.close()
        with self._folder_lock():
            self._make_room(max(first_bytes, self._file_bytes))
            self._path, self._size = self.directory / _new_name(), 0
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
            self._descriptor = os.open(self._path, flags, 0o600)
            _lock(self._descriptor, fcntl.LOCK_EX)
            return self._write(self._descriptor, lines, start)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _takes(self, descriptor: int, line_bytes: int) -> bool:
        """Whether the open file has room, and nobody has moved, deleted or emptied it."""
        if self._size + line_bytes > self._file_bytes:
            return False
        try:
            named = self._path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(named, os.fstat(descriptor)) and named.st_size == self._size

    def _write(self, descriptor: int, lines: Sequence[bytes | bytearray], start: int) -> int:
        end, size = start + 1, self._size + len(lines[start])
        while end < len(lines) and size + len(lines[end]) <= self._file_bytes:
            size += len(lines[end])
            end += 1
        rest = memoryview(lines[start] if end == start + 1 else b"".join(lines[start:end]))
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            # Should the cut line stay, it is the last of its file: `_takes` sees the wrong size.
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, self._size)
                if not self._size:
                    self._path.unlink()
            raise
        self._size = size
        if size >= self._file_bytes:
            self.close()
        return end - start

    @contextlib.contextmanager
    def _folder_lock(self) -> Iterator[None]:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _make_room(self, needed_bytes: int) -> None:
        """Delete the oldest finished files. Delete nothing if that would not be enough."""
        free_bytes = self._max_bytes - needed_bytes
        finished: list[tuple[Path, int]] = []
        for path, size, is_open in self._trace_files():
            if is_open:
                free_bytes -= max(size, self._file_bytes)
            else:
                finished.append((path, size))
        if free_bytes < 0:
            raise OSError(f"a trace does not fit under the cap of {self._max_bytes} bytes")
        excess_bytes = sum(size for _, size in finished) - free_bytes
        for path, size in sorted(finished):
            if excess_bytes <= 0:
                break
            with contextlib.suppress(FileNotFoundError):
                traces = _count_lines(path)
                path.unlink()
                self._on_deleted(traces)
            excess_bytes -= size

    def _trace_files(self) -> Iterator[tuple[Path, int, bool]]:
        """Each file of ours, its size, and whether a proxy is writing to it."""
        for entry in list(os.scandir(self.directory)):
            if not (_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)):
                continue
            try:
                descriptor = os.open(entry.path, os.O_RDONLY)
            except (FileNotFoundError, PermissionError):  # gone, or another user's
                continue
            try:
                is_open = not _lock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                size = os.fstat(descriptor).st_size
            finally:
                os.close(descriptor)
            yield Path(entry.path), size, is_open
