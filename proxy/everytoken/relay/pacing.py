"""The proxy's part in pacing: it tells the engine whose each request is, and watches the gap."""

import hmac
import logging
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from everytoken.errors import UserError
from everytoken.launch.pacing import VARIABLE
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.relay.headers import SHARE
from everytoken.store.steps import Frame, Pacing

logger = logging.getLogger(__name__)

_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1000.0
_HASH_DIGITS = 16


def parse_weights(given: Iterable[str]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for each in given:
        name, _, number = (part.strip() for part in each.rpartition("="))
        try:
            weight = float(number)
        except ValueError:
            weight = 0.0
        if not (name and _LEAST_WEIGHT <= weight <= _MOST_WEIGHT):
            raise UserError(
                f"--tenant-weight {each!r} is not NAME=WEIGHT, such as team-a=3, with a weight"
                f" from {_LEAST_WEIGHT:g} to {_MOST_WEIGHT:g}"
            )
        if weights.setdefault(name, weight) != weight:
            raise UserError(f"--tenant-weight gives {name!r} two weights")
    return weights


class ShareSigner(Observer):
    """The engine gets a hash of the tenant's name, and believes only what the steps' key signed."""

    takes_other_routes = True
    waits_for_engine = False

    def __init__(self, key: str, weights: Mapping[str, float]) -> None:
        self._key, self._weights = key.encode(), weights

    def asked(self, request: OpenRequest, headers: Headers) -> None:
        if tenant := request.facts.tenant:
            name = self._hash(b"tenant\0" + tenant.encode(errors="backslashreplace"))
            share = b"%b %r" % (name, self._weights.get(tenant, 1.0))
            headers.append((SHARE, b"%b %b" % (share, self._hash(b"share\0" + share))))

    def _hash(self, text: bytes) -> bytes:
        return hmac.digest(self._key, text, "sha256").hex()[:_HASH_DIGITS].encode()


class GapWatch(Collector):
    """Its series are those that the engine last told, so there are none unless it paces."""

    def __init__(self, asked_s: float | None) -> None:
        self._asked_s = asked_s
        self._ranks: dict[int, Pacing] = {}
        self._said = ""

    def take(self, frames: list[Frame]) -> None:
        self._ranks = {frame.rank: frame.pacing for frame in frames if frame.pacing}
        if not (frames and self._asked_s):
            return
        other = next((f for f in frames if _gap_s(f) != self._asked_s), None)
        trouble = ""
        if other:
            has = f"a gap of {gap_s:g} s" if (gap_s := _gap_s(other)) else "no pacer running"
            trouble = f"the engine has {has}: start it with {VARIABLE}={self._asked_s:g}"
        if trouble and trouble != self._said:
            logger.warning("--max-gap is not in force, as %s. If it was, see its log", trouble)
        self._said = trouble

    def say_unknown(self) -> None:
        """An engine that refuses the steps' key believes no share that is signed with it."""
        if self._asked_s:
            logger.warning("without steps, tenants' shares of the prefill are not in force")

    def collect(self) -> Iterator[Metric]:
        if not self._ranks:
            return
        limit = GaugeMetricFamily(
            "everytoken_max_gap_seconds", "The gap that the engine paces for.", labels=["rank"]
        )
        held = GaugeMetricFamily(
            "everytoken_gap_held", "0 while many steps take longer than that.", labels=["rank"]
        )
        steps = CounterMetricFamily(
            "everytoken_paced_steps", "Steps for which a stream waited.", labels=["rank"]
        )
        late = CounterMetricFamily(
            "everytoken_late_steps", "Those that took longer than the gap.", labels=["rank"]
        )
        for rank, pacing in self._ranks.items():
            limit.add_metric([str(rank)], pacing.max_gap_s)
            held.add_metric([str(rank)], pacing.is_held)
            steps.add_metric([str(rank)], pacing.steps)
            late.add_metric([str(rank)], pacing.late_steps)
        yield from (limit, held, steps, late)


def _gap_s(frame: Frame) -> float | None:
    return frame.pacing.max_gap_s if frame.pacing else None
