"""What a person sees of the engine: a live line on a terminal, and everything in a log."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from typing import TextIO

from everytoken.launch.log import EngineLog, Line

_HEARTBEAT_S = 30.0
_PLUGIN_MARK = "everytoken:"  # how the plugin's lines begin, which say what runs and why


class LogDisplay:
    """For a file or a pipe: the engine's every line, and a line of ours for each phase."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._phase = ""
        self._said_at_s = 0.0

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._write(f"everytoken: {message}")

    def engine_line(self, line: Line) -> None:
        self._write(line.raw)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        yield

    def progress(self, phase: str, elapsed_s: float, detail: str = "") -> None:
        """A new `phase` is shown at once, and a new `detail` when there is room."""
        if phase != self._phase or time.monotonic() - self._said_at_s >= _HEARTBEAT_S:
            self._phase, self._said_at_s = phase, time.monotonic()
            self.say(f"{phase} ({elapsed_s:.0f} s)  {detail}".rstrip())

    def where_is(self, log: EngineLog) -> str:
        """Words to add to an error, if the reader cannot see the engine's log already."""
        return ""

    def _write(self, text: str) -> None:
        self._stream.write(f"{text}\n")
        self._stream.flush()


class TerminalDisplay(LogDisplay):
    """For a terminal: a spinner while the engine loads, and after that only its troubles."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console  # a service has no use for it

        super().__init__(stream)
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False)
        self._status = self._console.status("")
        self._is_loading = False
        self._latest = ""

    def engine_line(self, line: Line) -> None:
        self._latest = line.text.strip() or self._latest
        is_trouble = line.level in ("WARNING", "ERROR", "CRITICAL") and not self._is_loading
        if line.text.startswith(_PLUGIN_MARK):
            self._write(line.text)
        elif is_trouble:
            self._write(line.raw)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        self._is_loading = True
        with self._status:
            yield
        self._is_loading = False  # not after a failure, whose error says it all

    def progress(self, phase: str, elapsed_s: float, detail: str = "") -> None:
        from rich.text import Text

        text = Text.assemble(f"{phase} ({elapsed_s:.0f} s)  ", (detail or self._latest, "dim"))
        text.truncate(self._console.width - 3, overflow="ellipsis")
        self._status.update(text)

    def where_is(self, log: EngineLog) -> str:
        try:
            with tempfile.NamedTemporaryFile(
                "w", encoding="utf-8", prefix="everytoken-engine-", suffix=".log", delete=False
            ) as file:
                file.write(log.text())
        except OSError:
            return ""
        return f" (its log is in {file.name})"

    def _write(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


def display_for(stream: TextIO) -> LogDisplay:
    return TerminalDisplay(stream) if stream.isatty() else LogDisplay(stream)
