"""Takes credentials out of a request's body, by their names, their looks, and out of URLs."""

import contextlib
import hmac
import json
import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from everytoken.export.safe_text import SECRET_VALUE
from everytoken.store.captures.media import may_hold_media, media_parts

# What the model reads. A parameter named `password` in a tool's schema is no credential.
_CONVERSATION = ("messages", "input")
_PROMPT = frozenset(
    """prompt system instructions suffix documents chat_template prompt_embeds prediction stop
    bad_words functions tool_choice response_format text output_config output_format
    structured_outputs guided_json guided_regex guided_choice guided_grammar logit_bias
    cache_salt""".split()  # noqa: SIM905
)
_SCHEMAS = ("input_schema", "output_schema", "input_examples", "function", "format", "description")
_NOT_SECRET = ("prompt_cache_key", "model", "bos_token", "eos_token", "pad_token")
_SERVERS = ("url", "server_url")  # hosted MCP servers put their secret in the path

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# In a name that has lost its case and its punctuation.
_SECRET_ANYWHERE = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|cookie|authori[sz]ation|authentication"
    r"|bearer|signature|(api|access|private|subscription|license|master|admin|app|auth|signing"
    r"|encryption|service|session|client|account|ssh|ai)key|connectionstring|headers$"
)
_SECRET_WORDS = frozenset(
    "auth oauth jwt pwd pw pass pin otp sig sas pat dsn creds salt hmac env environment".split()  # noqa: SIM905
)
# These also count tokens and choose keys, so they are secret only where they hold text.
_SECRET_IF_TEXT = re.compile(r"token|(?<!mon)(?<!tur)keys?(?!word)")
_SETTING = re.compile(r"-?\d{1,7}|true|false", re.IGNORECASE)  # engines take these in quotes too
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]{1,64})["']?\s?[=:]""")
_URL = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]{0,30}://[^\s\"<>]*", re.IGNORECASE)
_PLAIN_PATH = re.compile(r"(/([a-z]{0,11}|v\d{1,2}))*")
_RANDOM = re.compile(r"(?=[^\d]*\d)(?=[^A-Za-z]*[A-Za-z]).{16}|.{32}")
_FILE_NAME = re.compile(r"[\w%.()-]+\.[A-Za-z][A-Za-z0-9]{1,4}")
_PLAIN_PARAMETER = re.compile(r"([A-Za-z_]+)=(\d{0,6}|[a-z]{1,5})")
_MEDIA_URL = re.compile(rb'(url|image|video|audio)"\s*:\s*"(?!data:)')

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_GONE = object()


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_text, value.values()))
    if isinstance(value, list):
        return any(map(_has_text, value))
    return isinstance(value, str) and not _SETTING.fullmatch(value)


def _is_secret(name: str, value: Any = "") -> bool:
    if name in _NOT_SECRET or value is None or isinstance(value, bool):
        return False
    words = [word.lower() for word in _WORD.findall(name)]
    joined = "".join(words)
    if _SECRET_ANYWHERE.search(joined) or not _SECRET_WORDS.isdisjoint(words):
        return True
    is_suspect = _SECRET_IF_TEXT.search(joined) and "tokeniz" not in joined
    return bool(is_suspect) and _has_text(value)


def _parts_of(url: str) -> tuple[str, str, str]:
    """Its origin, without a user or a password, its path and its query."""
    scheme, _, rest = url.partition("://")
    before, at, after = rest.rpartition("@")
    if at and ":" in before.partition("/")[0] and not re.match(r"[^/@]*:\d+/", before):
        rest = after  # a password may hold a slash that nobody escaped
    try:
        parts = urlsplit(f"{scheme}://{rest}")
    except ValueError:
        return "", "", ""
    host = re.split("[;,&]", parts.netloc.rpartition("@")[2])[0]
    return f"{scheme}://{host}", parts.path, parts.query


def _of_a_server(url: str, *, keeps_path: bool = True) -> str:
    origin, path, _ = _parts_of(url)
    is_plain = keeps_path and _PLAIN_PATH.fullmatch(path) and not _is_secret(path)
    return origin + path if is_plain else origin


def _of_a_medium(url: str) -> str:
    """A replay may fetch it again, so its file's name and its plain parameters stay."""
    if url.startswith("data:") or "://" not in url:
        return url
    origin, path, query = _parts_of(url)
    segments = [segment.partition(";")[0] for segment in path.split("/")]
    for at, segment in reversed(list(enumerate(segments))):
        is_file = at == len(segments) - 1 and _FILE_NAME.fullmatch(segment)
        is_named = at > 0 and _is_secret(segments[at - 1])
        if not is_file and (is_named or _RANDOM.match(segment) or re.search("[:=]", segment)):
            segments[at] = "-"
    plain = filter(None, map(_PLAIN_PARAMETER.fullmatch, query.split("&")))
    kept = "&".join(match[0] for match in plain if not _is_secret(match[1]))
    return origin + "/".join(segments) + "?" * bool(kept) + kept


