"""Decides what to ask, and reads every input before the first request is sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from everytoken.drive.accuracy.generate import GENERATORS, SHORTEST, generate
from everytoken.drive.accuracy.inputs import read_answers, read_samples
from everytoken.drive.accuracy.layouts import DATA, PREDICTIONS, task_files
from everytoken.drive.accuracy.tasks import TASKS, Sample, score_answers
from everytoken.errors import UserError
from everytoken.files import read_text
from everytoken.store.accuracy import AccuracyResult

DEFAULT_LENGTH, DEFAULT_GENERATED = 8192, 30
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Plan:
    samples: dict[str, list[Sample]]
    windows: list[str] = field(default_factory=list)  # the text for perplexity, in pieces


def _check_names(tasks: Sequence[str]) -> None:
    for name in tasks:
        if name not in TASKS:
            raise UserError(f"no task is called {name}: choose from {', '.join(TASKS)}")


def _windows(path: Path, length: int) -> list[str]:
    text = read_text(path).strip()
    if len(text.split()) < 2 and len(text) < 16:
        raise UserError(f"{path} has too little text for a perplexity")
    # Equal pieces, each cut at a space if there is one near: a short last piece would lack context.
    count = -(-len(text) // (length * _CHARACTERS_PER_TOKEN))
    cuts = [len(text) * index // count for index in range(1, count)]
    cuts = [space if (space := text.rfind(" ", cut - 40, cut)) > 0 else cut for cut in cuts]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def make_plan(
    *,
    data: Sequence[Path] = (),
    tasks: Sequence[str] = (),
    perplexity: Path | None = None,
    length: int = DEFAULT_LENGTH,
    samples: int | None = None,
    seed: int = 0,
) -> Plan:
    """Without `tasks`: those with a file and those that can be generated, or perplexity alone."""
    _check_names(tasks)
    if length < SHORTEST:
        raise UserError(f"--length must be at least {SHORTEST}")
    files = task_files(data, tasks, preferred=DATA)
    if not tasks and (data or perplexity is None):
        tasks = [name for name in TASKS if name in files or name in GENERATORS]
    chosen = {}
    for name in tasks:
        if name in files:
            chosen[name] = read_samples(TASKS[name], files[name])[:samples]
        elif name in GENERATORS:
            count = samples or DEFAULT_GENERATED
            chosen[name] = generate(name, length=length, count=count, seed=seed)
        else:
            raise UserError(f"{name} needs LongBench's file: give --data {name}.jsonl")
    return Plan(chosen, _windows(perplexity, length) if perplexity else [])


def score_saved(
    path: Path, tasks: Sequence[str] = (), samples: int | None = None
) -> AccuracyResult:
    """Score a file or a folder of predictions, such as a measurement leaves."""
    _check_names(tasks)
    files = task_files([path], tasks, preferred=PREDICTIONS)
    if missing := [name for name in tasks if name not in files]:
        raise UserError(f"{path} holds no predictions for {', '.join(missing)}")
    answers = {name: read_answers(TASKS[name], files[name])[:samples] for name in files}
    return AccuracyResult(tasks={name: score_answers(TASKS[name], answers[name]) for name in files})
