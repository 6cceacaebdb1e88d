"""A recorded body on its way out: whether it may be sent, and the few changes asked for."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from everytoken.drive.replay.options import Options, Skip

# Tools that the client runs. Anthropic's carry a date, as in `bash_20250124`.
_CLIENT_TOOLS = (
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "computer",
    "bash_",
    "text_editor_",
    "memory_",
)
_RUNS_TOOLS = ("mcp_servers", "web_search_options", "data_sources", "container")
_NEEDS_STORE = ("previous_response_id", "conversation", "background")
# A call's arguments are the model's words: nothing in them is fetched.
_CALLS = ("tool_use", "function_call", "custom_tool_call", "function")


class _Sampling(msgspec.Struct):
    temperature: float | None = None


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict) and value.get("type") not in _CALLS:
            yield value
            pending += value.values()


def _names_a_url(part: dict[str, Any]) -> bool:
    """Any address but a `data:` one is opened by the engine, a `file:` one too."""
    if part.get("type") == "url_citation" or "cited_text" in part:
        return False
    addresses = (value for name, value in part.items() if name == "url" or name.endswith("_url"))
    return any(isinstance(url, str) and url[:5].lower() != "data:" for url in addresses)


def _runs_on_server(tool: Any) -> bool:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return kind is not None and not str(kind).startswith(_CLIENT_TOOLS)


def _reason_to_skip(fields: dict[str, Any], options: Options) -> Skip | None:
    parts = list(_parts([fields.get(name) for name in ("messages", "input", "system")]))
    if (
        any(fields.get(name) for name in _NEEDS_STORE)
        or isinstance(fields.get("prompt"), dict)
        or any(part.get("type") == "item_reference" or part.get("file_id") for part in parts)
    ):
        return Skip.STORED
    tools = fields.get("tools")
    if not options.allow_tools and (
        any(fields.get(name) not in (None, []) for name in _RUNS_TOOLS)
        or (isinstance(tools, list) and any(map(_runs_on_server, tools)))
    ):
        return Skip.TOOLS
    # `kv_transfer_params` sends the engine to another host for its cache.
    fetches = fields.get("kv_transfer_params") or any(map(_names_a_url, parts))
    return Skip.URLS if fetches and not options.allow_urls else None


def _salted(fields: dict[str, Any], salt: str, *, takes_salt: bool) -> dict[str, Any]:
    """The changes that keep a request from the cache of any run with another salt."""
    if takes_salt:  # as a hash, since vLLM limits its length
        both = json.dumps([salt, fields.get("cache_salt")])
        return {"cache_salt": hashlib.sha256(both.encode()).hexdigest()}
    # A template starts with either the system text or the tools.
    system, tools = fields.get("system") or "", fields.get("tools")
    changes: dict[str, Any] = {"system": f"{salt}\n{system}"}
    if isinstance(system, list):
        changes["system"] = [{"type": "text", "text": f"{salt}\n"}, *system]
    if isinstance(tools, list) and tools and isinstance(tools[0], dict):
        first = {**tools[0], "description": f"{salt} {tools[0].get('description') or ''}"}
        changes["tools"] = [first, *tools[1:]]
    return changes


def is_greedy(body: bytes) -> bool:
    try:
        return msgspec.json.decode(body, type=_Sampling).temperature == 0
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False


def prepare_body(body: bytes, *, options: Options, takes_salt: bool) -> tuple[bytes, bool] | Skip:
    """The body to send, and whether its answer is sampled. Unless asked, no byte changes."""
    try:
        fields = msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError):
        fields = json.loads(body)  # capture keeps only what one of the two can read
    if reason := _reason_to_skip(fields, options):
        return reason
    changes = _salted(fields, options.salt, takes_salt=takes_salt) if options.salt else {}
    if options.model:
        changes["model"] = options.model
    if options.greedy:
        changes["temperature"] = 0
        if fields.get("n") not in (None, 1):  # vLLM refuses several greedy choices
            changes["n"] = 1
    fields |= changes
    if changes:
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
        body = text.encode(errors="backslashreplace")
    return body, fields.get("temperature") != 0
