"""The seam through which capture adds fields to a request, and reads and hides what they bring."""

from typing import Protocol

from everytoken.wire.jsonedit import Text
from everytoken.wire.request import Request


class Lens(Protocol):
    """Small, picklable and never changed: for a large text, a copy runs in a helper process."""

    def asks(self, request: Request, body: Text) -> tuple[bytes, "Lens"]:
        """The JSON members to add to the request, and the lens to read its answer with."""

    def reads(self, text: bytes) -> tuple[bytes, object | None]:
        """An event or an answer as it would be without those members, and what it held."""
