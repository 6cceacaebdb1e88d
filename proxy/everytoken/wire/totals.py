"""The usage of an answer that is passed on unread, such as embeddings, found at its two ends."""

import re

from everytoken.wire.reading import Usage

# Routes whose tokens are billed. They are not timed, and never judged.
COUNTED_ROUTES = frozenset(
    (
        *("/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/chat/completions/batch"),
        *("/v1/decisions", "/v1/systemone", "/v1/audio/transcriptions", "/v1/audio/translations"),
        *("/v2/embed", "/v2/rerank", "/inference/v1/generate", "/cohere/v2/chat"),
        *("/pooling", "/classify", "/score", "/rerank", "/generative_scoring", "/invocations"),
    )
)
OTHER_ROUTE = "(other)"  # in place of an unknown path that was not served, which anyone can make up
_API = ("/v1/", "/v2/", "/inference/", "/cohere/")
_RUNS_NO_MODEL = (
    *("/count_tokens", "/input_tokens", "/render", "/derender", "/tokenize", "/detokenize"),
    *("/cancel", "/abort_requests", "load_lora_adapter", "/fault_tolerance/apply"),
)

_END_BYTES = 2048
# Within a string quotes are escaped, so no text can look like these.
_PROMPT = re.compile(rb'[{,\s]"(?:prompt|input)_tokens":\s*([0-9]{1,9})\b')
_TOTAL = re.compile(rb'[{,\s]"total_tokens":\s*([0-9]{1,9})\b')
_OUTPUT = re.compile(rb'[{,\s]"(?:completion|output)_tokens":\s*([0-9]{1,9})\b')
_CACHED = re.compile(rb'[{,\s]"cached_tokens":\s*([0-9]{1,9})\b')


def is_counted(path: str) -> bool:
    """Whether a POST may run the model. So may an unknown one, as /v1/responses/compact."""
    return path in COUNTED_ROUTES or (path.startswith(_API) and not path.endswith(_RUNS_NO_MODEL))


class Totals:
    __slots__ = ("_head", "_tail")

    def __init__(self) -> None:
        self._head = self._tail = b""

    def feed(self, data: bytes) -> None:
        self._head += data[: _END_BYTES - len(self._head)]
        self._tail = (self._tail + data[-_END_BYTES:])[-_END_BYTES:]

    def _last(self, count: re.Pattern[bytes]) -> int | None:
        found = count.findall(self._tail) or count.findall(self._head)
        return int(found[-1]) if found else None

    @property
    def usage(self) -> Usage:
        output = self._last(_OUTPUT)
        prompt = self._last(_PROMPT) or (None if output else self._last(_TOTAL))
        return Usage(prompt, output, cached_tokens=self._last(_CACHED))
