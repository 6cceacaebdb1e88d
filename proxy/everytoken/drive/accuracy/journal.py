"""The replies received so far, on disk, so that an interrupted measurement goes on from there."""

from pathlib import Path

import msgspec

from everytoken.drive.accuracy.endpoint import Reply
from everytoken.files import append_file


class _Entry(msgspec.Struct):
    request: str  # a hash of the whole request: another prompt, model or setting is asked anew
    reply: Reply


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.jsonl"
        self.replies: dict[str, Reply] = {}
        append_file(self._path, b"")
        content = self._path.read_bytes()
        for line in content.splitlines():
            try:
                entry = msgspec.json.decode(line, type=_Entry)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue  # cut by a kill: that request is sent again
            self.replies[entry.request] = entry.reply
        if content and not content.endswith(b"\n"):
            append_file(self._path, b"\n")

    def add(self, request: str, reply: Reply) -> None:
        self.replies[request] = reply
        append_file(self._path, msgspec.json.encode(_Entry(request, reply)) + b"\n")
