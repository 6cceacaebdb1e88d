"""Lines two runs up: which requests stand for each other, and what became of each of the rest."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
import polars as pl

from everytoken.errors import UserError
from everytoken.store.replayed import Absence, Replayed, read_replayed
from everytoken.store.run import IS_OK, Run
from everytoken.store.stats import Ints

_SAME_PROMPTS = 0.95  # of the candidate's, that the baseline has too
# What a request takes from the one that it stands for, so that both are in the same groups.
_INHERITED = ("model", "route", "tenant", "session", "prompt")
_UNSAID = Absence(
    "not_reached",
    "are not in the candidate, as if its run was cut short: run it to the end, or choose the same "
    "part of the baseline with --since, --until or --tenant",
)
_LOST = Absence("lost", "were sent, but the candidate's traces of them are lost: record it again")


def key_of(column: str | pl.Expr) -> pl.Expr:
    """A number for a text, which is the same within this process, and 0 for none."""
    text = pl.col(column) if isinstance(column, str) else column
    return pl.when(text != "").then(text.hash().reinterpret(signed=True)).otherwise(0)


def _keys(rows: pl.DataFrame, column: str) -> Ints:
    return rows.select(key_of(column)).to_series().to_numpy()


def pair_rows(before: Ints, after: Ints) -> tuple[Ints, Ints]:
    """The places, in the order of `before`, of the same occurrence of the same key. 0 is no key."""
    numbers = np.unique(np.concatenate([before, after]), return_inverse=True)[1]
    keys = []
    for own in (numbers[: len(before)], numbers[len(before) :]):
        order = np.argsort(own, kind="stable")
        occurrence = np.empty(len(own), np.int64)
        occurrence[order] = np.arange(len(own)) - np.searchsorted(own[order], own[order])
        keys.append(own * len(numbers) + occurrence)
    _, left, right = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    order = np.argsort(left)
    order = order[before[left[order]] != 0]
    return left[order], right[order]


@dataclass(frozen=True)
class Runs:
    """Both in order of arrival. Their rows gain these columns, which mean the same in each.

    `prompt` is equal for requests that should get the same answer, and `pair` for the two that
    stand for each other. Either is 0 for none. `route` also says whether it was streamed. `unit` is
    the request's session, or else itself.
    """

    baseline: Run
    candidate: Run
    paired_by: str | None  # replay_of, fingerprint, prompt_hash or position
    # Whether the candidate was meant to get the baseline's requests, and not other traffic.
    is_same_traffic: bool
    # The baseline's requests that it then did not get, each with an `absence` and its `why`.
    unsent: pl.DataFrame
    replayed: tuple[Replayed | None, Replayed | None]
    warnings: list[str]

    @property
    def both(self) -> tuple[Run, Run]:
        return self.baseline, self.candidate

    @property
    def has_answers(self) -> bool:
        """False if a run's prompts were made up, so that its answers say nothing."""
        return not any(run.replay and run.replay.is_of_shapes for run in self.both)


def _in_order(run: Run) -> Run:
    kind = pl.when("stream").then(pl.lit("streamed")).otherwise(pl.lit("not streamed"))
    rows = run.rows.sort("started_at", maintain_order=True, nulls_last=True).with_columns(
        prompt=key_of("prompt_hash"),
        route=pl.concat_str("endpoint", kind, separator=", ", ignore_nulls=True),
    )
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
    key = pl.when(pl.col("fingerprint") != "").then(key_of("fingerprint")).otherwise("prompt")
    old, new = (run.rows.with_columns(prompt=key) for run in (baseline, candidate))
    return replace(baseline, rows=old), replace(candidate, rows=new)


def _replay_pairs(baseline: Run, candidate: Run) -> tuple[Ints, Ints]:
    """The places of the requests of which one replays the other, or both replay a third."""
    ids = [_keys(run.rows, "id") for run in (baseline, candidate)]
    replays = [_keys(run.rows, "replay_of") for run in (baseline, candidate)]
    ways = (ids[0], replays[1]), (replays[0], replays[1]), (replays[0], ids[1])
    return max((pair_rows(*way) for way in ways), key=lambda places: len(places[0]))


def _has_same_prompts(baseline: Run, candidate: Run) -> bool:
    before, after = (np.setdiff1d(run.rows["prompt"], [0]) for run in (baseline, candidate))
    shared = len(np.intersect1d(before, after, assume_unique=True))
    return shared > 0 and shared >= _SAME_PROMPTS * len(after)


def _numbered(run: Run, places: Ints) -> Run:
    pairs = np.zeros(len(run.rows), np.int64)
    pairs[places] = np.arange(1, len(places) + 1)
    return replace(run, rows=run.rows.with_columns(pair=pl.Series(pairs)))


def _as_its_original(candidate: Run, baseline: Run) -> Run:
    originals = baseline.rows.filter(pl.col("pair") > 0).select("pair", "size", *_INHERITED)
    rows = candidate.rows.join(originals, "pair", "left", suffix="_was", maintain_order="left")
    rows = rows.with_columns(
        *(pl.when(pl.col("pair") > 0).then(f"{n}_was").otherwise(n).alias(n) for n in _INHERITED),
        size=pl.coalesce("size_was", "size"),
    )
    return replace(candidate, rows=rows.select(candidate.rows.columns))


def _paired_part(run: Run) -> Run:
    rows = run.rows.filter(pl.col("pair") > 0)
    rows = rows.with_columns(
        pl.when(pl.col("prompt") == 0).then(-pl.col("pair")).otherwise("prompt").alias("prompt")
    )
    # Gaps were tallied over the whole run.
    return replace(run, rows=rows, gaps=run.gaps if len(rows) == len(run.rows) else {})


