"""Real Prometheus on our config, scraping three proxies: two before scripted engines, whose pace we
choose, and one before real vLLM. The story is played once, and the tests query its moments."""

import json
import math
import re
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.fleet import Prometheus, instance, running_prometheus
from tests.deploy.programs import ROOT, eventually, output, program
from tests.deploy.traffic import MODEL, Script, abandon, ask_at_once, scripted_engine
from tests.support.proxy import running_proxy

pytestmark = pytest.mark.slow

BOARD = json.loads((ROOT / "dashboards/everytoken.json").read_text())
QUERIES = {
    (panel["title"], target.get("legendFormat", "")): target
    for panel in BOARD["panels"]
    for target in panel.get("targets", ())
}
GROUPS = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
STEPS_KEY = {"EVERYTOKEN_STEPS_KEY": "tests"}
LIMITS_S = {"ttft": 2.0, "tpot": 0.5}
FIGURES = {"ttft": "Time to first token", "tpot": "Time per output token"}


def expand(expression, model=".*", instance=".*", window="10m"):
    """As Grafana fills in its variables."""
    variables = {"model": model, "instance": instance, "__rate_interval": window, "__range": "30m"}
    return re.sub(r"\$(\w+)", lambda name: variables[name[1]], expression)


def burst(slowness, short_prompts):
    """Evenly spread latencies in two tiers, the longer tier being the slower.

    Each replica and each tier gets 101 requests. An exact P50 or P99 is then one of the samples,
    and not a point between two that a loaded machine may have pulled apart.
    """
    tiers = [(100, 0.5, short_prompts), (5000, 1.0, 101 - short_prompts)]
    return [
        Script(prompt_tokens, 4, ttft_s=3 * share, tpot_s=0.4 * share)
        for prompt_tokens, scale, count in tiers
        for share in np.linspace(0.1, 1, count) * scale * slowness
    ]


@dataclass
class Story:
    prometheus: Prometheus
    late_prometheus: Prometheus  # started after all the traffic
    instances: list  # fast, slow, real
    scripts: list
    answers: list
    records: dict  # by instance, of the burst
    started_at: float
    calm_at: float
    measured_at: float  # after the burst
    failed_at: float  # after the faults
    late_at: float

    def panel(self, title, legend="", by=None, at=None, **variables):
        query = expand(QUERIES[title, legend]["expr"], **{"model": MODEL} | variables)
        return self.prometheus.values(query, by, time=at or self.measured_at)

    def exact_s(self, figure, percentile, instances=None):
        samples = {}
        for name in instances or self.records:
            for record in self.records[name]:
                sample = record["ttft_s"] if figure == "ttft" else record["choices"][0]["tpot_s"]
                samples.setdefault(record["tier"], []).append(sample)
        return {tier: np.percentile(each, percentile) for tier, each in samples.items()}


def read_records(folder, count):
    def lines():
        text = "".join(path.read_text() for path in folder.glob("*.jsonl"))
        return text.count("\n") == count and text.splitlines()

    return [json.loads(line) for line in eventually(lines, "the traces")]


