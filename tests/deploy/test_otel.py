"""Spans from the real proxy to Rotel, a real OpenTelemetry collector, which hands them on to us."""

import gzip
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from everytoken.errors import UserError
from everytoken.export import otel
from tests.deploy.programs import eventually, program, server
from tests.deploy.traffic import CHAT, MODEL, Script, ask_at_once, scripted_engine
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import running_proxy
from tests.support.real_engine import free_port

pytestmark = pytest.mark.slow

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain(each) for each in value.array_value.values]
    return getattr(value, kind)


def attributes(holder):
    return {each.key: plain(each.value) for each in holder.attributes}


@dataclass
class Collector:
    urls: dict  # by protocol
    sink: FakeEngine

    def variables(self, protocol="http/protobuf", **more):
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.urls[protocol]}
        return {**endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol, **more}

    def batches(self):
        bodies = [gzip.decompress(call.body) for call in self.sink.calls]
        requests = map(ExportTraceServiceRequest.FromString, bodies)
        return [batch for request in requests for batch in request.resource_spans]

    def spans(self, count):
        def arrived():
            spans = [s for b in self.batches() for scope in b.scope_spans for s in scope.spans]
            return len(spans) >= count and spans

        return eventually(arrived, f"{count} spans", 60)


@pytest.fixture
def collector(tmp_path):
    grpc, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with FakeEngine(lambda call: call.reply(content_type="application/x-protobuf")) as sink:
        command = [program("rotel-agent"), "start"]
        command += ["--otlp-grpc-endpoint", grpc, "--otlp-http-endpoint", http]
        command += ["--otlp-exporter-endpoint", sink.url, "--otlp-exporter-protocol", "http"]
        command += ["--otlp-exporter-request-timeout", "60s"]
        with server(command, f"http://{http}/", tmp_path / "collector.log", status=404, env={}):
            yield Collector({"grpc": f"http://{grpc}", "http/protobuf": f"http://{http}"}, sink)


@pytest.fixture
def engine():
    with scripted_engine() as engine:
        yield engine


def post(proxy, script, **headers):
    options = {"json": script.request, "headers": headers, "trust_env": False, "timeout": 60}
    return httpx.post(proxy.url + CHAT, **options)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_span_joins_the_clients_trace_and_is_passed_to_the_engine(collector, engine, protocol):
    # The proxy stops long before a batch is due, so this also shows that it flushes.
    variables = collector.variables(protocol, OTEL_BSP_SCHEDULE_DELAY="600000")
    with running_proxy(engine.url, env=variables) as proxy:
        script = Script(prompt_tokens=5000, ttft_s=0.2)
        reply = post(proxy, script, traceparent=TRACEPARENT, tracestate="a=b", baggage="k=v%20w")

    (span,), (batch,), (call,) = collector.spans(1), collector.batches(), engine.calls
    assert (span.name, span.kind) == (f"chat {MODEL}", Span.SPAN_KIND_CLIENT)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert call.headers["traceparent"] == f"00-{TRACE_ID}-{span.span_id.hex()}-01"
    assert (call.headers["tracestate"], call.headers["baggage"]) == ("a=b", "k=v%20w")
    assert attributes(batch.resource)["service.name"] == "everytoken"
    assert span.status.code == Status.STATUS_CODE_UNSET

    found = attributes(span)
    times_s = {name: found.pop(name) for name in list(found) if name.endswith("_s")}
    duration_s = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert 0.2 <= times_s["everytoken.ttft_s"] <= duration_s
    assert "everytoken.tpot_s" in times_s
    assert found.pop("gen_ai.response.time_to_first_chunk") > 0 and found.pop("everytoken.instance")
    assert found == {
        "everytoken.engine.name": "vllm",
        "everytoken.engine.version": "0.18.1",
        "server.address": "127.0.0.1",
        "server.port": httpx.URL(engine.url).port,
        "gen_ai.response.id": "chatcmpl-1",
        "gen_ai.response.model": "scripted",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": MODEL,
        "gen_ai.request.stream": True,
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 5000,
        "gen_ai.usage.output_tokens": 4,
        "http.response.status_code": 200,
        "everytoken.request_id": reply.headers["x-request-id"],
        "everytoken.outcome": "ok",
        "everytoken.tier": "4-8K",
        "everytoken.silent_tokens": 1,
    }


