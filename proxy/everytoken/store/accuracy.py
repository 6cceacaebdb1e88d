"""What `everytoken accuracy` found. As JSON, `AccuracyResult` is the file `accuracy.json`."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from everytoken.errors import UserError
from everytoken.files import read_json_values, read_start

SCHEMA = 1
FILE_NAME = "accuracy.json"
_KIND = re.compile(r'"kind"\s*:\s*"accuracy"')


class TaskResult(msgspec.Struct, kw_only=True):
    metric: str
    score: float | None  # out of 100, over the answered samples
    answered: int
    failed: int
    cut_off: int = 0  # answers that ended at the token limit
    mean_prompt_tokens: float | None = None
    errors: dict[str, int] = {}  # why requests failed, and how many for each cause
    contest_zeros: list[int] = []  # rows, from 1, that score here and would not in the contest
    # Each sample's score out of 1, or null if its request failed, by an id that pairs results.
    samples: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1)] | None]


class Perplexity(msgspec.Struct, kw_only=True):
    value: Annotated[float, msgspec.Meta(gt=0)] | None  # null unless the whole text was measured
    tokens: int
    text_hash: str
    errors: dict[str, int] = {}
    top_tokens: list[str] = []  # the likeliest token at each position


class AccuracyResult(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    kind: Literal["accuracy"] = "accuracy"
    model: str | None = None
    tasks: dict[str, TaskResult] = {}
    perplexity: Perplexity | None = None

    @property
    def complete(self) -> bool:
        unmeasured = self.perplexity is not None and self.perplexity.value is None
        return not unmeasured and not any(task.failed for task in self.tasks.values())


def is_accuracy_file(path: Path) -> bool:
    return path.is_file() and _KIND.search(read_start(path)) is not None


def find_accuracy(folder: Path) -> Path | None:
    """The result kept in a folder, or in its subfolder `accuracy`."""
    places = (folder, folder / "accuracy")
    files = (place / name for place in places for name in (FILE_NAME, f"{FILE_NAME}.gz"))
    return next((file for file in files if file.is_file()), None)


def load_accuracy(path: Path) -> AccuracyResult:
    """Read a result from its file, or from the folder that `accuracy --out` named."""
    file = find_accuracy(path) if path.is_dir() else path
    if file is None:
        raise UserError(f"{path} holds no {FILE_NAME}: `everytoken accuracy --out` writes one")
    line, fields = next(read_json_values(file), (1, None))
    if not isinstance(fields, dict) or fields.get("kind") != "accuracy":
        raise UserError(f"{file}, line {line}: not a result of `everytoken accuracy`")
    if fields.get("schema") != SCHEMA:
        raise UserError(
            f"{file}: schema {fields.get('schema')!r} is unknown to this version; "
            "upgrade everytoken"
        )
    try:
        return msgspec.convert(fields, AccuracyResult)
    except msgspec.ValidationError as error:
        raise UserError(f"{file}, line {line}: a damaged accuracy result: {error}") from None
