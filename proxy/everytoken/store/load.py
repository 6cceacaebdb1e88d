"""Finds the files of a run, and tells traces from bench results by their content."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import START_CHARACTERS, json_files, read_start, read_text, subfolders
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.accuracy import find_accuracy, is_accuracy_file
from everytoken.store.bench import read_bench
from everytoken.store.discovery import MAX_DEPTH, starts_a_trace
from everytoken.store.run import TIER_RANGES, Run, Slo, Tiers
from everytoken.store.trace_rows import read_traces

_KEY = re.compile(r'"(\w+)"\s*:')
_KEYS_OF_RUNS = {"total_output_tokens", "chunk_at_us"}
_ACCURACY_HINT = "; to judge accuracy alone, give `compare` two accuracy.json files"


def _kind(start: str) -> str | None:
    if starts_a_trace(start):
        return "traces"
    keys = set(_KEY.findall(start))
    if keys >= {"duration", "completed"} or keys >= {"date", "endpoint_type"}:
        return "bench"
    return None


def _damage(file: Path, start: str) -> str | None:
    """What is wrong with a JSON file that is no run, if it is more than a file of another kind."""
    if file.name.endswith(".failure.json"):
        return "records a benchmark that failed"
    if not start.strip():
        return "is empty"
    if _KEYS_OF_RUNS & set(_KEY.findall(start)):
        return "lacks some keys of a run"
    try:
        json.JSONDecoder().raw_decode(start.lstrip())
    except (ValueError, RecursionError):
        if len(start) < START_CHARACTERS or start.lstrip()[0] not in "[{":
            return "is cut short or is not JSON"
    return None


def _find(folder: Path, warnings: list[str], depth: int = 0) -> dict[Path, str]:
    """A folder's own run files, or failing those its subfolders': some keep a folder per tier."""
    found = {}
    files = json_files(folder)
    is_swept = any(file.name.startswith("run=") for file in files)
    for file in files:
        # The benchmark can write each result again for PyTorch, and its sweep keeps the warm-up.
        if file.name.endswith(".pytorch.json") or (is_swept and file.name == "warmup.json"):
            continue
        start = read_start(file)
        if kind := _kind(start):
            found[file] = kind
        elif damage := _damage(file, start):
            warnings.append(f"{file} {damage}, and is left out")
    if not found and depth < MAX_DEPTH:
        for subfolder in subfolders(folder):
            found |= _find(subfolder, warnings, depth + 1)
    return found


def _files(path: Path, warnings: list[str]) -> dict[Path, str]:
    if path.is_dir():
        if found := _find(path, warnings):
            return found
        hint = _ACCURACY_HINT if find_accuracy(path) else "".join(f"; {w}" for w in warnings[-1:])
        raise UserError(f"{path} holds no traces and no `vllm bench serve` results{hint}")
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if not path.is_file():
        raise UserError(f"{path} is not a regular file: save the run to a file first")
    start = read_start(path)
    if kind := _kind(start):
        return {path: kind}
    if not start.strip():
        raise UserError(f"{path} is empty")
    hint = _ACCURACY_HINT if is_accuracy_file(path) else ""
    raise UserError(f"{path}, line 1: neither a trace nor a `vllm bench serve` result{hint}")


def _doubts_of_replay(folder: Path) -> list[str]:
    """What `everytoken replay` noted beside its traces."""
    try:
        summary = json.loads(read_text(folder / "replay.json"))
    except (UserError, ValueError, RecursionError):  # `_find` has named a damaged one
        return []
    doubts = []
    if isinstance(summary, dict) and summary.get("interrupted"):
        doubts.append(f"{folder}: the replay was interrupted, so it covers only the start")
    if isinstance(summary, dict) and summary.get("kept_up") is False:
        doubts.append(f"{folder}: the replayer could not keep up, which changed the load")
    return doubts


def load_run(
    paths: Path | Sequence[Path],
    *,
    skip: int = 0,
    tiers: Tiers = TIER_RANGES,
    slo: Slo | None = None,
    selection: Selection = EVERYTHING,
    by: str | None = None,
    outputs: bool = True,
    is_fleet: bool = False,
) -> Run:
    """Read files and folders as one run, which has at least one request.

    `skip` drops each tier's first arrivals from traces; a bench result never holds its warm-ups.
    `tiers` are those of the gate that will judge the run: `Gate.named_ranges`.
    Without `outputs`, token ids are not read, and the run cannot be compared.
    With `is_fleet`, a folder's subfolders are replicas, and not several runs.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    name = ", ".join(map(str, paths))
    warnings: list[str] = []
    files: dict[str, dict[Path, Path]] = {"traces": {}, "bench": {}}
    for path in paths:
        found = _files(path, warnings)
        folders = sorted({str(file.parent) for file, kind in found.items() if kind == "traces"})
        if len(folders) > 1 and not is_fleet:
            raise UserError(
                f"{path} holds several runs ({', '.join(folders)}): name one, or name each to "
                "`report` if they are replicas"
            )
        for file, kind in found.items():
            files[kind].setdefault(file.resolve(), file)
    traces, results = list(files["traces"].values()), list(files["bench"].values())
    if traces:
        run = read_traces(
            name,
            traces,
            skip=skip,
            tiers=tiers,
            slo=slo or Slo(),
            selection=selection,
            by=by,
            is_compared=outputs,
        )
        if run.replay:
            warnings += _doubts_of_replay(traces[0].parent)
        if results:
            unused = ", ".join(map(str, results))
            warnings.append(f"{name} holds traces, so its bench results are unused: {unused}")
    elif selection or by:
        raise UserError(
            f"{name} holds bench results, which have no clock and no tenants: "
            "--since, --until, --tenant and --by need traces"
        )
    else:
        run = read_bench(name, results, tiers=tiers, slo=slo or Slo(), merges=len(paths) > 1)
    run.warnings.extend(warnings)
    if not len(run.rows) and not run.usage and not any(batch.requests for batch in run.batches):
        if run.skipped:
            raise UserError(f"{name}: --skip {skip} leaves none of its {run.skipped} requests")
        raise UserError("; ".join([f"{name} holds no requests", *run.warnings[:1]]))
    return run