def _unsent(rows: pl.DataFrame, replayed: Replayed | None) -> pl.DataFrame:
    """One that only the sample left out is `unsampled`, since a group may go unseen by it."""
    absences = [_UNSAID] * len(rows)
    kinds: list[str] = [_UNSAID.kind] * len(rows)
    if replayed and replayed.plan:
        unsampled = replace(replayed, plan=msgspec.structs.replace(replayed.plan, sample=None))
        facts = rows.select("id", "started_at", "duration_s", "tenant", "session", "replay_of")
        for at, row in enumerate(facts.iter_rows(named=True)):
            known = {"id": original} if (original := row.pop("replay_of")) else row
            absences[at] = replayed.absence(**known)
            is_unsampled = absences[at].kind == "outside" != unsampled.absence(**known).kind
            kinds[at] = "unsampled" if is_unsampled else absences[at].kind
    return rows.with_columns(
        absence=pl.Series(kinds, dtype=pl.String),
        why=pl.Series([absence.why for absence in absences], dtype=pl.String),
    )


def _less_the_lost(unsent: pl.DataFrame, candidate: Run, replayed: Replayed | None) -> pl.DataFrame:
    """A replay that finished has sent all that it chose, so what it lacks of those is lost."""
    if not candidate.ledger.gone and not candidate.ledger.mishaps:
        return unsent
    is_open = pl.col("absence") == _UNSAID.kind
    is_finished = replayed and replayed.plan and replayed.ending == "finished"
    if is_finished and len(unsent.filter(is_open)) <= candidate.ledger.gone:
        said = {"absence": pl.lit(_LOST.kind), "why": pl.lit(_LOST.why)}
    else:
        said = {"why": "may be among the candidate's lost traces, or else " + pl.col("why")}
    return unsent.with_columns(
        pl.when(is_open).then(text).otherwise(name).alias(name) for name, text in said.items()
    )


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


def _with_units(baseline: Run, candidate: Run) -> tuple[Run, Run]:
    session = key_of(pl.concat_str(pl.col("tenant").fill_null(""), "session", separator="\0"))
    sides, first = [], 1
    for run in (baseline, candidate):
        alone = pl.when(pl.col("pair") > 0).then("pair").otherwise(-first - pl.int_range(pl.len()))
        sides.append(
            run.rows.with_columns(unit=pl.when(session != 0).then(session).otherwise(alone))
        )
        first += len(run.rows)
    return replace(baseline, rows=sides[0]), replace(candidate, rows=sides[1])


def _check_scales(baseline: Run, candidate: Run) -> None:
    scales = [run.replay.scale if run.replay else "1" for run in (baseline, candidate)]
    if scales[0] != scales[1]:
        raise UserError(
            f"the baseline's lengths are at scale {scales[0]} and the candidate's at {scales[1]}: "
            "replay at both engines with the same --scale, and compare those"
        )


def _replayed(run: Run) -> Replayed | None:
    return read_replayed(run.files[0].parent) if run.replay and run.files else None


def match(baseline: Run, candidate: Run) -> Runs:
    warnings = list(dict.fromkeys([*baseline.warnings, *candidate.warnings]))
    baseline, candidate = _in_order(baseline), _in_order(candidate)
    _check_scales(baseline, candidate)
    paired_by = None
    left: Ints = np.zeros(0, np.int64)
    right: Ints = left
    if baseline.source == candidate.source:
        paired_by = "prompt_hash" if baseline.source == "traces" else "position"
        if keyed := _by_fingerprints(baseline, candidate):
            (baseline, candidate), paired_by = keyed, "fingerprint"
        if baseline.replay or candidate.replay:
            left, right = _replay_pairs(baseline, candidate)
            if not len(left):
                warnings.append(
                    "no request of one run replays one of the other, so they pair by prompt"
                )
        if len(left):
            paired_by = "replay_of"
        else:
            left, right = pair_rows(
                *(run.rows["prompt"].to_numpy() for run in (baseline, candidate))
            )
    is_same_traffic = paired_by == "replay_of" or (
        paired_by is not None and _has_same_prompts(baseline, candidate)
    )
    baseline, candidate = _numbered(baseline, left), _numbered(candidate, right)
    replayed = _replayed(baseline), _replayed(candidate)
    unsent = _unsent(
        baseline.rows.filter((pl.col("pair") == 0) & is_same_traffic),
        replayed[1] if paired_by == "replay_of" else None,
    )
    if paired_by == "replay_of":
        if strays := len(candidate.rows) - len(right):
            warnings.append(
                f"{strays:,} of the candidate's {len(candidate.rows):,} requests stand for none "
                "of the baseline's, and are left out"
            )
        baseline, candidate = _paired_part(baseline), _paired_part(candidate)
    if baseline.completed.is_empty():
        raise UserError(f"{baseline.name}: no request completed, so it cannot be a baseline")
    if is_same_traffic and baseline.source == "traces":
        candidate = _as_its_original(candidate, baseline)
    if _is_renamed(baseline, candidate):
        candidate = _under_baselines_name(baseline, candidate)
    baseline, candidate = _with_units(
        _place_failures(baseline, candidate, warnings),
        _place_failures(candidate, baseline, warnings),
    )
    return Runs(
        baseline=baseline,
        candidate=candidate,
        paired_by=paired_by,
        is_same_traffic=is_same_traffic,
        unsent=_less_the_lost(unsent, candidate, replayed[1]),
        replayed=replayed,
        warnings=warnings,
    )
