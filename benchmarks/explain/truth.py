"""The stalls that really happened, from the scheduler's log alone."""

import json
import statistics
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from benchmarks.explain.load import REQUEST_ID

LEAST_STALL_S = 0.5
MAIN_SHARE = 2 / 3
_NEARBY_S = 1.0
_PACE_STEPS = 10


@dataclass(frozen=True)
class Step:
    began_at: float
    ended_at: float
    reading: dict[str, int]  # prompt tokens computed, by request
    decoding: set[str]
    preempted: list[str]


@dataclass(frozen=True)
class Stall:
    """Steps in a row that each read a prompt, and what they took beyond plain decode steps."""

    began_at: float
    ended_at: float
    seconds: float
    cause: str
    cause_seconds: float
    victims: list[str]  # the streams that decoded in all of its steps
    has_neighbour: bool  # another prompt was read in it, or within a second of it
    has_preemption: bool  # a prompt read in it belongs to a request that was preempted

    @property
    def counts(self) -> bool:
        has_main_cause = self.cause_seconds >= MAIN_SHARE * self.seconds
        is_felt = self.seconds >= LEAST_STALL_S and bool(self.victims)
        return is_felt and has_main_cause and self.has_neighbour


def _ours(engine_id: str) -> str:
    return REQUEST_ID.search(engine_id)[0]


def block_tokens(log: Path) -> int:
    with log.open() as lines:
        return json.loads(next(lines))["block_tokens"]


def read_steps(log: Path) -> list[Step]:
    """With asynchronous scheduling, a step's tokens are handed out once the next is launched.

    So a plain step ends where a prefill after it begins, since that launch can be long.
    """
    steps: list[Step] = []
    for line in log.read_text().split("\n")[1:-1]:
        step = json.loads(line)
        if step["reading"] and steps and not (plain := steps[-1]).reading:
            ended_at = min(plain.ended_at, max(plain.began_at, step["began_at"]))
            steps[-1] = replace(plain, ended_at=ended_at)
        steps.append(
            Step(
                began_at=max(step["began_at"], steps[-1].ended_at if steps else 0),
                ended_at=step["ended_at"],
                reading={_ours(name): tokens for name, (_, tokens) in step["reading"].items()},
                decoding=set(map(_ours, step["decoding"])),
                preempted=list(map(_ours, step["preempted"])),
            )
        )
    return steps


def first_tokens(steps: list[Step]) -> dict[str, tuple[float, float]]:
    """When each prompt had been read, and its own share of the steps that read it."""
    found: dict[str, tuple[float, float]] = {}
    decoded: set[str] = set()
    for step in steps:
        decoded |= step.decoding
        token_s = (step.ended_at - step.began_at) / max(1, sum(step.reading.values()))
        for name in step.reading.keys() - decoded:
            found[name] = (step.ended_at, found.get(name, (0, 0))[1] + token_s * step.reading[name])
    return found


def find_stalls(steps: list[Step]) -> list[Stall]:
    plain = [step for step in steps if step.decoding and not step.reading]
    plain_at = [step.ended_at for step in plain]
    reading = [step for step in steps if step.reading]
    preempted = {name for step in steps for name in step.preempted}
    stalls = []
    for is_reading, group in groupby(steps, key=lambda step: bool(step.reading)):
        if not is_reading:
            continue
        run = list(group)
        began_at, ended_at = run[0].began_at, run[-1].ended_at
        middle = bisect_left(plain_at, began_at)
        around = plain[max(0, middle - _PACE_STEPS) : middle + _PACE_STEPS]
        pace_s = statistics.median(step.ended_at - step.began_at for step in around)
        seconds: Counter[str] = Counter()
        for step in run:
            extra_s = max(0, step.ended_at - step.began_at - pace_s)
            for name, tokens in step.reading.items():
                seconds[name] += extra_s * tokens / sum(step.reading.values())
        cause, cause_seconds = seconds.most_common(1)[0]
        stalls.append(
            Stall(
                began_at=began_at,
                ended_at=ended_at,
                seconds=seconds.total(),
                cause=cause,
                cause_seconds=cause_seconds,
                victims=sorted(set.intersection(*(step.decoding for step in run))),
                has_neighbour=any(
                    step.reading.keys() - {cause}
                    for step in reading
                    if began_at - _NEARBY_S < step.ended_at and step.began_at < ended_at + _NEARBY_S
                ),
                has_preemption=not preempted.isdisjoint(seconds),
            )
        )
    return [stall for stall in stalls if REQUEST_ID.match(stall.cause)[1] not in ("warm", "quiet")]
