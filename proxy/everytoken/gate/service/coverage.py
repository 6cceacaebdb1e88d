"""Accounts for every request of the baseline, and finds where the evidence does not reach."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl

from everytoken.gate.gate import Evidence
from everytoken.gate.likeness import Pairing
from everytoken.gate.matching import Runs
from everytoken.gate.noise import FEWEST, chance_of_counts
from everytoken.gate.service.behaviour import is_counted_alike
from everytoken.gate.service.groups import Group, Groups, Places
from everytoken.gate.sides import LATENCIES, MARK, Rows, Sides
from everytoken.gate.verdict import Coverage, LeftOut, Reach
from everytoken.store.replayed import LATE, UNLIKE_CAUSES, Plan

_FEW = 3  # requests: a smaller hole is counted, and withholds no pass
_UNLIKELY = 0.001
_LIGHTER = 0.8  # of the recorded load
_OUTSIDE = ("outside", "unsampled", "excused")
_LONGER = "record for longer"
NOT_TIMED = "speed is not judged, since"


def _is_missing(part: tuple[Rows, Rows], among: tuple[int, int]) -> bool:
    """Whether the candidate has too few sessions of it, and fewer than another day would explain.

    `among` counts each run's sessions in all.
    """
    had, found = map(_sessions, part)
    if found >= FEWEST or had * min(among[1] / among[0], 1) < FEWEST:
        return False
    return not found or chance_of_counts((found, among[1]), (had, among[0])) < _UNLIKELY


def _sessions(rows: Rows) -> int:
    return len(np.unique(rows["unit"]))


def _counted(count: int, total: int, noun: str, why: str) -> list[str]:
    return [f"{count:,} of {total:,} {noun}: {why}"] if count else []


class Account:
    """`runs` must have their marks."""

    def __init__(self, runs: Runs, groups: Groups, evidence: Evidence) -> None:
        self._runs, self._groups, self._evidence = runs, groups, evidence
        self._whole = groups.whole
        self._absences = runs.unsent["absence"].to_numpy()
        self._whys = runs.unsent["why"].to_numpy()
        self._was_ok = (runs.unsent["outcome"] == "ok").to_numpy()
        before, after = self._whole.rows
        self._sessions = _sessions(before), _sessions(after)

    def reach(self, sides: Sides, places: Places) -> Reach:
        is_apart = self._runs.paired_by == "replay_of"  # else the unsent are among its rows
        new = sides.pairs[1]
        return Reach(
            requests=len(sides.rows[0]) + len(places[2]) * is_apart,
            sent=len(new) + int(np.sum(self._absences[places[2]] == "lost")),
            answered=int(new["ok"].sum()),
            compared=int(np.sum(new[MARK + "changed"] >= 0)),
        )

    def unlike_load(self) -> list[str]:
        """Why the two runs' speeds cannot be compared, each with the next step."""
        runs, causes = self._runs, []
        if any(replayed and not replayed.kept_up for replayed in runs.replayed):
            causes.append(LATE)
        replays = [
            (run.replay, replayed)
            for run, replayed in zip(runs.both, runs.replayed, strict=True)
            if run.replay
        ]
        if len(replays) == 1:
            ((replay, replayed),) = replays
            plan = replayed.plan if replayed else None
            causes += [*(plan.unlike if plan else ()), *self._lighter(replay.load, plan)]
            causes += self._untimed(self._whole)
        return [f"{NOT_TIMED} {cause}" for cause in dict.fromkeys(causes)]

    def _lighter(self, load: str, plan: Plan | None) -> list[str]:
        """A lighter load than the recording's would hide a slower engine."""
        kind, _, amount = load.partition("=")
        if not (self._runs.candidate.replay and amount.replace(".", "", 1).isdigit()):
            return []
        recorded = self._whole.before.concurrency or 0 if kind == "concurrency" else 1
        replicas = plan.recorded_replicas / plan.replicas if plan else 1
        if float(amount) * replicas >= _LIGHTER * recorded:
            return []
        return [
            f"the replay ran at --{kind} {amount}, against the recording's {recorded:.3g}: "
            "replay at the recorded times, or at both engines alike and compare those"
        ]

    def _untimed(self, sides: Sides) -> list[str]:
        count, total = max((np.sum(~r["is_timed"]), len(r)) for r in sides.completed_rows)
        if count < _FEW or count <= (1 - self._evidence.min_coverage) * total:
            return []
        codes = {code for run in self._runs.both for code in run.rows["unlike"].drop_nulls()}
        why = "; or ".join(UNLIKE_CAUSES.get(code, code) for code in sorted(codes))
        return [f"{count:,} of {total:,} requests {why}"]

    def lacks_in_run(self) -> Iterator[str]:
        least = self._evidence.min_requests
        for side, rows in zip(("baseline", "candidate"), self._whole.completed_rows, strict=True):
            if len(rows) < least:
                yield (
                    f"the {side} has {len(rows):,} completed request(s), and a verdict needs "
                    f"{least:,}: {_LONGER}"
                )
        for side, run, replayed in zip(
            ("baseline", "candidate"), self._runs.both, self._runs.replayed, strict=True
        ):
            if stopped := int(run.rows["is_stopped"].sum()):
                yield (
                    f"{stopped:,} of the {side}'s requests were still open when its replay was "
                    "stopped: replay to the end, with a --timeout if the engine hangs"
                )
            elif replayed and replayed.ending != "finished":
                yield f"the {side}'s replay was {replayed.ending} before its end: replay to the end"
        if not any(None not in self._whole.percentiles(name, 50) for name in LATENCIES):
            yield "no latency was measured in both runs: stream in both, or in neither"

    def _holes(self, group: Group) -> Iterator[str]:
        """Only what the baseline completed is evidence that can be missed."""
        places = group.places[2][self._was_ok[group.places[2]]]
        holes = places[~np.isin(self._absences[places], _OUTSIDE)]
        sent = int(group.sides.pairs[0]["ok"].sum())
        total = sent + len(holes)
        if len(holes) >= _FEW and sent < self._evidence.min_coverage * total:
            why, count = Counter(self._whys[holes]).most_common(1)[0]
            yield (
                f"the candidate has {sent:,} of the baseline's {total:,} completed requests, "
                f"and {count:,} {why}"
            )
        unsampled = int(np.sum(self._absences[places] == "unsampled"))
        if sent < _FEW and sent + unsampled >= self._evidence.min_requests:
            yield (
                f"the sample has {sent:,} of its {sent + unsampled:,} requests: raise --sample, or "
                "replay it apart"
            )

    def lacks_in(self, group: Group, *, is_speed_judged: bool) -> Iterator[str]:
        sides = group.sides
        (before, after), (_, sent) = sides.completed_rows, sides.rows
        if self._runs.is_same_traffic:
            yield from self._holes(group)
        elif _is_missing((before, sent), self._sessions):
            yield (
                f"the candidate has {len(sent):,} request(s) against {len(sides.rows[0]):,}: "
                f"{_LONGER}, or replay the baseline"
            )
            return
        if not (is_speed_judged and sides.detailed and len(before)):
            return
        if untimed := self._untimed(sides):
            yield f"{NOT_TIMED} {untimed[0]}"
            return
        for name in ("ttft", "tpot", "duration"):
            old, new = sides.timed(name)
            if _is_missing((old, new), (_sessions(before), _sessions(after))):
                yield (
                    f"{LATENCIES[name]} has {len(new):,} sample(s) in the candidate, and "
                    f"{len(old):,} in the baseline: stream the same requests in both"
                )
                return

    def too_thin(self) -> Iterator[str]:
        """Other traffic can be compared only in groups that are large and alike enough."""
        tested = np.zeros(len(self._whole.rows[1]), bool)
        for group in self._groups:
            if min(map(len, group.sides.completed_rows)) >= FEWEST and group.has_same_mix:
                tested[group.places[1]] = True
        is_ok = self._whole.rows[1]["ok"]
        if self._evidence.min_requests >= FEWEST and tested[is_ok].sum() < is_ok.sum() / 2:
            yield (
                f"only {tested[is_ok].sum():,} of the candidate's {is_ok.sum():,} requests are of "
                f"a model and tier that has {FEWEST} or more in both runs: {_LONGER}"
            )

    def _not_judged(self, pairing: Pairing) -> list[str]:
        runs, (old, new) = self._runs, self._whole.answered_pairs
        lines = []
        for side, run in zip(("baseline", "candidate"), runs.both, strict=True):
            if gone := run.ledger.gone:
                lines.append(f"{gone:,} more requests of the {side}: their traces are gone")
        if not runs.has_answers:
            lines.append(
                "answers and tool calls: a replay of shapes makes its prompts up. Record with "
                "--capture full"
            )
        elif not runs.is_same_traffic:
            lines.append(
                "each request against itself: the runs had other traffic, so only shares are "
                "compared. Replay the baseline to pair them"
            )
        if runs.has_answers:
            is_compared = new[MARK + "changed"] >= 0
            keyed = sum(bool(a.digest and b.digest and not alike) for a, b, alike in pairing)
            unknown = [np.sum(r[MARK + "calls_known"] < 0) for r in self._whole.completed_rows]
            is_sampled = (new[MARK + "changed"] > 0) & (new[MARK + "greedy"] <= 0)
            is_unmeasured = (new[MARK + "changed"] > 0) & (new[MARK + "departed"] < 0)
            lines += [
                *_counted(
                    keyed,
                    len(old),
                    "answers' words",
                    "their digests have different keys. Give both proxies one EVERYTOKEN_SECRET",
                ),
                *_counted(
                    max(int(np.sum(~is_compared)) - keyed, 0),
                    len(old),
                    "answers' words",
                    "a run has neither their token ids nor their digests. Record it again",
                ),
                *_counted(
                    int(max(unknown)) * (runs.baseline.source == "traces"),
                    max(map(len, self._whole.completed_rows)),
                    "answers' tool calls",
                    "a run's traces do not have them. Record it again",
                ),
                *_counted(
                    int(is_sampled.sum()),
                    len(old),
                    "answers' words",
                    "they differ, and may have been sampled. Replay at both engines with --greedy",
                ),
                *_counted(
                    int(np.sum(is_unmeasured & ~is_sampled)),
                    len(old),
                    "answers' likeness",
                    "they differ, and the traces do not show how far",
                ),
                *_counted(
                    int(np.sum((new[MARK + "changed"] > 0) & (new["tools"] != 0))),
                    len(old),
                    "answers' arguments",
                    "they call tools and differ, and no trace shows if the values are still right",
                ),
                *_counted(
                    int(np.sum(~is_counted_alike(old, new))),
                    len(old),
                    "answers' lengths",
                    "only one run has a count of their tokens",
                ),
                *_counted(
                    sum(
                        bool(one and one.changed and not (a.answer and b.answer))
                        for a, b, one in pairing
                    ),
                    len(old),
                    "answers' endings and characters",
                    "they differ, and without token ids a late or small fault looks like drift",
                ),
            ]
        return [
            *lines,
            "whether an answer that drifts is still right: measure accuracy",
            "logprobs, the ids of tool calls, and other fields that no trace keeps",
        ]

    def coverage(self, pairing: Pairing) -> Coverage:
        runs = self._runs
        everything = np.arange(len(runs.unsent))
        reach = self.reach(self._whole, (everything, everything, everything))
        unsent = runs.unsent.filter(pl.col("absence") != "lost")
        whys = unsent.group_by("why").agg(
            requests=pl.len(), is_outside=pl.col("absence").is_in(_OUTSIDE).all()
        )
        return Coverage(
            requests=reach.requests,
            sent=reach.sent,
            answered=reach.answered,
            compared=reach.compared,
            is_same_traffic=runs.is_same_traffic,
            not_sent=[
                LeftOut(**row)
                for row in whys.sort("requests", "why", descending=True).iter_rows(named=True)
            ],
            not_judged=self._not_judged(pairing),
        )
