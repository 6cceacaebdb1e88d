"""Erases tenants' requests from a run, while proxies go on writing to it."""

import contextlib
import os
import time
from collections.abc import Set
from pathlib import Path
from typing import IO

import msgspec

from everytoken.errors import UserError
from everytoken.store.captures.file import Frame, RecentParts, open_capture
from everytoken.store.captures.format import FRAME, SIGNATURE
from everytoken.store.folder import is_held as is_being_written
from everytoken.store.folder import locked

_ERASED_FRAME = FRAME.pack(0, 1, 0) + b"\0"
_LAST_WRITE_S = 0.5  # for a proxy that was in the midst of a write when its file was replaced


class _Owned(msgspec.Struct):
    tenant: str | None = None


def purge_capture(path: Path, tenants: Set[str]) -> int:
    """Overwrite their frames with zeros, and give their number.

    Whatever is too damaged to name its tenant goes too: no reader could use it.
    """
    with locked(path.parent):
        if not (file := open_capture(path, recent=RecentParts(1 << 20), flags=os.O_RDWR)):
            return 0
        try:
            doomed: list[Frame] = []
            count, end = 0, len(SIGNATURE)
            with contextlib.suppress(ValueError):
                for frame in file.frames():
                    end = frame.end
                    try:
                        is_theirs = file.entry(frame.offset).tenant in tenants
                        count += is_theirs
                    except ValueError:
                        is_theirs = not file.is_erased(frame)
                    if is_theirs:
                        doomed.append(frame)
            os.ftruncate(file.descriptor, end)
            if doomed:  # a writer that finds another size starts afresh, with no erased base
                os.pwrite(file.descriptor, _ERASED_FRAME, end)
            for frame in reversed(doomed):  # bases last, so an interrupted purge can be repeated
                start = frame.offset + FRAME.size
                os.pwrite(file.descriptor, bytes(frame.end - start), start)
            os.fsync(file.descriptor)
        finally:
            os.close(file.descriptor)
    return count


def _copy_others(source: IO[bytes], target: IO[bytes], tenants: Set[str]) -> int:
    count = 0
    for line in source:
        try:
            is_theirs = msgspec.json.decode(line, type=_Owned).tenant in tenants
        except (msgspec.DecodeError, ValueError):  # a cut line
            is_theirs = any(b'"tenant":' + msgspec.json.encode(name) in line for name in tenants)
        count += is_theirs
        if not is_theirs:
            target.write(line)
    target.flush()
    return count


def purge_traces(path: Path, tenants: Set[str]) -> int:
    """Replace the file with one that lacks their lines, and give their number."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with path.open("rb") as source:
        if source.peek(2)[:2] != b'{"':
            raise UserError(f"{path} is not as the proxy wrote it: unpack or delete it first")
        is_live = is_being_written(path)
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
                if not (count := _copy_others(source, new, tenants)):
                    return 0
                owner = os.fstat(source.fileno())
                with contextlib.suppress(PermissionError):
                    os.fchown(new.fileno(), owner.st_uid, owner.st_gid)
                os.fsync(new.fileno())
                draft.replace(path)
                time.sleep(_LAST_WRITE_S if is_live else 0)
                count += _copy_others(source, new, tenants)
                if not new.tell():
                    path.unlink()
        finally:
            draft.unlink(missing_ok=True)
    return count
