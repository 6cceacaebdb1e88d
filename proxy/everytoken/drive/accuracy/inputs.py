"""Reads the user's task files and saved predictions."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from everytoken.drive.accuracy.metrics import listed_items
from everytoken.drive.accuracy.tasks import RECALL, Answer, Sample, Task
from everytoken.errors import UserError
from everytoken.files import read_json_values

_Row = TypeVar("_Row", Sample, Answer)


def read_rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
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


def _is_rulers(task: Task, row: dict[str, Any], file: Path) -> bool:
    """RULER's own rows have `outputs`, and OpenCompass names its RULER files so."""
    is_contests = "target_list" in row or "target_text" in row
    is_rulers = ("outputs" in row and not is_contests) or file.name.lower().startswith("ruler_")
    return task.template is None and (is_rulers or row.get("metric") == RECALL)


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


def _samples(task: Task, file: Path) -> list[Sample]:
    samples = []
    for place, row in read_rows(file):
        if task.template is None:
            prompt = _text(task, place, row, "input" if "outputs" in row else "prompt")
            if row.get("answer_prefix"):  # which RULER sends right after the input
                prompt += _text(task, place, row, "answer_prefix")
            gold = _gold(task, place, row, "target_list", "target_text", "outputs")
        else:
            if "prompt" in row:
                prompt = _text(task, place, row, "prompt")
            else:
                fields = [name for name in ("context", "input") if f"{{{name}}}" in task.template]
                prompt = task.template.format(**{f: _text(task, place, row, f) for f in fields})
            gold = _gold(task, place, row, "answers")
        is_rulers = _is_rulers(task, row, file)
        samples.append(Sample(prompt=prompt, gold=gold, metric=RECALL if is_rulers else None))
    return samples


def _answers(task: Task, file: Path) -> list[Answer]:
    answers = []
    for place, row in read_rows(file):
        if "prediction" not in row and "pred" not in row:
            raise UserError(
                f"{place}: no `prediction`; to run a task file, give a URL and --data {file}"
            )
        gold = _gold(task, place, row, "gold", "answers", "target_list", "target_text", "outputs")
        prediction = None if row.get("error") else row.get("prediction", row.get("pred"))
        metric = RECALL if _is_rulers(task, row, file) else None
        own = {"prediction": prediction, "gold": gold, "metric": metric}
        try:
            answers.append(msgspec.convert(row | own, Answer))
        except msgspec.ValidationError as error:
            raise UserError(f"{place}: {error}") from None
    return answers


def _pooled(
    task: Task, files: Sequence[Path], read: Callable[[Task, Path], list[_Row]]
) -> list[_Row]:
    """A row of each file in turn, so that the first few are of them all."""
    turns = zip_longest(*(read(task, file) for file in files))
    rows = [row for turn in turns for row in turn if row is not None]
    if len({row.metric for row in rows}) > 1:
        raise UserError(
            f"{task.name} has rows that RULER scores by {RECALL} and others that are scored as a "
            f"{task.metric} ({', '.join(map(str, files))}): give one kind"
        )
    return rows


def read_samples(task: Task, files: Sequence[Path]) -> list[Sample]:
    return _pooled(task, files, _samples)


def read_answers(task: Task, files: Sequence[Path]) -> list[Answer]:
    return _pooled(task, files, _answers)
