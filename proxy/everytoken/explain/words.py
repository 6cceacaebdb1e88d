"""The findings as plain sentences, which the terminal and the inspector both show."""

from collections import Counter

from everytoken.explain.result import Culprit, Incident, Kind, Named, Request, Tenant

_WORTH_SAYING = 0.05  # of all the requests' time
_LEAST_SAID_S = 0.5
_MOST = 2 / 3


def seconds(value: float) -> str:
    if value >= 0.0995:
        return f"{value:,.{2 if value < 0.995 else 1 if value < 100 else 0}f} s"
    return f"{value * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _name(request: Named) -> str:
    return request.id if request.tenant is None else f"{request.id} ({request.tenant})"


def _prefill(request: Named) -> str:
    prompt, cached = request.prompt_tokens, request.cached_tokens
    if prompt is None:
        return "a prefill of unknown length"
    if cached:
        return f"a prefill of {counted(prompt, 'token')}, {cached:,} of them cached"
    return f"{'a' if cached is None else 'an uncached'} prefill of {counted(prompt, 'token')}"


def about_culprit(culprit: Culprit) -> str:
    wait = f"{seconds(culprit.seconds)} {'queued' if culprit.part == 'queue' else 'stalled'}"
    what = {
        "prefill": _prefill(culprit),
        "recompute": "read again after a pause, as after preemption",
        "slot": "which held a place in a full batch",
    }[culprit.cause]
    return f"{wait} behind {_name(culprit)}, {what}"


def _about_waits(request: Request) -> tuple[float, str]:
    holders = [culprit for culprit in request.culprits if culprit.cause == "slot"]
    readers = [culprit for culprit in request.culprits if culprit.cause != "slot"]
    held_s, read_s = (sum(each.seconds for each in group) for group in (holders, readers))
    if held_s > read_s:
        if len(holders) == 1:
            return held_s, about_culprit(holders[0])
        by_tenant: Counter[str | None] = Counter()
        for holder in holders:
            by_tenant[holder.tenant] += holder.seconds  # type: ignore[assignment]
        tenant, most_s = by_tenant.most_common(1)[0]
        whose = f", mostly of {tenant}" if tenant is not None and most_s >= _MOST * held_s else ""
        batch = counted(len(holders), "request")
        return held_s, f"{seconds(held_s)} queued for a place in a full batch of {batch}{whose}"
    worst, *rest = readers
    text = about_culprit(worst)
    if (rest_s := read_s - worst.seconds) >= read_s / 5:
        # One request can be a culprit twice: of the queue, and of a stall.
        others = {(each.id, each.started_at) for each in rest} - {(worst.id, worst.started_at)}
        whom = counted(len(others), "more prefill") if others else "it again"
        text += f", and {seconds(rest_s)} behind {whom}"
    return read_s, text


def about_request(request: Request, *, is_timed: bool) -> str:
    """Its largest part, and its waits for others whenever it has a culprit."""
    parts = request.parts
    unknown = f"{seconds(parts['unexplained'])} unexplained"
    if not is_timed:
        unknown += ", since it has no token times"
    elif request.paused_s > parts["unexplained"] / 2:
        unknown += f": it paused for {seconds(request.paused_s)} while other streams went on"
    findings = {
        "prefill": f"{seconds(parts['prefill'])} reading its own prompt",
        "decode": f"{seconds(parts['decode'])} decoding at the engine's pace",
        "client": f"{seconds(parts['client'])} held back by its own client",
        "unexplained": unknown,
    }
    if not request.culprits:
        findings["queue"] = f"{seconds(parts['queue'])} queued"
    largest = max(findings, key=parts.__getitem__)
    said = [findings[largest]]
    if request.culprits:
        waited_s, waits = _about_waits(request)
        said = [waits] if waited_s >= parts[largest] else [waits, *said]
    ending = {"ok": "", None: " so far"}.get(request.outcome, f" and ended {request.outcome}")
    return f"{_name(request)} took {seconds(request.duration_s)}{ending}: {'; '.join(said)}"


def about_incident(incident: Incident) -> str:
    cost = f"{counted(incident.requests, 'request')} lost {seconds(incident.delay_s)}"
    if incident.culprit:
        return f"{cost} behind {_name(incident.culprit)}, {_prefill(incident.culprit)}"
    causes = {
        "full": "queued for a place in a full batch",
        "paused": "in pauses while other streams went on, as under preemption",
        "freeze": "while no stream got tokens, and no traced prefill explains it",
    }
    return f"{cost} {causes[incident.kind]}"


def next_steps(
    parts: dict[str, float],
    delays_s: dict[Kind, float],
    tenants: list[Tenant],
    incidents: list[Incident],
) -> list[str]:
    """Only for what cost a twentieth of the requests' time, the costliest first."""
    least_s = max(_LEAST_SAID_S, _WORTH_SAYING * sum(parts.values()))
    prefills = (
        "A smaller --max-num-batched-tokens makes each freeze shorter, at some cost in TTFT; "
        "only another replica, or more cache hits, removes the wait."
    )
    caused_s = sum(tenant.caused_s for tenant in tenants)
    worst = tenants[0] if tenants else None
    is_alone = worst and worst.tenant is not None and worst.caused_s >= _MOST * caused_s
    if worst and is_alone and worst.suffered_s < worst.caused_s / 2:
        prefills = (
            f"{worst.tenant} caused {worst.caused_s / caused_s:.0%} of all delay: give its long "
            f"prompts a replica of their own. {prefills}"
        )
    culprits = [incident.culprit for incident in incidents if incident.culprit]
    if culprits and all(culprit.cached_tokens is None for culprit in culprits):
        prefills += (
            " To see how much was cached, run vLLM with --enable-prompt-tokens-details and the "
            "proxy with --ask-usage."
        )
    steps = [
        (delays_s["prefill"], "behind prefills", prefills),
        (
            delays_s["full"],
            "waiting for a place in the batch",
            "Raise --max-num-seqs if vllm:kv_cache_usage_perc stays well under 1, and otherwise "
            "add a replica.",
        ),
        (
            delays_s["paused"],
            "paused while others ran",
            "If vllm:num_preemptions_total rose then, the KV cache ran out: lower --max-num-seqs, "
            "or give the cache more memory.",
        ),
        (
            delays_s["freeze"],
            "in freezes that no trace explains",
            "Look in the engine's log at those times, and for traffic that bypasses the proxy.",
        ),
        (
            parts["client"],
            "held back by their own clients",
            "That is not the engine's doing: look at those clients and their network.",
        ),
    ]
    return [
        f"Requests spent {seconds(cost_s)} {where}. {advice}"
        for cost_s, where, advice in sorted(steps, reverse=True)
        if cost_s >= least_s
    ]
