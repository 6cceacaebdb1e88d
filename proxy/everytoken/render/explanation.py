"""Prints an explanation."""

from everytoken.errors import printable
from everytoken.explain.result import PARTS, Explanation, Request
from everytoken.explain.words import about_culprit, counted, seconds
from everytoken.selection import local_time

_TENANTS = 20
_INFERRED = "~ is inferred from token times, as is every culprit."


def _parts(parts: dict[str, float], inferred: list[str]) -> str:
    return ", ".join(
        f"{name} {'~' if name in inferred else ''}{seconds(parts[name])}"
        for name in PARTS
        if parts[name] >= 0.0005
    )


def _request(request: Request, *, culprits: int) -> list[str]:
    lines = [
        request.summary,
        f"  arrived {local_time(request.started_at)}: {_parts(request.parts, request.inferred)}",
        *(f"  {about_culprit(culprit)}" for culprit in request.culprits[:culprits]),
    ]
    if culprits and (rest := request.culprits[culprits:]):
        lines.append(f"  {seconds(sum(each.seconds for each in rest))} behind {len(rest):,} more")
    if request.cache:
        lines.append(f"  cache: {request.cache.sentence()}")
    return lines


def _tenants(explanation: Explanation) -> list[str]:
    rows = [("tenant", "requests", "caused", "suffered")] + [
        (
            printable("(none)" if each.tenant is None else each.tenant),
            f"{each.requests:,}",
            seconds(each.caused_s) if each.caused_s else "-",
            seconds(each.suffered_s) if each.suffered_s else "-",
        )
        for each in explanation.tenants[:_TENANTS]
    ]
    width = max(len(row[0]) for row in rows)
    lines = [f"{name:<{width}}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows]
    more = len(explanation.tenants) - _TENANTS
    return [*lines, f"and {more:,} more, which --json lists"] if more > 0 else lines


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _print(lines: list[str], warnings: list[str]) -> None:
    for line in [*lines, "", _INFERRED, *(f"warning: {warning}" for warning in warnings)]:
        print(printable(line))


def print_requests(explanation: Explanation) -> None:
    lines = [line for request in explanation.requests for line in _request(request, culprits=10)]
    _print(lines + _section("Next steps", explanation.next_steps), explanation.warnings)


def print_run(explanation: Explanation) -> None:
    count, shown = explanation.incident_count, len(explanation.incidents)
    chosen = (explanation.selection or "").removeprefix("requests")
    lines = [
        f"{counted(explanation.request_count, 'request')}{chosen}, {counted(count, 'incident')}",
        f"Their time, summed: {_parts(explanation.parts, list(PARTS[:4]))}",
    ]
    if not any(tenant.suffered_s for tenant in explanation.tenants):
        lines.append("No request was held up by another.")
    lines += _section(
        "Slowest requests",
        [line for request in explanation.requests for line in _request(request, culprits=0)],
    )
    lines += _section(
        "Incidents, worst first" if shown == count else f"The {shown} worst incidents",
        [
            f"{local_time(each.started_at)}, for {seconds(each.seconds)}: {each.summary}"
            for each in explanation.incidents
        ],
    )
    if any(tenant.tenant is not None for tenant in explanation.tenants):
        lines += _section("Delay by tenant", _tenants(explanation))
    lines += _section("Prefix cache", explanation.cache)
    lines += _section("Next steps", explanation.next_steps)
    _print(lines, explanation.warnings)
