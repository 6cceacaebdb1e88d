"""Receives a request's body, within the limits on its size, its time and its pace."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Receive

from everytoken.meter.timeline import Timeline
from everytoken.relay.budget import Claim
from everytoken.relay.client_connection import PATIENCE_S, ClientConnection
from everytoken.relay.failure import RelayError
from everytoken.relay.shared import Relay
from everytoken.wire.jsonedit import Text

# An upload is slow once it is PATIENCE_S behind this pace. That matters only if room runs out.
_LEAST_BYTES_PER_S = 1 << 20


class Upload:
    """Time spent waiting for room does not count as the client's."""

    __slots__ = (
        "_claim",
        "_client",
        "_interrupt",
        "_lead_s",
        "_left_s",
        "_receive",
        "_relay",
        "_timeline",
    )

    def __init__(
        self,
        relay: Relay,
        claim: Claim,
        timeline: Timeline,
        *,
        client: ClientConnection,
        receive: Receive,
        interrupt: Callable[[RelayError], None],
    ) -> None:
        self._relay, self._claim, self._client = relay, claim, client
        self._receive, self._interrupt, self._timeline = receive, interrupt, timeline
        self._left_s = relay.settings.upload_timeout_s
        self._lead_s = PATIENCE_S

    async def read(self, declared: int | None) -> Text:
        settings = self._relay.settings
        limit = min(settings.max_body_bytes, settings.max_buffered_bytes)
        if (declared or 0) <= limit and (body := await self._gather(declared, limit)) is not None:
            self._claim.shrink(len(body))
            return body
        option = "--max-body-bytes" if limit == settings.max_body_bytes else "--max-buffered-bytes"
        raise RelayError("body_too_large", f"the body is over {limit} bytes ({option})")

    async def _gather(self, declared: int | None, limit: int) -> Text | None:
        """None if it is too large."""
        body = bytearray()
        while True:
            message = await (self._receive() if self._client.has_whole_request else self._wait())
            if message["type"] == "http.disconnect":
                raise RelayError("client_left", "the client left")
            part: bytes = message["body"]
            if (size := len(body) + len(part)) > limit:
                return None
            whole = declared if message["more_body"] else size
            await self._claim.cover(size, declared=whole, limit=limit)
            if not (body or message["more_body"]):
                break
            body += part
            if not message["more_body"]:
                break
        self._client.flow.resume_reading()  # or a large body's last part would hide its leaving
        return body or part

    async def _wait(self) -> Message:
        loop, budget = asyncio.get_running_loop(), self._relay.budget
        asked_s = loop.time()
        late = loop.call_later(self._left_s, self._is_late)
        slow = loop.call_later(self._lead_s, budget.note_slow, self._claim, self._give_way)
        try:
            with self._timeline.uploading():
                message = await self._receive()
        finally:
            late.cancel()
            slow.cancel()
            budget.forget_slow(self._claim)
        waited_s, earned_s = (
            loop.time() - asked_s,
            len(message.get("body", b"")) / _LEAST_BYTES_PER_S,
        )
        self._left_s -= waited_s
        self._lead_s = min(max(self._lead_s - waited_s, 0.0) + earned_s, PATIENCE_S)
        return message

    def _is_late(self) -> None:
        limit_s = self._relay.settings.upload_timeout_s
        message = f"the body did not arrive within {limit_s:g} s (--upload-timeout)"
        self._interrupt(RelayError("upload_timeout", message))

    def _give_way(self) -> None:
        message = (
            "the body came at under 1 MiB a second while another request needed its room"
            " (--max-buffered-bytes, --max-streams or --max-connections)"
        )
        self._interrupt(RelayError("upload_timeout", message))
