"""Reads the user's task files and saved predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from everytoken.drive.accuracy.metrics import listed_items
from everytoken.drive.accuracy.tasks import TASKS, Answer, Sample, Task
from everytoken.errors import UserError
from everytoken.files import json_files, read_json_values

_NAMES = ", ".join(TASKS)


def _rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place. A JSON list, or OpenCompass's numbered mapping, is rows too."""
    empty = True
    for line, value in read_json_values(file):
        if isinstance(value, dict) and value and all(key.isdecimal() for key in value):
            value = list(value.values())
        several = isinstance(value, list)
        for number, row in enumerate(value if several else [value], 1):
            place = f"{file}, row {number}" if several else f"{file}, line {line}"
            if not isinstance(row, dict):
                raise UserError(f"{place}: expected a JSON object")
            empty = False
            yield place, row
    if empty:
        raise UserError(f"{file} is empty")


def _task_named(name: str) -> str | None:
    name = name.lower().replace("-", "_")
    return next((task.name for task in TASKS.values() if name.startswith(task.file_names)), None)


def _in_folder(folder: Path, wanted: Sequence[str]) -> Iterator[tuple[str, Path]]:
    found = defaultdict(list)
    for file in json_files(folder):
        if name := _task_named(file.name):
            found[name].append(file)
    if not found:
        raise UserError(f"{folder} holds no JSON file named after a task ({_NAMES})")
    for name, files in found.items():
        if name in wanted or not wanted:
            # LongBench's own folder has hotpotqa_e beside hotpotqa.
            exact = [file for file in files if file.name.lower().split(".")[0] == name]
            yield from ((name, file) for file in exact or files)


def _task_of(file: Path, wanted: Sequence[str]) -> str:
    dataset = next(_rows(file))[1].get("dataset")
    if name := _task_named(str(dataset)) or _task_named(file.name):
        return name
    if len(wanted) == 1:
        return wanted[0]
    raise UserError(f"{file}: begin its name with its task ({_NAMES}), or give one --task")


def task_files(paths: Sequence[Path], wanted: Sequence[str]) -> dict[str, Path]:
    """The file of each task among files and folders; of the `wanted` tasks only, if any."""
    files: dict[str, Path] = {}
    for path in paths:
        found = _in_folder(path, wanted) if path.is_dir() else [(_task_of(path, wanted), path)]
        for name, file in found:
            if files.setdefault(name, file) != file:
                raise UserError(f"{files[name]} and {file} are both for {name}: name one")
    return {name: files[name] for name in wanted or TASKS if name in files}


def _gold(task: Task, place: str, row: dict[str, Any], *fields: str) -> list[str]:
    value = next((row[field] for field in fields if row.get(field) not in (None, [], "")), None)
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str | int) for item in items):
        gold = [str(item) for item in items]
        if task.template is None and not isinstance(value, list):
            gold = listed_items(gold[0])
        if gold:
            return gold
    named = " or ".join(f"`{field}`" for field in fields[:2])
    raise UserError(f"{place}: {task.name} needs the reference in {named}, as text or a list")


def _text(task: Task, place: str, row: dict[str, Any], field: str) -> str:
    value = row.get(field)
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{place}: {task.name} needs text in `{field}`")
    return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair


def read_samples(task: Task, file: Path) -> list[Sample]:
    samples = []
    for place, row in _rows(file):
        if task.template is None:
            # RULER's own generator writes `input` and `outputs`.
            prompt = _text(task, place, row, "input" if "outputs" in row else "prompt")
            gold = _gold(task, place, row, "target_list", "target_text", "outputs")
        else:
            if "prompt" in row:
                prompt = _text(task, place, row, "prompt")
            else:
                fields = [name for name in ("context", "input") if f"{{{name}}}" in task.template]
                prompt = task.template.format(**{f: _text(task, place, row, f) for f in fields})
            gold = _gold(task, place, row, "answers")
        samples.append(Sample(prompt, gold))
    return samples


def read_answers(task: Task, file: Path) -> list[Answer]:
    answers = []
    for place, row in _rows(file):
        if "prediction" not in row and "pred" not in row:
            raise UserError(
                f"{place}: no `prediction`; to run a task file, give a URL and --data {file}"
            )
        gold = _gold(task, place, row, "gold", "answers", "target_list", "target_text", "outputs")
        prediction = None if row.get("error") else row.get("prediction", row.get("pred"))
        try:
            answers.append(msgspec.convert({**row, "prediction": prediction, "gold": gold}, Answer))
        except msgspec.ValidationError as error:
            raise UserError(f"{place}: {error}") from None
    return answers
