"""The geometry of the HTML page's plots. The template draws them as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from everytoken.store.run import IS_OK, Run, samples
from everytoken.store.stats import Floats, Tally

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 18, 12, HEIGHT - 42
_MOST_DOTS, _MOST_FAILURES = 1200, 200
_SLICES = 60
# Finer towards the slowest requests, which are what a limit is about.
_PERCENTS = np.concatenate([np.linspace(0, 98, 197), np.linspace(98.05, 100, 40)])


class Series(NamedTuple):
    label: str
    colour: str  # a class of the style sheet
    x: Floats
    y: Floats
    dots: bool = False


class Mark(NamedTuple):
    label: str
    colour: str
    path: str
    dots: bool


@dataclass
class Plot:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    limit: float | None = None  # where a vertical line stands
    note: str = ""


def _time(value: float) -> str:
    if value >= 1 or not value:
        return f"{value:,.6g} s"
    return f"{value * 1000:.6g} ms"


def _count(value: float) -> str:
    if value >= 1e9:
        return f"{value / 1e9:g}B"
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value:,.6g}"


class _Axis:
    """Round ticks that span the values, on a log scale if they span several decades."""

    def __init__(self, values: Floats, start: float, end: float, *, from_zero: bool) -> None:
        low, high = 0.0 if from_zero else float(values.min()), float(values.max())
        self._log = low > 0 and high / low > 50
        self._start, self._end = start, end
        if self._log:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / 6)
            self.ticks = [10.0**power for power in range(first, last + stride, stride)]
            return
        rough = max(high - low, high / 100, 1e-6 if high else 1) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = unit * next(multiple for multiple in (1, 2, 5, 10, 20) if multiple * unit >= rough)
        first = math.floor(low / step)
        self.ticks = [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]

    def place(self, values: Floats) -> Floats:
        edges = np.array([self.ticks[0], self.ticks[-1]])
        if self._log:
            values, edges = np.log(values), np.log(edges)
        return np.interp(values, edges, [self._start, self._end]).round(1)

    def labels(self, show: Callable[[float], str]) -> list[tuple[float, str]]:
        places = self.place(np.array(self.ticks))
        return [(float(at), show(tick)) for at, tick in zip(places, self.ticks, strict=True)]


def _plot(
    title: str,
    x_label: str,
    series: Sequence[Series],
    shows: tuple[Callable[[float], str], Callable[[float], str]],
    limit: float | None = None,
    *,
    from_zero: bool = False,
) -> Plot | None:
    series = [one for one in series if len(one.x)]
    if not series:
        return None
    xs = np.concatenate([*(one.x for one in series), [limit] if limit else []])
    across = _Axis(xs, LEFT, RIGHT, from_zero=from_zero)
    up = _Axis(np.concatenate([one.y for one in series]), BOTTOM, TOP, from_zero=True)
    marks = []
    for one in series:
        points = [f"{x:g} {y:g}" for x, y in zip(across.place(one.x), up.place(one.y), strict=True)]
        path = "".join(f"M{point}h0" for point in points) if one.dots else "M" + "L".join(points)
        marks.append(Mark(one.label, one.colour, path, one.dots))
    plot = Plot(title, x_label, across.labels(shows[0]), up.labels(shows[1]), marks)
    if limit:
        plot.limit = float(across.place(np.array([limit]))[0])
    return plot


def rates(
    title: str, x_label: str, series: Sequence[Series], *, limit: float | None = None
) -> Plot | None:
    """Plain numbers on both axes."""
    return _plot(title, x_label, series, (_count, _count), limit)


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def over_dates(
    title: str,
    x_label: str,
    series: Sequence[Series],
    *,
    dates: Sequence[tuple[float, str]],
    unit: Literal["count", "seconds", "share"],
) -> Plot | None:
    """Times run from the first of `dates` to the last. A line breaks at NaN."""
    series = [one for one in series if not np.isnan(one.y).all()]
    if not series:
        return None
    values = np.concatenate([*(one.y[~np.isnan(one.y)] for one in series), [unit == "share"]])
    up, edges = _Axis(values, BOTTOM, TOP, from_zero=True), (dates[0][0], dates[-1][0])
    marks = []
    for one in series:
        xs, ys = np.interp(one.x, edges, (LEFT, RIGHT)).round(1), up.place(one.y)
        starts = np.isnan(np.append(np.nan, ys[:-1]))
        # A point with no neighbour still shows, as a line of no length.
        points = zip(xs, ys, starts, strict=True)
        path = (f"M{x:g} {y:g}h0" if new else f"L{x:g} {y:g}" for x, y, new in points if y == y)
        marks.append(Mark(one.label, one.colour, "".join(path), dots=False))
    ticks = [(round(float(np.interp(at, edges, (LEFT, RIGHT))), 1), text) for at, text in dates]
    show = {"count": _count, "seconds": _time, "share": _percent}[unit]
    return Plot(title, x_label, [tick for tick in ticks if tick[1]], up.labels(show), marks)


def _completed(run: Run, column: str) -> Floats:
    """NaN where it is unknown."""
    return run.rows.select(pl.col(column).filter(IS_OK).cast(pl.Float64)).to_series().to_numpy()


def _curve(label: str, colour: str, run: Run, column: str) -> Series:
    tally = Tally()
    if column == "itl_s":
        tally = run.pooled_gaps()
    elif run.detailed:
        tally.add(samples(run.rows, column)[column].to_numpy())
    if not len(tally.values):
        return Series(label, colour, np.empty(0), np.empty(0))
    # Chunks that arrive together have gaps near 0, and a few would take up most of the axis.
    percents = _PERCENTS[(2 if column == "itl_s" else 0) <= _PERCENTS]
    return Series(label, colour, np.maximum(tally.percentiles(percents), 1e-6), percents)


def distribution(
    title: str, column: str, runs: dict[str, tuple[str, Run]], limit: float | None = None
) -> Plot | None:
    """The share of samples within each latency. `runs` maps a label to its colour and its run."""
    series = [_curve(label, colour, run, column) for label, (colour, run) in runs.items()]
    label = f"share of {'tokens' if column == 'itl_s' else 'requests'} at or below each time"
    return _plot(title, label, series, (_time, lambda percent: f"{percent:g}%"), limit)


def _scatter(
    title: str,
    x_label: str,
    show: Callable[[float], str],
    points: dict[str, tuple[str, Floats, Floats]],
    *,
    more: Sequence[Series] = (),
    from_zero: bool = False,
) -> Plot | None:
    known = {label: ~(np.isnan(x) | np.isnan(y)) for label, (_, x, y) in points.items()}
    stride = max(1, math.ceil(sum(int(kept.sum()) for kept in known.values()) / _MOST_DOTS))
    series = []
    for label, (colour, x, y) in points.items():
        x, y = x[known[label]], y[known[label]]
        # Thinning must not hide the stalls that the plot is there to show.
        chosen = np.union1d(np.arange(0, len(x), stride), np.argsort(y)[-10:])
        series.append(Series(label, colour, x[chosen], y[chosen], dots=True))
    if not any(len(one.x) for one in series):
        return None
    plot = _plot(title, x_label, [*series, *more], (show, _time), from_zero=from_zero)
    if plot and stride > 1:
        plot.note = f"1 request in {stride:,}, and the slowest"
    return plot


def ttft_by_length(runs: dict[str, tuple[str, Run]]) -> Plot | None:
    points = {
        label: (colour, _completed(run, "prompt_tokens"), _completed(run, "ttft_s"))
        for label, (colour, run) in runs.items()
    }
    lengths = np.concatenate([[], *(x[~np.isnan(y)] for _, x, y in points.values())])
    lengths = lengths[~np.isnan(lengths)]
    if not len(lengths) or np.ptp(lengths) <= 0.05 * lengths.max():
        return None  # prompts of one length show no trend
    return _scatter("TTFT by prompt length", "prompt tokens", _count, points)


def _clock(run: Run) -> tuple[float, float, str]:
    """The run's start, and the size and name of the unit that suits its length."""
    starts_s = run.rows["started_at"].drop_nulls().to_numpy()
    start_s, span_s = (starts_s.min(), np.ptp(starts_s)) if len(starts_s) else (0.0, 0.0)
    unit_s, name = (3600, "hours") if span_s > 18e3 else (60, "minutes")
    if span_s < 300:
        unit_s, name = 1, "seconds"
    return float(start_s), unit_s, f"{name} into the run"


