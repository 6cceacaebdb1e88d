"""Runs `explain` on traces in memory, and checks what must hold of every answer."""

import warnings
from collections import Counter

import numpy as np
from pytest import approx

from everytoken.explain import evidence
from everytoken.explain.explanation import explain
from tests.explain.scheduler import TOKEN_S

LONG = 20_000
LONG_S = LONG * TOKEN_S


def explained(traces, steps=()):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = explain(
            evidence.evidence_of(traces, steps), np.ones(len(traces), bool), slowest=len(traces)
        )
    for request in found.requests:
        assert sum(request.parts.values()) == approx(request.duration_s, abs=1e-5)
        assert min(request.parts.values()) >= 0
        by_tenant_s, by_part_s = Counter(), Counter()
        for each in request.culprits:
            by_tenant_s[each.tenant] += each.seconds
            by_part_s[each.part] += each.seconds
        waited_s = request.parts["queue"] + request.parts["stalled"]
        assert all(seconds <= waited_s + 1e-3 for seconds in by_tenant_s.values())
        if len(by_tenant_s.keys() - {request.tenant}) < 2:  # or both may have been needed
            assert all(seconds <= request.parts[part] + 1e-3 for part, seconds in by_part_s.items())
    return found, {request.id: request for request in found.requests}


def blamed(request, part="stalled", least_s=0.1):
    culprits = [each for each in request.culprits if each.part == part]
    return {each.id: each.seconds for each in culprits if each.seconds >= least_s}


def told(traces):
    found, by_id = explained(traces, traces.steps)
    assert found.told_count == len(traces) and not found.cannot_tell
    assert not any(request.inferred for request in found.requests)
    caused_s = sum(each.caused_s for each in found.tenants) + found.bypassed_s + found.untraced_s
    beyond_s = caused_s - sum(each.suffered_s for each in found.tenants)
    assert beyond_s > -0.02 and (beyond_s < 0.02 or len(found.tenants) + bool(found.bypassed_s) > 2)
    return found, by_id


def caused(found):
    return {each.tenant: each.caused_s for each in found.tenants if each.caused_s}
