"""Puts the page's questions to another process, so that no analysis delays a token.

That process starts with the first question, is sent only what the store has gained since the last,
and is stopped once no page asks any more. All waiting on it is done on a thread.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

import everytoken
from everytoken.inspector.questions import (
    ENDED,
    OPEN,
    QUESTION,
    STEPS,
    Asked,
    Question,
    Topic,
    UnavailableError,
)
from everytoken.inspector.store import Held, Store
from everytoken.timeouts import timeout

_ANSWER_LIMIT_S = 25.0
_IDLE_S = 60.0
_NICER = 5  # where cores are few, tokens come first
_ONE_CORE = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Process:
    def __init__(self) -> None:
        self.requests_sent = self.frames_sent = 0  # by the store's counts
        self._child: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._starting = threading.Lock()

    def _start(self) -> "subprocess.Popen[bytes]":
        with self._starting:
            if self._is_stopped:
                raise OSError("it was stopped")
            if not self._child:
                self._child = subprocess.Popen(
                    [sys.executable, "-m", "everytoken.inspector.mirror"],
                    cwd=Path(everytoken.__file__).parents[1],  # so that it imports this package
                    env=os.environ | _ONE_CORE,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C is the proxy's to handle
                )
                os.setpriority(os.PRIO_PROCESS, self._child.pid, os.nice(0) + _NICER)
            return self._child

    def exchange(self, lines: list[tuple[bytes, bytes]]) -> bytes:
        child = self._start()
        assert child.stdin and child.stdout
        for kind, line in lines:
            child.stdin.write(b"%b%b\n" % (kind, line))
        child.stdin.flush()
        if not (answer := child.stdout.readline()).endswith(b"\n"):
            raise OSError("the process for it ended")
        return answer

    def stop(self) -> None:
        with self._starting:
            self._is_stopped = True
        if self._child:
            with contextlib.suppress(OSError), self._child:
                self._child.kill()
                self._child.wait()


class Analyst:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._process = _Process()
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    async def ask(
        self, topic: Topic, asked: Asked, open_requests: Callable[[], Awaitable[list[Held]]]
    ) -> bytes:
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            opened = await open_requests()
            process = self._process
            exchange = asyncio.to_thread(process.exchange, self._news(topic, asked, opened))
            try:
                async with timeout(_ANSWER_LIMIT_S):
                    answer = await exchange
            except BaseException as error:
                self.stop()  # its next answer might be to this question
                if not isinstance(error, OSError | ValueError | asyncio.TimeoutError):
                    raise
                cause = str(error) or f"it took over {_ANSWER_LIMIT_S:g} s"
                raise UnavailableError(f"The analysis failed: {cause}.") from None
            if process is not self._process:
                raise UnavailableError("A tenant was purged meanwhile.")
            self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self.stop)
            return answer

    def _news(self, topic: Topic, asked: Asked, opened: list[Held]) -> list[tuple[bytes, bytes]]:
        store, process = self._store, self._process
        ended = store.ended_after(process.requests_sent)
        frames = store.frames_after(process.frames_sent)
        process.requests_sent, process.frames_sent = store.ended_count, store.frame_count
        just_ended = {(held.id, held.started_at) for held in ended}
        question = Question(topic, asked, *store.kept_counts)
        return [
            *((ENDED, held.line) for held in ended),
            *((STEPS, frame) for frame in frames),
            *(
                (OPEN, held.line)
                for held in opened
                if held.id in store.open and (held.id, held.started_at) not in just_ended
            ),
            (QUESTION, msgspec.json.encode(question)),
        ]

    def stop(self) -> threading.Thread:
        """It forgets all that it was sent. The next question starts another."""
        if self._idle:
            self._idle.cancel()
        stopping = threading.Thread(target=self._process.stop, name="everytoken-inspector")
        self._process = _Process()
        stopping.start()
        return stopping
