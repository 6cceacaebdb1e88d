"""Reads capture files, in memory that does not grow with them."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.traces._capture_format import (
    FOLDER,
    FRAME,
    SIGNATURE,
    SIGNATURE_START,
    SUFFIX,
    Content,
    Entry,
    decompress,
)

ENTRY, CONTENT = 0, 1  # a frame's parts
_DEPTHS = ("", "*/", "*/*/")  # a fleet has a folder for each replica
_BYTES_PER_KEPT_PART = 300  # beside its own

_decode_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_content = msgspec.msgpack.Decoder(Content).decode


class Frame(NamedTuple):
    offset: int
    base: int
    entry_bytes: int
    content_bytes: int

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

    def frames(self) -> Iterator[Frame]:
        """The frames that were there at the call. Raises at the first that is not whole."""
        offset, size = len(SIGNATURE), os.fstat(self.descriptor).st_size
        while offset < size:
            frame = self.frame(offset)
            if frame.end > size:
                raise ValueError("the frame is cut short")
            yield frame
            offset = frame.end

    def is_erased(self, frame: Frame) -> bool:
        return not any(os.pread(self.descriptor, frame.entry_bytes, frame.offset + FRAME.size))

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


def find_captures(runs: Iterable[Path]) -> list[Path]:
    """The capture files of these folders, each once, oldest first."""
    found = set()
    for run in runs:
        if run.is_file() and run.suffix == SUFFIX:
            found.add(run.resolve())
        for pattern in ("", *(f"{depth}{FOLDER}/" for depth in _DEPTHS)):
            if files := [file.resolve() for file in run.glob(f"{pattern}[!.]*{SUFFIX}")]:
                found.update(files)
                break
    return sorted(found, key=lambda path: (path.name, path))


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


def entries_of(
    file: CaptureFile, *, chosen: Selection = EVERYTHING, warnings: list[str]
) -> Iterator[tuple[Frame, Entry]]:
    """In the order that requests ended. What cannot be read is left out, with a warning."""
    damaged, end = 0, len(SIGNATURE)
    try:
        for frame in file.frames():
            end = frame.end
            try:
                entry = file.entry(frame.offset)
            except ValueError:
                damaged += not file.is_erased(frame)
                continue
            if chosen.holds(entry.started_at, entry.tenant):
                yield frame, entry
    except ValueError as error:
        warnings.append(f"{file.path}, byte {end:,}: {error}, so the rest is left out")
    if damaged:
        warnings.append(f"{file.path}: {damaged:,} requests are damaged, and are left out")
