"""The proxy's metrics.

A chunk costs nothing here. Samples are taken from a request's timeline when it ends, and from the
open timelines before each scrape.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import cast, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from everytoken.export.histogram import Edges, Histogram
from everytoken.meter.formulas import TIERS, UNKNOWN, meets_slo
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.meter.record import CountSource, Outcome, Record
from everytoken.meter.timeline import Timeline
from everytoken.wire.request import CHAT, COMPLETIONS

_PREFIX = "everytoken_"
_ROUTE = ("model", "endpoint")
_TIER = (*_ROUTE, "tier")
_FINE = 25  # edges a decade: 9.6% apart, fine enough to judge a 1.5x limit

_TTFT = "time_to_first_token_seconds"
_ANSWER = "time_to_first_answer_seconds"
_TPOT = "time_per_output_token_seconds"
_GAP = "inter_token_latency_seconds"
_DURATION = "request_duration_seconds"
_LAG = "event_loop_lag_seconds"
_HISTOGRAMS = {
    _TTFT: ("From arrival to the first event that carries a token.", _TIER, Edges(-3, 3, _FINE)),
    _ANSWER: ("From arrival to the first content or tool call.", _TIER, Edges(-2, 3, 10)),
    _TPOT: ("(Last token - first token) / (tokens - 1), by choice.", _TIER, Edges(-4, 1, _FINE)),
    _GAP: ("k tokens after a gap g give k samples of g / k.", _TIER, Edges(-4, 2, 10)),
    _DURATION: ("From arrival to the end, whatever the outcome.", _TIER, Edges(-2, 4, 5)),
    _LAG: ("How late the proxy's own event loop runs.", (), Edges(-3, 1, 4)),
}
_TOKENS = ("prompt_tokens", "output_tokens", "silent_tokens")
_COUNTERS = {
    "requests": ("Requests that ended, by outcome.", (*_ROUTE, "outcome")),
    "prompt_tokens": ("Prompt tokens.", _TIER),
    "output_tokens": ("Generated tokens.", _TIER),
    "silent_tokens": ("Tokens that arrived with nothing visible.", _TIER),
    "counted_requests": ("Requests by where their token count came from.", (*_ROUTE, "source")),
    "slo_requests": ("Requests that met or missed the limits.", (*_ROUTE, "result")),
    "measuring_misses": ("Events that were forwarded but could not be measured.", _ROUTE),
}

_Labels = tuple[str, ...]


@dataclass(slots=True)
class _Progress:
    """How much of an open request the metrics hold already."""

    timeline: Timeline
    labels: _Labels | None = None
    has_ttft: bool = False
    has_answer: bool = False
    prompt_tokens: int = 0
    output_tokens: int = 0
    silent_tokens: int = 0


class Metrics(Observer):
    """A prometheus-client collector. `collect` may run in a thread; the rest runs on the loop."""

    def __init__(self, ttft_limit_s: float | None, tpot_limit_s: float | None) -> None:
        self._limits_s = {"ttft": ttft_limit_s, "tpot": tpot_limit_s}
        self._has_slo = ttft_limit_s is not None or tpot_limit_s is not None
        self._open: dict[str, _Progress] = {}
        self._in_flight: dict[_Labels, int] = {}
        self._engine_is_up = False
        self._counters: dict[str, Counter[_Labels]] = {name: Counter() for name in _COUNTERS}
        self._histograms: dict[str, defaultdict[_Labels, Histogram]] = {
            name: defaultdict(partial(Histogram, edges))
            for name, (_, _, edges) in _HISTOGRAMS.items()
        }

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._open[request.id] = _Progress(cast(Timeline, request))

    def ended(self, record: Record) -> None:
        route = (record.model, record.endpoint)
        self._announce(route)
        labels = self._take(self._open.pop(record.id), record)
        self._histograms[_DURATION][labels].add(record.duration_s)
        tpots_s = [choice.tpot_s for choice in record.choices if choice.tpot_s is not None]
        for tpot_s in tpots_s:
            self._histograms[_TPOT][labels].add(tpot_s)
        self._counters["requests"][(*route, str(record.outcome))] += 1
        self._counters["measuring_misses"][route] += record.misses
        if record.output_tokens:
            self._counters["counted_requests"][(*route, record.count_source)] += 1
        if self._has_slo:
            met = meets_slo(
                record.outcome,
                record.duration_s,
                record.ttft_s,
                tpots_s,
                streamed=record.stream,
                ttft_limit_s=self._limits_s["ttft"],
                tpot_limit_s=self._limits_s["tpot"],
                status=record.status,
                held_back_s=record.held_back_s,
            )
            if met is not None:
                self._counters["slo_requests"][(*route, "met" if met else "missed")] += 1

    def add_loop_lag(self, seconds: float) -> None:
        self._histograms[_LAG][()].add(seconds)

    def refresh(self, models: Iterable[str], *, engine_is_up: bool) -> None:
        """Catch up with the open requests. Call it before each scrape."""
        self._engine_is_up = engine_is_up
        for model in (*models, UNKNOWN):
            self._announce((model, CHAT))
            self._announce((model, COMPLETIONS))
        in_flight: Counter[_Labels] = Counter()
        for progress in self._open.values():
            record = progress.timeline.snapshot(chunks=False)
            in_flight[record.model, record.endpoint] += 1
            if record.tier != UNKNOWN and record.ttft_s is not None:  # else its labels may change
                self._take(progress, record)
        for route in in_flight:
            self._announce(route)
        self._in_flight = {route: in_flight[route] for route in self._in_flight}

    def _announce(self, route: _Labels) -> None:
        """Start a route's counters at zero, since `rate` cannot see a series' first step."""
        if route in self._in_flight:
            return
        self._in_flight[route] = 0
        self._counters["measuring_misses"][route] = 0
        for outcome in get_args(Outcome):
            self._counters["requests"][(*route, outcome)] = 0
        for result in ("met", "missed") if self._has_slo else ():
            self._counters["slo_requests"][(*route, result)] = 0
        for source in get_args(CountSource):
            self._counters["counted_requests"][(*route, source)] = 0
        for name, tier in product(_TOKENS, (*TIERS, UNKNOWN)):
            self._counters[name].setdefault((*route, tier), 0)

    def _take(self, progress: _Progress, record: Record) -> _Labels:
        labels = progress.labels = progress.labels or (record.model, record.endpoint, record.tier)
        if record.ttft_s is not None and not progress.has_ttft:
            progress.has_ttft = True
            self._histograms[_TTFT][labels].add(record.ttft_s)
        if record.first_answer_s is not None and not progress.has_answer:
            progress.has_answer = True
            self._histograms[_ANSWER][labels].add(record.first_answer_s)
        for track in progress.timeline.tracks.values():
            if len(track.at_us) > 1:
                self._histograms[_GAP][labels].add_microseconds(track.take_gaps_us())
        if record.prompt_tokens or record.output_tokens:
            for name in _TOKENS:
                taken = getattr(progress, name)
                total = max(taken, getattr(record, name) or 0)
                self._counters[name][labels] += total - taken
                setattr(progress, name, total)
        return labels

    def collect(self) -> Iterator[Metric]:
        for name, (about, names, _) in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(_PREFIX + name, about, labels=names)
            for labels, histogram in self._histograms[name].copy().items():
                histograms.add_metric(labels, histogram.buckets(), histogram.sum_s)
            yield histograms
        for name, (about, names) in _COUNTERS.items():
            counters = CounterMetricFamily(_PREFIX + name, about, labels=names)
            for labels, count in dict(self._counters[name]).items():
                counters.add_metric(labels, count)
            yield counters
        gauges = GaugeMetricFamily(_PREFIX + "requests_in_flight", "Open now.", labels=_ROUTE)
        for labels, count in self._in_flight.copy().items():
            gauges.add_metric(labels, count)
        yield gauges
        about = "The limits that slo_requests_total counts against."
        gauges = GaugeMetricFamily(_PREFIX + "slo_limit_seconds", about, labels=["metric"])
        for metric, limit_s in self._limits_s.items():
            if limit_s is not None:
                gauges.add_metric([metric], limit_s)
        yield gauges
        yield GaugeMetricFamily(_PREFIX + "engine_up", "Whether it answers.", self._engine_is_up)
