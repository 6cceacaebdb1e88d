"""Reads the results that `vllm bench serve --save-result` writes, detailed or not."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf, isfinite, nan
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from everytoken.errors import UserError
from everytoken.files import read_json_values
from everytoken.meter import formulas
from everytoken.store.answers import Answers, is_degenerate
from everytoken.store.run import (
    COMPARED_ROW,
    FAILED,
    OK,
    SLO_CODES,
    Batch,
    Compared,
    Run,
    Slo,
    Tiers,
    pack_row,
    tier_name,
)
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
    def size(self) -> float:
        if self.input_lens:
            return sum(self.input_lens) / len(self.input_lens)
        return self.total_input_tokens / self.completed if self.completed else nan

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


def _is_paced(result: _Result, requests: int) -> bool:
    """Not if a cap on open requests held them well under their rate, as the contest's does."""
    try:
        rate = float(result.request_rate or inf)
    except ValueError:  # SGLang's "trace"
        return True
    is_capped = bool(result.max_concurrency) and requests < _HELD_BACK * rate * result.duration
    return isfinite(rate) and not is_capped


def _batch(file: Path, result: _Result, fields: dict[str, Any]) -> Batch:
    completed = result.completed
    if result.detailed:
        requests = len(result.input_lens)
        completed = sum(map(result.succeeded, range(requests)))
    elif result.failed is not None:
        requests = completed + result.failed
    else:
        requests = max(completed, result.num_prompts or 0)
    busy_s = result.duration
    if result.output_throughput and result.total_output_tokens:
        # Keeps the throughput that the benchmark printed, also where the duration was rounded.
        busy_s = result.total_output_tokens / result.output_throughput
    return Batch(
        file=file,
        size=result.size,
        detailed=result.detailed,
        requests=requests,
        completed=completed,
        prompt_tokens=result.total_input_tokens,
        output_tokens=result.total_output_tokens,
        busy_s=busy_s,
        latencies={name: _summary(fields, keys) for name, keys in _LATENCIES.items()},
        model=hash(result.model_id or ""),
        is_paced=_is_paced(result, requests),
        load=f"concurrency {result.max_concurrency or 'unlimited'}, rate {result.request_rate}",
    )


def _rows(result: _Result, *, slo: Slo, answers: Answers, first: int) -> bytearray:
    """`first` is the place of its first request among the run's."""
    rows = bytearray()
    size, model = result.size, hash(result.model_id or "")
    prompt = 0
    for index, prompt_tokens in enumerate(result.input_lens):
        ok = result.succeeded(index)
        tokens, ttft_s = result.output_lens[index], result.ttfts[index]
        duration_s = ttft_s + sum(result.itls[index])
        tpot_s = formulas.time_per_output_token(ttft_s, duration_s, tokens) if ok else None
        started_s = result.start_times[index] if result.start_times else nan
        # A result holds no prompt. Two ran the same prompts as far as they list the same lengths.
        prompt = hash((prompt, prompt_tokens))
        met = formulas.meets_slo(
            "ok" if ok else "engine_error",
            duration_s,
            ttft_s or None,
            [tpot_s],
            streamed=True,
            ttft_limit_s=slo.ttft_s,
            tpot_limit_s=slo.tpot_s,
        )
        times_s = (started_s, duration_s, (ok and ttft_s) or nan, nan, tpot_s or nan)
        outcome = OK if ok else FAILED
        rows += pack_row(size, prompt_tokens, *times_s, tokens, model, outcome, SLO_CODES[met])
        answer = (result.generated_texts[index],) if ok and result.generated_texts else None
        rows += Compared(
            request=first + index,
            prompt=prompt,
            pair=prompt,
            answer=answers.add(answer) if answer else 0,
            degenerate=is_degenerate(answer) if answer else -1,
            blank=not answer[0].strip() if answer else -1,
        ).pack()
    return rows


def _causes(result: _Result) -> Iterator[str]:
    for index in range(len(result.input_lens)):
        if not result.succeeded(index):
            # An error is often a whole traceback, whose last line says what happened.
            lines = ((result.errors[index] if result.errors else None) or "").strip().splitlines()
            yield lines[-1][:_CAUSE_CHARACTERS] if lines else "no token came"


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


def _check_pooling(name: str, tier: str, batches: list[Batch], *, merges: bool) -> str:
    """The warning that several results share a tier."""
    files = ", ".join(dict.fromkeys(str(batch.file) for batch in batches))
    # vLLM's sweep names a folder for the server's settings, and then for the benchmark's.
    services = {re.sub(r"BENCH-[^/]*$", "", str(batch.file.parent)) for batch in batches}
    if len(services) > 1 and not merges:
        raise UserError(f"{name} holds several runs of tier {tier} ({files}): name one")
    exact = all(batch.detailed for batch in batches)
    how = "pooled" if exact else "pooled, and each latency is the worst of them"
    return f"{len(batches)} results in tier {tier} ({files}) are {how}"


def read_bench(
    name: str, files: list[Path], *, tiers: Tiers, slo: Slo, merges: bool = False
) -> Run:
    """With `merges`, results of one tier may come from several folders."""
    rows = bytearray()
    by_tier: dict[str, list[Batch]] = defaultdict(list)
    gaps: dict[str, Tally] = defaultdict(Tally)
    answers = Answers()
    causes: Counter[str] = Counter()
    ids: list[str] = []
    models: set[str] = set()
    dates: list[str] = []
    warnings: list[str] = []
    for file, result, fields in _results(files, warnings):
        by_tier[tier_name(result.size, tiers)].append(_batch(file, result, fields))
        models.add(result.model_id or "")
        if date := _DATE.fullmatch(str(result.date)):
            dates.append(date.expand(r"\1-\2-\3 \4:\5:\6"))
        if result.detailed:
            rows += _rows(result, slo=slo, answers=answers, first=len(ids))
            ids += [f"{file.name}#{index}" for index in range(len(result.input_lens))]
            causes.update(_causes(result))
            itls = (itl for index, itl in enumerate(result.itls) if result.succeeded(index))
            gaps_s = np.array([gap_s for itl in itls for gap_s in itl], float)
            gaps[tier_name(result.size)].add(gaps_s)
    for tier, batches in by_tier.items():
        if len(batches) > 1 and tier != formulas.UNKNOWN:
            warnings.append(_check_pooling(name, tier, batches, merges=merges))
    return Run(
        name=name,
        source="bench",
        rows=np.frombuffer(rows, COMPARED_ROW),
        batches=[batch for batches in by_tier.values() for batch in batches],
        gaps=dict(gaps),
        files=files,
        names={hash(model): model for model in models},
        ids=ids,
        answers=answers.kept,
        causes=causes,
        dates=(min(dates), max(dates)) if dates else None,
        models=sorted(filter(None, models)),
        slo=slo,
        warnings=warnings,
    )
