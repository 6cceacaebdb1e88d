"""Numbers as people read them. A missing figure is a dash, never a zero."""

import math

MISSING = "-"


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    if value >= 0.9995:
        return f"{value:,.2f} s" if value < 100 else f"{value:,.0f} s"
    return f"{value * 1000:.{2 if value < 0.01 else 1}f} ms"


def apart(value: float, limit: float) -> tuple[str, str]:
    """Two times, with as many digits as it takes to tell them apart."""
    shown = seconds(value), seconds(limit)
    scale, unit = (1, "s") if limit >= 0.9995 else (1000, "ms")
    for digits in range(2, 10):
        if shown[0] != shown[1] or math.isclose(value, limit):
            break
        shown = f"{value * scale:,.{digits}f} {unit}", f"{limit * scale:,.{digits}f} {unit}"
    return shown


def share(value: float) -> str:
    """Never 0% or 100% unless it is."""
    digits = 1
    while 0 < value < 1 and round(100 * value, digits) in (0, 100):
        digits += 1
    return f"{value:.{digits}%}"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.{0 if value >= 1000 else 2 if value >= 1 or not value else 3}f}"


def change(value: float | None) -> str:
    return MISSING if value is None else f"{value:+.1%}"


def interval(edges: tuple[float, float] | None) -> str:
    return MISSING if edges is None else f"{change(edges[0])} to {change(edges[1])}"
