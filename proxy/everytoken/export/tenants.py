"""Counters by tenant. They are apart from the other metrics, whose labels do not multiply."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from everytoken.export.safe_text import escaped
from everytoken.meter.formulas import FAILURES, SLO_RESULTS, is_failure, slo_result
from everytoken.meter.observer import Observer, Purge, Purges
from everytoken.meter.record import Outcome, Record
from everytoken.store.usage import Usage, billed_for
from everytoken.wire.request import ENDPOINTS

DEFAULT_MAX_TENANTS = 100
NAMELESS, OTHER = "(none)", "(other)"
_LIKE_SHARED = re.compile(r"\\*\((?:none|other)\)")

_COUNTERS = {
    "requests": ("Requests that ended, by tenant and outcome.", ("tenant", "outcome")),
    "failures": ("Requests that failed, but not by their own fault.", ("tenant", "outcome")),
    "prompt_tokens": ("Prompt tokens, those of embeddings included.", ("tenant",)),
    "cached_tokens": ("Prompt tokens that the engine said were cached.", ("tenant",)),
    "output_tokens": ("Generated tokens.", ("tenant",)),
    "engine_seconds": ("Shares of the engine's steps, where it tells them.", ("tenant",)),
    "slo_requests": ("Requests by whether they met the limits.", ("tenant", "result")),
}
_TOKENS = ("prompt_tokens", "cached_tokens", "output_tokens")


class TenantMetrics(Observer):
    """A prometheus-client collector. A request is counted when it ends."""

    takes_other_routes = True

    def __init__(
        self,
        *,
        ttft_limit_s: float | None,
        tpot_limit_s: float | None,
        max_tenants: int = DEFAULT_MAX_TENANTS,
    ) -> None:
        self._ttft_limit_s, self._tpot_limit_s = ttft_limit_s, tpot_limit_s
        self._has_slo = ttft_limit_s is not None or tpot_limit_s is not None
        self._max_tenants = max_tenants
        self._named: dict[str, str] = {}  # each label's tenant
        self._purges = Purges()
        self._counts: dict[str, defaultdict[tuple[str, ...], float]] = {
            name: defaultdict(int) for name in _COUNTERS
        }
        for shared in (NAMELESS, OTHER):
            self._announce(shared)

    def _announce(self, label: str) -> None:
        """Start its counters at zero, since `rate` cannot see a series' first step."""
        for outcome in get_args(Outcome):
            self._counts["requests"].setdefault((label, outcome), 0)
        for outcome in FAILURES:
            self._counts["failures"].setdefault((label, outcome), 0)
        for name in (*_TOKENS, "engine_seconds"):
            self._counts[name].setdefault((label,), 0)
        for result in SLO_RESULTS if self._has_slo else ():
            self._counts["slo_requests"].setdefault((label, result), 0)

    def _label(self, record: Record) -> str:
        """Only a request that the engine served adds a label, so a wrong key uses up none."""
        if record.tenant is None:
            return NAMELESS
        label = escaped(record.tenant)
        if _LIKE_SHARED.fullmatch(label):
            label = f"\\{label}"
        if label not in self._named:
            was_served = record.outcome == "ok" or record.output_tokens > 0
            was_served |= None not in (record.engine_s, record.engine_tokens)
            if not was_served or len(self._named) >= self._max_tenants:
                return OTHER
            self._named[label] = record.tenant
            self._announce(label)
        return label

    def ended(self, record: Record) -> None:
        if (purge := self._purges.of(record)) and not purge.keeps_usage:
            return
        label, usage = self._label(record), Usage(*billed_for(record))
        self._counts["requests"][label, str(record.outcome)] += usage.requests
        if is_failure(record.outcome, record.status):
            self._counts["failures"][label, str(record.outcome)] += usage.requests
        for name in _TOKENS:
            self._counts[name][(label,)] += getattr(usage, name)
        self._counts["engine_seconds"][(label,)] += usage.engine_s
        if self._has_slo and usage.requests and record.endpoint in ENDPOINTS:
            result = slo_result(
                record, ttft_limit_s=self._ttft_limit_s, tpot_limit_s=self._tpot_limit_s
            )
            if result:
                self._counts["slo_requests"][label, result] += 1

    def erase(self, purge: Purge) -> None:
        if purge.keeps_usage:
            return
        self._purges.add(purge)
        theirs = {label for label, tenant in self._named.items() if purge.is_theirs(tenant)}
        for label in theirs:
            del self._named[label]
        for counts in self._counts.values():
            for labels in [labels for labels in counts if labels[0] in theirs]:
                del counts[labels]

    def collect(self) -> Iterator[Metric]:
        for name, (about, names) in _COUNTERS.items():
            counters = CounterMetricFamily(f"everytoken_tenant_{name}", about, labels=names)
            for labels, count in dict(self._counts[name]).items():
                counters.add_metric(labels, count)
            yield counters