def _clean_text(text: str) -> Any:
    text = _URL.sub(lambda url: _of_a_server(url[0]), text)
    # Such as a connection string, a header, or JSON within a string.
    assigned = _ASSIGNED.findall(_URL.sub("", text))
    return _GONE if SECRET_VALUE.search(text) or any(map(_is_secret, assigned)) else text


def _clean(value: Any) -> Any:
    if isinstance(value, str):
        return _clean_text(value)
    if isinstance(value, list):
        pairs = zip(value, [None, *value], strict=False)
        items = (_clean(item) for item, before in pairs if not _is_named_secret(item, before))
        return [item for item in items if item is not _GONE]
    if not isinstance(value, dict):
        return value
    is_pair = isinstance(value.get("name"), str) and _is_secret(value["name"])
    cleaned = {}
    for name, item in value.items():
        if name in _SCHEMAS or (name == "parameters" and value.get("type") == "function"):
            cleaned[name] = item
        elif name in _SERVERS and isinstance(item, str):
            cleaned[name] = _of_a_server(item, keeps_path=False) if "://" in item else ""
        elif not (_is_secret(name, item) or (is_pair and name == "value")):
            cleaned[name] = _clean(item)
    return {name: item for name, item in cleaned.items() if item is not _GONE}


def _is_named_secret(item: Any, before: Any) -> bool:
    """As in ["--api-key", "..."], and in [["X-Api-Key", "..."]]."""
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
        return _is_secret(item[0])
    return isinstance(before, str) and before.startswith("-") and _is_secret(before)


def _clean_media(holder: dict[str, Any]) -> bool:
    """In place. Whether anything changed."""
    changed = False
    for name, value in holder.items():
        if isinstance(value, dict):
            changed |= _clean_media(value)
        elif isinstance(value, str) and (cleaned := _of_a_medium(value)) != value:
            holder[name], changed = cleaned, True
    return changed


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    return {n: v for n, v in fields.items() if n not in _PROMPT and n not in _CONVERSATION}


def with_hashes(body: bytes, *, secret: bytes, user: str | None, keys: list[bytes]) -> bytes:
    """In place of the cache's salt, a secret `user` and the request's own `keys`.

    So a replay keeps clients apart. The other members keep their spelling, on which the prompt's
    hash depends.
    """
    if not (user or keys or b"cache_salt" in body or b"\\u00" in body):
        return body
    try:
        fields: dict[str, Any] = _decode_members(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        try:
            fields = {n: msgspec.Raw(json.dumps(v)) for n, v in json.loads(body).items()}
        except (ValueError, AttributeError, RecursionError):
            return body
    hashes: dict[str, Any] = {}
    for name, raw in _settings(fields).items() if keys else ():
        spelt = hashed = bytes(raw)
        if b"\\" in spelt:  # a key may be spelt with escapes
            with contextlib.suppress(ValueError, RecursionError):
                spelt = hashed = json.dumps(json.loads(spelt)).encode()
        for key in keys:
            digest = hmac.digest(secret, b"key\0" + key, "sha256").hex()[:16]
            hashed = hashed.replace(key, b"hash-" + digest.encode())
        if hashed != spelt:
            hashes[name] = msgspec.Raw(hashed)
    if salt := json.loads(bytes(fields.get("cache_salt", b"null"))):
        hashes["cache_salt"] = hmac.digest(secret, b"salt\0%a" % (salt,), "sha256").hex()
    if user:
        hashes |= dict.fromkeys(fields.keys() & {"user", "safety_identifier"}, user)
        if b'"user_id"' in bytes(fields.get("metadata", b"")):
            hashes["metadata"] = {"user_id": user}
    members = (
        (json.dumps(n).encode(), msgspec.json.encode(v)) for n, v in (fields | hashes).items()
    )
    return b"{%b}" % b",".join(map(b":".join, members)) if hashes else body


def without_credentials(body: bytes) -> bytes | None:
    """The very bytes, unless they hold a credential. None if nobody can tell, as for cut JSON."""
    try:
        if not (may_hold_media(body) and _MEDIA_URL.search(body)):
            raw = _settings(_decode_members(body))
            settings = {name: msgspec.json.decode(value) for name, value in raw.items()}
            if _clean(settings) == settings:
                return body
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass  # engines parse with Python's `json`, which takes more
    try:
        fields = json.loads(body)
        settings = _settings(fields)
        cleaned = _clean(settings)
        media = media_parts([fields.get(name) for name in _CONVERSATION])
        if not sum(map(_clean_media, media)) and cleaned == settings:
            return body
    except (ValueError, AttributeError, RecursionError):
        return None
    kept = {n: cleaned.get(n, v) for n, v in fields.items() if n in cleaned or n not in settings}
    text = json.dumps(kept, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate
