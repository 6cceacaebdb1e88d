"""Prints an explanation."""

from everytoken.errors import printable
from everytoken.explain.account import LEAST_WAIT_S
from everytoken.explain.result import BYPASSED_ID, PARTS, UNTRACED_ID, Explanation, Request
from everytoken.explain.words import JOINT, OUTSIDERS, UNKNOWN, about_culprit, counted, seconds
from everytoken.selection import local_time, spelt

_TENANTS = 20
_INFERRED = "~ is inferred from token times, as is every culprit."
_TOLD = "All of this is from the engine's own steps."
_MIXED = (
    "The engine told the steps of {told:,} of these {count:,} requests. For the rest, ~ and the "
    "culprits are inferred from token times."
)


def _parts(parts: dict[str, float], inferred: list[str]) -> str:
    return ", ".join(
        f"{name} {'~' if name in inferred else ''}{seconds(parts[name])}"
        for name in PARTS
        if parts[name] >= 0.0005
    )


def _joint(blamed_s: float, waited_s: float) -> list[str]:
    return [JOINT] if blamed_s > 1.01 * waited_s + 0.05 else []


def _request(request: Request, *, culprits: int) -> list[str]:
    lines = [
        request.summary,
        f"  arrived {local_time(request.started_at)}: {_parts(request.parts, request.inferred)}",
        *(f"  {about_culprit(culprit)}" for culprit in request.culprits[:culprits]),
    ]
    if culprits and (rest := request.culprits[culprits:]):
        lines.append(f"  {seconds(sum(each.seconds for each in rest))} behind {len(rest):,} more")
    if culprits:
        waited_s = request.parts["queue"] + request.parts["stalled"]
        lines += [
            f"  {line}" for line in _joint(sum(c.seconds for c in request.culprits), waited_s)
        ]
    if request.cache:
        lines.append(f"  cache: {request.cache.sentence()}")
    return lines


def _tenants(explanation: Explanation) -> list[str]:
    def cells(*times_s: float | None) -> list[str]:
        return [seconds(each) if each else "-" for each in times_s]

    outsiders = {BYPASSED_ID: explanation.bypassed_s, UNTRACED_ID: explanation.untraced_s}
    rows = [["tenant", "requests", "caused", "suffered", "engine time"]]
    if explanation.cannot_tell and not explanation.is_lead_sure:
        rows.append([f"({UNKNOWN})", "-", *cells(explanation.unknown_s, None, None)])
    parties = [
        (printable(spelt(t.tenant)), f"{t.requests:,}", t.caused_s, t.suffered_s, t.engine_s)
        for t in explanation.tenants[:_TENANTS]
    ]
    parties += [(OUTSIDERS[name], "-", s, 0.0, None) for name, s in outsiders.items() if s]
    parties.sort(key=lambda party: -party[2])
    rows += [[party[0], party[1], *cells(*party[2:])] for party in parties]
    if not explanation.told_count:
        rows = [row[:-1] for row in rows]
    width = max(len(row[0]) for row in rows)
    lines = [f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows]
    more = len(explanation.tenants) - _TENANTS
    if more > 0:
        lines.append(f"and {more:,} more, which --json lists")
    blamed_s = sum(each.caused_s for each in explanation.tenants) + sum(outsiders.values())
    return lines + _joint(blamed_s, sum(each.suffered_s for each in explanation.tenants))


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _print(lines: list[str], explanation: Explanation) -> None:
    told, count = explanation.told_count, explanation.request_count
    source = (
        _TOLD if told == count else _MIXED.format(told=told, count=count) if told else _INFERRED
    )
    lines += _section("Next steps", explanation.next_steps)
    for line in [*lines, "", source, *(f"warning: {each}" for each in explanation.warnings)]:
        print(printable(line))


def print_requests(explanation: Explanation) -> None:
    lines = [line for request in explanation.requests for line in _request(request, culprits=10)]
    _print(lines + explanation.cannot_tell, explanation)


def print_run(explanation: Explanation) -> None:
    count, shown = explanation.incident_count, sum(each.count for each in explanation.incidents)
    is_told = explanation.told_count == explanation.request_count
    chosen = (explanation.selection or "").removeprefix("requests")
    lines = [
        f"{counted(explanation.request_count, 'request')}{chosen}, {counted(count, 'incident')}",
        f"Their time, summed: {_parts(explanation.parts, [] if is_told else list(PARTS[:4]))}",
        *explanation.cannot_tell,
    ]
    suffered_s = sum(tenant.suffered_s for tenant in explanation.tenants)
    waited_s = explanation.parts["queue"] + explanation.parts["stalled"]
    if is_told and waited_s < LEAST_WAIT_S:
        lines.append(f"No request was held up by another: in all they waited {seconds(waited_s)}.")
    elif not (is_told or suffered_s or explanation.cannot_tell):
        lines.append("Token times show no request held up by another.")
    lines += _section(
        "Slowest requests",
        [line for request in explanation.requests for line in _request(request, culprits=0)],
    )
    lines += _section(
        "Incidents, worst first"
        if shown == count
        else f"The worst incidents, {shown:,} of {count:,}",
        [
            f"{local_time(each.started_at)}, for {seconds(each.seconds)}: {each.summary}"
            for each in explanation.incidents
        ],
    )
    if explanation.bypassed_s or any(tenant.tenant is not None for tenant in explanation.tenants):
        lines += _section("Delay by tenant", _tenants(explanation))
    lines += _section("Prefix cache", explanation.cache)
    _print(lines, explanation)
