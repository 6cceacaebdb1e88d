"""One `vllm serve`, from its start to its end."""

import asyncio
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from everytoken.errors import UserError, printable
from everytoken.launch.child import Child, reserve_port
from everytoken.launch.command import plan_launch
from everytoken.launch.display import LogDisplay, display_for
from everytoken.launch.hardware import CPU_HINT
from everytoken.launch.log import EngineLog
from everytoken.launch.profiles import NOTICES
from everytoken.launch.refit import Refit, refit

_PROGRESS_S = 0.2
_MOST_REFITS = 4
_FIT_DEFAULTS = {"_EVERYTOKEN_FIT": "1"}  # the plugin then fits what it can, with no second start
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
        self._refits: list[Refit] = []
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
        try:
            with self._display.loading():
                while not await self._comes_up(child := self._spawn(), began_s):
                    if not self._refit(await child.wait()):
                        await self._fail(child, "did not start")
                    await child.stop()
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
        for note in self.launch.notes:
            self._display.say(printable(note))

    def _spawn(self) -> Child:
        fitted = {each.name: each.value for each in self._refits}
        launch = replace(self.launch, settings=self.launch.settings | fitted)
        self._log = EngineLog()
        self._child = Child(launch.command(self._port), _FIT_DEFAULTS | launch.env, self._on_line)
        return self._child

    def _refit(self, status: int) -> bool:
        """Whether the start failed on a default of vLLM's, for which there is now a value."""
        found = refit(self._log.cause(status))
        if not found or found.name in self.launch.settings or found in self._refits:
            return False
        if self._is_stopped or len(self._refits) == _MOST_REFITS:
            return False
        self._refits.append(found)
        self._display.say(f"starting again with {found}. Give that flag to save this start")
        return True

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
        if self._refits and what != "died":
            cause = f"{cause.rstrip('.')}. This start had {self._refits[-1]}"
        raise UserError(f"the engine {what}: {cause}{self._display.where_is(self._log)}")
