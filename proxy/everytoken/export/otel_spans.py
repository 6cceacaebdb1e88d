"""One OpenTelemetry span for each request, under the GenAI semantic conventions."""

import threading
from dataclasses import dataclass

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.util.types import AttributeValue

from everytoken import __version__
from everytoken.export.safe_text import escaped, without_credentials
from everytoken.meter.facts import Facts
from everytoken.meter.formulas import UNKNOWN
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.meter.record import Record
from everytoken.wire.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES

_FLUSH_LIMIT_S = 5.0
_LONGEST_MODEL = 256


def _exporter(name: str) -> SpanExporter:
    """Each exporter reads its own endpoint, headers, certificates and time-out."""
    if name == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if name == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    return ConsoleSpanExporter()


def _operation(endpoint: str) -> str:
    if "embed" in endpoint:
        return "embeddings"
    if endpoint in (CHAT, RESPONSES, MESSAGES) or "/chat" in endpoint:
        return "chat"
    is_completion = endpoint == COMPLETIONS or endpoint.endswith("/generate")
    return "text_completion" if is_completion else endpoint.rpartition("/")[2]


def _name(facts: Facts) -> str:
    """With the model only if the engine lists it, since collectors make series from names."""
    operation = _operation(facts.endpoint)
    return operation if facts.model == UNKNOWN else f"{operation} {facts.model}"


def _asked_model(facts: Facts) -> str | None:
    if model := facts.request.model:
        return escaped(without_credentials(model)[:_LONGEST_MODEL])
    return None if facts.model == UNKNOWN else facts.model


def _known(attributes: dict[str, AttributeValue | None]) -> dict[str, AttributeValue]:
    return {name: value for name, value in attributes.items() if value is not None}


@dataclass(slots=True)
class _Open:
    facts: Facts
    parent: Context
    span: Span | None = None  # once the request has been read


def _attributes(record: Record, facts: Facts) -> dict[str, AttributeValue]:
    has_answered = record.status == 200 and record.model != UNKNOWN
    tpots_s = [choice.tpot_s for choice in record.choices if choice.tpot_s is not None]
    reasons = [choice.finish_reason for choice in record.choices if choice.finish_reason]
    attributes: dict[str, AttributeValue | None] = {
        "gen_ai.request.temperature": facts.request.temperature,
        "gen_ai.request.max_tokens": facts.request.max_tokens,
        "gen_ai.request.choice.count": facts.request.n if facts.request.n != 1 else None,
        "gen_ai.response.id": facts.answer_id,
        "gen_ai.request.stream": record.stream,
        "gen_ai.response.finish_reasons": reasons or None,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.response.model": record.model if has_answered else None,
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
        "everytoken.upload_s": record.upload_s,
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
    return _known(attributes)


class SpanObserver(Observer):
    """Spans leave from the SDK's own thread and bounded queue, never from the event loop."""

    takes_other_routes = True
    waits_for_engine = False

    def __init__(
        self, exporters: set[str], *, engine_address: str, engine_port: int | None
    ) -> None:
        self._server = _known({"server.address": engine_address, "server.port": engine_port})
        ours = {"service.name": "everytoken", "service.version": __version__}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in sorted(exporters):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer("everytoken", __version__)
        self._propagator = propagate.get_global_textmap()
        self._context_headers = {name.lower().encode() for name in self._propagator.fields}
        # The arrival is part of the key, so that two requests with one id keep their own spans.
        self._open: dict[tuple[str, float], _Open] = {}

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._open[request.id, request.facts.started_at] = _Open(
            request.facts, self._parent(headers)
        )

    def asked(self, request: OpenRequest, headers: Headers) -> None:
        """The span starts only now, dated back, so that a sampler sees the model."""
        held = self._open[request.id, request.facts.started_at]
        held.span = self._start(held)
        self._pass_on(set_span_in_context(held.span, held.parent), headers)

    def _start(self, held: _Open) -> Span:
        facts = held.facts
        attributes: dict[str, AttributeValue | None] = {
            "gen_ai.operation.name": _operation(facts.endpoint),
            # Whose API it is.
            "gen_ai.provider.name": "anthropic" if facts.endpoint == MESSAGES else "openai",
            "gen_ai.request.model": _asked_model(facts),
        }
        return self._tracer.start_span(
            _name(facts),
            context=held.parent,
            kind=SpanKind.CLIENT,
            attributes=_known(attributes) | self._server,
            start_time=round(facts.started_at * 1e9),
        )

    def ended(self, record: Record) -> None:
        held = self._open.pop((record.id, record.started_at))
        span = held.span or self._start(held)
        if not span.is_recording():
            return
        span.update_name(_name(held.facts))
        span.set_attributes(_attributes(record, held.facts))
        # A client that leaves has what it wanted, so that is no error.
        if record.outcome not in ("ok", "cancelled"):
            span.set_attribute("error.type", str(record.outcome))
            span.set_status(StatusCode.ERROR)
        span.end(round(record.started_at * 1e9) + round(record.duration_s * 1e9))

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
