"""Finds trace files, by their content."""

import re
from collections.abc import Iterable
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import json_files, read_start, subfolders

MAX_DEPTH = 3  # how far below a folder its runs are looked for
_KEY = re.compile(r'"(\w+)"\s*:')
_START = re.compile(r'\s*\{"schema": ?\d+, ?"id"')


def starts_a_trace(start: str) -> bool:
    """Whether a file that begins with this text holds traces."""
    if _START.match(start):
        return True
    return set(_KEY.findall(start)) >= {"started_at", "duration_s", "outcome"}


def _find(folder: Path, depth: int = 0) -> list[Path]:
    found = [file for file in json_files(folder) if starts_a_trace(read_start(file))]
    if not found and depth < MAX_DEPTH:
        found = [file for below in subfolders(folder) for file in _find(below, depth + 1)]
    return found


def find_files(runs: Iterable[Path]) -> list[Path]:
    """The trace files of these files and folders, each once.

    A folder gives its own files, oldest first, or failing those its subfolders'.
    """
    files: dict[Path, Path] = {}
    for run in runs:
        if run.is_dir():
            found = _find(run)
        elif not run.exists():
            raise UserError(f"{run}: no such file or folder")
        elif not run.is_file():
            raise UserError(f"{run} is not a regular file: save the run to a file first")
        else:
            found = [run] if starts_a_trace(read_start(run)) else []
        if not found:
            raise UserError(f"{run} holds no traces: `everytoken serve --trace-dir` writes them")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())
