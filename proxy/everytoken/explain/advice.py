"""What to do next, and what cannot be told. A test follows each step on real vLLM."""

from collections import Counter, defaultdict

import numpy as np

from everytoken.explain.account import (
    LEAST_LONG_TOKENS,
    Account,
    Blame,
    Blamed,
    LongSteps,
    Symptoms,
)
from everytoken.explain.accounts import ranks_of, replica_of
from everytoken.explain.curve import Floats, sum_by
from everytoken.explain.evidence import Evidence
from everytoken.explain.result import Tenant
from everytoken.explain.words import seconds

_WORTH_SAYING = 0.05  # of all the requests' time
_LEAST_SAID_S = 0.5
_MOST = 2 / 3
_SHORTER_STEPS = 4  # times
_USUAL_THRESHOLD, _LEAST_THRESHOLD = 1024, 64
_GAP_PACES, _LEAST_GAP_S = 4, 0.03
_ASK_THE_ENGINE = (
    "The engine can tell: run it with the plugin, and give it and the proxy one "
    "EVERYTOKEN_STEPS_KEY."
)
_STEPS_ARE_MISSING = "Their steps are missing: the engine or the proxy stopped, or they were lost."

# Where the time went, and what helps.
_STEPS = {
    "queued": (
        "queued behind long prompts",
        "--long-prefill-token-threshold {threshold} lets short prompts in beside a long one, which "
        "then takes longer.",
    ),
    "stalled": (
        "stalled behind long prompts",
        "--long-prefill-token-threshold {threshold} makes each freeze shorter, but not their sum.",
    ),
    "unpaced": (
        "stalled behind long prompts",
        "--max-gap {gap_s:g} cuts each freeze to about that many seconds, but not their sum.",
    ),
    "starved": (
        "queued because a step takes few tokens",
        "Raise --max-num-batched-tokens.",
    ),
    "full": ("waiting for a place in the batch", "Raise --max-num-seqs."),
    "full or cache": (
        "waiting for room in the batch",
        "Raise --max-num-seqs if vllm:kv_cache_usage_perc stays well under 1, and otherwise give "
        "the KV cache more memory.",
    ),
    "cache": (
        "waiting for room in the KV cache",
        "Give it more memory, as with --gpu-memory-utilization.",
    ),
}
_DOUBTS = {
    "backlog": "in a queue whose order or limit token times do not show",
    "unseen": "by requests that show no token times, while others were there too",
    "beside unseen": "before a first token, while only requests that show no token times ran",
    "guessed": "behind a prompt that ended before its length was told, or one that came with it",
    "if cached": "behind several tenants' prompts, whose cache hits are unknown without "
    "serve --ask-usage and vLLM's --enable-prompt-tokens-details",
    "beside untraced": "in slow steps, while requests ran that are still open or have no trace",
    "hidden": "in waits that no traced request explains, as behind traffic that bypassed the proxy",
    "paused": "by streams that got no tokens while others did, as under preemption, or behind a "
    "prefill on another data-parallel rank",
}
_MOVABLE = ("backlog", "guessed", "if cached", "beside untraced", "hidden")
_COMMON = ("if cached", "beside untraced")  # most runs have some, which seldom matter
_OVERLOOKED = "Cannot tell what short prompts caused, in stalls too slight to see one by one."


def _behind_prefills(found: Symptoms, all_s: float) -> dict[str, float]:
    """By the names of the steps that would help."""
    long = found.long_steps
    if long and long.is_paced:
        return {}
    lost_s = {"starved": found.starved_s}
    of_long = found.long_s / all_s if found.long_s else 0.0
    if not long or long.tokens >= LEAST_LONG_TOKENS:
        lost_s["queued"] = found.queued_s * of_long
    if not long:
        lost_s["stalled"] = found.stalled_s * of_long
    elif long.seconds >= 2 * _gap_s(long):
        lost_s["unpaced"] = found.stalled_s * of_long
    return lost_s


def _gap_s(long: LongSteps) -> float:
    return max(_LEAST_GAP_S, round(_GAP_PACES * long.pace_s, 2))


