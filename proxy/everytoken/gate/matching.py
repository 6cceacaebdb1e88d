"""Lines two runs up: which requests stand for each other, and where each failure belongs."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.errors import UserError
from everytoken.gate.noise import pair_rows
from everytoken.store.run import IS_OK, Run
from everytoken.store.stats import Ints

Rows = NDArray[np.void]

_SAME_PROMPTS = 0.95  # of the candidate's, that the baseline has too


def numbers(rows: pl.DataFrame) -> Rows:
    """Matched rows for NumPy. An unknown time is NaN, an unknown mark -1, and no name 0."""
    return rows.select(
        *("request", "prompt", "pair", "size", "started_at", "duration_s", "ttft_s", "tpot_s"),
        *("stream", "output_tokens"),
        pl.col("answer").fill_null(0),
        pl.col("degenerate", "called_tool", "reasoned", "blank").cast(pl.Int8).fill_null(-1),
        ok=IS_OK,
        group=_key("model"),
    ).to_numpy(structured=True)


def _key(column: str) -> pl.Expr:
    hashed = pl.col(column).hash().reinterpret(signed=True)
    return pl.when(pl.col(column) != "").then(hashed).otherwise(0)


def _keys(rows: pl.DataFrame, column: str) -> Ints:
    return rows.select(_key(column)).to_series().to_numpy()


@dataclass(frozen=True)
class Runs:
    """Both in order of arrival, with `prompt` and `pair` meaning the same in each."""

    baseline: Run
    candidate: Run
    paired_by: str | None  # replay_of, fingerprint, prompt_hash or position
    warnings: list[str]

    @property
    def both(self) -> tuple[Run, Run]:
        return self.baseline, self.candidate

    @property
    def has_answers(self) -> bool:
        """False if a run's prompts were made up, so that its answers say nothing."""
        return not any(run.replay and run.replay.is_of_shapes for run in self.both)

    def coverage(self) -> tuple[int, int] | None:
        """How many of the baseline's prompts the candidate has, and of how many.

        None if the candidate had other prompts, as live traffic does, or replayed a chosen part.
        """
        before, after = (np.setdiff1d(run.rows["prompt"], [0]) for run in self.both)
        shared = len(np.intersect1d(before, after, assume_unique=True))
        return (shared, len(before)) if shared and shared >= _SAME_PROMPTS * len(after) else None


def _in_order(run: Run) -> Run:
    rows = run.rows.sort("started_at", maintain_order=True, nulls_last=True)
    prompt = _key("prompt_hash")
    rows = rows.with_columns(request=pl.int_range(pl.len()), prompt=prompt, pair=prompt)
    return replace(run, rows=rows)


def _is_renamed(baseline: Run, candidate: Run) -> bool:
    """Whether one model is served under two names, or was replaced."""
    return max(len(baseline.models), len(candidate.models)) <= 1 and (
        baseline.models != candidate.models
    )


def _by_fingerprints(baseline: Run, candidate: Run) -> tuple[Run, Run] | None:
    before, after = (_keys(run.rows, "fingerprint") for run in (baseline, candidate))
    if not before.any() or not after.any():
        return None
    # A fingerprint holds the model's name, so under another name none would be found again.
    is_shared = np.isin(after, np.setdiff1d(before, [0])).any()
    if not is_shared and candidate.models and _is_renamed(baseline, candidate):
        return None
    key = pl.when(pl.col("fingerprint") != "").then(_key("fingerprint")).otherwise("prompt")
    old, new = (run.rows.with_columns(prompt=key, pair=key) for run in (baseline, candidate))
    return replace(baseline, rows=old), replace(candidate, rows=new)


def _replayed(baseline: Run, candidate: Run) -> tuple[Ints, Ints]:
    """The places of the requests of which one replays the other, or both replay a third."""
    ids = [_keys(run.rows, "id") for run in (baseline, candidate)]
    replays = [_keys(run.rows, "replay_of") for run in (baseline, candidate)]
    ways = (ids[0], replays[1]), (replays[0], replays[1]), (replays[0], ids[1])
    return max((pair_rows(*way) for way in ways), key=lambda places: len(places[0]))


def _keep(run: Run, own: Ints, originals: pl.DataFrame) -> Run:
    """The run's rows at these places, each in the model, tier and prompt of its original."""
    pair = originals["request"] + 1
    rows = run.rows[own].with_columns(
        pair=pair,
        prompt=originals["prompt"].zip_with(originals["prompt"] != 0, -pair),
        model=originals["model"],
        size=pl.coalesce(originals["size"], "size"),
    )
    rows = rows.sort("request").with_columns(request=pl.int_range(pl.len()))
    # Gaps were tallied over the whole run.
    return replace(run, rows=rows, gaps=run.gaps if len(rows) == len(run.rows) else {})


