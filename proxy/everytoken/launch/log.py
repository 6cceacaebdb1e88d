"""Reads vLLM's log: how far a start has come, and why the engine ended."""

import re
import signal
import time
from collections import deque
from dataclasses import dataclass

FIRST_PHASE = "importing vLLM"
_PHASES = (
    (re.compile(r"non-default args"), "reading the model's configuration"),
    (re.compile(r"Using max model len"), "starting the engine's core"),
    (
        re.compile(r"Starting to load model|Loading model from scratch"),
        "fetching and loading the weights",
    ),
    (re.compile(r"Loading weights took|Model loading took"), "compiling and warming up"),
    (re.compile(r"Capturing CUDA graphs"), "capturing graphs"),
    (re.compile(r"init engine .* took"), "starting the API server"),
    (re.compile(r"everytoken: proving the whole model"), "proving the kernels against stock"),
    (re.compile(r"everytoken: proved the whole model"), "starting the API server"),
)
_RESTART = re.compile(r"everytoken: kernels in use: none, .*Starting stock")
_WARNING = re.compile(r"\S+:\d+: \w*Warning: ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:\((?P<process>[^()]*pid=\d+)\) ?)*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:]+ \[[^\]]*\] ?)?"
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception)(?::.*)?)$|[\w. ]+: error: (.*)")
# What vLLM's outer layers raise about a failure further in.
_ECHO = re.compile(r"See root cause above|EngineDeadError|WorkerProc (initialization )?failed")
_PYDANTIC_NOISE = re.compile(
    r"^ValidationError: 1 validation error for \w+$|^ *Value error, "
    r"| \[type=\w+, input_value=.*|For further information visit.*"
)
_TRACEBACK = ("Traceback ", "During handling", "The above exception", "Exception ignored")
_RECENT_S = 60.0  # an older error belongs to some request, not to the engine's end
_CAUSE_LIMIT = 900


@dataclass(frozen=True)
class Line:
    raw: str
    process: str | None
    level: str | None
    text: str  # without vLLM's prefixes
    at_s: float


class EngineLog:
    """Keeps the latest lines."""

    def __init__(self) -> None:
        self._lines: deque[Line] = deque(maxlen=2000)
        self._phases_done = 0

    @property
    def phase(self) -> str:
        return _PHASES[self._phases_done - 1][1] if self._phases_done else FIRST_PHASE

    def add(self, raw: str) -> Line:
        plain = _COLOUR.sub("", raw)
        prefix = _PREFIX.match(plain)
        assert prefix is not None  # every part of it is optional
        text = plain[prefix.end() :]
        line = Line(plain, prefix["process"], prefix["level"], text, time.monotonic())
        self._lines.append(line)
        if _RESTART.search(text):
            self._phases_done = 0
        for index in range(self._phases_done, len(_PHASES)):
            if _PHASES[index][0].search(text):
                self._phases_done = index + 1
        return line

    def text(self) -> str:
        return "".join(f"{line.raw}\n" for line in list(self._lines))

    def cause(self, status: int) -> str:
        """One line on why the process ended with `status`, in its own words if it left any."""
        if status - 128 in set(signal.Signals):
            name = signal.Signals(status - 128).name
            hint = ", as when the machine runs out of memory" if name == "SIGKILL" else ""
            return f"it was killed by {name}{hint}"
        since_s = time.monotonic() - _RECENT_S
        lines = [line for line in list(self._lines) if line.at_s >= since_s and line.text.strip()]
        raised = [
            _message(lines[index:])
            for index, line in enumerate(lines)
            if line.level not in ("DEBUG", "INFO", "WARNING") and _EXCEPTION.match(line.text)
        ]
        own = [message for message in raised if not _ECHO.search(message)]
        logged = [line.text for line in lines if line.level in ("ERROR", "CRITICAL")]
        last_words = [line.text for line in lines[-1:] if status]
        found = own[-1:] or logged[:1] or raised[-1:]
        if not found:
            return f"it exited with status {status}" + "".join(f": {w}" for w in last_words)
        cause = " ".join(found[0].split())
        return cause if len(cause) <= _CAUSE_LIMIT else cause[:_CAUSE_LIMIT] + "..."


def _message(lines: list[Line]) -> str:
    """The exception that begins at the first line, with the lines that continue it."""
    first = lines[0]
    match = _EXCEPTION.match(first.text)
    assert match is not None
    parts = [match[1] or match[2]]
    for line in lines[1:6]:
        is_same_writer = (line.process, line.level) == (first.process, first.level)
        is_another = _EXCEPTION.match(line.text) or _WARNING.match(line.text)
        if not is_same_writer or is_another or line.text.startswith(_TRACEBACK):
            break
        parts.append(line.text)
    return " ".join(_PYDANTIC_NOISE.sub("", part) for part in parts)