def _threshold(tokens: int) -> int:
    return max(_LEAST_THRESHOLD, 1 << (tokens // _SHORTER_STEPS).bit_length() >> 1)


class Findings:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._lacks_plugin = False
        self._lost_s: defaultdict[str, Counter[str | None]] = defaultdict(Counter)  # by replica
        self._long_steps: LongSteps | None = None  # those that did most harm
        self._worst_prompt = (0.0, _SHORTER_STEPS * _USUAL_THRESHOLD)
        self._replicas: set[str | None] = set()
        self._caused_s = 0.0
        self._overlooked_s = np.zeros(len(evidence.tenants))

    def add(self, account: Account, blame: dict[Blamed, Blame]) -> None:
        replica, ranks = replica_of(self._evidence, account), ranks_of(self._evidence, account)
        self._replicas.add(replica)
        if not ranks:  # a trace's engine time shows that there were steps once
            self._lacks_plugin |= self._evidence.table["engine_s"][account.rows].is_null().all()
        found = account.symptoms()
        lost_s: defaultdict[str, float] = defaultdict(float)
        lost_s |= {kind: float(each.delay_s.sum()) for kind, each in account.waits().items()}
        lost_s |= {kind: float(each.seconds.sum()) for kind, each in blame.items()}
        self._caused_s += sum(lost_s[kind] for kind in blame)
        # The pacer chooses the steps, and its gap is the operator's choice.
        if account.is_told or not any(rank.steps["is_paced"][-1] for rank in ranks):
            lost_s |= _behind_prefills(found, lost_s["prefill"])
        lost_s.update(found.doubts_s.items())
        if slight := found.overlooked:
            whose = self._evidence.rows["tenant"][slight.culprit]
            self._overlooked_s += sum_by(whose, slight.seconds, len(self._overlooked_s))
        lost_s["starved"] += found.crowded_s
        if not account.is_told:
            lost_s["full or cache"] = lost_s.pop("full", 0.0)
        for name, each in lost_s.items():
            self._lost_s[name][replica] += each  # type: ignore[assignment]
        self._worst_prompt = max(self._worst_prompt, found.worst_prompt or self._worst_prompt)
        if (long := found.long_steps) and not long.is_paced:
            self._long_steps = max(long, self._long_steps or long)

    def _total_s(self, name: str) -> float:
        return sum(self._lost_s[name].values(), 0.0)

    def _worth_saying(self, names: list[str], parts: dict[str, float]) -> list[str]:
        """The costliest first."""
        least_s = max(_LEAST_SAID_S, _WORTH_SAYING * sum(parts.values()))
        found = (name for name in names if self._total_s(name) >= least_s)
        return sorted(found, key=self._total_s, reverse=True)

    def _where(self, name: str) -> str:
        ((replica, lost_s),) = self._lost_s[name].most_common(1)
        if replica is None or len(self._replicas) < 2 or lost_s < _MOST * self._total_s(name):
            return ""
        return f", mostly on {replica}"

    def _settings(self) -> dict[str, float]:
        if not (long := self._long_steps):
            return {"threshold": min(_USUAL_THRESHOLD, _threshold(self._worst_prompt[1]))}
        return {"threshold": _threshold(long.tokens), "gap_s": _gap_s(long)}

    def unknown_s(self) -> float:
        return sum(map(self._total_s, _DOUBTS))

    def is_lead_sure(self, caused_s: Floats) -> bool:
        """Whether the tenant that is blamed most would still be, whoever caused what is unknown."""
        first = int(caused_s.argmax()) if len(caused_s) else None
        if first is None or not any(self._evidence.tenants):
            return True
        second_s = np.delete(caused_s + self._overlooked_s, first).max(initial=0)
        # Even a lone tenant has a rival, in traffic that bypassed the proxy.
        is_moot = self.unknown_s() < _LEAST_SAID_S and second_s < caused_s[first] + _LEAST_SAID_S
        # Time that someone is blamed for, who could lose what another gains. Hidden traffic is
        # taken to have left as much on those that came with it as on nobody.
        movable_s = sum(map(self._total_s, _MOVABLE))
        return bool(is_moot or caused_s[first] - second_s > self.unknown_s() + movable_s)

    def cannot_tell(self, parts: dict[str, float], *, is_lead_sure: bool) -> list[str]:
        doubts = [name for name in _DOUBTS if not (is_lead_sure and name in _COMMON)]
        names = self._worth_saying(doubts, parts)
        if not names and is_lead_sure:
            return []
        if not names and self.unknown_s() >= _LEAST_SAID_S:
            names = [max(_DOUBTS, key=self._total_s)]
        said = [
            f"Cannot tell who caused {seconds(self._total_s(name))} spent {_DOUBTS[name]}."
            for name in names
        ] or [_OVERLOOKED]
        said += [] if is_lead_sure else ["So it cannot tell which tenant caused most."]
        return [*said, _ASK_THE_ENGINE if self._lacks_plugin else _STEPS_ARE_MISSING]

    def next_steps(self, parts: dict[str, float], *, leader: Tenant | None = None) -> list[str]:
        """Only for what cost a twentieth of the requests' time. `leader` surely caused most."""
        steps = []
        for name in self._worth_saying(list(_STEPS), parts):
            where, step = _STEPS[name]
            lost = f"{seconds(self._total_s(name))} {where}{self._where(name)}"
            steps.append(f"Requests spent {lost}. {step.format(**self._settings())}")
        worst = leader if self._worth_saying(["prefill"], parts) else None
        unseen_s = max(self.unknown_s(), parts["unexplained"])  # which may be another's doing
        is_alone = worst and worst.caused_s >= _MOST * (self._caused_s + unseen_s)
        if (
            worst
            and worst.tenant is not None
            and is_alone
            and worst.suffered_s < worst.caused_s / 2
        ):
            share = f"{worst.caused_s / self._caused_s:.0%} of all delay"
            steps.insert(0, f"{worst.tenant} caused {share}: give it a replica of its own.")
        return steps