def _pair_replay(baseline: Run, candidate: Run, warnings: list[str]) -> tuple[Run, Run] | None:
    before, after = _replayed(baseline, candidate)
    if not len(before):
        warnings.append("no request of one run replays one of the other, so they pair by prompt")
        return None
    if left_out := len(baseline.rows) - len(before):
        warnings.append(
            f"{left_out:,} of the baseline's {len(baseline.rows):,} requests were not "
            "replayed, and are left out"
        )
    if left_out := len(candidate.rows) - len(after):
        warnings.append(
            f"{left_out:,} of the candidate's {len(candidate.rows):,} requests stand for none "
            "of the baseline's, and are left out"
        )
    originals = baseline.rows[before]
    return _keep(baseline, before, originals), _keep(candidate, after, originals)


def _of_same_prompt(column: str, known: pl.DataFrame) -> pl.Expr:
    known = known.filter(pl.col("prompt") != 0).unique("prompt", keep="first")
    return pl.col("prompt").replace_strict(
        known["prompt"], known[column], default=None, return_dtype=known[column].dtype
    )


def _place_failures(run: Run, other: Run, warnings: list[str]) -> Run:
    """Give a tier and a model to failures that lack them, so that they count against those.

    An engine that refuses a request reports no prompt length. The same prompt's length in either
    run stands in, or else that of the request nearest in time.
    """
    if len(run.completed) == len(run.rows):
        return run
    every = pl.concat(one.rows.select("prompt", "model", "size", "outcome") for one in (run, other))
    completed = every.filter(IS_OK)
    is_placed = IS_OK | pl.col("model").is_in(completed["model"].unique().to_list())
    same_size = _of_same_prompt("size", every.drop_nulls("size"))
    rows = run.rows.with_columns(
        model=pl.coalesce(pl.when(~is_placed).then(_of_same_prompt("model", completed)), "model"),
        size=pl.coalesce("size", pl.when(~IS_OK).then(same_size)),
    )
    sizes, starts_s = rows["size"].to_numpy(writable=True), rows["started_at"].to_numpy()
    lost = np.flatnonzero(np.isnan(sizes) & (rows["outcome"] != "ok").to_numpy())
    if len(lost) and len(sized := np.flatnonzero(~np.isnan(sizes))):
        times_s = starts_s[sized]
        sizes[lost] = sizes[
            sized[np.searchsorted((times_s[1:] + times_s[:-1]) / 2, starts_s[lost])]
        ]
        warnings.append(
            f"{run.name}: {len(lost):,} failed request(s) of unknown length "
            "count in the tier of the request nearest in time"
        )
    return replace(run, rows=rows.with_columns(size=pl.Series(sizes, nan_to_null=True)))


def _under_baselines_name(baseline: Run, candidate: Run) -> Run:
    model, own = (run.models[0] if run.models else "" for run in (baseline, candidate))
    return replace(candidate, rows=candidate.rows.with_columns(pl.col("model").replace(own, model)))


def match(baseline: Run, candidate: Run) -> Runs:
    warnings = list(dict.fromkeys([*baseline.warnings, *candidate.warnings]))
    baseline, candidate = _in_order(baseline), _in_order(candidate)
    scales = [run.replay.scale if run.replay else "1" for run in (baseline, candidate)]
    if scales[0] != scales[1]:
        raise UserError(
            f"the baseline's lengths are at scale {scales[0]} and the candidate's at {scales[1]}: "
            "replay at both engines with the same --scale, and compare those"
        )
    paired_by = None
    if baseline.source == candidate.source:
        paired_by = "prompt_hash" if baseline.source == "traces" else "position"
        if paired := _by_fingerprints(baseline, candidate):
            (baseline, candidate), paired_by = paired, "fingerprint"
        is_replay = baseline.replay or candidate.replay
        if is_replay and (paired := _pair_replay(baseline, candidate, warnings)):
            (baseline, candidate), paired_by = paired, "replay_of"
    if baseline.completed.is_empty():
        raise UserError(f"{baseline.name}: no request completed, so it cannot be a baseline")
    if _is_renamed(baseline, candidate):
        candidate = _under_baselines_name(baseline, candidate)
    baseline, candidate = (
        _place_failures(baseline, candidate, warnings),
        _place_failures(candidate, baseline, warnings),
    )
    return Runs(baseline=baseline, candidate=candidate, paired_by=paired_by, warnings=warnings)
