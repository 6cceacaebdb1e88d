"""One OpenTelemetry span for each request, under the GenAI semantic conventions."""

import threading

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.util.types import AttributeValue

from everytoken import __version__
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.meter.record import Record
from everytoken.wire.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES

_FLUSH_LIMIT_S = 5.0


def _exporter(name: str) -> SpanExporter:
    """Each exporter reads its own endpoint, headers, certificates and time-out."""
    if name == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if name == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    return ConsoleSpanExporter()


def _operation(record: Record) -> str:
    if "embed" in record.endpoint:
        return "embeddings"
    if record.endpoint in (CHAT, RESPONSES, MESSAGES) or "/chat" in record.endpoint:
        return "chat"
    is_completion = record.endpoint == COMPLETIONS or record.endpoint.endswith("/generate")
    return "text_completion" if is_completion else record.endpoint.rpartition("/")[2]


def _start_ns(record: Record) -> int:
    return round(record.started_at * 1e9)


def _attributes(record: Record) -> dict[str, AttributeValue]:
    tpots_s = [choice.tpot_s for choice in record.choices if choice.tpot_s is not None]
    reasons = [choice.finish_reason for choice in record.choices if choice.finish_reason]
    attributes: dict[str, AttributeValue | None] = {
        "gen_ai.request.model": record.model,
        "gen_ai.request.stream": record.stream,
        "gen_ai.response.finish_reasons": reasons or None,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.response.model": record.model if record.status == 200 else None,
        "gen_ai.response.time_to_first_chunk": record.ttft_s,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.usage.output_tokens": None if record.output_unknown else record.output_tokens,
        "gen_ai.conversation.id": record.session,
        "http.response.status_code": record.status,
        "everytoken.request_id": record.id,
        "everytoken.outcome": record.outcome,
        "everytoken.tier": record.tier,
        "everytoken.silent_tokens": record.silent_tokens,
        "everytoken.ttft_s": record.ttft_s,
        "everytoken.first_answer_s": record.first_answer_s,
        "everytoken.tpot_s": max(tpots_s, default=None),
        "everytoken.held_back_s": record.held_back_s,
        "everytoken.queue_s": record.queue_s,
        "everytoken.error": record.error,
        "everytoken.tenant": record.tenant,
        "everytoken.session": record.session,
        "everytoken.instance": record.instance,
        "everytoken.engine.name": record.engine.name if record.engine else None,
        "everytoken.engine.version": record.engine.version if record.engine else None,
        **{f"everytoken.label.{name}": value for name, value in (record.labels or {}).items()},
    }
    return {name: value for name, value in attributes.items() if value is not None}


class SpanObserver(Observer):
    """Spans leave from the SDK's own thread and bounded queue, never from the event loop."""

    takes_other_routes = True

    def __init__(self, exporters: set[str]) -> None:
        ours = {"service.name": "everytoken", "service.version": __version__}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in sorted(exporters):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer("everytoken", __version__)
        self._propagator = propagate.get_global_textmap()
        self._context_headers = {name.lower().encode() for name in self._propagator.fields}
        # The arrival is part of the key, so that two requests with one id keep their own spans.
        self._open: dict[tuple[str, float], Span] = {}

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        record = request.snapshot(chunks=False)
        parent = self._parent(headers)
        provider = "anthropic" if record.endpoint == MESSAGES else "openai"  # whose API it is
        span = self._tracer.start_span(
            _operation(record),
            parent,
            SpanKind.CLIENT,
            {"gen_ai.operation.name": _operation(record), "gen_ai.provider.name": provider},
            start_time=_start_ns(record),
        )
        if span.is_recording():
            self._open[record.id, record.started_at] = span
        self._pass_on(set_span_in_context(span, parent), headers)

    def ended(self, record: Record) -> None:
        span = self._open.pop((record.id, record.started_at), None)
        if span is None:
            return
        span.update_name(f"{_operation(record)} {record.model}")
        span.set_attributes(_attributes(record))
        # A client that leaves has what it wanted, so that is no error.
        if record.outcome not in ("ok", "cancelled"):
            span.set_attribute("error.type", str(record.outcome))
            span.set_status(StatusCode.ERROR)
        span.end(_start_ns(record) + round(record.duration_s * 1e9))

    def close(self) -> None:
        """The SDK waits up to 30 s for a dead collector, by when a container has been killed."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_LIMIT_S)

    def _parent(self, headers: Headers) -> Context:
        carrier: dict[str, list[str]] = {}
        for name, value in headers:
            if name in self._context_headers:
                carrier.setdefault(name.decode(), []).append(value.decode("latin-1"))
        return self._propagator.extract(carrier, Context())

    def _pass_on(self, context: Context, headers: Headers) -> None:
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, context)
        ours = {name.lower().encode(): value.encode("latin-1") for name, value in carrier.items()}
        # Baggage is not ours to change, and the SDK's round trip would re-encode it.
        ours.pop(b"baggage", None)
        replaced = ours.keys() | ({b"tracestate"} if b"traceparent" in ours else set())
        headers[:] = [header for header in headers if header[0] not in replaced]
        headers.extend(ours.items())
