"""From a model, flags and a profile to the command and environment that start vLLM."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from everytoken.errors import UserError
from everytoken.launch import pacing, paths
from everytoken.launch.flags import Flags, Value, read_flags, write_flags
from everytoken.launch.hardware import Hardware, choose_hardware
from everytoken.launch.profiles import apply_profile
from everytoken.launch.vllm_options import LATEST, OLDEST

# Not the `vllm` script: this is the vLLM beside our plugin, even when PYTHONPATH provides it.
VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")

_ADDRESS = "the engine stays on loopback: give --host and --port to everytoken, before the --"
_PLAIN_HTTP = "the proxy reaches its own engine by plain HTTP on loopback"
_REFUSED = {
    **dict.fromkeys(("host", "port", "data-parallel-multi-port-external-lb"), _ADDRESS),
    **dict.fromkeys(("uds", "grpc", "headless", "ssl-keyfile", "ssl-certfile"), _PLAIN_HTTP),
    "help": "`vllm serve --help` lists the engine's flags",
}
_MULTI_NODE = ("nnodes", "data-parallel-address", "kv-transfer-config")


@dataclass(frozen=True)
class Launch:
    """A checked way to start the engine."""

    model: str
    settings: dict[str, Value]
    unknown: list[str]
    env: dict[str, str]
    hardware: Hardware
    served_name: str
    notes: list[str]  # on how the flags were read

    def command(self, port: int) -> list[str]:
        address = ["--host=127.0.0.1", f"--port={port}"]
        return [*VLLM, "serve", self.model, *self.unknown, *write_flags(self.settings), *address]


def plan_launch(
    model: str, arguments: Sequence[str], profile: str | None, env: Mapping[str, str]
) -> Launch:
    """Check all that can be checked without starting anything."""
    if not model.strip() or model.startswith("-"):
        raise UserError(f"{model!r} is not a model: give a Hugging Face name or a folder")
    model_path = paths.anchored(os.path.expanduser(model))
    flags = read_flags([model, *arguments])
    _refuse_unusable(flags)
    pacing.check(env, profile, flags.unknown)
    flags = apply_profile(profile, replace(flags, model=os.path.expanduser(model)))
    if os.path.isabs(model_path) and not os.path.exists(model_path):
        raise UserError(f"{model}: no such model folder")
    require_vllm()
    hardware = choose_hardware(env)
    # The name stays as typed though the path is made absolute. The proxy logs requests itself.
    defaults: dict[str, Value] = {"served-model-name": [model], "disable-uvicorn-access-log": True}
    settings = defaults | paths.anchored_settings(flags.settings)
    names = settings["served-model-name"]
    assert isinstance(names, list)
    unknown = paths.anchored_unknown(flags.unknown)
    engine_env = _engine_environment(env, flags, hardware)
    if profile == "bench":  # the contest allows nothing of ours in the scheduler
        engine_env.pop("EVERYTOKEN_STEPS_KEY", None)
    return Launch(
        model=model_path,
        settings=settings,
        unknown=unknown,
        env=engine_env,
        hardware=hardware,
        served_name=names[0],
        notes=flags.notes,
    )


def require_vllm() -> None:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:  # no origin: a mere folder of that name
        raise UserError(
            f"vLLM is not installed. Run `pip install vllm=={LATEST.version}` or `pip install "
            f"vllm=={OLDEST.version}` in this environment, or use `serve --upstream URL`"
        )


def vllm_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The environment of any vLLM process that we start."""
    result = {"VLLM_NO_USAGE_STATS": "1", **paths.anchored_environment(env)}
    result["PYTHONUNBUFFERED"] = "1"
    # Without bytecode, each of vLLM's processes compiles thousands of modules: minutes a start.
    result.pop("PYTHONDONTWRITEBYTECODE", None)
    return result


def _refuse_unusable(flags: Flags) -> None:
    for name, reason in _REFUSED.items():
        if name in flags.settings:
            source = f" in {flags.sources[name]}" if name in flags.sources else ""
            raise UserError(f"vLLM's --{name}{source} cannot be used: {reason}")


def _engine_environment(env: Mapping[str, str], flags: Flags, hardware: Hardware) -> dict[str, str]:
    result = vllm_environment(env)
    result.setdefault("EVERYTOKEN_KERNELS", "auto")
    result["EVERYTOKEN_CPU"] = "1" if hardware.is_cpu else "0"
    uses_ray = flags.settings.get("distributed-executor-backend") == "ray"
    if not uses_ray and not any(name in flags.settings for name in _MULTI_NODE):
        result.setdefault("VLLM_HOST_IP", "127.0.0.1")
        result.setdefault("GLOO_SOCKET_IFNAME", "lo")
        result.setdefault("NCCL_SOCKET_IFNAME", "lo")
        result["_EVERYTOKEN_LOOPBACK"] = "1"  # the plugin then binds PyTorch's store to it too
    return result
