"""Numbers as people read them. A missing figure is a dash, never a zero."""

MISSING = "-"


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    if value >= 0.9995:
        return f"{value:,.2f} s" if value < 100 else f"{value:,.0f} s"
    return f"{value * 1000:.{2 if value < 0.01 else 1}f} ms"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.{0 if value >= 1000 else 2 if value >= 1 or not value else 3}f}"


def change(value: float | None) -> str:
    return MISSING if value is None else f"{value:+.1%}"


def interval(edges: tuple[float, float] | None) -> str:
    return MISSING if edges is None else f"{change(edges[0])} to {change(edges[1])}"
