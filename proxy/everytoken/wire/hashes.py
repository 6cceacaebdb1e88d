"""The two hashes of a request, by which runs are paired. Neither is salted."""

import hashlib

import msgspec

from everytoken.wire import effort

_PROMPT_KEYS = ("messages", "prompt", "input")
# These say how an answer is sent, scheduled or filed, and not what it is.
_NOT_DECIDING = frozenset(
    (
        *("stream", "stream_options", "return_token_ids", "logprobs", "top_logprobs"),
        *("user", "safety_identifier", "metadata", "request_id", "store"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_salt", "priority", "service_tier"),
    )
)
_DIGITS = 32


def _digest(value: msgspec.Raw) -> bytes:
    effort.skim(len(value))
    try:
        text = msgspec.json.format(value, indent=-1)
    except (ValueError, msgspec.DecodeError, RecursionError):
        text = bytes(value)
    return hashlib.sha256(text).digest()


def of(endpoint: str, fields: dict[str, msgspec.Raw]) -> tuple[str | None, str]:
    """The prompt's hash, and the fingerprint of all that decides the answer."""
    effort.spend(4 * len(fields))
    digests = {key: _digest(value) for key, value in fields.items() if key not in _NOT_DECIDING}
    whole = hashlib.sha256(endpoint.encode())
    for key in sorted(digests):
        if len(fields[key]) != 4 or bytes(fields[key]) != b"null":  # null is as good as absent
            whole.update(b"\0%b\0%b" % (key.encode(errors="replace"), digests[key]))
    prompt = next((digests[key].hex()[:_DIGITS] for key in _PROMPT_KEYS if key in digests), None)
    return prompt, whole.hexdigest()[:_DIGITS]
