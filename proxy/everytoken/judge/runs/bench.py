"""Reads the results that `vllm bench serve --save-result` writes, detailed or not."""

from collections import defaultdict
from math import isfinite, nan
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from everytoken.errors import UserError
from everytoken.files import read_json_values
from everytoken.judge.runs.run import (
    FAILED,
    OK,
    ROW,
    SLO_CODES,
    Batch,
    Output,
    Run,
    Slo,
    Tiers,
    pack_row,
    tier_name,
)
from everytoken.judge.stats import PERCENTILES, Spread, Tally
from everytoken.meter import formulas

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_LATENCIES = {"ttft_s": "ttft", "tpot_s": "tpot", "itl_s": "itl", "duration_s": "e2el"}


class _Result(msgspec.Struct, kw_only=True):
    duration: _Amount
    completed: _Count
    total_input_tokens: _Count
    total_output_tokens: _Count
    output_throughput: _Amount | None = None
    failed: _Count | None = None
    num_prompts: _Count | None = None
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


def _summary(fields: dict[str, Any], metric: str) -> Spread:
    def seconds(*names: str) -> float | None:
        for name in names:
            value = fields.get(f"{name}_{metric}_ms")
            # Where it has no sample, the benchmark writes 0.
            if isinstance(value, int | float) and isfinite(value) and value > 0:
                return value / 1000
        return None

    p50, p90, p95, p99 = (seconds(f"p{percent}") for percent in PERCENTILES)
    return Spread(mean=seconds("mean"), p50=p50 or seconds("median"), p90=p90, p95=p95, p99=p99)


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
        latencies={name: _summary(fields, metric) for name, metric in _LATENCIES.items()},
        load=f"concurrency {result.max_concurrency or 'unlimited'}, rate {result.request_rate}",
    )


def _rows(result: _Result, slo: Slo, outputs: dict[int, Output], label: str) -> bytearray:
    rows = bytearray()
    size = result.size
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
        rows += pack_row(
            *(size, prompt_tokens, started_s, duration_s, (ok and ttft_s) or nan, nan),
            *(tpot_s or nan, tokens, prompt, OK if ok else FAILED, SLO_CODES[met]),
        )
        if ok and result.generated_texts:
            text = result.generated_texts[index]
            known = outputs.setdefault(prompt, Output(index, size, f"{label}#{index}", (text,)))
            if known.choices != (text,):
                outputs[prompt] = known._replace(steady=False)
    return rows


def read_bench(path: Path, files: list[Path], *, tiers: Tiers, slo: Slo) -> Run:
    rows = bytearray()
    results: list[_Result] = []
    by_tier: dict[str, list[Batch]] = defaultdict(list)
    gaps: dict[str, Tally] = defaultdict(Tally)
    outputs: dict[int, Output] = {}
    warnings = []
    for file in files:
        for line, fields in read_json_values(file):  # --append-result adds a line for each run
            try:
                result = msgspec.convert(fields, _Result, strict=False)
            except msgspec.ValidationError as error:
                raise UserError(
                    f"{file}, line {line}: not a `vllm bench serve` result: {error}"
                ) from None
            if result in results:
                warnings.append(f"{file}, line {line}: a copy of another result, counted once")
                continue
            results.append(result)
            by_tier[tier_name(result.size, tiers)].append(_batch(file, result, fields))
            if result.detailed:
                rows += _rows(result, slo, outputs, file.name)
                itls = (itl for index, itl in enumerate(result.itls) if result.succeeded(index))
                gaps_s = np.array([gap_s for itl in itls for gap_s in itl], float)
                gaps[tier_name(result.size)].add(gaps_s)
    for tier, batches in by_tier.items():
        if len(batches) > 1 and tier != formulas.UNKNOWN:
            names = ", ".join(dict.fromkeys(str(batch.file) for batch in batches))
            if len({batch.file.parent for batch in batches}) > 1:
                raise UserError(f"{path} holds several runs of tier {tier} ({names}): name one")
            exact = all(batch.detailed for batch in batches)
            how = "pooled" if exact else "pooled, and each latency is the worst of them"
            warnings.append(f"{len(batches)} results in tier {tier} ({names}) are {how}")
    return Run(
        path,
        "bench",
        np.frombuffer(rows, ROW),
        batches=[batch for batches in by_tier.values() for batch in batches],
        gaps=dict(gaps),
        outputs=outputs,
        models=sorted({result.model_id for result in results if result.model_id}),
        slo=slo,
        warnings=warnings,
    )
