"""Real vLLM on the CPU, started as a plain `vllm serve`, with scripted tokens."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from everytoken.launch.child import reserve_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALIAS = "m"  # the model's name in the recorded requests
START_LIMIT_S = 600
# Without a card, vLLM keeps its own Triton kernels only if the cards are hidden from it.
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
_PARSER_TOKENS = {13: "<think>", 14: "</think>", 15: "<tool_call>", 16: "</tool_call>"}


@dataclass(frozen=True)
class RealEngine:
    url: str  # without /v1
    model: str
    log_path: Path

    def log(self):
        return self.log_path.read_text(errors="replace")


def free_port():
    """It is held until the exit, or another test's server might get it before ours has started."""
    holder = reserve_port()
    atexit.register(holder.close)
    return holder.getsockname()[1]


@functools.cache
def model_folder():
    """The model's files, downloaded once. They go by name, since not every mirror lists them."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(MODEL, name) for name in _MODEL_FILES]
    if not all(paths):
        paths = [hf_hub_download(MODEL, name) for name in _MODEL_FILES]
    return Path(paths[0]).parent


def engine_environment(**extra):
    """The environment for any process that starts a CPU engine."""
    # Threads that spin while they wait make a loaded machine many times slower.
    quiet = {"VLLM_NO_USAGE_STATS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    env = {**os.environ, "EVERYTOKEN_CPU": "1", **quiet, **extra}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # vLLM takes minutes to import without bytecode
    return env


def own_cache(folder):
    """The variable for a cache in `folder`, which shares only what vLLM knows of its models.

    To learn that again, each engine would import vLLM in one more process.
    """
    known = Path.home() / ".cache/vllm/modelinfos"
    for each in (known, folder):
        each.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / known.name).symlink_to(known)
    return {"VLLM_CACHE_ROOT": str(folder)}


def run_module(*arguments, **variables):
    """`python -m`, in a process that may start a CPU engine. Gives what it printed."""
    command, root = [sys.executable, "-m", *arguments], Path(__file__).parents[2]
    environment = engine_environment(**variables)
    ran = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-8000:] + ran.stderr[-4000:]
    return ran.stdout + ran.stderr


@contextlib.contextmanager
def running_engine(folder, *flags, env=None, names=(MODEL, ALIAS)):
    """Serve the model under `names`, of which replies carry the first. The log goes in `folder`."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model_folder())]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", *names]
    root = str(Path(__file__).parents[2])  # for a worker of the tests' own
    paths = [str(_install_scripted_tokens(folder)), root, os.environ.get("PYTHONPATH")]
    environment = engine_environment(PYTHONPATH=os.pathsep.join(filter(None, paths)), **env or {})
    engine = RealEngine(f"http://127.0.0.1:{port}", names[0], folder / "engine.log")
    with engine.log_path.open("wb") as log:
        process = subprocess.Popen(
            [*command, *flags],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        _wait_until_ready(engine, process)
        yield engine
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def parser_flags(folder):
    """Flags for Qwen's parsers, with a tokenizer and a chat template that speak their markup."""
    source, target = model_folder(), folder / "tokenizer"
    target.mkdir()
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    config = json.loads((source / "tokenizer_config.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for token in tokenizer["added_tokens"]:
        if name := _PARSER_TOKENS.get(token["id"]):
            vocabulary[name] = vocabulary.pop(token["content"])
            # As in Qwen's tokenizer they are not special, so the parsers see their text.
            token.update(content=name, special=False)
            config["added_tokens_decoder"][str(token["id"])].update(content=name, special=False)
    config["chat_template"] += (
        "{% if add_generation_prompt %}{{ '<think>\\n' }}"
        "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
    )
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    (target / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(source / "config.json", target)
    return [
        *("--tokenizer", str(target), "--reasoning-parser", "qwen3"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"),
    ]


def _install_scripted_tokens(folder):
    site = folder / "site"
    info = site / "scripted_tokens-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted-tokens\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nscripted_tokens = scripted_tokens:register\n"
    )
    shutil.copy(Path(__file__).with_name("scripted_tokens.py"), site)
    return site


def _wait_until_ready(engine, process):
    deadline = time.monotonic() + START_LIMIT_S
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get(f"{engine.url}/health").is_success:
                    return
            time.sleep(0.25)
    raise RuntimeError(f"vLLM did not start:\n{engine.log()[-8000:]}")
