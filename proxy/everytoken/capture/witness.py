"""Holds what is seen of one request while it is open, and then makes its content."""

import hmac
from array import array
from collections.abc import Callable

import msgspec

from everytoken.capture.admission import key_mark
from everytoken.capture.credentials import with_hashes, without_credentials
from everytoken.capture.lens import CaptureLens, Finding, priority_in
from everytoken.meter.answer import key_of
from everytoken.meter.keys import keys_in
from everytoken.meter.observer import Headers
from everytoken.meter.record import Record, is_key_hash
from everytoken.store.captures.blocks import chains_of, count_ids
from everytoken.store.captures.format import Content, Entry
from everytoken.store.captures.media import marked
from everytoken.store.captures.text_marks import mark_text
from everytoken.wire.lens import Lens
from everytoken.wire.request import MESSAGES, RESPONSES, Request

_MAY_LACK_IDS = (MESSAGES, RESPONSES)


class CaptureWitness:
    """`reserve` says whether there is room to hold so many more bytes."""

    __slots__ = (
        "_body",
        "_cache_salt",
        "_is_full",
        "_keys",
        "_logprobs",
        "_media",
        "_output",
        "_prompts",
        "_reserve",
        "asked_model",
        "held_bytes",
        "is_dropped",
        "key",
        "lens",
        "priority",
        "priority_in_header",
    )

    def __init__(
        self, lens: Lens, headers: Headers, *, full: bool, reserve: Callable[[int], bool]
    ) -> None:
        self.lens = lens
        self.key = key_mark(headers)
        self._keys = keys_in(headers) if full else []
        self.priority = priority_in(dict(headers).get(b"x-vllm-priority"))
        self.priority_in_header = self.priority is not None
        self._media: tuple[bytes, ...] = ()
        self.asked_model: str | None = None
        self.held_bytes = 0
        self.is_dropped = False
        self._is_full = full
        self._reserve = reserve
        self._body: bytes | bytearray | None = None
        self._cache_salt = ""
        self._prompts: dict[int, bytes] = {}
        self._output: bytes | None = None
        self._logprobs: dict[int, array[float]] = {}

    def saw_request(self, request: Request, body: bytes | bytearray, lens: Lens) -> None:
        self.asked_model = request.model and request.model.encode(errors="replace").decode()
        if isinstance(lens, CaptureLens):
            self._cache_salt, self._media = lens.cache_salt, lens.media
            self.priority = self.priority if self.priority_in_header else lens.priority
        if self._is_full and self.holds(len(body)):
            self._body = body
        elif not self._is_full and request.endpoint in _MAY_LACK_IDS and self._reserve(len(body)):
            self._body = body  # for the marks of its text, which a shape can do without
            self.held_bytes += len(body)

    def saw(self, finding: object) -> None:
        assert isinstance(finding, Finding)
        for number, ids in finding.prompts.items():
            if ids and number not in self._prompts and self.holds(len(ids)):
                self._prompts[number] = ids
        for choice, logprobs in finding.logprobs.items():
            self._logprobs.setdefault(choice, array("f")).extend(logprobs)
        self._output = finding.output or self._output

    def holds(self, size_bytes: int) -> bool:
        if self.is_dropped or not self._reserve(size_bytes):
            self.is_dropped, self._body, self._prompts = True, None, {}
            return False
        self.held_bytes += size_bytes
        return True

    def content(self, record: Record, entry: Entry, *, secret: bytes) -> Content:
        """The costly part, for the writer's thread."""
        is_whole = sorted(self._prompts) == list(range(len(self._prompts)))
        prompts = [_compact(ids) for _, ids in sorted(self._prompts.items()) if is_whole]
        outputs = self._outputs(record)
        content = Content(prompt_lengths=[count_ids(ids) for ids in prompts])
        content.media = [hmac.digest(secret, b"media\0" + one, "sha256")[:8] for one in self._media]
        # The engine shares no blocks between models, or between salts.
        scope = f"{record.model}\0{self._cache_salt}".encode(errors="replace")
        if not self._is_full:
            key = hmac.digest(secret, b"blocks\0" + scope, "sha256")
            content.hashes = chains_of(
                [marked(ids, content.media) for ids in prompts], outputs, key=key
            )
            if self._body and not prompts:
                content.text_marks = mark_text(self._body, key=key)
            return content
        content.scope = hmac.digest(secret, b"scope\0" + scope, "sha256")[:8]
        content.answer_key = key_of(secret)
        is_hashed = entry.tenant_source == "user" and is_key_hash(record.tenant or "")
        user = record.tenant if is_hashed else None
        body = with_hashes(bytes(self._body or b""), secret=secret, user=user, keys=self._keys)
        content.body = without_credentials(body)
        entry.is_scrubbed = content.body not in (None, body)
        content.prompts, content.outputs = prompts, outputs
        logprobs = [self._logprobs.get(choice) for choice in range(len(outputs))]
        content.logprobs = [values.tobytes() if values else None for values in logprobs]
        return content

    def _outputs(self, record: Record) -> list[bytes | None]:
        if self._output is not None:
            output = _compact(self._output)
            return [output if count_ids(output) == record.output_tokens else None]
        return [
            msgspec.json.encode(choice.token_ids)[1:-1]
            if record.ids_complete and choice.token_ids
            else None
            for choice in record.choices
        ]


def _compact(ids: bytes) -> bytes:
    return ids.replace(b" ", b"") if b" " in ids else ids
