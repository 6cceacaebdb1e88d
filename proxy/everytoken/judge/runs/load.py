"""Finds the files of a run, and tells traces from bench results by their content."""

import re
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import json_files, read_start, subfolders
from everytoken.judge.accuracy.result import find_accuracy, is_accuracy_file
from everytoken.judge.runs.bench import read_bench
from everytoken.judge.runs.run import TIER_RANGES, Run, Slo, Tiers
from everytoken.judge.runs.traces import read_traces
from everytoken.traces._files import MAX_DEPTH, starts_a_trace

_KEY = re.compile(r'"(\w+)"\s*:')
_ACCURACY_HINT = "; to judge accuracy alone, give `compare` two accuracy.json files"


def _kind(file: Path) -> str | None:
    start = read_start(file)
    if starts_a_trace(start):
        return "traces"
    keys = set(_KEY.findall(start))
    if keys >= {"duration", "completed"} or keys >= {"date", "endpoint_type"}:
        return "bench"
    return None


def _find(folder: Path, depth: int = 0) -> dict[Path, str]:
    """A folder's own run files, or failing those its subfolders': some keep a folder per tier."""
    # The benchmark can write each result a second time, in the form of PyTorch's dashboard.
    files = (file for file in json_files(folder) if not file.name.endswith(".pytorch.json"))
    found = {file: kind for file in files if (kind := _kind(file))}
    if not found and depth < MAX_DEPTH:
        for subfolder in subfolders(folder):
            found |= _find(subfolder, depth + 1)
    return found


def _files(path: Path) -> dict[Path, str]:
    if path.is_dir():
        if found := _find(path):
            return found
        hint = _ACCURACY_HINT if find_accuracy(path) else ""
        raise UserError(f"{path} holds no traces and no `vllm bench serve` results{hint}")
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if not path.is_file():
        raise UserError(f"{path} is not a regular file: save the run to a file first")
    if kind := _kind(path):
        return {path: kind}
    if not read_start(path).strip():
        raise UserError(f"{path} is empty")
    hint = _ACCURACY_HINT if is_accuracy_file(path) else ""
    raise UserError(f"{path}, line 1: neither a trace nor a `vllm bench serve` result{hint}")


def load_run(
    path: Path,
    *,
    skip: int = 0,
    tiers: Tiers = TIER_RANGES,
    slo: Slo | None = None,
    outputs: bool = True,
) -> Run:
    """Read a file or a folder. A run that is returned has at least one request.

    `skip` drops each tier's first arrivals from traces; a bench result never holds its warm-ups.
    `tiers` are those of the gate that will judge the run: `Gate.named_ranges`.
    Without `outputs`, token ids are not read, and the run's outputs cannot be compared.
    """
    found = _files(path)
    traces = [file for file, kind in found.items() if kind == "traces"]
    results = [file for file, kind in found.items() if kind == "bench"]
    folders = sorted({str(file.parent) for file in traces})
    if len(folders) > 1:
        raise UserError(f"{path} holds several runs ({', '.join(folders)}): name one")
    if traces:
        run = read_traces(path, traces, skip=skip, tiers=tiers, slo=slo or Slo(), outputs=outputs)
        if results:
            names = ", ".join(str(file) for file in results)
            run.warnings.append(f"{path} holds traces, so its bench results are unused: {names}")
    else:
        run = read_bench(path, results, tiers=tiers, slo=slo or Slo())
    if not len(run.rows) and not any(batch.requests for batch in run.batches):
        if run.skipped:
            raise UserError(f"{path}: --skip {skip} leaves none of its {run.skipped} requests")
        raise UserError("; ".join([f"{path} holds no requests", *run.warnings[:1]]))
    return run
