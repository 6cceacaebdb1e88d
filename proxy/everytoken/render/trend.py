"""The plots of a long run, on an axis of dates."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from everytoken.render.plots import Plot, Series, over_dates
from everytoken.render.usage_tables import shown_name
from everytoken.report.groups import Group
from everytoken.report.trend import Trend

_MOST_TICKS = 6
_COUNTS = {
    "requests": "Requests",
    "prompt_tokens": "Prompt tokens",
    "output_tokens": "Output tokens",
    "engine_s": "Engine seconds",
}


def _dates(trend: Trend) -> list[tuple[float, str]]:
    """Round times, between two ends that have no text."""
    starts, form = trend.starts, "%b %d"
    if trend.unit == "hour" and len(starts) <= 3 * 24:
        hours = next(n for n in (1, 2, 3, 6, 12) if len(starts) <= n * _MOST_TICKS)
        marked, form = [at for at in starts if not at.hour % hours], "%H:%M"
    else:
        marked = [at for at in starts if not at.hour or trend.unit == "day"]
        marked = marked[:: math.ceil(len(marked) / _MOST_TICKS)]
    ticks = [(at.timestamp(), f"{at:{form if at.hour else '%b %d'}}") for at in marked]
    return [(starts[0].timestamp(), ""), *ticks, (starts[-1].timestamp(), "")]


def _met(period: Group) -> float | None:
    judged = period.goodput and period.goodput.met + period.goodput.missed
    return period.goodput.met / judged if period.goodput and judged else None


def trend_plots(trend: Trend) -> list[Plot | None]:
    """Usage is whole. The others have a gap wherever no trace is left."""
    first, last = trend.starts[0], trend.starts[-1]
    axis = f"{first:%Y-%m-%d} to {last:%Y-%m-%d}, {first:UTC%z}"
    times, dates = np.array([at.timestamp() for at in trend.starts]), _dates(trend)

    def line(label: str, colour: str, of: Callable[[Group], float | None]) -> Series:
        values = [of(period) if period else None for period in trend.periods]
        return Series(label, colour, times, np.array(values, float))

    def plot(title: str, unit: Literal["count", "seconds", "share"], *lines: Series) -> Plot | None:
        return over_dates(f"{title} by {trend.unit}", axis, lines, dates=dates, unit=unit)

    def usage(count: str) -> Plot | None:
        whole = line("(all)", "baseline", lambda period: getattr(period.usage, count))
        leaders = trend.leaders.get(count, {}).items()
        parts = [
            Series(shown_name(name), f"tier{place}", times, values)
            for place, (name, values) in enumerate(leaders)
        ]
        whole = whole._replace(y=np.nan_to_num(whole.y), colour="baseline" if parts else "ink")
        if drawn := plot(_COUNTS[count], "count", whole, *parts) if whole.y.any() else None:
            drawn.note = "the ends may be partial"
        return drawn

    def latency(title: str, name: str) -> Plot | None:
        high = line("P99", "tier3", lambda period: getattr(period, name).p99)
        middle = line("P50", "ink", lambda period: getattr(period, name).p50)
        return plot(title, "seconds", high, middle)

    completed = line("completed", "baseline", lambda p: p.completion if p.requests else None)
    return [
        *map(usage, _COUNTS),
        latency("TTFT", "ttft_s"),
        latency("TPOT", "tpot_s"),
        latency("Duration", "duration_s"),
        plot("Service", "share", completed, line("met the SLO", "ink", _met)),
    ]
