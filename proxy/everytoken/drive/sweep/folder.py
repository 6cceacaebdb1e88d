"""A sweep's folder. A step is done once its file is there, which is all that resuming needs."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from everytoken.drive.accuracy.tasks import digest
from everytoken.drive.sweep.configuration import Configuration
from everytoken.drive.sweep.plan import Plan
from everytoken.drive.sweep.prompts import Workload
from everytoken.drive.sweep.variants import Variant
from everytoken.errors import UserError
from everytoken.files import indented_json, read_text, write_file
from everytoken.launch.vllm_options import installed_options
from everytoken.store.accuracy import FILE_NAME as ACCURACY_FILE

DRAFT = ".draft-"
REPLAY = "replay"  # the one tier of a sweep whose load is a recording

_SCHEMA = 1
_VARIANT = "variant.json"
_RESULTS = "tier-*.json"
_ENGINE_VARIABLES = ("EVERYTOKEN_", "VLLM_")
_Stored = TypeVar("_Stored")


class _Versioned(msgspec.Struct):
    schema: int


class _Settings(_Versioned):
    digests: dict[str, str]  # flags and variables may hold keys, so their text is not kept
    accuracy: str | None
    vllm: str | None = None


class _Started(_Versioned):
    changes: str  # a digest too
    configuration: Configuration


def save(path: Path, content: msgspec.Struct) -> None:
    write_file(path, indented_json(content))


def _load(path: Path, kind: type[_Stored]) -> _Stored | None:
    if not path.exists():
        return None
    text = read_text(path)
    try:
        if (schema := msgspec.json.decode(text, type=_Versioned).schema) != _SCHEMA:
            raise UserError(f"{path}: schema {schema} is unknown here; upgrade everytoken")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is not a sweep's ({error}): choose another --out") from None


class VariantFolder:
    """It is also a run, for `report` and `compare`."""

    def __init__(self, sweep: Path, variant: Variant) -> None:
        self.path = sweep / variant.name
        self.traces = self.path / "traces"
        self.accuracy = self.path / "accuracy" / ACCURACY_FILE
        self._changes = digest([variant.flags, variant.env])
        self._file = self.path / _VARIANT
        started = _load(self._file, _Started)
        is_same = started is not None and started.changes == self._changes
        if not is_same and any(self.path.glob(_RESULTS)):
            raise UserError(f"{self.path} holds another variant's results: remove it, or rename")
        self.configuration = started.configuration if started and is_same else None
        for draft in self.path.glob(f"{DRAFT}*"):  # left by a kill
            shutil.rmtree(draft, ignore_errors=True)

    def result(self, tier: str) -> Path:
        return self.path / f"tier-{quote(tier, safe='+')}.json"

    def clear(self) -> None:
        for file in self.path.glob(_RESULTS):
            file.unlink()
        if self.traces.exists():
            shutil.rmtree(self.traces)

    def started(self, configuration: Configuration) -> None:
        if self.configuration != configuration and any(self.path.glob(_RESULTS)):
            raise UserError(
                f"its engine differs from the one that {self.path} was begun with: remove it"
            )
        self.configuration = configuration
        save(self._file, _Started(_SCHEMA, self._changes, configuration))


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings = path / "sweep.json"
        self._workload = path / "workload.json"
        self.ranking = path / "ranking.json"

    @contextlib.contextmanager
    def claimed(self, plan: Plan) -> Iterator[None]:
        """Keep other sweeps out, and refuse to mix results of different settings."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(f"cannot use --out {self.path}: {cause}") from None
        try:
            with contextlib.suppress(OSError):  # a file system without locks
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(f"another sweep is running in {self.path}") from None
            self._keep_settings(plan)
            yield
        finally:
            os.close(descriptor)

    def latest_result(self) -> Path:
        return max(self.path.glob(f"*/{_RESULTS}"), key=lambda file: file.stat().st_mtime_ns)

    def load_workload(self) -> Workload | None:
        return _load(self._workload, Workload)

    def save_workload(self, workload: Workload) -> None:
        save(self._workload, workload)

    def _keep_settings(self, plan: Plan) -> None:
        now = {name: digest(value) for name, value in _settings_of(plan).items()}
        stored = _load(self._settings, _Settings)
        accuracy = digest(plan.accuracy.plan()) if plan.accuracy else None
        stale: list[Path] = []
        if stored is None:
            for path in (self._workload, self.ranking):
                if path.exists():
                    raise UserError(f"{path} is in the way: choose another --out")
            stored = _Settings(_SCHEMA, now, None)
        names = now.keys() | stored.digests.keys()
        changed = sorted(name for name in names if now.get(name) != stored.digests.get(name))
        vllm = installed_options().version
        if stored.vllm not in (None, vllm):
            changed.append(f"vLLM {stored.vllm}")
        if changed:
            if any(self.path.glob(f"*/{_RESULTS}")):
                raise UserError(
                    f"{self.path} holds a sweep with other settings ({', '.join(changed)}): "
                    "choose another --out"
                )
            # Nothing was measured, so a corrected command may use the folder.
            stale += [self._workload, *self.path.glob(f"*/{_VARIANT}")]
        if accuracy and accuracy != stored.accuracy:
            # The answers stay in their journal, and those that still apply are used again.
            variants = (file.parent for file in self.path.glob(f"*/{_VARIANT}"))
            stale += [folder / "accuracy" / ACCURACY_FILE for folder in variants]
        for path in (*stale, self.ranking):
            path.unlink(missing_ok=True)
        save(self._settings, _Settings(_SCHEMA, now, accuracy or stored.accuracy, vllm))


def _load_of(plan: Plan) -> dict[str, object]:
    if plan.recording:
        words = [*plan.recording.arguments(), *plan.recording.weight_options()]
        return {"--replay": [str(plan.recording.path.resolve()), *words]}
    return {"tiers": {name: str(tier.prompt_tokens) for name, tier in plan.gate.tiers.items()}}


def _settings_of(plan: Plan) -> dict[str, object]:
    """All that a stored benchmark depends on, by the names that a user knows."""
    launch = plan.launch_of(plan.baseline)
    return {
        "MODEL": launch.model,
        "--profile": plan.profile,
        "vLLM flags": [launch.settings, launch.unknown],
        **_load_of(plan),
        "--prompts": plan.prompts,
        **{f"--{name.replace('_', '-')}": value for name, value in asdict(plan.load).items()},
        **{name: value for name, value in launch.env.items() if name.startswith(_ENGINE_VARIABLES)},
    }
