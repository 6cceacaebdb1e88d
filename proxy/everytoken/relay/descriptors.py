"""Fits the limits on streams and connections to the file descriptors that the process may have."""

import contextlib
import resource
from dataclasses import replace

from everytoken.errors import UserError
from everytoken.relay.settings import Settings

# For ports, traces, helpers, probes, the inspector, and connections that are being refused.
_RESERVED = 96
_NO_LIMIT = 1 << 20


def fit_to_descriptors(settings: Settings) -> tuple[Settings, str | None]:
    """The settings that can be kept, and what the start should say if they are lower."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = (_NO_LIMIT if limit == resource.RLIM_INFINITY else limit) - _RESERVED
    if free < 2:
        raise UserError(f"ulimit -n is {limit}, and the proxy needs at least {_RESERVED + 2}")
    # A stream takes one descriptor to its client, and one to the engine.
    wanted = min(settings.max_streams, settings.max_connections)
    streams = min(wanted, free // 2)
    connections = min(settings.max_connections, free - streams)
    if streams == wanted:  # fewer idle connections are kept, which costs a client little
        return replace(settings, max_connections=connections), None
    notice = (
        f"ulimit -n is {limit}, which allows {streams} open requests and not {wanted}"
        f" (--max-streams); more get a 503. It would take ulimit -n {2 * wanted + _RESERVED}"
    )
    return replace(settings, max_streams=streams, max_connections=connections), notice
