"""Reads the results that `vllm bench serve --save-result` writes, detailed or not."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import polars as pl

from everytoken.errors import UserError
from everytoken.files import read_json_values
from everytoken.meter import formulas
from everytoken.store.answers import ANSWER_COLUMNS, Answers, is_degenerate
from everytoken.store.columns import CHOICES, COLUMNS
from everytoken.store.run import BENCH_COLUMNS, RUN_COLUMNS, Run, Slo, Tiers, tier_name
from everytoken.store.stats import PERCENTILES, Spread, Tally

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
# By their names in vLLM's results, and then in SGLang's.
_LATENCIES = {
    "ttft_s": ("ttft",),
    "tpot_s": ("tpot",),
    "itl_s": ("itl",),
    "duration_s": ("e2el", "e2e_latency"),
}
_DATE = re.compile(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)")
_CAUSE_CHARACTERS = 200
_HELD_BACK = 0.7
_MOST_REQUESTS = 2_000_000  # of one result
_COLUMNS = {**COLUMNS, **CHOICES.columns, **RUN_COLUMNS, **BENCH_COLUMNS, **ANSWER_COLUMNS}


class _Result(msgspec.Struct, kw_only=True):
    duration: _Amount
    completed: _Count
    total_input_tokens: _Count
    total_output_tokens: _Count
    output_throughput: _Amount | None = None
    failed: _Count | None = None
    num_prompts: _Count | None = None
    date: str | int | None = None
    model_id: str | None = None
    max_concurrency: int | None = None
    request_rate: float | str | None = None
    input_lens: list[_Count] = []
    output_lens: list[_Count] = []
    ttfts: list[_Amount] = []
    itls: list[list[_Amount]] = []
    start_times: list[float] = []
    generated_texts: list[str] = []
    errors: list[str | None] = []

    def __post_init__(self) -> None:
        if self.completed and not self.duration:
            raise ValueError("requests completed in a duration of 0")
        if self.requests > _MOST_REQUESTS:
            raise ValueError(f"it has more than the limit of {_MOST_REQUESTS:,} requests")
        if self.detailed:
            for name in (
                "output_lens",
                "ttfts",
                "itls",
                "start_times",
                "generated_texts",
                "errors",
            ):
                if len(getattr(self, name)) not in (0, len(self.input_lens)):
                    raise ValueError(f"`{name}` and `input_lens` differ in length")

    @property
    def detailed(self) -> bool:
        return bool(self.input_lens and self.output_lens and self.ttfts and self.itls)

    @property
    def requests(self) -> int:
        if self.detailed:
            return len(self.input_lens)
        if self.failed is not None:
            return self.completed + self.failed
        return max(self.completed, self.num_prompts or 0)

    @property
    def size(self) -> float | None:
        if self.input_lens:
            return sum(self.input_lens) / len(self.input_lens)
        return self.total_input_tokens / self.completed if self.completed else None

    def succeeded(self, index: int) -> bool:
        # The benchmark counts a stream that broke before its first token as completed.
        return self.output_lens[index] > 0 and not (self.errors and self.errors[index])


def _summary(fields: dict[str, Any], metrics: tuple[str, ...]) -> Spread:
    def seconds(*names: str) -> float | None:
        for key in (f"{name}_{metric}_ms" for name in names for metric in metrics):
            value = fields.get(key)
            # Where it has no sample, the benchmark writes 0.
            if isinstance(value, int | float) and isfinite(value) and value > 0:
                return value / 1000
        return None

    p50, p90, p95, p99 = (seconds(f"p{percent}") for percent in PERCENTILES)
    return Spread(mean=seconds("mean"), p50=p50 or seconds("median"), p90=p90, p95=p95, p99=p99)


def _is_paced(result: _Result) -> bool:
    """Not if a cap on open requests held them well under their rate, as the contest's does."""
    try:
        rate = float(result.request_rate or inf)
    except ValueError:  # SGLang's "trace"
        return True
    is_slow = result.requests < _HELD_BACK * rate * result.duration
    return isfinite(rate) and not (result.max_concurrency and is_slow)


