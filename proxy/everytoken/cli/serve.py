"""`everytoken serve`."""

import contextlib
import enum
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from everytoken.cli.serving import Service, run
from everytoken.errors import UserError
from everytoken.export.tenants import DEFAULT_MAX_TENANTS
from everytoken.launch.pacing import parse_max_gap_s
from everytoken.relay.identity import parse_labels, parse_tenant
from everytoken.relay.pacing import parse_weights
from everytoken.relay.settings import Settings
from everytoken.selection import select
from everytoken.store.trace_writer import DEFAULT_MAX_BYTES

_DEFAULT = Settings()


class _TokenIds(str, enum.Enum):
    asked = "asked"
    always = "always"


class _Capture(str, enum.Enum):
    shape = "shape"
    full = "full"


def _above_zero(value: float | None) -> float | None:
    if value is not None and not (value > 0 and math.isfinite(value)):
        raise typer.BadParameter(f"{value:g} is not a number above 0")
    return value


def _not_negative(value: float) -> float:
    return value if value == 0 else _above_zero(value) or 0


def _age_s(text: str) -> float:
    with contextlib.suppress(UserError):
        if text[-1] in "smhdw" and (age_s := -select(since=text, now_s=0).since_s) > 0:
            return age_s
    raise UserError(f"--capture-max-age {text!r} is not an age such as 7d, 12h or 30m")


def _option(about: str, **more: Any) -> Any:
    return typer.Option(help=about, **more)


def _seconds(about: str, panel: str | None = "Limits") -> Any:
    return _option(about, metavar="SECONDS", callback=_above_zero, rich_help_panel=panel)


def _limit(about: str, panel: str = "Limits") -> Any:
    return _option(about, metavar="N", callback=_above_zero, rich_help_panel=panel)


