"""Finds each task's files, where LongBench, RULER and OpenCompass put them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from everytoken.drive.accuracy.inputs import read_rows
from everytoken.drive.accuracy.tasks import TASKS
from everytoken.errors import UserError
from everytoken.files import json_files, subfolders

DATA, PREDICTIONS = ("data",), ("predictions", "pred")  # subfolders that hold what is looked for

_NAMES = ", ".join(TASKS)
_SUBSETS = ("validation", "test")  # RULER writes TASK/validation.jsonl
_MAX_DEPTH = 4


def _stem(file: Path) -> str:
    return file.name.lower().split(".")[0]


def _task_named(name: str) -> str | None:
    name = re.sub(r"^(longbench|ruler)_", "", name.lower().replace("-", "_"))  # as OpenCompass does
    return next((task.name for task in TASKS.values() if name.startswith(task.file_names)), None)


def _task_by_path(file: Path) -> str | None:
    return _task_named(file.resolve().parent.name if _stem(file) in _SUBSETS else file.name)


def _own_files(folder: Path) -> list[Path]:
    below = (file for sub in subfolders(folder) for file in json_files(sub))
    files = [*json_files(folder), *(file for file in below if _stem(file) in _SUBSETS)]
    return [file for file in files if _task_by_path(file)]


def _find(folder: Path, preferred: Sequence[str], depth: int = 0) -> dict[Path, list[Path]]:
    """The folders that hold task files, each with those."""
    below = subfolders(folder)
    named = [sub for sub in below if sub.name in preferred]
    if not (named and preferred == PREDICTIONS) and (files := _own_files(folder)):
        return {folder: files}
    found: dict[Path, list[Path]] = {}
    for sub in (named or below) if depth < _MAX_DEPTH else ():
        found |= _find(sub, preferred, depth + 1)
    return found


def _in_folder(folder: Path, preferred: Sequence[str]) -> dict[str, list[Path]]:
    found = _find(folder, preferred)
    if not found:
        raise UserError(f"{folder} holds no JSON file named after a task ({_NAMES})")
    if len(found) > 1:
        raise UserError(f"{folder} holds several sets ({', '.join(map(str, found))}): name one")
    by_task = defaultdict(list)
    for file in next(iter(found.values())):
        by_task[str(_task_by_path(file))].append(file)
    for name, files in by_task.items():
        # LongBench's own folder has hotpotqa_e beside hotpotqa.
        exact = [file for file in files if _stem(file).removeprefix("longbench_") == name]
        by_task[name] = exact or files
    return by_task


def _task_of(file: Path, wanted: Sequence[str]) -> str:
    dataset = next(read_rows(file))[1].get("dataset")
    if name := _task_named(str(dataset)) or _task_by_path(file):
        return name
    if len(wanted) == 1:
        return wanted[0]
    raise UserError(f"{file}: begin its name with its task ({_NAMES}), or give one --task")


def task_files(
    paths: Sequence[Path], wanted: Sequence[str], *, preferred: Sequence[str]
) -> dict[str, list[Path]]:
    """The files of each task among files and folders; of the `wanted` tasks only, if any."""
    files: dict[str, dict[tuple[Path, str], Path]] = defaultdict(dict)
    for path in paths:
        found = _in_folder(path, preferred) if path.is_dir() else {_task_of(path, wanted): [path]}
        for name, listed in found.items():
            for file in listed if name in wanted or not wanted else ():
                known = files[name].setdefault((file.resolve().parent, _stem(file)), file)
                if not known.samefile(file):  # such as a file and its gzipped copy
                    raise UserError(f"{known} and {file} are both for {name}: name one")
    return {name: list(files[name].values()) for name in wanted or TASKS if name in files}
