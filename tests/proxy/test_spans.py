"""What a span knows, and when. `tests/deploy/test_otel.py` sends spans to a real collector."""

import re

import pytest

from tests.proxy.recordings import Recording
from tests.proxy.rig import eventually

sdk = pytest.importorskip("opentelemetry.sdk.trace", reason="the extra `otel` is not installed")


@pytest.fixture
def spans(monkeypatch):
    """Each span that has ended, with the attributes that it started with."""
    started, ended = {}, []

    class Keeper(sdk.SpanProcessor):
        def __init__(self, exporter):
            pass

        def on_start(self, span, parent_context=None):
            started[span.context.span_id] = dict(span.attributes)

        def on_end(self, span):
            ended.append((span, started[span.context.span_id]))

    monkeypatch.setattr("everytoken.export.otel_spans.BatchSpanProcessor", Keeper)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    return ended


async def test_a_span_starts_with_what_a_sampler_needs_and_ends_with_the_answers_id(spans, new_rig):
    rig = await new_rig()
    for count, (route, name) in enumerate(
        [
            ("chat/completions", "vllm-0.35.0/chat_stream"),
            ("chat/completions", "vllm-0.18.1/chat_n2_nonstream"),
            ("messages", "vllm-0.35.0/messages_stream"),
            ("responses", "vllm-0.35.0/responses_stream"),
        ],
        1,
    ):
        answer = Recording(name).response
        kind = "application/json" if "nonstream" in name else "text/event-stream"
        rig.engine.handler = lambda call, a=answer, kind=kind: call.reply(a, content_type=kind)
        await rig.post(f"/v1/{route}", stream="nonstream" not in name, temperature=0.5)
        await eventually(lambda count=count: len(spans) == count)
        span, at_start = spans[-1]
        assert (at_start["gen_ai.request.model"], at_start["server.address"]) == ("m", "127.0.0.1")
        assert (
            span.attributes["gen_ai.response.id"] == re.search(rb'"id":"(.+?)"', answer)[1].decode()
        )
        assert span.attributes["gen_ai.request.temperature"] == 0.5


async def test_a_refused_request_has_a_span_and_no_client_names_one(spans, new_rig):
    rig = await new_rig("--max-body-bytes", 500, models=("a", "b"))
    rig.engine.handler = lambda call: call.reply({"error": "no such model"}, 404)
    await rig.post(prompt="a" * 500)
    await rig.post("/v1/chat/completions?key=HUSH", model="https://a:HUSH@host/m?sig=HUSH")
    await eventually(lambda: len(spans) == 2)
    assert [(span.name, span.attributes.get("gen_ai.request.model")) for span, _ in spans] == [
        ("chat", None),
        ("chat", "https://host/m"),
    ]
    assert not any("HUSH" in span.to_json() for span, _ in spans)
