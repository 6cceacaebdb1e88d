"""Finds the files of a run, and tells traces from bench results by their content."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import START_CHARACTERS, read_start
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.accuracy import find_accuracy, is_accuracy_file
from everytoken.store.bench import read_bench
from everytoken.store.columns import COLUMNS
from everytoken.store.discovery import Found, find, find_keys
from everytoken.store.replayed import read_replayed
from everytoken.store.run import TIER_RANGES, Run, Slo, Tiers
from everytoken.store.trace_rows import read_traces

_KEYS_OF_RUNS = {"total_output_tokens", "chunk_at_us"}
_ACCURACY_HINT = "; to judge accuracy alone, give `compare` two accuracy.json files"


def _is_bench(start: str) -> bool:
    keys = set(find_keys(start))
    return keys >= {"duration", "completed"} or keys >= {"date", "endpoint_type"}


def _damage(file: Path, start: str) -> str | None:
    """What is wrong with a JSON file that is no run, if it is more than a file of another kind."""
    if file.name.endswith(".failure.json"):
        return "records a benchmark that failed"
    if not start.strip():
        return "is empty"
    if _KEYS_OF_RUNS & set(find_keys(start)):
        return "lacks some keys of a run"
    try:
        json.JSONDecoder().raw_decode(start.lstrip())
    except (ValueError, RecursionError):
        if len(start) < START_CHARACTERS or start.lstrip()[0] not in "[{":
            return "is cut short or is not JSON"
    return None


def _bench_results(found: Found, warnings: list[str]) -> list[Path]:
    """A folder's own, or failing those its subfolders': some keep a folder per tier."""
    results: list[Path] = []
    swept = {file.parent for file in found.others if file.name.startswith("run=")}
    for file in found.others:
        # The benchmark can write each result again for PyTorch, and its sweep keeps the warm-up.
        is_extra = file.name.endswith(".pytorch.json") or (
            file.parent in swept and file.name == "warmup.json"
        )
        is_below = any(result.parent in file.parents[1:] for result in results)
        if file not in found.runs and (is_extra or (is_below and file.parent not in found.runs)):
            continue
        if _is_bench(start := read_start(file)):
            results.append(file)
        elif damage := _damage(file, start):
            warnings.append(f"{file} {damage}, and is left out")
    return results


def _no_run(path: Path, warnings: list[str]) -> UserError:
    if path.is_dir():
        hint = _ACCURACY_HINT if find_accuracy(path) else "".join(f"; {w}" for w in warnings[-1:])
        return UserError(f"{path} holds no traces and no `vllm bench serve` results{hint}")
    if not read_start(path).strip():
        return UserError(f"{path} is empty")
    hint = _ACCURACY_HINT if is_accuracy_file(path) else ""
    return UserError(f"{path}, line 1: neither a trace nor a `vllm bench serve` result{hint}")


def _doubts_of_replays(found: Found) -> Iterator[str]:
    """What `everytoken replay` noted beside its traces."""
    folders = sorted({file.parent for file in found.traces})
    for folder in folders:
        if not (replayed := read_replayed(folder)):
            continue
        # The other folders of a parent are replicas, which a replay is not.
        for run in found.runs:
            beside = [str(other) for other in folders if other.is_relative_to(run)]
            if str(folder) in beside and beside[1:]:
                raise UserError(f"{run} holds several runs ({', '.join(beside)}): name one")
        if replayed.ending != "finished":
            yield f"{folder}: the replay was {replayed.ending}, so it covers only the start"
        if replayed.kept_up is False:
            yield f"{folder}: the replayer could not keep up, which changed the load"


def load_run(
    paths: Path | Sequence[Path],
    *,
    skip: int = 0,
    tiers: Tiers = TIER_RANGES,
    slo: Slo | None = None,
    selection: Selection = EVERYTHING,
    keys: Iterable[str] = COLUMNS,
    outputs: bool = True,
) -> Run:
    """Read files and folders as one run, which has at least one request.

    `skip` drops each tier's first arrivals from traces; a bench result never holds its warm-ups.
    `tiers` are those of the gate that will judge the run: `Gate.named_ranges`.
    `keys` give traces' rows more columns than the figures need, as in `read_table`.
    Without `outputs`, token ids are not read, fewer columns are kept, and it cannot be compared.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    name = ", ".join(map(str, paths))
    warnings: list[str] = []
    found = find(paths, selection)
    results = _bench_results(found, warnings)
    for path in found.without_traces:
        if not any(
            file.resolve().is_relative_to(path.resolve()) or file.is_relative_to(path)
            for file in results
        ):
            raise _no_run(path, found.warnings + warnings)
    if len(found.without_traces) < len(paths):
        found.without_traces.clear()
        warnings += _doubts_of_replays(found)
        run = read_traces(
            name,
            found,
            skip=skip,
            tiers=tiers,
            slo=slo or Slo(),
            selection=selection,
            keys=keys,
            outputs=outputs,
        )
        if results:
            unused = ", ".join(map(str, results))
            warnings.append(f"{name} holds traces, so its bench results are unused: {unused}")
    elif selection:
        raise UserError(
            f"{name} holds bench results, which have no clock and no tenants: "
            "--since, --until and --tenant need traces"
        )
    else:
        run = read_bench(name, results, tiers=tiers, slo=slo or Slo(), merges=len(paths) > 1)
        warnings += found.warnings
    run.warnings.extend(warnings)
    if run.rows.is_empty() and run.skipped:
        raise UserError(f"{name}: --skip {skip} leaves none of its {run.skipped} requests")
    if run.rows.is_empty() and (outputs or run.billed is None or run.billed.is_empty()):
        raise UserError("; ".join([f"{name} holds no requests", *run.warnings[:3]]))
    return run
