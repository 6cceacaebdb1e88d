"""The gate `service`. It starts from every request of the baseline, and a pass has to be earned.

Each group gets the checks that its evidence allows. A check that is broken beyond noise fails the
candidate. Otherwise it passes only if the evidence covers every group, and no breach is in doubt.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import polars as pl

from everytoken.gate import workload
from everytoken.gate.changes import Change
from everytoken.gate.gate import ServiceGate
from everytoken.gate.likeness import Pairing
from everytoken.gate.matching import Runs, key_of
from everytoken.gate.part import Part
from everytoken.gate.service import speed
from everytoken.gate.service.behaviour import Conduct
from everytoken.gate.service.checks import Check, Status, decide
from everytoken.gate.service.completion import completion_check
from everytoken.gate.service.coverage import NOT_TIMED, Account
from everytoken.gate.service.groups import Group, Groups, Places
from everytoken.gate.service.pairs import PairChecks
from everytoken.gate.service.traits import with_marks
from everytoken.gate.verdict import (
    IN_DOUBT,
    Breach,
    Counts,
    GroupVerdict,
    Judgement,
    ModelVerdict,
    PooledTpot,
    TierVerdict,
    Trait,
    Verdict,
)
from everytoken.report.figures import few_for_p99

_NAMED = 10  # groups, for one figure


def _verdict(failures: Iterable[str], doubts: Iterable[str]) -> Verdict:
    return "fail" if any(failures) else "unknown" if any(doubts) else "pass"


def _names(runs: Runs) -> dict[int, str]:
    texts = pl.concat(run.rows[name] for run in runs.both for name in ("finish_reason", "tools"))
    known = pl.DataFrame({"text": texts.unique().drop_nulls()})
    return dict(known.select(key=key_of("text"), text="text").iter_rows())


def _line(group: Group, check: Check) -> str:
    return f"{group.name}: {check.breach}{IN_DOUBT * (check.status == 'unknown')}"


def _telling(found: list[tuple[Group, str]], touched: Iterable[Group]) -> list[str]:
    """The lines of the split that narrows the trouble down furthest. Each request is in several."""
    sizes: dict[str, int] = defaultdict(int)
    for group in touched:
        sizes[group.split] += sum(map(len, group.places))
    split = min(dict.fromkeys(group.split for group, _ in found), key=sizes.__getitem__)
    lines = [line for group, line in found if group.split == split]
    more = (
        [f"{len(lines) - _NAMED:,} more groups likewise"] if lines[_NAMED + 1 :] else lines[_NAMED:]
    )
    return lines[:_NAMED] + more


class Service:
    def __init__(self, runs: Runs, gate: ServiceGate, pairing: Pairing) -> None:
        self._runs = runs = with_marks(runs, pairing)
        self._gate, self._pairing, self._names = gate, pairing, _names(runs)
        self._groups = groups = Groups(runs, gate)
        self.whole = groups.whole
        self._account = account = Account(runs, groups, gate.evidence)
        self._unlike = account.unlike_load()
        self._lacks = [*account.lacks_in_run(), *self._unlike]
        splits: dict[str, list[Check]] = defaultdict(list)
        for group in groups:
            group.checks += self._checks(group)
            group.lacks += account.lacks_in(group, is_speed_judged=not self._unlike)
            splits[group.split] += group.checks
        decide(splits, gate.evidence.false_alarms)
        self._excuse_overload()
        self._lacks += (
            f"the gate has limits for the tenant {name}, which the candidate has no request of: "
            "check its name, serve with --tenant, and replay its requests"
            for name in gate.tenants
            if not (name in runs.candidate.rows["tenant"] or runs.baseline.selection)
        )
        self.failures = self._said("fail")
        lacking = [(group, f"{group.name}: {lack}") for group in groups for lack in group.lacks]
        self.doubts = [
            *self._lacks,
            *(_telling(lacking, (group for group, _ in lacking)) if lacking else ()),
            *self._said("unknown"),
        ]
        # A fault such as a cut prompt also costs cache hits, and must not hide behind them.
        self.doubts.sort(key=lambda doubt: NOT_TIMED in doubt)
        if not self.doubts:
            self.doubts = self._lacks = list(account.too_thin())

    def _speed_checks(self, group: Group) -> Iterator[Check]:
        sides, limits = group.sides, group.limits
        if group.split == "tier":
            yield from speed.fixed_checks(sides, limits)
        if group.has_same_mix:
            yield from speed.latency_checks(sides, limits)
            if isinstance(sides, Part) and not self._gate.tenants:  # a trade moves each one's
                yield from speed.throughput_checks(sides, limits)
        yield from speed.slowed_checks(sides, limits)
        if group in self._groups.by_limits.values() and len(sides.completed_rows[1]):
            group.lacks += (
                f"no request can be held to the limit {key}: TTFT, TPOT and gaps need streams, "
                "and duration needs unstreamed answers"
                for key in speed.unheld_limits(sides, limits)
                # One that every tenant inherits need only be of use somewhere.
                if getattr(limits, key) != getattr(self._gate.limits, key)
                or key in speed.unheld_limits(self.whole, limits)
            )
        if limits.slo_share and group in self._groups.by_limits.values():
            assert isinstance(sides, Part)
            old, new = (
                speed.share_within_slo(run, limits) if run.detailed else None for run in sides.runs
            )
            if new is None:
                group.lacks.append(
                    "no request can be held to the SLO: set both slo_ttft_s and slo_tpot_s"
                )
            else:
                group.behaviour["within_slo"] = Trait(baseline=old, candidate=new)
                yield speed.slo_check(old, new, limits.slo_share)

    def _checks(self, group: Group) -> Iterator[Check]:
        runs, sides, limits = self._runs, group.sides, self._gate.behaviour
        yield completion_check(sides, self.whole, most_drop=group.limits.completion_drop)
        if sides.detailed:
            pairs = PairChecks(sides, self.whole, limits)
            if runs.paired_by in ("replay_of", "fingerprint"):
                yield from pairs.of_prompts()
            if runs.has_answers:
                conduct = Conduct(sides, self.whole, limits)
                yield from conduct.checks(self._names, has_same_mix=group.has_same_mix)
                group.behaviour |= conduct.figures
                yield from pairs.of_answers(self._names)
            else:
                yield from pairs.of_shapes()
        if not self._unlike:
            yield from self._speed_checks(group)

    def _excuse_overload(self) -> None:
        """Under another load, a request that was shed or timed out says nothing of the engine."""
        outcomes = set(self._runs.candidate.rows["outcome"])
        if self._unlike and outcomes <= {"ok", "timeout", "rejected", "cancelled"}:
            for check in (check for group in self._groups for check in group.checks):
                if check.family == "completion" and check.status == "fail":
                    check.status = "unknown"

    def _breaches(self, groups: Iterable[Group]) -> list[tuple[Group, Check]]:
        return [(group, check) for group in groups for check in group.checks if check.breach]

    def _said(self, status: Status) -> list[str]:
        by_figure: dict[str, list[tuple[Group, Check]]] = defaultdict(list)
        for group, check in self._breaches(self._groups):
            by_figure[check.figure].append((group, check))
        lines = []
        for breaches in sorted(
            by_figure.values(), key=lambda own: own[0][1].family != "completion"
        ):
            found = [(g, _line(g, check)) for g, check in breaches if check.status == status]
            is_said = status != "fail" and any(check.status == "fail" for _, check in breaches)
            if found and not is_said:
                lines += _telling(found, (group for group, _ in breaches))
        return lines

    def _verdict_of(self, groups: list[Group]) -> tuple[Verdict, list[str]]:
        """What keeps the whole run from a verdict keeps each of its groups from one."""
        breaches = self._breaches(dict.fromkeys(groups))
        failures = [_line(group, check) for group, check in breaches if check.status == "fail"]
        doubts = [
            f"{group.name}: {lack}" for group in dict.fromkeys(groups) for lack in group.lacks
        ]
        doubts += [_line(group, check) for group, check in breaches if check.status == "unknown"]
        doubts = doubts or self._lacks
        return _verdict(failures, doubts), failures or doubts

    def _within(self, places: Places) -> list[Group]:
        """The groups whose requests are all among these."""
        inside = np.zeros(len(self.whole.rows[1]), bool)
        inside[places[1]] = True
        return [g for g in self._groups if len(g.places[1]) and inside[g.places[1]].all()]

    def _tier_verdict(self, places: Places, own: list[Group]) -> TierVerdict:
        """`own` are the groups that it is made of."""
        part = own[0].sides if len(own) == 1 else self._groups.part_at(places)
        assert isinstance(part, Part)
        verdict, reasons = self._verdict_of([*own, *self._within(places)])
        breaches, changes = self._breaches(own), part.changes()
        if not part.is_speed_bound:  # it is the offered load
            changes["tokens_per_s"] = msgspec.structs.replace(
                changes["tokens_per_s"], change=None, interval=None, finding="unknown"
            )
        if self._unlike:  # the load made the difference, as far as anyone can tell
            changes = {
                name: msgspec.structs.replace(one, change=None, interval=None, finding="unknown")
                for name, one in changes.items()
            }
        broken = [check.figure for _, check in breaches if check.status == "fail"]
        return TierVerdict(
            verdict=verdict,
            reasons=reasons,
            broken=list(dict.fromkeys(broken)),
            unsure=list({c.figure: None for _, c in breaches if c.figure not in broken}),
            baseline=Counts(part.before.requests, part.before.completed),
            candidate=Counts(part.after.requests, part.after.completed),
            ttft_p99_limit_s=speed.p99_limit_s(part, "ttft", own[0].limits)
            if all(group.limits == own[0].limits for group in own)
            else None,
            changes=changes,
            behaviour={name: trait for group in own[:1] for name, trait in group.behaviour.items()},
        )

    def _models_and_tiers(self) -> tuple[dict[str, ModelVerdict], dict[str, TierVerdict]]:
        groups, cells = self._groups, self._groups.by_model_and_tier
        made: dict[tuple[Group, ...], TierVerdict] = {}

        def verdict(places: Places, own: list[Group]) -> TierVerdict:
            if tuple(own) not in made:
                made[tuple(own)] = self._tier_verdict(places, own)
            return made[tuple(own)]

        models = {}
        for (model,), places in groups.split("model").items():
            whole = verdict(places, [g for key, g in groups.by_model.items() if key[1] == model])
            models[str(model)] = ModelVerdict(**msgspec.structs.asdict(whole), tiers={})
        for (model, tier), places in groups.split("model", "tier").items():
            own = [group for key, group in cells.items() if key[1:] == (model, tier)]
            models[str(model)].tiers[str(tier)] = verdict(places, own)
        tiers = {
            str(tier): verdict(places, [group for key, group in cells.items() if key[2] == tier])
            for (tier,), places in groups.split("tier").items()
        }
        return models, tiers

    def _group_verdict(self, group: Group) -> GroupVerdict:
        verdict, reasons = self._verdict_of([group])
        after = group.sides.rows[1]
        return GroupVerdict(
            name=group.name,
            verdict=verdict,
            reasons=reasons,
            coverage=self._account.reach(group.sides, group.places),
            candidate=Counts(len(after), int(after["ok"].sum())),
            lacks=group.lacks,
            breaches=[
                Breach(figure=c.figure, status=c.status, words=c.breach, key=c.key)
                for c in group.checks
                if c.breach and c.status != "pass"
            ],
            within_slo=group.behaviour.get("within_slo"),
        )

    def _tpot(self) -> PooledTpot:
        checks = (c for group in self._groups for c in group.checks if c.figure == "tpot_p99_s")
        statuses = {check.status for check in checks}
        verdict: Verdict = "unknown" if "unknown" in statuses else "pass"
        return PooledTpot(
            verdict="fail" if "fail" in statuses else verdict if statuses else None,
            limit_s=speed.p99_limit_s(self.whole, "tpot", self._gate.limits),
            p99_s=self.whole.latency_change("tpot", 99),
        )

    def speed(self) -> Change | None:
        """None if the runs' loads or mixes of requests are too unlike for one figure."""
        is_alike = all(group.has_same_mix for group in self._groups.by_limits.values())
        return self.whole.speed_change() if is_alike and not self._unlike else None

    def _warnings(self) -> list[str]:
        warnings = [f"{line}, but that could be noise" for line in self._said("noise")]
        timed = {}
        for group in self._groups.by_model_and_tier.values():
            part = group.sides
            assert isinstance(part, Part)
            before, after = part.before, part.after
            timed[group.name] = min(before.timed, after.timed)
            if after.completed and not before.completed:
                warnings.append(
                    f"{group.name}: the baseline has nothing to set {after.completed:,} request(s) "
                    "against, so only their completion is judged"
                )
            elif differences := workload.tier_differences(part.runs, (before, after)):
                warnings.append(f"the workloads differ in {group.name}: {'; '.join(differences)}")
        unseen = [
            (group, f"{group.name}: the candidate has no request, so it is not judged")
            for group in self._groups
            if not len(group.places[1]) and not group.lacks and not self._runs.is_same_traffic
        ]
        warnings += _telling(unseen, ()) if unseen else ()
        warnings += few_for_p99(timed)
        if not self.whole.detailed:
            warnings.append(
                "a bench result without --save-detailed shows neither its noise nor its answers"
            )
        return warnings

    def overview(self) -> Judgement:
        """What holds under any gate."""
        return Judgement(
            failures=self.failures,
            speed=self.speed(),
            coverage=self._account.coverage(self._pairing),
            has_changed_behaviour=any(
                check.family == "behaviour" and check.status in ("fail", "unknown")
                for _, check in self._breaches(self._groups)
            ),
        )

    def judgement(self) -> Judgement:
        models, tiers = self._models_and_tiers()
        return msgspec.structs.replace(
            self.overview(),
            doubts=self.doubts,
            warnings=self._warnings(),
            models=models,
            tiers=tiers,
            groups=[self._group_verdict(group) for group in self._groups],
            tpot=self._tpot(),
        )


def judge_service(runs: Runs, gate: ServiceGate, pairing: Pairing) -> Judgement:
    return Service(runs, gate, pairing).judgement()
