"""A folder of files that proxies append to, under one cap on their size. Everything here blocks.

A writer holds a lock on its open file, which tells other proxies to leave that file alone and to
count it as full. So room has to be made only when a file is started. Whoever starts, deletes or
replaces a file holds the lock of the folder itself. A closed file is never appended to again.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from everytoken.errors import UserError

# Each kind of file has a suffix. Traces and steps share a folder, and so a cap.
TRACES, STEPS, CAPTURES = ".jsonl", ".steps", ".capture"
RECEIPT = ".receipt"

_TIME = "%Y%m%dT%H%M%S.%f"
_NAME = re.compile(r"everytoken-(\d{8}T\d{6}\.\d{6})Z-[0-9a-f]{8}(\.[a-z]+)")
_DELETED_AT_ONCE_BYTES = 64 << 10  # since each deletion is written down, with an fsync


class NoRoomError(OSError):
    """It does not fit under the cap, whatever is deleted."""


def tag_of(text: str, digits: int = 3) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:digits]


def new_name(suffix: str, *, at: float | None = None, after: str | None = None) -> str:
    """Names sort by age. One that comes `after` a book ends in its tag, and else at random."""
    made = datetime.now(timezone.utc) if at is None else datetime.fromtimestamp(at, timezone.utc)
    start = f"everytoken-{made:{_TIME}}Z-{tag_of(after) if after else ''}"
    return start + (tag_of(start, 5) if after else secrets.token_hex(4)) + suffix


def follows(path: Path) -> str | None:
    """The tag in its name. The last five digits tell it from a random one."""
    stem = first_name(path.name).rpartition(".")[0]
    return stem[-8:-5] if stem[-5:] == tag_of(stem[:-5], 5) else None


def suffix_of(name: str) -> str | None:
    """The kind of a file that `new_name` named. None for any other name."""
    return match[2] if (match := _NAME.fullmatch(name)) else None


def first_name(name: str) -> str:
    """Less what was added to a name of `new_name`, as by gzip or logrotate."""
    return match[0] if (match := _NAME.match(name)) else name.removesuffix(".gz")


def made_at(path: Path) -> float | None:
    """When a file was started, by its name."""
    try:
        made = datetime.strptime(match[1] if (match := _NAME.match(path.name)) else "", _TIME)
    except ValueError:
        return None
    return made.replace(tzinfo=timezone.utc).timestamp()


def lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> bool:
    """False if another holds the lock. A file system without locks always grants it."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def locked(folder: Path, *, wait_s: float | None = None) -> Iterator[int]:
    """Gives the folder's descriptor."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + (wait_s or 0)
    try:
        while not lock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if wait_s else 0)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has kept its folder locked for {wait_s:g} s")
            time.sleep(0.005)
        yield descriptor
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    """Whether a running writer has this file open."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return not lock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


def make_private(folder: Path) -> None:
    """Make the folder, and those above it, for their owner alone."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


class OpenFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.started_at = time.time()
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        lock(self.descriptor)

    @property
    def is_untouched(self) -> bool:
        """Whether nobody has moved, deleted, replaced or cut it."""
        try:
            named = self.path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(named, os.fstat(self.descriptor)) and named.st_size == self.size

    def append(self, data: bytes | bytearray) -> None:
        """On an OSError, nothing of `data` is left, and the caller closes the file."""
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.descriptor, self.size)
                if not self.size:
                    self.path.unlink()
            raise
        self.size += len(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.descriptor)


class CappedFolder:
    """`delete` is given closed files, oldest first, to write down what they held and remove."""

    def __init__(
        self,
        path: Path,
        *,
        holds: str,
        suffixes: tuple[str, ...],
        max_bytes: int,
        file_bytes: int,
        delete: Callable[[list[Path]], None],
        newest_book: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.path = path.absolute()
        self.file_bytes = file_bytes
        self._suffixes = suffixes
        self._max_bytes = max_bytes
        self._delete, self._newest_book = delete, newest_book
        try:
            make_private(self.path)
            os.listdir(self.path)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(f"cannot write {holds} to {path}: {cause}") from None

    def start(self, suffix: str, *, first_bytes: int) -> OpenFile:
        """A new file, with room for what is to be written first, and for a whole file."""
        make_private(self.path)
        with locked(self.path):
            self._make_room(max(first_bytes, self.file_bytes))
            return OpenFile(self.path / new_name(suffix, after=self._newest_book()))

    def older_than(self, age_s: float) -> list[Path]:
        """The closed files that were started so long ago."""
        before = time.time() - age_s
        closed = (path for path, _, is_open in self._files() if not is_open)
        return [path for path in closed if (made_at(path) or before) < before]

    def _make_room(self, needed_bytes: int) -> None:
        """Delete the oldest closed files. Delete nothing if that would not be enough."""
        files = list(self._files())
        closed = [(path, size) for path, size, is_open in files if not is_open]
        reserved_bytes = sum(max(size, self.file_bytes) for _, size, is_open in files if is_open)
        free_bytes = self._max_bytes - needed_bytes - reserved_bytes
        if free_bytes < 0:
            raise NoRoomError(f"it does not fit under the cap of {self._max_bytes} bytes")
        excess_bytes = sum(size for _, size in closed) - free_bytes
        if excess_bytes <= 0:
            return
        excess_bytes = max(excess_bytes, min(self._max_bytes // 8, _DELETED_AT_ONCE_BYTES))
        doomed = []
        for path, size in closed:
            if excess_bytes > 0:
                doomed.append(path)
                excess_bytes -= size
        self._delete(doomed)

    def _files(self) -> Iterator[tuple[Path, int, bool]]:
        """Each file of ours, oldest first, with its size and whether it is being written."""
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name):
            if suffix_of(entry.name) in self._suffixes and entry.is_file(follow_symlinks=False):
                path = Path(entry.path)
                with contextlib.suppress(FileNotFoundError, PermissionError):  # or another user's
                    is_open = is_held(path)  # first, since a closed file's size is final
                    yield path, path.stat().st_size, is_open
