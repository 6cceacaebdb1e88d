"""The proxy's metrics.

A chunk costs nothing here. Samples are taken from a request's timeline when it ends, and from the
open timelines before each scrape.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from typing import Any, TypeVar, cast, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from everytoken.export.histogram import Edges, Histogram
from everytoken.meter.formulas import FAILURES, SLO_RESULTS, TIERS, UNKNOWN, is_failure, slo_result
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
    "failures": ("Requests that failed, but not by their own fault.", (*_ROUTE, "outcome")),
    "prompt_tokens": ("Prompt tokens.", _TIER),
    "output_tokens": ("Generated tokens.", _TIER),
    "silent_tokens": ("Tokens that arrived with nothing visible.", _TIER),
    "counted_requests": ("Requests by where their token count came from.", (*_ROUTE, "source")),
    "slo_requests": ("Requests by whether they met the limits.", (*_ROUTE, "result")),
    "measuring_misses": ("Events that were forwarded but could not be measured.", _ROUTE),
}

_GAPS_A_STEP = 4096
_SERIES_A_STEP = 200
_MAX_ANNOUNCED = 256  # models. The counters of further ones start with their first request.

_Labels = tuple[str, ...]
_T = TypeVar("_T")


def _batches(items: list[_T], size: int) -> Iterator[list[_T]]:
    """At least one, so that a family without series still has its name."""
    return (items[start : start + size] for start in range(0, len(items) or 1, size))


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
    chunks: dict[int, int] = field(default_factory=dict)  # by choice
    is_ending: bool = False


class Metrics(Observer):
    """A prometheus-client collector. What returns an iterator does its work in those steps."""

    def __init__(self, ttft_limit_s: float | None, tpot_limit_s: float | None) -> None:
        self._limits_s = {"ttft": ttft_limit_s, "tpot": tpot_limit_s}
        self._has_slo = ttft_limit_s is not None or tpot_limit_s is not None
        self._open: dict[str, _Progress] = {}
        self._in_flight: dict[_Labels, int] = {}
        self._forgotten: set[str] = set()
        self._engine_is_up = False
        self._counters: dict[str, Counter[_Labels]] = {name: Counter() for name in _COUNTERS}
        self._histograms: dict[str, defaultdict[_Labels, Histogram]] = {
            name: defaultdict(partial(Histogram, edges))
            for name, (_, _, edges) in _HISTOGRAMS.items()
        }
        self._loop_lag = self._histograms[_LAG][()]  # in the first scrape, before any sample

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._open[request.id] = _Progress(cast(Timeline, request))

    def digest(self, request: OpenRequest, record: Record) -> Iterator[None]:
        progress = self._open[record.id]
        progress.is_ending = True
        self._announce((record.model, record.endpoint))
        self._take(progress, record)
        return self._take_gaps(progress, record)

    def ended(self, record: Record) -> None:
        model, endpoint = route = record.model, record.endpoint
        progress = self._open[record.id]
        for _ in () if progress.is_ending else self.digest(progress.timeline, record):
            pass
        labels = self._open.pop(record.id).labels or ()
        self._histograms[_DURATION][labels].add(record.duration_s)
        tpots_s = [choice.tpot_s for choice in record.choices if choice.tpot_s is not None]
        for tpot_s in tpots_s:
            self._histograms[_TPOT][labels].add(tpot_s)
        self._counters["requests"][model, endpoint, str(record.outcome)] += 1
        if is_failure(record.outcome, record.status):
            self._counters["failures"][model, endpoint, str(record.outcome)] += 1
        self._counters["measuring_misses"][route] += record.misses
        if record.output_tokens:
            self._counters["counted_requests"][model, endpoint, record.count_source] += 1
        if record.outcome != "cancelled":  # those come through `Abandoned`
            self.judge(record)

    def judge(self, record: Record) -> None:
        if self._has_slo:
            result = slo_result(
                record, ttft_limit_s=self._limits_s["ttft"], tpot_limit_s=self._limits_s["tpot"]
            )
            if result:
                self._counters["slo_requests"][record.model, record.endpoint, result] += 1

    def add_loop_lag(self, seconds: float) -> None:
        self._loop_lag.add(seconds)

    def refresh(self, models: Iterable[str], *, engine_is_up: bool) -> Iterator[None]:
        """Catch up with the open requests. Call it before each scrape."""
        self._engine_is_up = engine_is_up
        for model in (*islice(models, _MAX_ANNOUNCED), UNKNOWN):
            self._announce((model, CHAT))
            self._announce((model, COMPLETIONS))
            yield
        for progress in list(self._open.values()):
            if not progress.is_ending:
                record = progress.timeline.snapshot(chunks=False)
                # Until then its labels may change.
                if UNKNOWN not in (record.tier, record.model) and record.ttft_s is not None:
                    self._announce((record.model, record.endpoint))
                    self._take(progress, record)
                    # Without ids, only the end shows whether chunks were single tokens.
                    if record.count_source == "ids":
                        yield from self._take_gaps(progress, record)
                yield
        facts = (progress.timeline.facts for progress in self._open.values())
        in_flight: Counter[_Labels] = Counter((each.model, each.endpoint) for each in facts)
        for route in in_flight:
            self._announce(route)
        self._in_flight = {route: in_flight[route] for route in self._in_flight}
        if self._forgotten:
            yield from self._drop_forgotten(self._forgotten - {model for model, _ in in_flight})

    def forget(self, model: str) -> None:
        """The model is long gone. Its series go too, so that their number stays bounded."""
        self._forgotten.add(model)
        if len(self._forgotten) > _MAX_ANNOUNCED:  # nobody scrapes
            busy = {progress.timeline.facts.model for progress in self._open.values()}
            for _ in self._drop_forgotten(self._forgotten - busy):
                pass

    def _drop_forgotten(self, models: set[str]) -> Iterator[None]:
        self._forgotten -= models
        families: list[dict[_Labels, Any]] = [self._in_flight, *self._counters.values()]
        families += self._histograms.values()
        for series in families:
            for labels in [labels for labels in series if labels and labels[0] in models]:
                del series[labels]
            yield

    def _announce(self, route: _Labels) -> None:
        """Start a route's counters at zero, since `rate` cannot see a series' first step."""
        if route in self._in_flight:
            return
        model, endpoint = route
        self._in_flight[route] = 0
        self._counters["measuring_misses"][route] = 0
        for outcome in get_args(Outcome):
            self._counters["requests"][model, endpoint, outcome] = 0
        for outcome in FAILURES:
            self._counters["failures"][model, endpoint, outcome] = 0
        for result in SLO_RESULTS if self._has_slo else ():
            self._counters["slo_requests"][model, endpoint, result] = 0
        for source in get_args(CountSource):
            self._counters["counted_requests"][model, endpoint, source] = 0
        for name, tier in product(_TOKENS, (*TIERS, UNKNOWN)):
            self._counters[name].setdefault((*route, tier), 0)

    def _take(self, progress: _Progress, record: Record) -> None:
        labels = progress.labels = progress.labels or (record.model, record.endpoint, record.tier)
        if record.ttft_s is not None and not progress.has_ttft:
            progress.has_ttft = True
            self._histograms[_TTFT][labels].add(record.ttft_s)
        if record.first_answer_s is not None and not progress.has_answer:
            progress.has_answer = True
            self._histograms[_ANSWER][labels].add(record.first_answer_s)
        if record.prompt_tokens or record.output_tokens:
            for name in _TOKENS:
                taken = getattr(progress, name)
                total = max(taken, getattr(record, name) or 0)
                self._counters[name][labels] += total - taken
                setattr(progress, name, total)

    def _take_gaps(self, progress: _Progress, record: Record) -> Iterator[None]:
        for choice in record.choices:
            track = progress.timeline.tracks[choice.index]
            end = len(track.at_us) if choice.gaps_observed else 0
            while (start := progress.chunks.get(choice.index, 1)) < end:
                progress.chunks[choice.index] = stop = min(start + _GAPS_A_STEP, end)
                part, gaps = slice(start - 1, stop), self._histograms[_GAP][progress.labels or ()]
                gaps.add_gaps(track.at_us[part], track.sizes[part])
                yield

    def collect(self) -> Iterator[Metric]:
        """A large family comes as several, so that `Exposition` can write it in steps."""
        for name, (about, names, _) in _HISTOGRAMS.items():
            for batch in _batches(list(self._histograms[name].items()), 1):
                histograms = HistogramMetricFamily(_PREFIX + name, about, labels=names)
                for labels, histogram in batch:
                    histograms.add_metric(labels, histogram.buckets(), histogram.sum_s)
                yield histograms
        for name, (about, names) in _COUNTERS.items():
            for counts in _batches(list(self._counters[name].items()), _SERIES_A_STEP):
                counters = CounterMetricFamily(_PREFIX + name, about, labels=names)
                for labels, count in counts:
                    counters.add_metric(labels, count)
                yield counters
        for counts in _batches(list(self._in_flight.items()), _SERIES_A_STEP):
            gauges = GaugeMetricFamily(_PREFIX + "requests_in_flight", "Open now.", labels=_ROUTE)
            for labels, count in counts:
                gauges.add_metric(labels, count)
            yield gauges
        about = "The limits that slo_requests_total counts against."
        gauges = GaugeMetricFamily(_PREFIX + "slo_limit_seconds", about, labels=["metric"])
        for metric, limit_s in self._limits_s.items():
            if limit_s is not None:
                gauges.add_metric([metric], limit_s)
        yield gauges
        yield GaugeMetricFamily(_PREFIX + "engine_up", "Whether it answers.", self._engine_is_up)


class Abandoned(Observer):
    """Has a request that its client left judged, once the engine has told how far it had got."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def ended(self, record: Record) -> None:
        if record.outcome == "cancelled":
            self._metrics.judge(record)