@pytest.fixture(scope="module")
def story(request, tmp_path_factory):
    program("prometheus")  # before vLLM is started for nothing
    real_engine = request.getfixturevalue("real_engine")
    folder = tmp_path_factory.mktemp("monitoring")
    with ExitStack() as stack:
        engines = [stack.enter_context(scripted_engine()) for _ in range(2)]
        flags = ["--slo-ttft", LIMITS_S["ttft"], "--slo-tpot", LIMITS_S["tpot"]]
        flags += ["--tenant", "header:user-agent", "--trace-dir"]
        fast, slow, real = proxies = [
            stack.enter_context(
                running_proxy(engine.url, *flags, folder / f"traces{number}", env=STEPS_KEY)
            )
            for number, engine in enumerate([*engines, real_engine])
        ]
        started_at = time.time()
        prometheus = stack.enter_context(
            running_prometheus(folder / "prometheus", proxies, hurried=True)
        )
        targets = 4  # the scripted engines have no metrics of their own
        calm_at = prometheus.wait_for_scrapes(2, targets)

        body = {"model": real_engine.model, "prompt": "One,", "stream": True, "max_tokens": 4}
        reply = httpx.post(f"{real.url}/v1/completions", json=body, trust_env=False, timeout=300)
        assert reply.text.endswith("data: [DONE]\n\n")
        requests = [(fast.url, each) for each in burst(0.3, 50)]
        requests += [(slow.url, each) for each in burst(1, 51)]
        answers = ask_at_once(requests)
        records = {
            instance(proxy): read_records(folder / f"traces{number}", len(requests) // 2)
            for number, proxy in enumerate([fast, slow])
        }
        measured_at = prometheus.wait_for_scrapes(2, targets)

        faults = [*["crash"] * 20, "refuse", "cut", "garble"]
        ask_at_once([(slow.url, Script(fault=fault)) for fault in faults])
        failed_at = prometheus.wait_for_scrapes(1, targets)
        abandon(fast.url, 30, after_s=LIMITS_S["ttft"] + 2)
        read_records(folder / "traces0", len(requests) // 2 + 30)
        prometheus.wait_for_scrapes(1, targets)
        late = stack.enter_context(running_prometheus(folder / "late", [slow], hurried=True))
        engines[1].stop()
        fast.process.terminate()
        late_at = late.wait_for_scrapes(2, 1)
        yield Story(
            prometheus,
            late,
            [*map(instance, proxies)],
            [script for _, script in requests],
            answers,
            records,
            *(started_at, calm_at, measured_at, failed_at, late_at),
        )


@pytest.mark.engine
class TestUnderTraffic:
    @pytest.mark.parametrize("name", QUERIES, ids=": ".join)
    def test_every_query_returns_data(self, story, name):
        target = QUERIES[name]
        query = expand(target["expr"], window="1m")
        span = {"start": story.started_at, "end": story.late_at, "step": "2s"}
        series = story.prometheus.get("query_range", query=query, **span)["result"]
        assert any(math.isfinite(float(value)) for each in series for _, value in each["values"])
        for label in re.findall(r"{{(\w+)}}", name[1]):
            assert all(label in each["metric"] for each in series)
        assert len(series) == 1 or "{{" in name[1]

    def test_the_variables_list_the_models_and_instances(self, story, real_engine):
        choices = {}
        for variable in BOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            values = story.prometheus.get(f"label/{label}/values", **{"match[]": series})
            choices[variable["name"]] = set(values)
        assert choices["model"] >= {MODEL, real_engine.model}
        assert choices["instance"] == set(story.instances)

    def test_choosing_a_model_and_an_instance_finds_its_engines_metrics(self, story, real_engine):
        fast, _, real = story.instances
        kv = ("KV cache in use", "{{instance}}", "instance")
        assert story.panel(*kv, model=real_engine.model, instance=real).keys() == {real}
        assert story.panel(*kv, model=real_engine.model, instance=fast) == {}
        assert story.panel(*kv, model=MODEL) == {}

    @pytest.mark.parametrize("percentile", [50, 99])
    @pytest.mark.parametrize("figure", FIGURES)
    def test_percentiles_over_replicas_are_within_a_tenth_of_exact(self, story, figure, percentile):
        exact_s = story.exact_s(figure, percentile)
        assert exact_s.keys() == {"0-4K", "4-8K"}
        shown_s = story.panel(FIGURES[figure], f"P{percentile} {{{{tier}}}}", "tier")
        assert shown_s == pytest.approx(exact_s, rel=0.1)

    @pytest.mark.parametrize("figure", FIGURES)
    def test_the_verdict_is_the_worst_tiers_p99_over_the_limit(self, story, figure):
        worst = max(story.exact_s(figure, 99).values()) / LIMITS_S[figure]
        shown = story.panel(f"{figure.upper()} P99 / limit")
        assert shown == {None: pytest.approx(worst, rel=0.1)}
        assert story.panel(FIGURES[figure], "limit") == {None: LIMITS_S[figure]}

    def test_p99_by_instance_is_within_a_tenth_of_exact(self, story):
        exact_s = {
            name: np.percentile([record["ttft_s"] for record in records], 99)
            for name, records in story.records.items()
        }
        shown_s = story.panel("TTFT P99 by instance", "{{instance}}", "instance")
        assert shown_s == pytest.approx(exact_s, rel=0.1)

    def test_a_first_request_is_shown(self, story, real_engine):
        shown = story.panel("Time to first token", "P99 {{tier}}", "tier", model=real_engine.model)
        assert shown.keys() == {"0-4K"}
        assert story.panel("Output", model=real_engine.model)[None] > 0

    def test_a_new_prometheus_does_not_take_a_proxys_past_for_the_present(self, story):
        late, at = story.late_prometheus, story.late_at
        assert late.values("sum(everytoken_time_to_first_token_seconds_count)", time=at)[None] > 100
        query = expand(QUERIES["Time to first token", "P99 {{tier}}"]["expr"])
        assert late.values(query, "tier", time=at) == {}

    def test_totals_are_the_clients(self, story):
        def total(name):
            query = f'sum(everytoken_{name}_total{{model="{MODEL}"}})'
            return story.prometheus.values(query, time=story.measured_at)[None]

        assert all(answer.is_whole for answer in story.answers)
        assert total("requests") == total("silent_tokens") == len(story.answers)
        assert total("output_tokens") == sum(answer.chunks for answer in story.answers)
        assert total("prompt_tokens") == sum(script.prompt_tokens for script in story.scripts)

    def test_a_tenants_tokens_are_its_clients(self, story):
        scripted = "|".join(story.instances[:2])
        query = f'sum by (tenant) (everytoken_tenant_output_tokens_total{{instance=~"{scripted}"}})'
        counts = story.prometheus.values(f"{query} > 0", "tenant", time=story.measured_at)
        tenant = f"python-httpx/{httpx.__version__}"
        assert counts == {tenant: sum(answer.chunks for answer in story.answers)}

    def test_shares_are_exact(self, story):
        _, slow, _ = story.instances
        met = Counter(
            record["ttft_s"] - record["upload_s"] <= LIMITS_S["ttft"]
            and record["choices"][0]["tpot_s"] <= LIMITS_S["tpot"]
            for record in story.records[slow]
        )
        assert met[False]
        shown = story.panel("Within the SLO", instance=slow)
        assert shown == {None: pytest.approx(met[True] / met.total())}
        assert story.panel("Failed") == {None: 0}
        shown = story.panel("Failed", instance=slow, at=story.failed_at)
        assert shown == {None: pytest.approx(21 / (met.total() + 23))}
        assert story.panel("Silent tokens", "silent") == {None: pytest.approx(1 / 4)}

    def test_engines_up_counts_a_lost_engine_and_a_lost_proxy(self, story):
        assert story.panel("Engines up") == {None: 1}
        query = expand(QUERIES["Engines up", ""]["expr"])
        one_of_three = {None: pytest.approx(1 / 3)}
        eventually(lambda: story.prometheus.values(query) == one_of_three, "the losses")

    @pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.get("alert") or rule["record"])
    def test_every_rule_is_quiet_in_the_calm_and_has_data_after_the_faults(self, story, rule):
        assert story.prometheus.values(rule["expr"], time=story.calm_at) == {}
        series = rule.get("record") or f'ALERTS{{alertname="{rule["alert"]}"}}'
        eventually(lambda: story.prometheus.values(f"count({series} > 0)"), series, limit_s=60)


def test_a_window_counts_old_new_and_restarted_series_once(tmp_path):
    """Over the last 10 of 20 minutes, with a sample a minute, by promtool."""
    buckets = {
        "old": "0+1x20",
        "new": "_x15 100x5",
        "gone": "_x12 1000 2000 stale",
        "restarted": "_x12 0 10000 0x6",
    }
    series = {}
    for name, values in buckets.items():
        labels = f'job="everytoken", instance="{name}"'
        series[f'everytoken_inter_token_latency_seconds_bucket{{{labels}, le="1"}}'] = values
        series[f"everytoken_engine_up{{{labels}}}"] = "1x20"
        started = "0x13 1x6" if name == "restarted" else "0x20"
        series[f"process_start_time_seconds{{{labels}}}"] = started
    query = QUERIES["Inter-token latency", "{{le}}"]["expr"]
    checks = [
        {
            "expr": f"round({expand(query, instance=name)})",
            "eval_time": "20m",
            "exp_samples": [{"labels": '{le="1"}', "value": count}],
        }
        for name, count in {"old": 10, "new": 100, "gone": 2000, "restarted": 10000}.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
    assert "SUCCESS" in output(program("promtool"), "test", "rules", tmp_path / "case.yml")


def test_real_vllm_has_the_metrics_that_we_name(real_engine):
    expressions = [each["expr"] for each in (*QUERIES.values(), *RULES)]
    named = set(re.findall(r"vllm:\w+", " ".join(expressions)))
    with running_proxy(real_engine.url) as proxy:
        text = httpx.get(f"{proxy.url}/metrics/engine", trust_env=False, timeout=60).text
    served = {
        sample.name
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("model_name") == real_engine.model
    }
    assert len(named) > 5
    assert named - served == set()
