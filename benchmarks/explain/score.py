"""Compares what `explain` says of the runs with what their clients measured."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean, median, stdev
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.explain.cases import CULPRIT, VICTIM
from benchmarks.explain.load import Run
from everytoken.explain.evidence import Evidence
from everytoken.explain.explanation import explain
from everytoken.explain.load import load
from everytoken.explain.result import Explanation
from everytoken.selection import EVERYTHING
from everytoken.store.discovery import find

MOST_BLAME_ERROR, LEAST_HARM_TO_NOISE = 0.2, 10
MOST_UNEXPLAINED, MOST_BUSY_ERROR = 0.02, 0.01
MOST_OF_A_STEP, MOST_OF_THE_PROXY = 0.005, 0.1


class Finding(NamedTuple):
    text: str
    is_met: bool


class Judged(NamedTuple):
    run: Run
    told: Explanation
    inferred: Explanation
    busy_s: float


def _judge(run: Run, evidence: Evidence) -> Judged:
    ids = {request.id for request in run.requests}
    chosen = evidence.table["id"].is_in(list(ids)).to_numpy()
    since = evidence.rows["started_at"][chosen].min()
    until = max(request.sent_at + request.duration_s for request in run.requests)
    steps = np.concatenate([rank.steps for rank in evidence.ranks])
    return Judged(
        run=run,
        told=explain(evidence, chosen, slowest=len(ids)),
        inferred=explain(replace(evidence, ranks=[]), chosen, slowest=len(ids)),
        busy_s=steps["seconds"][(steps["start"] >= since) & (steps["start"] < until)].sum(),
    )


def _victims_s(run: Run) -> float:
    return sum(request.duration_s for request in run.requests if request.tenant == VICTIM)


def _decoding_s(runs: list[Judged]) -> float:
    """The victims', in a mean run. It has any slowing by a larger batch that is no blame."""
    requests = (request for each in runs for request in each.told.requests)
    return sum(each.parts["decode"] for each in requests if each.tenant == VICTIM) / len(runs)


def blamed_s(explanation: Explanation) -> float:
    return sum(
        culprit.seconds
        for request in explanation.requests
        for culprit in request.culprits
        if (request.tenant, culprit.tenant) == (VICTIM, CULPRIT)
    )


def of_blame(*, blamed: list[float], present: list[float], absent: list[float]) -> list[Finding]:
    """Each has a figure for each run: the blame, and the victims' time with and without it."""
    saved_s, noise_s = mean(present) - mean(absent), stdev(absent)
    return [
        Finding(
            f"its absence saves {saved_s:.2f} s, and runs without it differ by {noise_s:.2f} s",
            saved_s >= LEAST_HARM_TO_NOISE * noise_s,
        ),
        Finding(
            f"it is blamed for {mean(blamed):.2f} s: {mean(blamed) / saved_s - 1:+.1%}",
            abs(mean(blamed) - saved_s) <= MOST_BLAME_ERROR * saved_s,
        ),
    ]


def _leader(explanation: Explanation) -> str | None:
    """The first tenant, even where `explain` says that its lead is not sure."""
    first = explanation.tenants[0]
    return first.tenant if first.caused_s else None


def _of_removal(runs: list[Judged]) -> list[Finding]:
    present = [each for each in runs if not each.run.is_intervention]
    absent = [each for each in runs if each.run.is_intervention]
    if len(absent) < 2:
        return [Finding("too few runs", False)]
    all_s = sum(sum(each.told.parts.values()) for each in runs)
    unexplained = sum(each.told.parts["unexplained"] for each in runs) / all_s
    priced_s = sum(tenant.engine_s or 0 for each in runs for tenant in each.told.tenants)
    busy_s = sum(each.busy_s for each in runs)
    told, count = sum(each.told.told_count for each in runs), sum(len(r.run.requests) for r in runs)
    leaders = [_leader(each.inferred) for each in present]
    wrong = sum(
        leader not in (None, _leader(each.told))
        for leader, each in zip(leaders, present, strict=True)
    )
    harm, blame = of_blame(
        blamed=[blamed_s(each.told) for each in present],
        present=[_victims_s(each.run) for each in present],
        absent=[_victims_s(each.run) for each in absent],
    )
    slower_s = _decoding_s(present) - _decoding_s(absent)
    return [
        harm,
        blame._replace(text=f"{blame.text}, beside {slower_s:.2f} s of slower decoding"),
        Finding(f"the engine told of {told} of {count} requests", told == count),
        Finding(f"{unexplained:.2%} of their time is unexplained", unexplained < MOST_UNEXPLAINED),
        Finding(
            f"engine_s is {priced_s / busy_s:.2%} of the busy time",
            abs(priced_s / busy_s - 1) <= MOST_BUSY_ERROR,
        ),
        Finding(
            f"without steps it is blamed for {mean(blamed_s(e.inferred) for e in present):.2f} s, "
            f"the wrong tenant leads in {wrong} of {len(present)} runs, and none in "
            f"{leaders.count(None)}",
            not wrong,
        ),
    ]


def _of_overhead(measured: dict) -> list[Finding]:
    findings = []
    for requests, turns in measured["steps"].items():
        if not all(turns.values()):
            findings.append(Finding(f"{requests} requests never ran at once", False))
            continue
        (on_s, host_on_s), (off_s, host_off_s) = (
            map(median, zip(*turns[arm], strict=True)) for arm in ("on", "off")
        )
        added_s = host_on_s - host_off_s
        text = (
            f"with {requests} at once a step takes {1e3 * on_s:.3f} ms, and {1e3 * off_s:.3f} "
            f"unrecorded ({on_s / off_s - 1:+.2%}); the scheduler works {1e6 * added_s:.0f} us "
            f"longer, which is {added_s / off_s:.2%} of a step"
        )
        findings.append(Finding(text, on_s / off_s - 1 < MOST_OF_A_STEP))
    proxy = measured["proxy"]
    added = proxy["on"] / proxy["off"] - 1
    text = (
        f"at {proxy['chunks_a_second']:,.0f} chunks a second the proxy takes {proxy['on']:.3f} s "
        f"of CPU, and {proxy['off']:.3f} without steps ({added:+.1%})"
    )
    return [*findings, Finding(text, added < MOST_OF_THE_PROXY)]


def _findings(folder: Path) -> dict[str, list[Finding]]:
    by_case = defaultdict(list)
    if (runs := folder / "runs.jsonl").exists():
        evidence, _ = load(find([folder / "traces"]), EVERYTHING)
        for run in msgspec.json.Decoder(Run).decode_lines(runs.read_bytes()):
            by_case[run.case].append(_judge(run, evidence))
    findings = {case: _of_removal(runs) for case, runs in by_case.items()}
    if (overhead := folder / "overhead.json").exists():
        findings["overhead"] = _of_overhead(json.loads(overhead.read_text()))
    return findings or {"all": [Finding("nothing was measured", False)]}


def score(out: Path) -> bool:
    """Print the figures, and say whether they all meet their targets."""
    verdicts = []
    for log in sorted(out.glob("*/engine.log")):
        for case, findings in _findings(log.parent).items():
            print(f"{log.parent.name}, {case}")
            for finding in findings:
                print(f"  {'met' if finding.is_met else 'MISSED':<8}{finding.text}")
                verdicts.append(finding.is_met)
    if not verdicts:
        print(f"{out} holds no run")
    return bool(verdicts) and all(verdicts)
