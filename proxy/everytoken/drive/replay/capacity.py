"""Searches for the highest speed of a recording at which the SLO still holds."""

import math
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from everytoken.drive.replay.options import Options
from everytoken.drive.replay.plan import TENANTS_UNSENT, describe_selection, load_factor
from everytoken.drive.replay.recording import Recording
from everytoken.drive.replay.summary import Summary
from everytoken.errors import UserError
from everytoken.meter.formulas import record_meets_slo
from everytoken.meter.record import Record
from everytoken.store.replayed import UNLIKE_CAUSES

_SLOWEST, _FASTEST = 1 / 8, 4096  # times the first trial's speed
_CLOSE_ENOUGH = 1.1
_RISE = 1.05  # twice the speed must give this much more load, or speed has ceased to matter
_UNJUDGED = "one that is not streamed needs a count of its tokens, --slo-ttft and --slo-tpot"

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
    headroom: float | None = None  # that load, over the recorded one, for each engine
    goodput_per_s: float  # that load, times the share that met the SLO
    met: float  # a share of the requests that can be judged
    missed: dict[str, int]  # requests, by the first of `failed`, `ttft`, `tpot` and `duration`
    holds: bool
    kept_up: bool


class Capacity(msgspec.Struct, kw_only=True):
    schema: int = 1
    recording: str
    selection: str | None = None
    url: str
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    slo_share: float
    speed: float | None = None  # the highest that held
    requests_per_s: float | None = None
    recorded_requests_per_s: float | None = None  # what as many engines had when recorded
    headroom: float | None = None  # `requests_per_s` over that
    unjudged: int = 0  # answers of a trial, which the result does not cover
    limit: Limit = "slo"  # what ended the search
    trials: list[Trial] = []  # by speed
    notes: list[str] = []
    warnings: list[str] = []


class _Score:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self.requests = self.judged = self.met = self.unjudged = 0
        self.missed: Counter[str] = Counter()
        self.first_s, self.last_s = math.inf, -math.inf

    def add(self, record: Record, was_ok: bool) -> None:
        self.requests += 1
        self.first_s = min(self.first_s, record.started_at)
        self.last_s = max(self.last_s, record.started_at)
        goal = self._goal
        met = record_meets_slo(record, ttft_limit_s=goal.ttft_s, tpot_limit_s=goal.tpot_s)
        self.unjudged += met is None and record.outcome == "ok"
        if was_ok and record.outcome != "ok":  # a 429 under load is no mistake of the client's
            met = False
        self.judged += met is not None
        self.met += bool(met)
        if met is False:
            self.missed[self._broken(record)] += 1

    def _broken(self, record: Record) -> str:
        if record.outcome not in ("ok", "cancelled"):
            return "failed"
        if record.ttft_s is None:
            return "duration" if record.outcome == "ok" else "ttft"
        return "ttft" if record.ttft_s > (self._goal.ttft_s or math.inf) else "tpot"


def recorded_rate(recording: Recording, *, engines: int) -> float | None:
    """The requests a second that so many engines had, with those that the replay leaves out."""
    span_s = recording.last_s - recording.first_s
    if not (recording.has_clock and recording.served > 1 and span_s):
        return None
    return (recording.served - 1) / span_s / load_factor(recording, engines=engines)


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


def _disagreement(trials: list[Trial]) -> list[str]:
    held = max((trial.requests_per_s for trial in trials if trial.holds), default=0.0)
    failed = min((trial.requests_per_s for trial in trials if not trial.holds), default=math.inf)
    if failed > held:
        return []
    return [
        f"the trials disagree: one failed at {failed:.3g} requests/s, and one held at {held:.3g}. "
        "A slow engine holds its sessions back, and a short recording is noisy: "
        "choose a longer one, with more sessions"
    ]


def find_capacity(
    play: Callable[[Options, Callable[[Record, bool], None]], Summary],
    *,
    options: Options,
    goal: Goal,
    recorded_per_s: float | None,
) -> Capacity:
    """`play` runs one trial. It gives each trace to the callback, and whether it was ok before."""
    trials: list[Trial] = []
    unjudged = 0
    step: float | Limit = options.speed
    while not isinstance(step, str):
        score = _Score(goal)
        summary = play(replace(options, speed=step, salt=secrets.token_hex(8)), score.add)
        if summary.interrupted:
            step = "interrupted"
            break
        if not score.judged or score.last_s <= score.first_s:
            advice = f": {_UNJUDGED}" if score.unjudged else ""
            raise UserError(f"--find-capacity needs several requests that it can judge{advice}")
        unjudged = max(unjudged, score.unjudged)
        met = score.met / score.judged
        offered = (score.requests - 1) / (score.last_s - score.first_s)
        trial = Trial(
            speed=step,
            out=summary.out,
            requests_per_s=offered,
            headroom=offered / recorded_per_s if recorded_per_s else None,
            goodput_per_s=offered * met,
            met=met,
            missed=dict(score.missed.most_common()),
            holds=met >= goal.share,
            kept_up=summary.kept_up,
        )
        trials.append(trial)
        step = _next_speed(trials)
    trials.sort(key=lambda trial: trial.speed)
    best = next((trial for trial in reversed(trials) if trial.holds), None)
    late = ", ".join(f"{trial.speed:g}" for trial in trials if not trial.kept_up)
    warnings = [f"the replayer could not keep up at speed {late}"] if late else []
    warnings += [TENANTS_UNSENT] * (TENANTS_UNSENT in summary.warnings)
    warnings += [f"{n:,} requests {UNLIKE_CAUSES[cause]}" for cause, n in summary.unlike.items()]
    warnings += _disagreement(trials)
    if unjudged:
        warnings.append(f"{unjudged:,} answers of a trial were not judged: {_UNJUDGED}")
    return Capacity(
        recording=summary.recording,
        selection=describe_selection(options),
        url=summary.url,
        slo_ttft_s=goal.ttft_s,
        slo_tpot_s=goal.tpot_s,
        slo_share=goal.share,
        speed=best.speed if best else None,
        requests_per_s=best.requests_per_s if best else None,
        recorded_requests_per_s=recorded_per_s,
        headroom=best.headroom if best else None,
        unjudged=unjudged,
        limit=step,
        trials=trials,
        notes=summary.notes,
        warnings=warnings,
    )
