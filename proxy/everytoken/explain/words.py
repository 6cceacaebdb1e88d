"""The findings as plain sentences, which the terminal and the inspector both show."""

from collections import Counter

from msgspec.structs import replace

from everytoken.explain.account import LEAST_WAIT_S
from everytoken.explain.result import BYPASSED_ID, UNTRACED_ID, Culprit, Incident, Named, Request

OUTSIDERS = {
    BYPASSED_ID: "traffic that bypassed the proxy",
    UNTRACED_ID: "a request that has no trace here",
}
UNKNOWN = "cannot tell"  # it heads the culprits while their order is not sure
JOINT = "Blame sums to more than the wait: where several were each needed, each is blamed."
_ROOM = {
    "slot": "a place in a full batch",
    "cache": "room in a full KV cache",
    "recompute": "room in a full KV cache",
    "decode": "a turn beside the decoding",
    "backlog": "the end of a backlog",
}
_WORTH_PARTING, _MOST, _NEARLY_ALL = 0.02, 2 / 3, 0.8


def seconds(value: float) -> str:
    if value >= 0.0995:
        return f"{value:,.{2 if value < 0.995 else 1 if value < 100 else 0}f} s"
    return f"{value * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _name(request: Named) -> str:
    if request.id in OUTSIDERS:
        return OUTSIDERS[request.id]
    return request.id if request.tenant is None else f"{request.id} ({request.tenant})"


def _prefill(request: Named) -> str:
    prompt, cached = request.prompt_tokens, request.cached_tokens
    if prompt is None:
        return "a prefill" if request.id in OUTSIDERS else "a prefill of unknown length"
    if request.sequences > 1 and request.read_tokens is not None:
        read = counted(request.read_tokens, "token")
        return f"{request.sequences:,} sequences whose prefills read {read} in all"
    if request.sequences > 1:
        return f"a prefill of {counted(prompt, 'token')}, for {request.sequences:,} choices"
    if request.unread_tokens:
        uncached = counted((request.read_tokens or 0) + request.unread_tokens, "uncached token")
        return f"a prefill that stopped after {request.read_tokens:,} of {uncached}"
    if cached:
        return f"a prefill of {counted(prompt, 'token')}, {cached:,} of them cached"
    return f"{'a' if cached is None else 'an uncached'} prefill of {counted(prompt, 'token')}"


def about_culprit(culprit: Culprit) -> str:
    wait = f"{seconds(culprit.seconds)} {'queued' if culprit.part == 'queue' else 'stalled'}"
    is_wide = culprit.sequences > 1
    holder = f"whose {culprit.sequences:,} sequences" if is_wide else "which"
    what = {
        "prefill": _prefill(culprit),
        "recompute": "which held the KV cache when a request lost its own and had to be read again",
        "slot": f"{holder} held {'places in a full batch' if is_wide else _ROOM['slot']}",
        "cache": f"{holder} held {_ROOM['cache']}",
        "decode": "whose decoding went first",
        "backlog": "which left a backlog",
        "bunching": "which delayed requests into a larger, slower batch",
    }[culprit.cause]
    return f"{wait} behind {_name(culprit)}, {what}"