def _failures(run: Run, label: str, *, start_s: float, unit_s: float) -> Series:
    """A mark on the axis where each request began that did not complete."""
    starts_s = run.rows["started_at"].filter(run.rows["outcome"] != "ok").drop_nulls()
    times = (starts_s.sort().to_numpy() - start_s) / unit_s
    if len(times) > _MOST_FAILURES:  # one for each stretch of the axis that has any
        stretches = np.floor((times - times[0]) / (np.ptp(times) or 1) * _MOST_FAILURES)
        times = times[np.unique(stretches, return_index=True)[1]]
    return Series(label, "failed", times, np.zeros(len(times)), dots=True)


def ttft_over_time(run: Run, tiers: dict[str, tuple[str, Run]]) -> Plot | None:
    start_s, unit_s, label = _clock(run)
    points = {
        name: (
            colour,
            (_completed(part, "started_at") - start_s) / unit_s,
            _completed(part, "ttft_s"),
        )
        for name, (colour, part) in tiers.items()
    }
    failed = _failures(run, "failed", start_s=start_s, unit_s=unit_s)
    return _scatter("TTFT over the run", label, _count, points, more=[failed], from_zero=True)


def _token_steps(run: Run, *, start_s: float, unit_s: float) -> tuple[Floats, Floats]:
    """Each completed request's tokens are spread evenly from its first token to its end."""
    ends_s = (run.rows["started_at"] - start_s + run.rows["duration_s"]).drop_nulls().to_numpy()
    if not len(ends_s):
        return np.empty(0), np.empty(0)
    edges_s = np.linspace(0, max(ends_s.max(), 1e-3), _SLICES + 1)
    waits_s, tokens = np.nan_to_num(_completed(run, "ttft_s")), _completed(run, "output_tokens")
    begins_s = _completed(run, "started_at") - start_s + waits_s
    lengths_s = np.maximum(_completed(run, "duration_s") - waits_s, 1e-9)
    made = [np.nansum(tokens * np.clip((at - begins_s) / lengths_s, 0, 1)) for at in edges_s]
    return np.repeat(edges_s / unit_s, 2)[1:-1], np.repeat(np.diff(made) / np.diff(edges_s), 2)


def throughput_over_time(runs: dict[str, tuple[str, Run]]) -> Plot | None:
    """Each run from its own start. The last one's failures are marked."""
    *_, (last, (_, run)) = runs.items()
    own_start_s, unit_s, axis = _clock(run)
    series = [
        Series(label, colour, *_token_steps(one, start_s=_clock(one)[0], unit_s=unit_s))
        for label, (colour, one) in runs.items()
    ]
    label = f"{last} failed" if len(runs) > 1 else "failed"
    series.append(_failures(run, label, start_s=own_start_s, unit_s=unit_s))
    return rates("Output tokens per second", axis, series)
