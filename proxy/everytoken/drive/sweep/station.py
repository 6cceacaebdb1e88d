"""One variant's engine, and the programs that measure it through a proxy."""

import asyncio
import contextlib
import secrets
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import httpx

from everytoken.drive.sweep.bench import bench_command
from everytoken.drive.sweep.configuration import Configuration, is_telling, read_configuration
from everytoken.drive.sweep.folder import DRAFT, REPLAY, VariantFolder
from everytoken.drive.sweep.plan import Plan, Recording
from everytoken.drive.sweep.prompts import TierPrompts, Workload, make_workload
from everytoken.drive.sweep.variants import Variant
from everytoken.errors import UserError, printable
from everytoken.files import write_file
from everytoken.launch import pacing
from everytoken.launch.child import Child, reserve_port
from everytoken.launch.command import Launch
from everytoken.launch.display import LogDisplay
from everytoken.launch.engine import Engine
from everytoken.launch.log import EngineLog, Line
from everytoken.relay import steps
from everytoken.store.moving import move_into
from everytoken.timeouts import timeout

_EVERYTOKEN = (sys.executable, "-m", "everytoken")
_TENANT_HEADER = "x-sweep-tenant"
_LOGGED_REQUEST = '"output_tokens":'  # in the proxy's line for each generation
_PROGRESS_S = 0.25


class _VariantDisplay(LogDisplay):
    """Progress goes on to the sweep's display, under the variant's name, and the log to a file."""

    def __init__(self, name: str, outer: LogDisplay, log: TextIO) -> None:
        super().__init__(log)
        self._name = name
        self._outer = outer
        self.telling_lines: list[str] = []

    def engine_line(self, line: Line) -> None:
        if is_telling(line.text):
            self.telling_lines.append(line.text)
        super().engine_line(line)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with self._outer.loading():
            yield

    def progress(self, phase: str, elapsed_s: float, detail: str = "") -> None:
        self._outer.progress(printable(f"{self._name}: {phase}"), elapsed_s, printable(detail))

    def where_is(self, log: EngineLog) -> str:
        return f" (see {self._stream.name})"