def test_each_request_has_one_span_and_failures_are_errors(collector, engine):
    faults = [None] * 20 + ["refuse", "crash", "cut"]
    variables = collector.variables(OTEL_SERVICE_NAME="mine", OTEL_RESOURCE_ATTRIBUTES="zone=b")
    with running_proxy(engine.url, env=variables) as proxy:
        httpx.get(f"{proxy.url}/health", trust_env=False)
        ask_at_once([(proxy.url, Script(fault=fault)) for fault in faults])

    spans = collector.spans(len(faults))
    assert len(spans) == len({span.trace_id for span in spans}) == len(faults)
    assert not any(span.parent_span_id for span in spans)
    errors = [span for span in spans if span.status.code == Status.STATUS_CODE_ERROR]
    types = sorted(attributes(span)["error.type"] for span in errors)
    assert types == ["client_error", "engine_error", "truncated"]
    resource = attributes(collector.batches()[0].resource)
    assert (resource["service.name"], resource["zone"]) == ("mine", "b")


def test_an_unsampled_trace_stays_so_and_a_broken_one_starts_anew(collector, engine):
    with running_proxy(engine.url, env=collector.variables()) as proxy:
        post(proxy, Script(), traceparent=f"00-{TRACE_ID}-{PARENT_ID}-00")
        post(proxy, Script(), traceparent="nonsense", tracestate="a=b")

    (span,), (unsampled, broken) = collector.spans(1), engine.calls
    _, trace_id, _, flags = unsampled.headers["traceparent"].split("-")
    assert (trace_id, int(flags, 16) & 1) == (TRACE_ID, 0)
    assert broken.headers["traceparent"].split("-")[1] == span.trace_id.hex() != TRACE_ID
    assert "tracestate" not in broken.headers


def test_a_whole_completion_of_real_vllm(collector, real_engine):
    request = {"model": real_engine.model, "prompt": "One, two,", "max_tokens": 3, "min_tokens": 3}
    with running_proxy(real_engine.url, env=collector.variables()) as proxy:
        url = f"{proxy.url}/v1/completions"
        usage = httpx.post(url, json=request, trust_env=False, timeout=300).json()["usage"]

    (span,) = collector.spans(1)
    found = attributes(span)
    assert span.name == f"text_completion {real_engine.model}"
    assert found["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
    assert found["gen_ai.usage.output_tokens"] == usage["completion_tokens"]
    assert "everytoken.ttft_s" not in found


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_that_never_answers_costs_no_request(engine, protocol):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "1",
        }
        with running_proxy(engine.url, env=variables) as proxy:
            deaf.settimeout(60)
            post(proxy, Script())
            with deaf.accept()[0]:
                answers = ask_at_once([(proxy.url, Script())] * 20)
                assert all(answer.is_whole for answer in answers)
                proxy.process.terminate()
                assert proxy.process.wait(40) == 0


def test_when_off_the_sdk_is_not_imported_and_the_header_is_untouched(engine):
    with running_proxy(engine.url, env={"PYTHONPROFILEIMPORTTIME": "1"}) as proxy:
        post(proxy, Script(), traceparent=TRACEPARENT)
        imported = proxy.log()
    assert "everytoken.export.otel" in imported
    assert "opentelemetry.sdk" not in imported  # FastAPI itself may import the API
    assert engine.calls[0].headers["traceparent"] == TRACEPARENT


@pytest.mark.parametrize("switch", ["OTEL_SDK_DISABLED=true", "OTEL_TRACES_EXPORTER=none"])
def test_the_standard_switches_turn_it_off(monkeypatch, switch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(*switch.split("="))
    assert otel.from_environment("127.0.0.1", 1) is None


@pytest.mark.parametrize(
    "setting",
    [
        "OTEL_TRACES_EXPORTER=zipkin",
        "OTEL_EXPORTER_OTLP_PROTOCOL=http/json",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=127.0.0.1:1",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://user:secret@127.0.0.1:port",
    ],
)
def test_a_wrong_setting_is_named(monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=name) as raised:
        otel.from_environment("127.0.0.1", 1)
    assert "secret" not in str(raised.value)


def test_without_the_extra_the_proxy_says_what_to_install(engine):
    script = "import sys; sys.modules['opentelemetry.sdk'] = None\n"
    script += "from everytoken.cli.main import main; main()"
    command = [sys.executable, "-c", script, "serve"]
    command += ["--upstream", engine.url, "--port", "0", "--admin-port", "0"]
    env = os.environ | {"OTEL_TRACES_EXPORTER": "console"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "otel" in done.stderr and "Traceback" not in done.stderr
