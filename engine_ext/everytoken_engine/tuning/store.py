"""Saved choices: one file for each machine, model shape and request."""

import contextlib
import copy
import hashlib
import os
from pathlib import Path

import msgspec
import torch
import triton

import everytoken_kernels
from everytoken_engine import compat
from everytoken_engine.log import logger
from everytoken_engine.settings import Request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Result, Trial, run_trial


class SavedChoice(msgspec.Struct):
    machine: dict[str, str]
    model: str
    request: str
    results: list[Result]  # as the last start used them
    schema: int = 1


class _File(SavedChoice):
    trials: dict[str, Result] = {}  # by case, before any kernel's loss is applied to another


def machine() -> dict[str, str]:
    """What a saved choice depends on, besides the model."""
    source = hashlib.sha256()
    for package in (Path(everytoken_kernels.__file__).parent, Path(__file__).parents[1]):
        for path in sorted(package.rglob("*.py")):
            source.update(path.read_bytes())
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "runtime": runtime,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "vllm": compat.version(),
        "kernels": source.hexdigest()[:12],
    }


def folder() -> Path:
    return compat.cache_root() / "everytoken"


def _load(path: Path, kind: type[SavedChoice]) -> SavedChoice | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        saved = msgspec.json.decode(path.read_bytes(), type=kind)
        return saved if saved.schema == 1 else None
    return None


def saved_choices() -> list[SavedChoice]:
    """Those made on this card with these libraries, by any release of ours, oldest first."""
    here = machine() | {"kernels": ""}
    paths = sorted(folder().glob("choice-*.json"), key=os.path.getmtime)
    found = (_load(path, SavedChoice) for path in paths)
    return [each for each in found if each and each.machine | {"kernels": ""} == here]


class Tuner:
    """Runs each trial once for this machine, these shapes and this request."""

    def __init__(self, *, shapes: object, request: Request, model: str, device: str) -> None:
        self._timed, self._device = request.timed, device
        self._file = _File(machine=machine(), model=model, request=str(request), results=[])
        key = hashlib.sha256(repr((self._file.machine, shapes, request)).encode()).hexdigest()
        self._path = folder() / f"choice-{key[:16]}.json"
        self._saved = _load(self._path, _File)
        if isinstance(self._saved, _File):
            logger.info("everytoken: using the choice of kernels saved in %s", self._path)
            self._file.trials = dict(self._saved.trials)
        self._announced: set[str] = set()

    def run(self, trial: Trial) -> Result:
        key = repr(trial.checked)
        if key not in self._file.trials:
            if trial.kernel not in self._announced:
                self._announced.add(trial.kernel)
                logger.info("everytoken: trying %s on this card", trial.kernel)
            self._file.trials[key] = run_trial(trial, timed=self._timed, device=self._device)
        return copy.copy(self._file.trials[key])

    def save(self, choice: Choice) -> None:
        self._file.results = choice.results
        if self._file == self._saved:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(self._file)))
            partial.replace(self._path)
            self._saved = copy.deepcopy(self._file)
        except OSError as error:
            logger.warning(
                "everytoken: the next start will choose again, and may differ: %s", error
            )
