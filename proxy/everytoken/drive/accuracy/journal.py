"""The replies received so far, on disk, so that an interrupted measurement goes on from there."""

from pathlib import Path

import msgspec

from everytoken.drive.accuracy.endpoint import Reply
from everytoken.errors import UserError


class _Entry(msgspec.Struct):
    request: str  # a hash of the whole request: another prompt, model or setting is asked anew
    reply: Reply


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.jsonl"
        self.replies: dict[str, Reply] = {}
        self._append(b"")
        content = self._path.read_bytes()
        for line in content.splitlines():
            try:
                entry = msgspec.json.decode(line, type=_Entry)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue  # cut by a kill: that request is sent again
            self.replies[entry.request] = entry.reply
        if content and not content.endswith(b"\n"):
            self._append(b"\n")

    def add(self, request: str, reply: Reply) -> None:
        self.replies[request] = reply
        self._append(msgspec.json.encode(_Entry(request, reply)) + b"\n")

    def _append(self, content: bytes) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(content)
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from None
