"""Standard output and error, written by a thread. A stream that is full, dead or closed costs
lines, which are counted, and never a token or a clean stop.
"""

import contextlib
import io
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

_MAX_WAITING_BYTES = 4 << 20
_PAUSE_S = 0.05
_CLOSE_S = 2.0


class Outlet(io.TextIOBase):
    """Any thread may write. `dropped_lines` counts those that never got out."""

    encoding = "utf-8"

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._lock = threading.RLock()  # the collector may warn in the midst of a write
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._told_lines = 0
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name=f"outlet-{descriptor}", daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        self.write_bytes(text.encode(errors="backslashreplace"))
        return len(text)

    def write_bytes(self, data: bytes) -> None:
        with self._lock:
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            while self._waiting_bytes > _MAX_WAITING_BYTES:
                oldest = self._waiting.popleft()
                self._waiting_bytes -= len(oldest)
                self.dropped_lines += oldest.count(b"\n")
        if not self._wake.is_set():
            self._wake.set()

    def finish(self) -> None:
        """Write what is left, if the reader takes it soon."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        while self._waiting or not self._is_closing:
            self._wake.wait()
            if not self._is_closing:
                self._wake.clear()
            with self._lock:
                batch, self._waiting, self._waiting_bytes = self._waiting, deque(), 0
            if (dropped := self.dropped_lines) > self._told_lines and not self._write(
                b"everytoken: %d lines were dropped here, as they could not be written\n"
                % (dropped - self._told_lines)
            ):
                self._told_lines = dropped
            if unwritten := self._write(b"".join(batch)):
                with self._lock:
                    self.dropped_lines += unwritten.count(b"\n")
            if not self._is_closing:
                time.sleep(_PAUSE_S)  # gather a batch, rather than take the GIL for every line
            else:
                self._wake.set()

    def _write(self, data: bytes) -> bytes:
        """What could not be written."""
        rest = memoryview(data)
        with contextlib.suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:  # another program made the descriptor non-blocking
                    select.select([], [self._descriptor], [])
        return bytes(rest)


@contextlib.contextmanager
def outlets() -> Iterator[tuple[Outlet, Outlet]]:
    """Puts outlets in the place of `sys.stdout` and `sys.stderr`."""
    # A closed one's number would go to the next socket or trace file, and get the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out, err = Outlet(1), Outlet(2)
    before = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = out, err
    try:
        yield out, err
    finally:
        out.finish()
        err.finish()
        sys.stdout, sys.stderr = before
