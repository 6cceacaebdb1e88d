"""The key that our commands send to an engine."""

import os

from everytoken.errors import UserError


def read_api_key() -> str | None:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):  # an HTTP library's own error would quote it
        raise UserError("OPENAI_API_KEY has characters that a header cannot carry")
    return key or None