def command(
    engine: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL [-- VLLM FLAGS]]", help="Start vLLM with this model."),
    ] = None,
    upstream: Annotated[
        list[str] | None,
        _option("An engine that runs already: a URL, or unix://PATH.", metavar="URL"),
    ] = None,
    profile: Annotated[
        str | None, _option("Flags to start MODEL with.", metavar="bench|dev")
    ] = None,
    host: Annotated[str, _option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("0 picks a free port.", min=0, max=65535)] = 8000,
    admin_host: Annotated[str, _option("The inspector's address.")] = "127.0.0.1",
    admin_port: Annotated[
        int | None, _option("The inspector's port.", min=0, max=65535, show_default="8090")
    ] = None,
    inspector: Annotated[bool, _option("Keep recent requests for the inspector.")] = True,
    metrics_host: Annotated[str, _option("The address of --metrics-port.")] = "127.0.0.1",
    metrics_port: Annotated[
        int | None, _option("Serve only /metrics here, with tenants' series.", min=0, max=65535)
    ] = None,
    token_ids: Annotated[_TokenIds, _option("Which clients get token ids.")] = _TokenIds.asked,
    ask_usage: Annotated[bool, _option("Ask for usage on every stream, and hide it.")] = False,
    slo_ttft: Annotated[float | None, _seconds("Limit on time to first token.", None)] = None,
    slo_tpot: Annotated[float | None, _seconds("Limit on time per output token.", None)] = None,
    forward: Annotated[
        list[str] | None, _option("Forward this path too. /x/* covers all below.", metavar="PATH")
    ] = None,
    root_path: Annotated[str, _option("Also serve under this prefix.", metavar="PREFIX")] = "",
    engine_metrics: Annotated[bool, _option("Append the engine's metrics to /metrics.")] = False,
    tenant: Annotated[
        str | None, _option("Where a request says whose it is.", metavar="header:NAME|key|user")
    ] = None,
    max_gap: Annotated[
        str | None,
        _option("Pace prompts, so that streams wait no longer than this.", metavar="SECONDS"),
    ] = None,
    tenant_weight: Annotated[
        list[str] | None,
        _option("Its share of prefill under --max-gap; 1 by default.", metavar="NAME=WEIGHT"),
    ] = None,
    label: Annotated[
        list[str] | None, _option("Keep this in each trace and log line.", metavar="NAME=VALUE")
    ] = None,
    request_log: Annotated[bool, _option("Log a JSON line per request on stderr.")] = True,
    trace_dir: Annotated[
        Path | None, _option("Write a trace per request here.", rich_help_panel="Traces")
    ] = None,
    trace_ids: Annotated[
        bool | None,
        _option(
            "Keep the output's token ids in traces. They are kept, except under --capture shape.",
            rich_help_panel="Traces",
        ),
    ] = None,
    trace_max_bytes: Annotated[
        int, _limit("Delete the oldest traces past this size.", "Traces")
    ] = DEFAULT_MAX_BYTES,
    capture: Annotated[
        _Capture | None, _option("Keep requests for `replay`.", rich_help_panel="Capture")
    ] = None,
    capture_logprobs: Annotated[
        bool, _option("With full: keep logprobs, for episodes.", rich_help_panel="Capture")
    ] = False,
    capture_max_bytes: Annotated[
        int, _limit("Delete the oldest captured requests past this size.", "Capture")
    ] = DEFAULT_MAX_BYTES,
    capture_max_age: Annotated[
        str | None,
        _option(
            "Delete them, and traces' token ids, at this age, such as 7d.",
            metavar="AGE",
            rich_help_panel="Capture",
        ),
    ] = None,
    max_body_bytes: Annotated[int, _limit("A request's body.")] = _DEFAULT.max_body_bytes,
    max_event_bytes: Annotated[
        int, _limit("One event, or an answer that is not streamed.")
    ] = _DEFAULT.max_event_bytes,
    max_buffered_bytes: Annotated[
        int | None, _limit("All bodies together (default: 256 MiB).")
    ] = None,
    max_json_depth: Annotated[int, _limit("A request's nesting.")] = _DEFAULT.max_json_depth,
    max_streams: Annotated[int, _limit("Requests open at once.")] = _DEFAULT.max_streams,
    max_connections: Annotated[int | None, _limit("Clients' connections (default: 16384).")] = None,
    max_tenants: Annotated[
        int, _limit("Tenants with counters of their own.")
    ] = DEFAULT_MAX_TENANTS,
    connect_timeout: Annotated[
        float, _seconds("Connecting to the engine.")
    ] = _DEFAULT.connect_timeout_s,
    upload_timeout: Annotated[
        float, _seconds("How long a client may take to send a request.")
    ] = _DEFAULT.upload_timeout_s,
    engine_timeout: Annotated[
        float, _seconds("How long the engine may be silent.")
    ] = _DEFAULT.engine_timeout_s,
    stall_timeout: Annotated[
        float, _seconds("How long a client may read nothing.")
    ] = _DEFAULT.stall_timeout_s,
    drain_timeout: Annotated[
        float,
        _option(
            "How long open requests may take after SIGTERM.",
            metavar="SECONDS",
            callback=_not_negative,
            rich_help_panel="Limits",
        ),
    ] = _DEFAULT.drain_timeout_s,
) -> None:
    """Run the proxy before the engine at --upstream, or start vLLM with MODEL behind it."""
    model, *flags = engine or [""]
    if upstream and engine:
        raise UserError("give MODEL and its flags or --upstream (EVERYTOKEN_UPSTREAM), not both")
    if not upstream and (not model or model.startswith("-")):
        raise UserError("give a MODEL to start, or --upstream URL of an engine that runs already")
    if upstream and profile:
        raise UserError("--profile sets the flags of an engine started here, so it needs a MODEL")
    max_gap_s, weights = parse_max_gap_s(max_gap), parse_weights(tenant_weight or ())
    if weights and not (tenant and max_gap_s):
        raise UserError("--tenant-weight needs --tenant, and --max-gap")
    if capture and not trace_dir:
        raise UserError("--capture needs a folder: give --trace-dir")
    if capture_logprobs and capture is not _Capture.full:
        raise UserError("--capture-logprobs needs --capture full")
    if capture_max_age and not capture:
        raise UserError("--capture-max-age needs --capture: it does not delete traces")
    settings = Settings(
        always_ids=token_ids is _TokenIds.always,
        ask_usage=ask_usage,
        hash_prompts=trace_dir is not None,
        capture=capture.value if capture else None,
        forward=tuple(forward or ()),
        root_path=root_path,
        engine_metrics=engine_metrics,
        max_gap_s=max_gap_s,
        max_body_bytes=max_body_bytes,
        max_event_bytes=max_event_bytes,
        max_buffered_bytes=max_buffered_bytes
        or max(_DEFAULT.max_buffered_bytes, 4 * max_body_bytes, 4 * max_event_bytes),
        max_json_depth=max_json_depth,
        max_streams=max_streams,
        max_connections=max_connections or max(_DEFAULT.max_connections, 2 * max_streams),
        connect_timeout_s=connect_timeout,
        upload_timeout_s=upload_timeout,
        engine_timeout_s=engine_timeout,
        stall_timeout_s=stall_timeout,
        drain_timeout_s=drain_timeout,
    )
    run(
        Service(
            settings=settings,
            upstreams=upstream or [],
            model=model,
            flags=flags,
            profile=profile,
            host=host,
            port=port,
            admin_host=admin_host,
            admin_port=admin_port,
            has_inspector=inspector,
            metrics_host=metrics_host,
            metrics_port=metrics_port,
            slo_ttft_s=slo_ttft,
            slo_tpot_s=slo_tpot,
            tenant=parse_tenant(tenant),
            tenant_weights=weights,
            max_tenants=max_tenants,
            labels=parse_labels(label or ()),
            log_requests=request_log,
            trace_dir=trace_dir,
            trace_ids=capture is not _Capture.shape if trace_ids is None else trace_ids,
            trace_max_bytes=trace_max_bytes,
            capture_logprobs=capture_logprobs,
            capture_max_bytes=capture_max_bytes,
            capture_max_age_s=_age_s(capture_max_age) if capture_max_age else None,
        )
    )