def _about_waits(request: Request) -> tuple[float, str]:
    holders = [culprit for culprit in request.culprits if culprit.cause in _ROOM]
    readers = [culprit for culprit in request.culprits if culprit.cause not in _ROOM]
    held_s, read_s = (sum(each.seconds for each in group) for group in (holders, readers))
    if held_s > read_s:
        # Those who were both needed for a wait are each blamed for it.
        blamed_s, held_s = held_s, min(held_s, request.parts["queue"] + request.parts["stalled"])
        by_request: Counter[tuple[str, float]] = Counter()  # one may have several parts and causes
        for holder in holders:
            by_request[holder.id, holder.started_at] += holder.seconds  # type: ignore[assignment]
        if (first_s := by_request[holders[0].id, holders[0].started_at]) >= _NEARLY_ALL * blamed_s:
            return held_s, about_culprit(replace(holders[0], seconds=first_s))
        by_tenant: Counter[str | None] = Counter()
        for holder in holders:
            by_tenant[holder.tenant] += holder.seconds  # type: ignore[assignment]
        tenant, most_s = by_tenant.most_common(1)[0]
        whose = f", mostly of {tenant}" if tenant is not None and most_s >= _MOST * blamed_s else ""
        batch = counted(len(by_request), "request")
        room = _ROOM[holders[0].cause]
        return held_s, f"{seconds(held_s)} waiting for {room}, behind {batch}{whose}"
    worst, *rest = readers
    text = about_culprit(worst)
    if (rest_s := read_s - worst.seconds) >= read_s / 5:
        # One request can be a culprit several times: of the queue, of a stall, and of bunching.
        others = [c for c in rest if (c.id, c.started_at) != (worst.id, worst.started_at)]
        if (again_s := rest_s - sum(each.seconds for each in others)) >= _NEARLY_ALL * rest_s:
            text += f", and {seconds(again_s)} behind it again"
        else:
            noun = "prefill" if all(each.cause == "prefill" for each in others) else "request"
            whom = counted(len({(each.id, each.started_at) for each in others}), f"more {noun}")
            text += f", and {seconds(rest_s)} behind {whom}"
    return read_s, text


def about_request(request: Request, *, is_timed: bool) -> str:
    """Its largest part, and its waits for others if they are long, or larger than that."""
    parts = request.parts
    unknown = f"{seconds(parts['unexplained'])} unexplained"
    if request.is_told:
        unknown += ", in a freeze or outside the engine's scheduler"
    elif not is_timed:
        unknown += ", since it has no token times"
    elif request.paused_s > parts["unexplained"] / 2:
        unknown += f": it paused for {seconds(request.paused_s)} while other streams went on"
    findings = {
        "prefill": f"{seconds(parts['prefill'])} reading its own prompt",
        "decode": f"{seconds(parts['decode'])} decoding at the engine's pace",
        "client": f"{seconds(parts['client'])} held back by its own client",
        "unexplained": unknown,
    }
    waited_s, waits = _about_waits(request) if request.culprits else (0.0, "")
    if waited_s < parts["queue"] / 2:
        findings["queue"] = f"{seconds(parts['queue'])} queued"
    largest = max(findings, key=parts.__getitem__)
    said = [findings[largest]]
    if waits and waited_s >= parts[largest]:
        said = [waits]
    elif waits and (waited_s >= LEAST_WAIT_S or not request.is_told):
        said = [waits, *said]
    ending = {"ok": "", None: " so far"}.get(request.outcome, f" and ended {request.outcome}")
    return f"{_name(request)} took {seconds(request.duration_s)}{ending}: {'; '.join(said)}"


def about_incident(incident: Incident) -> str:
    # Summed over several times, `requests` would count some more than once.
    is_once = incident.count == 1
    who = (
        counted(incident.requests, "request") if is_once else f"{incident.count:,} times, requests"
    )
    where = f" on {incident.replica}" if incident.replica else ""
    later_s = incident.later_s if incident.later_s >= _WORTH_PARTING * incident.delay_s else 0.0
    cost = f"{who}{where} lost {seconds(incident.delay_s - later_s)}"
    if culprit := incident.culprit:
        worst = f"{_name(culprit)}, {_prefill(culprit)}"
        later = f". The backlog or slower batch that followed cost {seconds(later_s)} more"
        later *= later_s > 0
        if is_once or culprit.id in OUTSIDERS:
            return f"{cost} behind {worst}{later}"
        whose = "" if incident.tenant is None else f" of {incident.tenant}"
        return f"{cost} behind prefills{whose}{later}. The worst was {worst}"
    whose = "" if incident.tenant is None else f", mostly of {incident.tenant}"
    causes = {
        "full": f"waiting for {_ROOM['slot']}{whose}",
        "cache": f"waiting for {_ROOM['cache']}{whose}",
        "decode": f"waiting in steps that only decoded{whose}",
        "paused": "in pauses while other streams went on",
        "freeze": "while no request got tokens, and no known prefill explains it",
    }
    return f"{cost} {causes[incident.kind]}"
