"""What stands in a client's place when the replay runs the proxy's own exchange.

It hands over its request whole, takes every byte at once, and can leave.
"""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Scope

from everytoken.meter.observer import Headers
from everytoken.relay.client_connection import CLIENT, Watcher


class Client:
    """The part of `ClientConnection` that an exchange uses. It is its own transport and flow."""

    is_surplus = False
    has_whole_request = has_taken_all = True

    def __init__(self, body: bytes) -> None:
        self.has_left = False
        self.has_enough: Callable[[], bool] | None = None  # asked after each write
        self._body = body
        self._watcher: Watcher | None = None

    def scope(self, headers: Headers) -> Scope:
        request = {"method": "POST", "http_version": "1.1", "query_string": b""}
        return {**request, "headers": headers, "state": {CLIENT: self}}

    async def receive(self) -> Message:
        body, self._body = self._body, b""
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(self, message: Message) -> None:
        pass

    def leave(self) -> None:
        self.has_left = True
        if self._watcher:
            self._watcher.client_left()

    def tell(self, watcher: Watcher | None) -> None:
        self._watcher = watcher

    @property
    def transport(self) -> "Client":
        return self

    @property
    def flow(self) -> "Client":
        return self

    def write(self, data: bytes) -> None:
        if self.has_enough:  # the relay may count these tokens only after it has written them
            asyncio.get_running_loop().call_soon(self._leave_with_enough)

    def _leave_with_enough(self) -> None:
        if self.has_enough and self.has_enough():
            self.has_enough = None
            self.leave()

    async def drain(self) -> None:
        pass

    def close(self) -> None:
        pass

    resume_reading = abandon_response = close_after_response = close
