"""The public reader: traces one at a time, in constant memory."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec

from everytoken.meter.record import Record
from everytoken.traces._files import find_files
from everytoken.traces._lines import read_records

# Not strict: a trace that went through a data frame has counts such as 6000.0.
_decode = msgspec.json.Decoder(Record, strict=False).decode


class ReadWarning(UserWarning):
    """A line was left out because it is cut short, as by a crash or a full disk."""


def read(run: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Iterator[Record]:
    """The traces of files and folders: file by file, and in each in the order that they ended.

    A path that holds no traces raises `ReadError` at once. A damaged line raises it when reached.
    A key that an earlier release did not write has its default, which is None where unknown.
    """
    return _traces(find_files(map(Path, (run, *more))))


def _traces(files: list[Path]) -> Iterator[Record]:
    for file in files:
        left_out: list[str] = []
        for _, record in read_records(file, decode=_decode, warnings=left_out):
            yield record
        for message in left_out:
            warnings.warn(message, ReadWarning, stacklevel=2)
