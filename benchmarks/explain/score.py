"""Compares what `everytoken explain --json` says with the scheduler's log."""

import json
import random
import statistics
import subprocess
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.explain import truth
from benchmarks.explain.load import REQUEST_ID

LEAST_STALLS, LEAST_RIGHT, SIZE_TOLERANCE = 100, 0.9, 0.25
_VERDICTS = {True: "met", False: "MISSED"}
_ENGINE_FIGURES = ("cached_tokens", "queue_s", "instance")


@dataclass(frozen=True)
class Answer:
    case: str
    is_named: bool
    size_error: float

    @property
    def is_right(self) -> bool:
        return self.is_named and abs(self.size_error) <= SIZE_TOLERANCE


def explained(traces: Path) -> dict[str, dict]:
    command = [sys.executable, "-m", "everytoken", "explain", str(traces), "--json"]
    output = subprocess.check_output([*command, "--slowest", "1000000"])
    return {request["id"]: request for request in json.loads(output)["requests"]}


def without_engine_figures(out: Path) -> Path:
    """The same traces with token times alone, as the first release wrote them."""
    bare = out / "bare.jsonl"
    with bare.open("w") as target:
        for file in sorted((out / "traces").glob("*.jsonl")):
            for trace in map(json.loads, file.read_text().splitlines()):
                kept = {key: value for key, value in trace.items() if key not in _ENGINE_FIGURES}
                print(json.dumps(kept), file=target)
    return bare


def answer(stall: truth.Stall, requests: dict[str, dict]) -> Answer:
    """What one of its victims, chosen at random, is told of the stall."""
    victim = requests[random.Random(stall.began_at).choice(stall.victims)]
    began_s, ended_s = (at - victim["started_at"] for at in (stall.began_at, stall.ended_at))
    blamed: Counter[str] = Counter()
    for culprit in victim["culprits"]:
        for start_s, end_s, seconds in culprit["spans"] if culprit["part"] == "stalled" else ():
            if began_s <= (start_s + end_s) / 2 <= ended_s:
                blamed[culprit["id"]] += seconds
    scene = REQUEST_ID.match(stall.cause)[1]
    return Answer(
        case="preemption" if stall.has_preemption else scene,
        is_named=max(blamed, key=blamed.get, default=None) == stall.cause,
        size_error=blamed.total() / stall.seconds - 1,
    )


def _print_answers(title: str, answers: list[Answer]) -> None:
    cases = defaultdict(list)
    for each in answers:
        cases[each.case].append(each)
    print(f"\n{title:<26} stalls  named  sized  both  median error of size")
    for case, group in [*sorted(cases.items()), ("all", answers)]:
        named = sum(each.is_named for each in group)
        sized = sum(abs(each.size_error) <= SIZE_TOLERANCE for each in group)
        both = sum(each.is_right for each in group)
        error = statistics.median(abs(each.size_error) for each in group)
        print(f"  {case:<24} {len(group):6} {named:6} {sized:6} {both:5}  {error:.1%}")


def _print_waits(steps: list[truth.Step], requests: dict[str, dict]) -> None:
    """Queue times, false blame and pauses, which the target does not cover."""
    close = counted = 0
    for name, (read_at, own_s) in truth.first_tokens(steps).items():
        if name in requests and requests[name]["parts"]["decode"]:
            true_s = read_at - requests[name]["started_at"] - own_s
            if true_s >= truth.LEAST_STALL_S:
                counted += 1
                close += abs(requests[name]["parts"]["queue"] / true_s - 1) <= SIZE_TOLERANCE
    print(f"  queue times of 0.5 s or more that are sized: {close} of {counted}")
    ends = [step.ended_at for step in steps]
    blamed_s = Counter()
    for request in requests.values():
        for culprit in request["culprits"]:
            for start_s, end_s, seconds in culprit["spans"] if culprit["cause"] != "slot" else ():
                step = bisect_left(ends, request["started_at"] + (start_s + end_s) / 2)
                blamed_s[step < len(steps) and culprit["id"] in steps[step].reading] += seconds
    share = blamed_s[True] / blamed_s.total()
    print(f"  seconds blamed on a prefill that the scheduler was then running: {share:.1%}")
    decoded: set[str] = set()
    preempted: set[str] = set()
    for step in steps:
        preempted |= decoded.intersection(step.preempted)
        decoded |= step.decoding
    paused = {name for name, request in requests.items() if request["paused_s"] > 0}
    print(
        f"  streams preempted: {len(preempted)}, of which {len(preempted & paused)} are shown as "
        f"paused; {len(paused - preempted)} others are"
    )


def score(out: Path) -> bool:
    """Print the figures, and say whether they meet the target."""
    steps = truth.read_steps(out / "steps.log")
    stalls = [stall for stall in truth.find_stalls(steps) if stall.counts]
    preemptions = sum(len(step.preempted) for step in steps)
    print(f"{len(steps):,} steps, {preemptions} preemptions, {len(stalls)} stalls that count")
    is_met, is_calm = len(stalls) >= LEAST_STALLS, bool(stalls)
    sources = {
        "Token times alone": without_engine_figures(out),
        "With cached tokens": out / "traces",
    }
    for title, traces in sources.items() if stalls else ():
        requests = explained(traces)
        answers = [answer(stall, requests) for stall in stalls]
        _print_answers(title, answers)
        _print_waits(steps, requests)
        quiet = [request for name, request in requests.items() if name.startswith("req-quiet")]
        blaming = sum(bool(request["culprits"]) for request in quiet)
        print(f"  quiet requests that blame someone: {blaming} of {len(quiet)}")
        is_met &= sum(each.is_right for each in answers) >= LEAST_RIGHT * len(stalls)
        is_calm &= not blaming
    print(f"\n{_VERDICTS[is_met]}: 9 in 10 of at least 100 stalls named and sized")
    print(f"{_VERDICTS[is_calm]}: no blame in the quiet phase")
    return is_met and is_calm
