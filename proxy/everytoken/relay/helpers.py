"""Runs a parse at once if it is light, and else in a helper process.

A thread would not do: a native parser holds the interpreter's lock until it returns.
"""

import asyncio
import contextlib
import logging
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from everytoken.relay.helper_process import LENGTHS, UNCHANGED
from everytoken.relay.turns import Turns
from everytoken.timeouts import timeout
from everytoken.wire import effort
from everytoken.wire.jsonedit import Text

_T = TypeVar("_T")
Job = Callable[[Text], tuple[_T, Text]]  # picklable

logger = logging.getLogger(__name__)

_SLICE_BYTES = 1 << 18
_HUGE_BYTES = 8 << 20
_HELPERS = 2  # and one more for huge texts, so that the others never wait behind those
_IDLE_S, _IDLE_AFTER_HUGE_S = 60.0, 2.0
# Several times what the slowest text takes, so that only a helper that is stuck passes it.
_LIMIT_S, _LIMIT_S_PER_MIB = 10.0, 2.0
_QUEUE_LIMIT_S = 60.0
_EXIT_LIMIT_S = 1.0
_MAIN = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from everytoken.relay.helper_process import main; main()"
)


class HelperError(Exception):
    """No helper could do the job. Its text is as it was."""


class TextLostError(Exception):
    """The helper died while its answer was overwriting the text."""


class _Helper:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        for end in (self._socket, theirs):  # so that the two need not take turns at every slice
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * _SLICE_BYTES)
        self.idle_timer: asyncio.TimerHandle | None = None
        self._is_late = False
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *sys.path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a traceback could quote a prompt
                start_new_session=True,  # it must outlive a Ctrl-C, for the drain
            )
        except OSError:
            self._socket.close()
            raise
        finally:
            theirs.close()

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    async def run(self, job: Job[_T], text: Text) -> tuple[_T, Text]:
        """At the time limit its socket is shut, which ends every wait as its death would."""
        limit_s = _LIMIT_S + _LIMIT_S_PER_MIB * len(text) / (1 << 20)
        timer = asyncio.get_running_loop().call_later(limit_s, self._hang_up)
        try:
            return await self._run(job, text)
        except (OSError, EOFError):
            if self._is_late:
                raise TimeoutError(f"it gave no answer within {limit_s:.0f} s") from None
            raise
        finally:
            timer.cancel()

    def _hang_up(self) -> None:
        self._is_late = True
        self.process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def _run(self, job: Job[_T], text: Text) -> tuple[_T, Text]:
        loop = asyncio.get_running_loop()
        pickled = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        await loop.sock_sendall(self._socket, LENGTHS.pack(len(pickled), len(text)) + pickled)
        for start in range(0, len(text), _SLICE_BYTES):
            await loop.sock_sendall(self._socket, text[start : start + _SLICE_BYTES])
            await asyncio.sleep(0)
        result_bytes, text_bytes = LENGTHS.unpack(await self._receive(LENGTHS.size, bytearray()))
        result = pickle.loads(await self._receive(result_bytes, bytearray()))
        if text_bytes == UNCHANGED:
            return result, text
        try:  # in the old text's place, so that it is never held twice
            into = text if isinstance(text, bytearray) else bytearray()
            return result, await self._receive(text_bytes, into)
        except (OSError, EOFError):
            raise TextLostError from None

    async def _receive(self, size: int, into: bytearray) -> bytearray:
        loop, at = asyncio.get_running_loop(), 0
        while at < size:
            if not (part := await loop.sock_recv(self._socket, min(_SLICE_BYTES, size - at))):
                raise EOFError("it died, perhaps for want of memory")
            into[at : at + len(part)] = part
            at += len(part)
            await asyncio.sleep(0)
        del into[size:]
        return into

    def close(self) -> None:
        if self.idle_timer:
            self.idle_timer.cancel()
        self._socket.close()
        self.process.kill()
        self._reap()

    def _reap(self) -> None:
        if self.is_alive:
            asyncio.get_running_loop().call_later(0.05, self._reap)


class _Lane:
    """Helpers start when they are needed, and end when they are idle."""

    def __init__(self, helpers: int, idle_s: float) -> None:
        self._places = asyncio.Semaphore(helpers)
        self._idle_s = idle_s
        self._idle: list[_Helper] = []

    async def run(self, job: Job[_T], text: Text) -> tuple[_T, Text]:
        try:
            async with timeout(_QUEUE_LIMIT_S):
                await self._places.acquire()
        except asyncio.TimeoutError:
            raise TimeoutError(f"none was free within {_QUEUE_LIMIT_S:g} s") from None
        try:
            helper = self._take()
            try:
                done = await helper.run(job, text)
            except BaseException:
                helper.close()
                raise
            loop = asyncio.get_running_loop()
            helper.idle_timer = loop.call_later(self._idle_s, self._dismiss, helper)
            self._idle.append(helper)
            return done
        finally:
            self._places.release()

    def _take(self) -> _Helper:
        while self._idle and not self._idle[-1].is_alive:
            self._dismiss(self._idle[-1])
        helper = self._idle.pop() if self._idle else _Helper()
        if helper.idle_timer:
            helper.idle_timer.cancel()
        return helper

    def _dismiss(self, helper: _Helper) -> None:
        self._idle.remove(helper)
        helper.close()

    def close(self) -> None:
        for helper in list(self._idle):
            self._dismiss(helper)
            with contextlib.suppress(subprocess.TimeoutExpired):
                helper.process.wait(_EXIT_LIMIT_S)


def _if_light(job: Job[Any], text: Text) -> tuple[Any, Text] | None:
    try:
        return effort.quickly(partial(job, text))
    except effort.TooHeavyError:
        return None


class Helpers:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._usual = _Lane(_HELPERS, _IDLE_S)
        self._huge = _Lane(1, _IDLE_AFTER_HUGE_S)

    async def run(self, job: Job[_T], text: Text) -> tuple[_T, Text]:
        """The job's result and its text, which may be `text` overwritten."""
        return await self._turns.run(partial(_if_light, job, text)) or await self.hand(job, text)

    async def hand(self, job: Job[_T], text: Text) -> tuple[_T, Text]:
        """The same for a job that is known to be heavy."""
        try:
            return await (self._huge if len(text) > _HUGE_BYTES else self._usual).run(job, text)
        except (OSError, EOFError) as error:
            logger.warning("%d bytes went on unread, as a helper failed: %s", len(text), error)
            raise HelperError from None

    def close(self) -> None:
        self._usual.close()
        self._huge.close()
