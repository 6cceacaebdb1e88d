"""Reads the standard `OTEL_*` variables. The SDK is imported only if they ask for spans."""

import os
from urllib.parse import urlsplit

from everytoken.errors import UserError
from everytoken.meter.observer import Observer

_GRPC_PORT = 4317


def _otlp_setting(name: str) -> tuple[str, str]:
    """The variable that holds a setting, and its value. The one for traces alone comes first."""
    for variable in (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"):
        if value := os.environ.get(variable, "").strip():
            return variable, value
    return "", ""


def _otlp_protocol() -> str:
    variable, protocol = _otlp_setting("PROTOCOL")
    if protocol not in ("", "grpc", "http/protobuf"):
        raise UserError(f"{variable} is {protocol!r}; it must be grpc or http/protobuf")
    variable, endpoint = _otlp_setting("ENDPOINT")
    if not endpoint:
        return protocol or "http/protobuf"
    # The endpoint stays out of the messages, as it may hold a password.
    try:
        address = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        port = address.port
    except ValueError:
        raise UserError(f"{variable} is not a valid address") from None
    # The specification's default is HTTP and Python's is gRPC, so people arrive expecting either.
    protocol = protocol or ("grpc" if port == _GRPC_PORT else "http/protobuf")
    if protocol != "grpc" and not (address.scheme in ("http", "https") and address.hostname):
        raise UserError(f"{variable} must be an http:// or https:// URL")
    return protocol


def _exporters() -> set[str]:
    """Each of `console`, `grpc` and `http/protobuf` that the variables ask for."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return set()
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",")
    names = {name.strip() for name in listed} - {""}
    if not names and _otlp_setting("ENDPOINT")[1]:
        names = {"otlp"}
    if unknown := names - {"otlp", "console", "none"}:
        raise UserError(
            f"OTEL_TRACES_EXPORTER names {min(unknown)!r}; the choices are otlp, console and none"
        )
    if "none" in names:
        return set()
    return {_otlp_protocol() if name == "otlp" else name for name in names}


def from_environment(engine_address: str, engine_port: int | None) -> Observer | None:
    """An observer that exports a span for each request, or None if spans are not asked for."""
    exporters = _exporters()
    if not exporters:
        return None
    try:
        from everytoken.export.otel_spans import SpanObserver

        return SpanObserver(exporters, engine_address=engine_address, engine_port=engine_port)
    except ImportError as error:
        raise UserError(
            f"the OTEL_* variables ask for spans, but {error.name} is missing: install the otel "
            "extra (pip install '.[otel]' in the checkout), or set OTEL_TRACES_EXPORTER=none"
        ) from error
    except ValueError as error:
        raise UserError(f"OpenTelemetry refused its OTEL_* variables: {error}") from error
