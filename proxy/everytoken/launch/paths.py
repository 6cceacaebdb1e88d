"""Makes relative paths absolute, because the engine starts in a folder of its own."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from everytoken.launch.flags import Value, decoded

# The names of options and JSON keys whose value is a path, and of those where it may be one.
_PATH = re.compile(r"[-_](dir|file)$|^(allowed-local-media-path|debug_dump_path)$")
_MAYBE_PATH = re.compile(
    r"(^|[-_])(path|plugin|model)$|^(tokenizer|chat-template|generation-config)$"
)
_PATH_VARIABLE = re.compile(r"(HF|VLLM|TRITON|TORCH\w*|EVERYTOKEN)_\w*(HOME|CACHE|DIR|ROOT|PATH)")


def anchored(value: str) -> str:
    """`value` as an absolute path if it names a file or folder, and otherwise as it is."""
    is_path = value.startswith(("./", "../")) or os.path.exists(value)
    return os.path.abspath(value) if is_path else value


def anchored_settings(settings: Mapping[str, Value]) -> dict[str, Value]:
    return {name: _anchored_setting(name, value) for name, value in settings.items()}


def anchored_unknown(words: list[str]) -> list[str]:
    """Of an option that we do not know, only what is written as a path is taken for one."""
    relative = re.compile(r"^(--[^=]+=)?(\.\.?/.*)")
    return [relative.sub(lambda m: (m[1] or "") + os.path.abspath(m[2]), word) for word in words]


def anchored_environment(env: Mapping[str, str]) -> dict[str, str]:
    result = {
        name: anchored(value) if _PATH_VARIABLE.fullmatch(name) else value
        for name, value in env.items()
    }
    if search_path := env.get("PYTHONPATH"):
        entries = filter(None, search_path.split(os.pathsep))
        result["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return result


def _anchored_setting(name: str, value: Value) -> Value:
    if isinstance(value, list) and name == "lora-modules":
        return [_anchored_text("path", item, named=True) for item in value]
    return _anchored_text(name, value) if isinstance(value, str) else value


def _anchored_text(name: str, text: str, *, named: bool = False) -> str:
    if isinstance(members := decoded(text), dict):
        moved = _anchored_member(name, members)
        return text if moved == members else json.dumps(moved)
    label, equals, path = text.rpartition("=") if named else ("", "", text)  # NAME=PATH
    return label + equals + str(_anchored_member(name, path))


def _anchored_member(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _anchored_member(inner, member) for inner, member in value.items()}
    if not isinstance(value, str) or value in ("", "None") or "://" in value:
        return value
    if key == "generation-config" and value in ("auto", "vllm"):
        return value
    if _PATH.search(key):
        return os.path.abspath(os.path.expanduser(value))
    return anchored(value) if _MAYBE_PATH.search(key) else value