class Station:
    """Whatever goes wrong here raises `UserError`."""

    def __init__(self, plan: Plan, variant: Variant, folder: VariantFolder, outer: LogDisplay):
        self._plan = plan
        self._variant = variant
        self._folder = folder
        self._outer = outer
        self._stack = contextlib.AsyncExitStack()

    async def start(self) -> Configuration:
        plan, variant = self._plan, self._variant
        log = self._stack.enter_context(self._open_log("engine.log"))
        self._display = _VariantDisplay(variant.name, self._outer, log)
        flags, env = plan.flags_of(variant), plan.env_of(variant)
        # The pacer tells tenants apart only by what a proxy signs with the steps' key.
        self._gap_s = pacing.parse_max_gap_s(env.get(pacing.VARIABLE))
        self._key = {steps.VARIABLE: secrets.token_hex(16)} if self._gap_s else {}
        env |= self._key
        self._engine = Engine(plan.model, flags, plan.profile, env=env, display=self._display)
        self._stack.push_async_callback(self._engine.stop)
        try:
            async with timeout(plan.timeout_s):
                await self._engine.start()
        except asyncio.TimeoutError:
            raise UserError(f"the engine was not ready after {plan.timeout_s:g} s") from None
        launch = self._engine.launch
        key = _api_key(launch)
        self._http = await self._stack.enter_async_context(
            httpx.AsyncClient(
                base_url=self._engine.url,
                headers={"authorization": f"Bearer {key}"} if key else {},
                timeout=plan.timeout_s,
                trust_env=False,
                verify=False,  # plain HTTP on loopback: certificates would only take time to load
            )
        )
        metrics = (await self._ask("/metrics")).text
        # A variable that is as the sweep found it tells no variant from another.
        shared = plan.env_of(Variant(""))
        own = [name for name, value in variant.env.items() if shared.get(name) != value]
        return read_configuration(launch, own, metrics, self._display.telling_lines)

    async def stop(self) -> None:
        await self._stack.aclose()

    async def make_workload(self) -> Workload:
        async def count_tokens(prompt: str) -> int | None:
            reply = await self._ask("/tokenize", {"prompt": prompt})
            return int(reply.json()["count"]) if reply.is_success else None

        probe = await self._ask("/tokenize", {"prompt": "A"})
        if not probe.is_success:
            raise UserError(f"the engine's /tokenize gave HTTP {probe.status_code}: {probe.text}")
        return await make_workload(self._plan, count_tokens, probe.json()["max_model_len"])

    async def benchmark(self, tier: str, prompts: TierPrompts, seed: int) -> None:
        """The result and its traces appear in the variant's folder only when they are whole."""
        load, folder = self._plan.load, self._folder
        total = (len(prompts.prompts) or load.requests) + load.warmups
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder.path) as name:
            draft = Path(name).absolute()
            async with self._proxy(f"--trace-dir={draft}/traces") as url:
                command = bench_command(self._engine.launch, url, load, prompts, seed, draft)
                status, cause = await self._run(f"tier {tier}", command, total)
            if status or not (draft / "result.json").exists():
                raise UserError(f"`vllm bench serve` failed in tier {tier}: {cause}")
            move_into(folder.traces, source=draft / "traces")
            (draft / "result.json").replace(folder.result(tier))

    async def replay(self, recording: Recording) -> None:
        """The result is the replay's own traces. Its file here only says that they are whole."""
        folder = self._folder
        folder.clear()
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder.path) as name:
            out = Path(name).absolute() / "traces"
            shares = [f"--max-gap={self._gap_s}", f"--tenant=header:{_TENANT_HEADER}"]
            shares = [*shares, *recording.weight_options()] if self._gap_s else []
            async with self._proxy(*shares) as url:  # which counts the requests as they end
                command = [*_EVERYTOKEN, "replay", str(recording.path.absolute()), url]
                command += [f"--out={out}", f"--model={self._engine.served_name}"]
                command += [f"--timeout={self._plan.timeout_s}", *recording.arguments()]
                command += [f"--header={_TENANT_HEADER}:{{tenant}}"] if shares else []
                status, cause = await self._run("replay", command, total=None)
            if status:
                raise UserError(f"the replay failed: {cause}")
            out.replace(folder.traces)
        write_file(folder.result(REPLAY), b'{"traces": "traces"}\n')

    async def measure_accuracy(self) -> None:
        """Requests that failed are in the result, for the judge to weigh."""
        assert self._plan.accuracy is not None
        asked, file = self._plan.accuracy.plan(), self._folder.accuracy
        total = sum(map(len, asked.samples.values())) + len(asked.windows)
        file.unlink(missing_ok=True)
        async with self._proxy() as url:
            command = [*_EVERYTOKEN, "accuracy", url, f"--out={file.parent.absolute()}"]
            command += [f"--model={self._engine.served_name}", *self._plan.accuracy.arguments()]
            command += [f"--concurrency={self._plan.load.concurrency}"]
            command += [f"--timeout={self._plan.timeout_s}"]
            _, cause = await self._run("accuracy", command, total)
        if not file.exists():
            raise UserError(f"accuracy was not measured: {cause}")

    def _open_log(self, name: str) -> TextIO:
        self._folder.path.mkdir(exist_ok=True)
        return (self._folder.path / name).open("a", encoding="utf-8", buffering=1)

    async def _ask(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            return await self._http.request("POST" if body else "GET", path, json=body)
        except httpx.HTTPError as error:
            raise UserError(f"the engine did not answer {path}: {error!r}") from None

    @contextlib.asynccontextmanager
    async def _proxy(self, *options: str) -> AsyncIterator[str]:
        log = EngineLog()
        self._answered = 0

        def on_line(raw: str) -> None:
            self._answered += _LOGGED_REQUEST in raw
            print(log.add(raw).raw, file=file)

        # The user's EVERYTOKEN_HOST and the like are meant for their service, not for this proxy.
        inherited = self._engine.launch.env.items()
        env = {name: value for name, value in inherited if not name.startswith("EVERYTOKEN_")}
        with reserve_port() as holder, self._open_log("proxy.log") as file:
            port = holder.getsockname()[1]
            address = [f"--upstream={self._engine.url}", f"--port={port}", "--admin-port=0"]
            child = Child([*_EVERYTOKEN, "serve", *address, *options], env | self._key, on_line)
            try:
                url = f"http://127.0.0.1:{port}"
                if not await child.comes_up(f"{url}/livez"):
                    raise UserError(f"the proxy did not start: {log.cause(await child.wait())}")
                yield url
                if child.has_ended:
                    raise UserError(f"the proxy died: {log.cause(await child.wait())}")
            finally:
                await child.stop()

    async def _run(self, step: str, command: Sequence[str], total: int | None) -> tuple[int, str]:
        """Run a client of the proxy. Returns its status, and the cause in case it failed."""
        launch, log = self._engine.launch, EngineLog()
        env = {**launch.env, "OPENAI_API_KEY": _api_key(launch) or "none", "no_proxy": "127.0.0.1"}
        with self._open_log("clients.log") as file:
            child = Child(command, env, lambda raw: print(log.add(raw).raw, file=file))
            ended = asyncio.ensure_future(child.wait())
            death = asyncio.ensure_future(self._engine.wait())
            try:
                with self._display.loading():
                    await self._watch(step, total, [ended, death])
                if not death.done():  # its clients may be the first to notice
                    await self._confirm_health(death)
                if death.done():
                    death.result()
            finally:
                death.cancel()
                await child.stop()
        return ended.result(), f"{log.cause(ended.result())} (see {file.name})"

    async def _watch(
        self, step: str, total: int | None, ends: Sequence[asyncio.Future[Any]]
    ) -> None:
        began_s = moved_s = time.monotonic()
        answered = 0
        while not any(end.done() for end in ends):
            if self._answered != answered:
                answered, moved_s = self._answered, time.monotonic()
            elif time.monotonic() - moved_s > self._plan.timeout_s:
                raise UserError(f"{step}: no request ended in {self._plan.timeout_s:g} s")
            detail = f"{answered} of {total} requests" if total else f"{answered} requests"
            self._display.progress(step, time.monotonic() - began_s, detail)
            await asyncio.wait(ends, timeout=_PROGRESS_S, return_when=asyncio.FIRST_COMPLETED)

    async def _confirm_health(self, death: asyncio.Future[Any]) -> None:
        with contextlib.suppress(UserError):
            if (await self._ask("/health")).is_success:
                return
        await asyncio.wait([death], timeout=min(self._plan.timeout_s, 60))
        if not death.done():
            raise UserError("the engine is no longer healthy")


def _api_key(launch: Launch) -> str | None:
    keys = launch.settings.get("api-key")
    return keys[0] if isinstance(keys, list) else launch.env.get("VLLM_API_KEY")
