from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from everytoken.export.tenants import TenantMetrics
from tests.explain.scheduler import Sent, serve

(SERVED,) = serve([Sent("a", 0, prompt=100, output=5, cached=64)], reports_cached=True)
REFUSED = replace(
    SERVED,
    outcome="client_error",
    status=401,
    prompt_tokens=None,
    cached_tokens=None,
    output_tokens=0,
    choices=[],
)


def counted(*records, **options):
    """The counts above zero, by the counter's short name and its labels."""
    metrics = TenantMetrics(**{"ttft_limit_s": None, "tpot_limit_s": None, **options})
    registry = CollectorRegistry()
    registry.register(metrics)
    for record in records:
        metrics.ended(record)
    return {
        (family.name.removeprefix("everytoken_tenant_"), *sample.labels.values()): sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.value
    }


def test_requests_tokens_and_slo_results_are_counted():
    ours = replace(SERVED, tenant="a")
    embedding = replace(REFUSED, tenant="a", endpoint="/v1/embeddings", outcome="ok", status=200)
    records = [ours, replace(ours, ttft_s=9.0), replace(embedding, prompt_tokens=7)]
    failed = replace(embedding, outcome="engine_error", status=502)
    assert counted(*records, failed, ttft_limit_s=1) == {
        ("requests", "a", "ok"): 3,
        ("requests", "a", "engine_error"): 1,
        ("failures", "a", "engine_error"): 1,
        ("prompt_tokens", "a"): 207,
        ("cached_tokens", "a"): 128,
        ("output_tokens", "a"): 10,
        ("engine_seconds", "a"): 4 * SERVED.engine_s,
        ("slo_requests", "a", "met"): 1,
        ("slo_requests", "a", "missed"): 1,
    }


def test_tenants_past_the_cap_share_a_label_and_no_token_is_lost():
    records = [replace(SERVED, tenant=name) for name in (None, "a", "b", "c", "d", "a")]
    tokens = {
        k[1]: v for k, v in counted(*records, max_tenants=2).items() if k[0] == "output_tokens"
    }
    assert tokens == {"(none)": 5, "a": 10, "b": 5, "(other)": 10}


def test_a_request_that_was_not_served_adds_no_label():
    strangers = [replace(REFUSED, tenant=str(n)) for n in range(5)]
    strangers.append(replace(REFUSED, tenant="left", outcome="cancelled", status=None))
    known = [replace(SERVED, tenant="a"), replace(REFUSED, tenant="a")]
    counts = counted(*strangers, *known, max_tenants=1)
    assert {key[1:]: count for key, count in counts.items() if key[0] == "requests"} == {
        ("(other)", "client_error"): 5,
        ("(other)", "cancelled"): 1,
        ("a", "ok"): 1,
        ("a", "client_error"): 1,
    }
