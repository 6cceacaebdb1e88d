"""Takes keys and tools' credentials out of a request's body."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

_SECRET_NAME = re.compile(
    r"auth(ori[sz]ation|entication)?$|api[-_]?key|access[-_]?key|(^|[-_])token$|secret|password"
    r"|credential|cookie|headers$|^env(ironment)?$|connection_string",
    re.IGNORECASE,
)
# The members that configure what a server calls, and those in which clients nest more members.
_CONFIGURATIONS = ("tools", "mcp_servers", "data_sources", "extra_body", "extra_query", "metadata")
# What describes a tool to the model. A parameter named `password` is prompt, and no credential.
_SCHEMAS = ("input_schema", "output_schema", "input_examples", "function", "format")

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _origin(url: str) -> str:
    """Hosted MCP servers put their secret in the path as often as in the query."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if parts.netloc else ""


def _clean(value: Any) -> Any:
    if isinstance(value, list):
        return [_clean(item) for item in value]
    if not isinstance(value, dict):
        return value
    cleaned = {}
    for name, item in value.items():
        if name in _SCHEMAS or (name == "parameters" and value.get("type") == "function"):
            cleaned[name] = item
        elif name in ("url", "server_url") and isinstance(item, str):
            cleaned[name] = _origin(item)
        elif not _SECRET_NAME.search(name):
            cleaned[name] = _clean(item)
    return cleaned


def _is_suspect(name: str) -> bool:
    return name in _CONFIGURATIONS or bool(_SECRET_NAME.search(name))


def without_credentials(body: bytes) -> bytes | None:
    """The very bytes, unless they hold a credential. None if nobody can tell, as for cut JSON."""
    try:
        members = _decode_members(body)
        suspects = {n: msgspec.json.decode(raw) for n, raw in members.items() if _is_suspect(n)}
        if _clean(suspects) == suspects:
            return body
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass  # engines parse with Python's `json`, which takes more
    try:
        fields = json.loads(body)
        suspects = {name: value for name, value in fields.items() if _is_suspect(name)}
        if (cleaned := _clean(suspects)) == suspects:
            return body
    except (ValueError, AttributeError, RecursionError):
        return None
    kept = {n: cleaned.get(n, v) for n, v in fields.items() if n in cleaned or n not in suspects}
    text = json.dumps(kept, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate
