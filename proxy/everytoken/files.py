"""Files as people save them: gzipped or not, in UTF-8 or UTF-16, with any line ending."""

import codecs
import gzip
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from everytoken.errors import UserError

MAX_FILE_BYTES = 512 << 20  # of a file that is read whole, once unzipped
MAX_LINE_BYTES = 64 << 20  # of a file that is read by line, which may have any size
MAX_NESTING = 100
START_CHARACTERS = 1 << 20
WIDE_STARTS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
NOT_UTF8 = "not UTF-8; save the file as UTF-8"

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A crash can leave zeros at a file's end, and `cat` leaves a byte order mark inside one.
_PADDING = " \t\r\n\0\x1a\ufeff"
_CONTROL = re.compile("[\x01-\x06\x0e-\x19\x1c-\x1f]")  # which not even a terminal's log has
_STRAY_BYTES = bytes(range(128, 256))
_BUFFER_BYTES = 1 << 16  # the default is the length of one trace, and takes twice the time


class UnreadableError(UserError):
    """The system, or gzip, cannot give the file's bytes. Only the system's error is its cause."""


def _size(count: int) -> str:
    return f"{count >> 20} MiB" if count >> 20 else f"{count >> 10} KiB"


def _too_large(path: Path, max_bytes: int) -> UserError:
    return UserError(f"{path} is larger than the limit of {_size(max_bytes)}")


@contextmanager
def _open(path: Path, *, max_bytes: int | None = None) -> Iterator[io.TextIOWrapper]:
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(io.BufferedReader(io.FileIO(path), _BUFFER_BYTES))
            start = raw.peek(2)[:2]
            stream = cast(IO[bytes], raw)
            if start == b"\x1f\x8b":
                unzipped = stack.enter_context(gzip.GzipFile(fileobj=raw))
                start, stream = unzipped.peek(2)[:2], cast(IO[bytes], unzipped)
            if max_bytes is not None and raw.seekable():
                stream.seek(max_bytes)  # which keeps nothing of what it unzips
                if stream.read(1):
                    raise _too_large(path, max_bytes)
                stream.seek(0)
            wide = start in WIDE_STARTS
            # Bytes that are not UTF-8 survive as surrogates, so that their line can be named.
            errors = "replace" if wide else "surrogateescape"
            yield io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UnreadableError(f"{path}: the gzip data is cut or damaged ({error})") from None
    except OSError as error:
        raise UnreadableError(f"cannot read {path}: {error.strerror or error}") from error


def read_text(path: Path, *, max_bytes: int = MAX_FILE_BYTES) -> str:
    pieces: list[str] = []
    with _open(path, max_bytes=max_bytes) as stream:
        size = 0
        while piece := stream.read(1 << 20):
            pieces.append(piece)
            if (size := size + len(piece)) > max_bytes:  # a pipe's size shows only now
                raise _too_large(path, max_bytes)
    text = "".join(pieces)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = 1 + text.count("\n", 0, error.start)
        raise UserError(f"{path}, line {line}: {NOT_UTF8}") from None
    return text


def read_start(path: Path, characters: int = START_CHARACTERS) -> str:
    """Enough of a file to tell what it holds."""
    with _open(path) as stream:
        return stream.read(characters)


def is_text(start: str) -> bool:
    """In any encoding, unlike a database, a picture or compressed data."""
    return not _CONTROL.search(start)


def read_pieces(path: Path) -> Iterator[str]:
    """A file of any size and content. Bytes that are not UTF-8 come as surrogates."""
    with _open(path) as stream:
        yield from iter(partial(stream.read, START_CHARACTERS), "")


def read_lines(path: Path, *, any_length: bool = False) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, each with its number. They are UTF-8, unless damaged."""
    with _open(path) as stream:
        raw, limit = cast(io.BufferedReader, stream.buffer), -1 if any_length else MAX_LINE_BYTES
        lines, start = iter(partial(raw.readline, limit), b""), raw.peek(_BUFFER_BYTES)
        if stream.encoding == "utf-16" or b"\r" in start or b"\n" not in start:
            texts = iter(partial(stream.readline, limit), "")  # which is far slower
            lines = (text.encode(errors="surrogateescape") for text in texts)
        padding = _PADDING.encode()
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n"):
                if 0 < limit <= len(line):
                    raise UserError(
                        f"{path}, line {number}: longer than the limit of {_size(limit)}"
                    )
                line = line.rstrip(_STRAY_BYTES)  # a cut may fall within a character
            if line := line.strip(padding):
                yield number, line


def read_own_lines(path: Path) -> Iterator[bytes]:
    """Of any length. A file that the system cannot read now raises OSError: it is not damaged."""
    try:
        yield from (line for _, line in read_lines(path, any_length=True))
    except UnreadableError as error:
        raise error.__cause__ or error from None


def _too_deep(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: nested deeper than the limit of {MAX_NESTING} levels")


def _nests_too_deeply(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        inside = (one.values() if type(one) is dict else one for one in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """A file's JSON values, one a line or indented, each with the line where it starts."""
    text = read_text(path).rstrip(_PADDING)
    decoder = json.JSONDecoder()
    at, line = 0, 1
    while at < len(text):
        end = at + 1
        if text[at] not in _PADDING:
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                cut = error.pos >= len(text) or error.msg.startswith("Unterminated")
                cause = "the file is cut short" if cut else f"not JSON ({error.msg})"
                raise UserError(f"{path}, line {error.lineno}: {cause}") from None
            except ValueError as error:
                raise UserError(f"{path}, line {line}: not usable JSON ({error})") from None
            except RecursionError:
                raise _too_deep(path, line) from None
            if _nests_too_deeply(value):
                raise _too_deep(path, line)
            yield line, value
        line += text.count("\n", at, end)
        at = end


def is_json_name(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)


def json_files(folder: Path) -> list[Path]:
    """A folder's own JSON files. Hidden ones are editors' and archivers' leavings."""
    return [path for path in _entries(folder) if is_json_name(path) and path.is_file()]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(f"cannot read {folder}: {error.strerror}") from None


def indented_json(content: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


@contextmanager
def replacing(path: Path, *, like: Path | None = None) -> Iterator[IO[bytes]]:
    """A private file that takes the place of `path` once it is whole, and else leaves nothing.

    It gets the owner of `like`, where that is allowed.
    """
    target = path.resolve()
    descriptor, draft = tempfile.mkstemp(prefix=f".{target.name[:100]}.", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            if like:
                with suppress(PermissionError):
                    os.fchown(descriptor, like.stat().st_uid, like.stat().st_gid)
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Results and pages may quote answers and name tenants, so each is its owner's alone."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            with path.open("wb") as stream:
                yield stream
            return
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def write_file(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def append_file(path: Path, content: bytes) -> None:
    """It is private too, and has the content when the call returns."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
