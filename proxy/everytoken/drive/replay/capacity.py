"""Searches for the highest speed of a recording at which the SLO still holds."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from everytoken.drive.replay.options import Options
from everytoken.drive.replay.summary import Summary
from everytoken.errors import UserError
from everytoken.meter.formulas import meets_slo
from everytoken.meter.record import Record

_SLOWEST, _FASTEST = 1 / 8, 4096  # times the first trial's speed
_CLOSE_ENOUGH = 1.1
_RISE = 1.05  # twice the speed must give this much more load, or speed has ceased to matter

Limit = Literal["slo", "recording", "replayer", "never_met", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Goal:
    ttft_s: float | None
    tpot_s: float | None
    share: float


class Trial(msgspec.Struct, kw_only=True):
    speed: float
    out: str
    requests_per_s: float  # offered: from the first send to the last
    goodput_per_s: float  # that load, times the share that met the SLO
    met: float  # a share of the requests that can be judged
    holds: bool
    kept_up: bool


class Capacity(msgspec.Struct, kw_only=True):
    schema: int = 1
    recording: str
    url: str
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    slo_share: float
    speed: float | None = None  # the highest that held
    requests_per_s: float | None = None
    limit: Limit = "slo"  # what ended the search
    trials: list[Trial] = []  # by speed
    notes: list[str] = []
    warnings: list[str] = []


class _Score:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self.requests = self.judged = self.met = 0
        self.first_s, self.last_s = math.inf, -math.inf

    def add(self, record: Record, was_ok: bool) -> None:
        self.requests += 1
        self.first_s = min(self.first_s, record.started_at)
        self.last_s = max(self.last_s, record.started_at)
        met = meets_slo(
            record.outcome,
            record.duration_s,
            record.ttft_s,
            (choice.tpot_s for choice in record.choices),
            streamed=record.stream,
            ttft_limit_s=self._goal.ttft_s,
            tpot_limit_s=self._goal.tpot_s,
            status=record.status,
        )
        if was_ok and record.outcome != "ok":  # a 429 under load is no mistake of the client's
            met = False
        self.judged += met is not None
        self.met += bool(met)


def _next_speed(trials: list[Trial]) -> float | Limit:
    """Double or halve until one speed holds and another does not, then bisect."""
    first, last = trials[0], trials[-1]
    low = max((trial.speed for trial in trials if trial.holds), default=None)
    high = min((trial.speed for trial in trials if not trial.holds), default=None)
    if not last.kept_up and len(trials) > 1 and high is None:
        return "replayer"
    if low is None:
        return last.speed / 2 if last.speed > first.speed * _SLOWEST else "never_met"
    if high is None:
        is_flat = len(trials) > 1 and last.requests_per_s < _RISE * trials[-2].requests_per_s
        return "recording" if is_flat or low >= first.speed * _FASTEST else low * 2
    return "slo" if high / low <= _CLOSE_ENOUGH else float(f"{math.sqrt(low * high):.3g}")


def find_capacity(
    play: Callable[[Options, Callable[[Record, bool], None]], Summary],
    *,
    options: Options,
    goal: Goal,
) -> Capacity:
    """`play` runs one trial. It gives each trace to the callback, and whether it was ok before."""
    trials: list[Trial] = []
    step: float | Limit = options.speed
    while not isinstance(step, str):
        score = _Score(goal)
        summary = play(replace(options, speed=step, salt=secrets.token_hex(8)), score.add)
        if summary.interrupted:
            step = "interrupted"
            break
        if not score.judged or score.last_s <= score.first_s:
            raise UserError("--find-capacity needs several streamed requests that can be sent")
        met = score.met / score.judged
        offered = (score.requests - 1) / (score.last_s - score.first_s)
        trial = Trial(
            speed=step,
            out=summary.out,
            requests_per_s=offered,
            goodput_per_s=offered * met,
            met=met,
            holds=met >= goal.share,
            kept_up=summary.kept_up,
        )
        trials.append(trial)
        step = _next_speed(trials)
    trials.sort(key=lambda trial: trial.speed)
    best = next((trial for trial in reversed(trials) if trial.holds), None)
    late = ", ".join(f"{trial.speed:g}" for trial in trials if not trial.kept_up)
    return Capacity(
        recording=summary.recording,
        url=summary.url,
        slo_ttft_s=goal.ttft_s,
        slo_tpot_s=goal.tpot_s,
        slo_share=goal.share,
        speed=best.speed if best else None,
        requests_per_s=best.requests_per_s if best else None,
        limit=step,
        trials=trials,
        notes=summary.notes,
        warnings=[f"the replayer could not keep up at speed {late}"] if late else [],
    )
