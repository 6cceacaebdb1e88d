"""One `vllm serve`, from its start to its end."""

import asyncio
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from everytoken.errors import UserError
from everytoken.launch.child import Child, reserve_port
from everytoken.launch.command import plan_launch
from everytoken.launch.display import LogDisplay, display_for
from everytoken.launch.hardware import CPU_HINT
from everytoken.launch.log import EngineLog
from everytoken.launch.profiles import NOTICES

_PROGRESS_S = 0.2
_NO_DEVICE = ("Failed to infer device type", "No CUDA GPUs", "No HIP GPUs", "driver", "libcuda")


class Engine:
    """vLLM with our plugin, on loopback. Bad settings raise `UserError` before anything starts."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        profile: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        display: LogDisplay | None = None,
    ) -> None:
        self.launch = plan_launch(model, flags, profile, {**os.environ, **(env or {})})
        self._model = model
        self._profile = profile
        self._display = display or display_for(sys.stderr)
        self._log = EngineLog()
        self._child: Child | None = None
        self._is_stopped = False
        self._port_holder = reserve_port()  # vLLM binds it only after many seconds of imports
        self._port: int = self._port_holder.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.served_name = self.launch.served_name

    async def start(self) -> None:
        """Return once the engine serves. If this fails or is cancelled, the engine is stopped."""
        if self._is_stopped or self._child is not None:
            raise RuntimeError("an Engine starts once")
        self._announce()
        began_s = time.monotonic()
        self._child = Child(self.launch.command(self._port), self.launch.env, self._on_line)
        try:
            with self._display.loading():
                if not await self._comes_up(self._child, began_s):
                    await self._fail(self._child, "did not start")
        except BaseException:
            await self.stop()
            raise
        self._display.say(f"the engine is ready after {time.monotonic() - began_s:.0f} s")

    async def wait(self) -> NoReturn:
        """Raise `UserError` with the engine's own error when it ends."""
        if self._child is None:
            raise RuntimeError("the Engine has not been started")
        await self._fail(self._child, "died")

    async def stop(self) -> None:
        """End the engine and all its processes. Safe at any stage, and more than once."""
        self._is_stopped = True
        self._port_holder.close()
        if self._child is not None:
            await self._child.stop()

    def _announce(self) -> None:
        hardware = self.launch.hardware
        self._display.say(f"starting {self._model} on {hardware.description}")
        if hardware.is_cpu:
            self._display.say("the CPU engine is real vLLM, but slow: use it for small models")
        if self._profile is not None:
            self._display.say(NOTICES[self._profile])

    def _on_line(self, raw: str) -> None:
        self._display.engine_line(self._log.add(raw))

    async def _comes_up(self, child: Child, began_s: float) -> bool:
        answer = asyncio.ensure_future(child.comes_up(f"{self.url}/health"))
        try:
            while not answer.done():
                self._display.progress(self._log.phase, time.monotonic() - began_s)
                await asyncio.wait([answer], timeout=_PROGRESS_S)
            return answer.result()
        finally:
            answer.cancel()

    async def _fail(self, child: Child, what: str) -> NoReturn:
        status = await child.wait()
        if self._is_stopped:
            raise UserError("the engine was stopped")
        cause = self._log.cause(status)
        hardware = self.launch.hardware
        if not hardware.is_cpu and any(sign in cause for sign in _NO_DEVICE):
            cause = f"{cause.rstrip('.')}. vLLM was to run on {hardware.description}. {CPU_HINT}"
        raise UserError(f"the engine {what}: {cause}{self._display.where_is(self._log)}")
