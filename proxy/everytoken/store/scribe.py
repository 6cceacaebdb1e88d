"""What the writers of traces and of captures share: a thread, so that the disk delays no token."""

import logging
import threading
import time
from pathlib import Path

from everytoken.meter.observer import Observer, Purge, Purges
from everytoken.store.books import Backlog

_RETRY_S = 1.0
_CLOSE_S = 10.0

_log = logging.getLogger(__name__)


class Scribe(Observer):
    """A subclass queues on the event loop and sets `_wake`. Its other work is under `_writing`."""

    holds = "traces"
    batch_s = 0.1  # every wake of the thread contends for the interpreter's lock

    def __init__(self, folder: Path, backlog: Backlog, *, max_age_s: float | None) -> None:
        """It starts the thread, so call it last."""
        self._folder, self._backlog = folder, backlog
        self._expire_every_s = max_age_s and min(60.0, max_age_s / 8)
        self._purges = Purges()
        self._quiet_until: dict[float, float] = {}
        self._writing = threading.Lock()
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.holds, daemon=True)
        self._thread.start()

    def _flush(self) -> None:
        raise NotImplementedError

    def _expire(self) -> None:
        raise NotImplementedError

    def _close_files(self) -> None:
        raise NotImplementedError

    def erase(self, purge: Purge) -> None:
        self._purges.add(purge)

    def settle(self, purge: Purge | None) -> None:
        with self._writing:
            self._flush()
            self._close_files()
            if purge and not purge.keeps_usage:
                self._backlog.forget(purge)

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_CLOSE_S)
        self.is_behind = self._thread.is_alive() or bool(self._backlog)
        if self._thread.is_alive():
            _log.warning("gave up waiting for the last %s to reach %s", self.holds, self._folder)
        elif self._backlog:
            _log.warning("the count of what was dropped is lost: cannot write %s", self._folder)

    def _warn(self, message: str, *, every_s: float = 60.0) -> None:
        if time.monotonic() >= self._quiet_until.get(every_s, 0):
            self._quiet_until[every_s] = time.monotonic() + every_s
            _log.warning("%s", message)

    def _run(self) -> None:
        expire_at = 0.0
        while True:
            self._wake.clear()
            if self._closing.is_set():
                return self.settle(None)
            with self._writing:
                try:
                    if self._expire_every_s and time.monotonic() >= expire_at:
                        expire_at = time.monotonic() + self._expire_every_s / 2
                        self._expire()
                except OSError as error:
                    self._warn(f"cannot keep {self._folder} to its age: {error.strerror or error}")
                self._flush()
            self._wake.wait(_RETRY_S if self._backlog else self._expire_every_s)
            self._closing.wait(self.batch_s)