def _shares(result: _Result) -> pl.DataFrame:
    """The rows of a result that has only sums. Those that completed share its tokens."""
    index = pl.int_range(result.requests)
    ok, count = index < result.completed, max(result.completed, 1)

    def share(total: int) -> pl.Expr:
        return pl.when(ok).then(total // count + (index < total % count)).otherwise(0)

    return pl.select(
        outcome=pl.when(ok).then(pl.lit("ok")).otherwise(pl.lit("failed")),
        prompt_tokens=share(result.total_input_tokens),
        output_tokens=share(result.total_output_tokens),
    )


def _details(result: _Result, *, slo: Slo, answers: Answers) -> Iterator[dict[str, Any]]:
    prompt = 0
    for index, prompt_tokens in enumerate(result.input_lens):
        ok = result.succeeded(index)
        tokens, ttft_s = result.output_lens[index], result.ttfts[index]
        duration_s = ttft_s + sum(result.itls[index])
        tpot_s = formulas.time_per_output_token(ttft_s, duration_s, tokens) if ok else None
        # A result holds no prompt. Two ran the same prompts as far as they list the same lengths.
        prompt = hash((prompt, prompt_tokens))
        row = {
            "outcome": "ok" if ok else "failed",
            "started_at": result.start_times[index] if result.start_times else None,
            "duration_s": duration_s,
            "ttft_s": ttft_s or None,
            "tpot_s": tpot_s or None,
            "gap_s": max(result.itls[index], default=None),
            "prompt_tokens": prompt_tokens,
            "output_tokens": tokens,
            "prompt_hash": str(prompt),
            "met_slo": formulas.meets_slo(
                "ok" if ok else "engine_error",
                duration_s,
                ttft_s or None,
                [tpot_s],
                streamed=True,
                ttft_limit_s=slo.ttft_s,
                tpot_limit_s=slo.tpot_s,
            ),
        }
        if not ok:
            # An error is often a whole traceback, whose last line says what happened.
            lines = ((result.errors[index] if result.errors else None) or "").strip().splitlines()
            row["error"] = lines[-1][:_CAUSE_CHARACTERS] if lines else "no token came"
        elif result.generated_texts:
            answer = (result.generated_texts[index],)
            row["answer"], row["degenerate"] = answers.add(answer), is_degenerate(answer)
            row["blank"] = not answer[0].strip()
        yield row


def _rows(file: Path, result: _Result, *, place: int, slo: Slo, answers: Answers) -> pl.DataFrame:
    if result.detailed:
        rows = pl.DataFrame(list(_details(result, slo=slo, answers=answers)), schema=_COLUMNS)
    else:
        rows = _shares(result)
    busy_s = result.duration
    if result.output_throughput and result.total_output_tokens:
        # Keeps the throughput that the benchmark printed, also where the duration was rounded.
        busy_s = result.total_output_tokens / result.output_throughput
    shared = dict.fromkeys(_COLUMNS.keys() - set(rows.columns)) | {
        "model": result.model_id or "",
        "stream": True,
        "size": result.size,
        "result": place,
        "is_summary": not result.detailed,
        "busy_s": busy_s / max(result.requests, 1),
        "load": f"concurrency {result.max_concurrency or 'unlimited'}, rate {result.request_rate}",
        "is_paced": _is_paced(result),
    }
    rows = rows.with_columns(pl.lit(value).alias(name) for name, value in shared.items())
    rows = rows.with_columns(id=f"{file.name}#" + pl.int_range(pl.len()).cast(pl.String))
    return rows.select(pl.col(name).cast(kind) for name, kind in _COLUMNS.items())


def _values(file: Path) -> Iterator[tuple[str, Any, bool]]:
    """Each result with its place, and whether it is an entry of a list."""
    for line, value in read_json_values(file):  # --append-result adds a line for each run
        if isinstance(value, list):  # the summary.json of `vllm bench sweep serve`
            yield from ((f"{file}, entry {n}", entry, True) for n, entry in enumerate(value, 1))
        else:
            yield f"{file}, line {line}", value, False


def _results(
    files: list[Path], warnings: list[str]
) -> Iterator[tuple[Path, _Result, dict[str, Any]]]:
    """Each result once."""
    seen: list[_Result] = []
    for file in sorted(files, key=lambda file: file.name.startswith("summary.json")):
        for place, fields, is_listed in _values(file):
            try:
                result = msgspec.convert(fields, _Result, strict=False)
            except msgspec.ValidationError as error:
                raise UserError(f"{place}: not a `vllm bench serve` result: {error}") from None
            if result not in seen:
                seen.append(result)
                yield file, result, fields
            elif not is_listed:
                warnings.append(f"{place}: a copy of another result, counted once")


def _check_pooling(name: str, tier: str, pooled: list[tuple[Path, bool]], *, merges: bool) -> str:
    """The warning that several results share a tier. Each is given as its file, and if detailed."""
    files = ", ".join(dict.fromkeys(str(file) for file, _ in pooled))
    # vLLM's sweep names a folder for the server's settings, and then for the benchmark's.
    services = {re.sub(r"BENCH-[^/]*$", "", str(file.parent)) for file, _ in pooled}
    if len(services) > 1 and not merges:
        raise UserError(f"{name} holds several runs of tier {tier} ({files}): name one")
    exact = all(is_detailed for _, is_detailed in pooled)
    how = "pooled" if exact else "pooled, and each latency is the worst of them"
    return f"{len(pooled)} results in tier {tier} ({files}) are {how}"


def read_bench(
    name: str, files: list[Path], *, tiers: Tiers, slo: Slo, merges: bool = False
) -> Run:
    """With `merges`, results of one tier may come from several folders."""
    frames = [pl.DataFrame(schema=_COLUMNS)]
    by_tier: dict[str, list[tuple[Path, bool]]] = defaultdict(list)
    gaps: dict[str, Tally] = defaultdict(Tally)
    answers = Answers()
    summaries: list[dict[str, Spread]] = []
    dates: list[str] = []
    warnings: list[str] = []
    for file, result, fields in _results(files, warnings):
        by_tier[tier_name(result.size, tiers)].append((file, result.detailed))
        frames.append(_rows(file, result, place=len(summaries), slo=slo, answers=answers))
        summaries.append({key: _summary(fields, names) for key, names in _LATENCIES.items()})
        if date := _DATE.fullmatch(str(result.date)):
            dates.append(date.expand(r"\1-\2-\3 \4:\5:\6"))
        if result.detailed:
            itls = (itl for index, itl in enumerate(result.itls) if result.succeeded(index))
            gaps_s = np.array([gap_s for itl in itls for gap_s in itl], float)
            gaps[tier_name(result.size)].add(gaps_s)
    for tier, pooled in by_tier.items():
        if len(pooled) > 1 and tier != formulas.UNKNOWN:
            warnings.append(_check_pooling(name, tier, pooled, merges=merges))
    rows = pl.concat(frames, rechunk=True)
    return Run(
        name=name,
        source="bench",
        rows=rows,
        gaps=dict(gaps),
        summaries=summaries,
        files=files,
        answers=answers.kept,
        dates=(min(dates), max(dates)) if dates else None,
        models=sorted(filter(None, rows["model"].unique())),
        slo=slo,
        warnings=warnings,
    )
