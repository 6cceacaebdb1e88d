"""Reads capture files, in memory that does not grow with them."""

import contextlib
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.captures.format import (
    FRAME,
    SIGNATURE,
    SIGNATURE_START,
    Content,
    Entry,
    decompress,
)

ENTRY, CONTENT = 0, 1  # a frame's parts
_ZSTD = b"\x28\xb5\x2f\xfd"  # how each part starts
_SEARCHED_BYTES = 1 << 20
_BYTES_PER_KEPT_PART = 300  # beside its own

_decode_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_content = msgspec.msgpack.Decoder(Content).decode


class Frame(NamedTuple):
    """With no `entry_bytes`, it is a stretch of damage."""

    offset: int
    base: int
    entry_bytes: int
    content_bytes: int

    @property
    def is_whole(self) -> bool:
        return self.entry_bytes > 0

    @property
    def erased_from(self) -> int:
        """A purge leaves a sound header, which leads to the next frame."""
        return self.offset + FRAME.size * self.is_whole

    @property
    def end(self) -> int:
        return self.offset + FRAME.size + self.entry_bytes + self.content_bytes


class RecentParts:
    """The parts that were used last, since the next turn will need them as its base."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._parts: OrderedDict[tuple[Path, int, int], bytes] = OrderedDict()

    def get(self, key: tuple[Path, int, int]) -> bytes | None:
        if (part := self._parts.get(key)) is not None:
            self._parts.move_to_end(key)
        return part

    def keep(self, key: tuple[Path, int, int], part: bytes) -> None:
        self._parts[key] = part
        self._free_bytes -= len(part) + _BYTES_PER_KEPT_PART
        while self._free_bytes < 0 and len(self._parts) > 1:
            self._free_bytes += len(self._parts.popitem(last=False)[1]) + _BYTES_PER_KEPT_PART


class CaptureFile:
    """An open file. Its methods raise ValueError for a frame that is damaged or erased."""

    def __init__(self, path: Path, descriptor: int, recent: RecentParts) -> None:
        self.path = path
        self.descriptor = descriptor
        self._recent = recent

    def frame(self, offset: int) -> Frame:
        header = os.pread(self.descriptor, FRAME.size, offset)
        if len(header) < FRAME.size:
            raise ValueError("the frame is cut short")
        frame = Frame(offset, *FRAME.unpack(header))
        if frame.base >= offset or not frame.entry_bytes:
            raise ValueError("not a frame")
        return frame

    def _frame_at(self, offset: int, size: int) -> Frame | None:
        """One that fits in the file, and whose parts start as zstd does, or are erased."""
        try:
            frame = self.frame(offset)
        except ValueError:
            return None
        start = os.pread(self.descriptor, min(frame.entry_bytes, 4), offset + FRAME.size)
        return frame if frame.end <= size and (start == _ZSTD or not any(start)) else None

    def _next_frame(self, after: int, size: int) -> int:
        """Where the first frame past damage starts, or else the file's end."""
        for start in range(after + FRAME.size + 1, size, _SEARCHED_BYTES):
            piece = os.pread(self.descriptor, _SEARCHED_BYTES + len(_ZSTD) - 1, start)
            for found in re.finditer(re.escape(_ZSTD), piece):
                if frame := self._frame_at(start + found.start() - FRAME.size, size):
                    content_at = frame.end - frame.content_bytes
                    if os.pread(self.descriptor, len(_ZSTD), content_at) == _ZSTD:
                        return frame.offset
        return size

    def frames(self) -> Iterator[Frame]:
        """The frames that were there at the call, and the damaged stretches between them."""
        offset, size = len(SIGNATURE), os.fstat(self.descriptor).st_size
        frame = self._frame_at(offset, size)
        while offset < size:
            following = self._frame_at(frame.end, size) if frame else None
            end = frame.end if frame and following else self._next_frame(offset, size)
            if frame and frame.end <= end:  # else its own size is what is damaged
                yield frame
                offset = frame.end
            if offset < end:
                yield Frame(offset, 0, 0, end - offset - FRAME.size)
            offset, frame = end, following or self._frame_at(end, size)

    def entries(self) -> Iterator[tuple[Frame, Entry | None]]:
        """None for one that is damaged or erased."""
        for frame in self.frames():
            try:
                yield frame, self.entry(frame.offset) if frame.is_whole else None
            except ValueError:
                yield frame, None

    def is_erased(self, frame: Frame) -> bool:
        start = frame.erased_from
        data = os.pread(self.descriptor, frame.end - start, start)
        return data.count(0) == len(data)

    def part(self, offset: int, which: int) -> bytes:
        chain: list[Frame] = []
        part: bytes | None = None
        while offset and (part := self._recent.get((self.path, offset, which))) is None:
            chain.append(self.frame(offset))
            offset = chain[-1].base
        for frame in reversed(chain):
            start, size = frame.offset + FRAME.size, frame.entry_bytes
            if which == CONTENT:
                start, size = start + size, frame.content_bytes
            part = decompress(os.pread(self.descriptor, size, start), base=part or b"")
        if chain and part:
            self._recent.keep((self.path, chain[0].offset, which), part)
        return part or b""

    def entry(self, offset: int) -> Entry:
        try:
            return _decode_entry(self.part(offset, ENTRY))
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    def content(self, offset: int) -> Content:
        try:
            return _decode_content(self.part(offset, CONTENT))
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None


def open_capture(
    path: Path, *, recent: RecentParts, flags: int = os.O_RDONLY
) -> CaptureFile | None:
    """None if the proxy has deleted the file meanwhile, or has only just made it."""
    try:
        descriptor = os.open(path, flags)
        start = os.pread(descriptor, len(SIGNATURE), 0)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot open {path}: {error.strerror}") from None
    if start == SIGNATURE:
        return CaptureFile(path, descriptor, recent)
    os.close(descriptor)
    if SIGNATURE.startswith(start):
        return None
    if start.startswith(SIGNATURE_START) and not start.endswith(b"\r"):
        raise UserError(f"{path}: its format is unknown to this version; upgrade everytoken")
    raise UserError(f"{path} is not a capture file, or was changed in copying: it is binary")


@contextlib.contextmanager
def opened_capture(path: Path, flags: int = os.O_RDONLY) -> Iterator[CaptureFile | None]:
    file = open_capture(path, recent=RecentParts(1 << 20), flags=flags)
    try:
        yield file
    finally:
        if file:
            os.close(file.descriptor)


def entries_of(
    file: CaptureFile, *, chosen: Selection = EVERYTHING, warnings: list[str]
) -> Iterator[tuple[Frame, Entry]]:
    """In the order that requests ended. What cannot be read is left out, with a warning."""
    damaged = 0
    for frame, entry in file.entries():
        if entry:
            if chosen.holds(entry.started_at, entry.tenant):
                yield frame, entry
        elif frame.is_whole:
            damaged += not file.is_erased(frame)
        else:
            warnings.append(
                f"{file.path}, bytes {frame.offset:,} to {frame.end:,}: "
                "what is there is cut short or damaged, and is left out"
            )
    if damaged:
        warnings.append(f"{file.path}: {damaged:,} requests are damaged, and are left out")
