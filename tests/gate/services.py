"""A seeded model of a service under load, for the simulations."""

import heapq
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from everytoken.gate.gate import service_gate
from everytoken.gate.likeness import Pairing
from everytoken.gate.matching import match
from everytoken.gate.service.judge import Service
from everytoken.store.answers import ANSWER_COLUMNS
from everytoken.store.columns import CHOICES, COLUMNS
from everytoken.store.run import BENCH_COLUMNS, RUN_COLUMNS, Run

_NO_ROWS = pl.DataFrame(
    schema=COLUMNS | CHOICES.columns | RUN_COLUMNS | BENCH_COLUMNS | ANSWER_COLUMNS
)

_MEAN_OUTPUT_TOKENS = 107
_GATE = service_gate()


class Load(NamedTuple):
    clients: int | None = None  # each sends when its last request has ended; None: Poisson arrivals
    slots: int = 10**6  # requests that the engine runs at once. The rest queue
    offered: float = 0.0  # Poisson arrivals in a request's mean time


LOADS = {
    "serial": Load(clients=1),
    "concurrent": Load(clients=10),
    "concurrent, queueing": Load(clients=10, slots=4),
    "Poisson, light": Load(offered=0.5),
    "Poisson": Load(offered=8),
    "Poisson, queueing": Load(offered=3.2, slots=4),
    "Poisson, queueing for one slot": Load(offered=0.7, slots=1),
}


class Work(NamedTuple):
    prompts: np.ndarray
    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    most_tokens: int
    gaps: np.ndarray  # between arrivals, with a mean of 1


class Served(NamedTuple):
    work: Work
    started_s: np.ndarray
    ttft_s: np.ndarray
    tpot_s: np.ndarray
    duration_s: np.ndarray


def make_work(random, count=300, most_tokens=4000):
    return Work(
        prompts=random.integers(1, 2**62, count),
        prompt_tokens=random.integers(200, most_tokens, count),
        output_tokens=np.maximum(random.lognormal(4.5, 0.6, count), 2).astype(int),
        most_tokens=most_tokens,
        gaps=random.exponential(size=count),
    )


def serve(random, work, load, *, slowdown=1.0, noise=0.15):
    count = len(work.prompts)
    prefill_s, tpot_s = 0.03 + work.prompt_tokens / 1e4, np.full(count, 0.02)
    mean_s = 0.03 + work.most_tokens / 2e4 + 0.02 * _MEAN_OUTPUT_TOKENS
    prefill_s, tpot_s = (prefill_s, tpot_s) * random.lognormal(0, noise, (2, count)) * slowdown
    busy_s = prefill_s + tpot_s * (work.output_tokens - 1)
    started_s = np.cumsum(work.gaps) * mean_s / (load.offered or 1)
    waited_s = np.zeros(count)
    clients, slots = [0.0] * (load.clients or 0), [0.0] * min(load.slots, count)
    for index in range(count):
        if clients:
            started_s[index] = heapq.heappop(clients) + 0.001
        begun_s = max(started_s[index], heapq.heappop(slots))
        waited_s[index] = begun_s - started_s[index]
        heapq.heappush(slots, begun_s + busy_s[index])
        if load.clients:
            heapq.heappush(clients, begun_s + busy_s[index])
    return Served(work, started_s, waited_s + prefill_s, tpot_s, waited_s + busy_s)


def run_of(served):
    """As the loader would give it, without the files."""
    work = served.work
    given = pl.DataFrame(
        {
            "size": work.prompt_tokens.astype(float),
            "prompt_tokens": work.prompt_tokens,
            "output_tokens": work.output_tokens,
            "prompt_hash": work.prompts.astype(str),
            "started_at": served.started_s,
            **{name: getattr(served, name) for name in ("ttft_s", "tpot_s", "duration_s")},
        }
    ).with_columns(outcome=pl.lit("ok"), model=pl.lit(""), stream=True)
    return with_rows(given)


def with_rows(given):
    rows = pl.concat([_NO_ROWS, given], how="diagonal_relaxed")
    return Run(name="run", source="traces", rows=rows)


def scaled(run, name, factors):
    return replace(run, rows=run.rows.with_columns(run.rows[name] * pl.Series(factors * 1.0)))


def two_runs(random, load, *, same, count=300, most_tokens=4000, slowdown=1.0, noise=0.15):
    """`same` is what the runs share: "arrivals" (and prompts), "prompts", or "nothing"."""
    work, other = (make_work(random, count, most_tokens) for _ in range(2))
    again = {"arrivals": work, "prompts": work._replace(gaps=other.gaps), "nothing": other}[same]
    baseline = serve(random, work, load, noise=noise)
    return run_of(baseline), run_of(serve(random, again, load, noise=noise, slowdown=slowdown))


def judgement_of(baseline, candidate):
    runs = match(baseline, candidate)
    return Service(runs, _GATE, Pairing(runs))


def judge(baseline, candidate):
    """The verdict of `service`, and the runs as a whole. It spares the intervals of every tier."""
    judged = judgement_of(baseline, candidate)
    return "fail" if judged.failures else "unknown" if judged.doubts else "pass", judged.whole


def finding_of(part, key):
    if key == "tokens_per_s":
        return part.throughput_change().finding
    name, percent, _ = key.split("_")
    return part.latency_change(name, int(percent[1:])).finding
