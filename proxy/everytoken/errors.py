"""The error that the command line shows without a traceback."""

from collections.abc import Sequence


class UserError(Exception):
    """The command could not run (exit code 2). The message names the cause, and the fix if any.

    The message is shown on one line. `details`, such as the end of a log, get a line each.
    """

    def __init__(self, message: str, *, details: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.details = details


def printable(text: str) -> str:
    """Text from outside with its control characters spelt out, so that it steers no terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
