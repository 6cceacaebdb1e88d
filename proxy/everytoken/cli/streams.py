"""Standard output and error that cannot change a command's exit code by going away."""

import io
import os
import sys
from typing import Any, TextIO

from everytoken.errors import UserError


class _Output(io.FileIO):
    """A reader that has left, as `head` does, is no fault. After a failure, nothing is written."""

    must_arrive = True
    _gone = False

    def write(self, data: Any) -> int:
        try:
            if not self._gone:
                return super().write(data)
        except OSError as error:
            self._gone = True
            if self.must_arrive and not isinstance(error, BrokenPipeError):
                raise UserError(f"cannot write the output: {error.strerror}") from None
        return len(data)


def _guarded(stream: TextIO | None, *, must_arrive: bool) -> TextIO:
    if stream is None:  # closed before the start
        return open(os.devnull, "w")
    raw = _Output(stream.fileno(), "w", closefd=False)
    raw.must_arrive = must_arrive
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True
    )


def guard_streams() -> None:
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout, must_arrive=True)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr, must_arrive=False)
