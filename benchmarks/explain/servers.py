"""vLLM with the recorder and the benchmark's levers, and proxies before it, all on loopback."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.explain import levers
from benchmarks.kernels import engines
from benchmarks.kernels.engines import DRAFTS, FLAGS, FLASH
from tests.support.proxy import running_proxy
from tests.support.real_engine import engine_environment, free_port

_KEY = {"EVERYTOKEN_STEPS_KEY": "benchmark"}
# With 8 of SmolLM2-135M's 30 layers, a prefill is about as many steps long as the 27B's on a card.
_SMALL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 8192,
    "num_hidden_layers": 8,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}
_CPU_FLAGS = """--host 127.0.0.1 --load-format dummy --max-num-seqs 128
    --max-num-batched-tokens 2048 --num-gpu-blocks-override 512 --block-size 128"""
ON_A_CARD = {"27b": FLASH, "27b-drafts": FLASH + DRAFTS + ["--max-num-seqs", "16"]}
ON_THE_CPU = {"cpu": [], "cpu-ranks": ["--data-parallel-size", "2"]}


def _write_model(folder: Path, *, is_small: bool) -> None:
    from benchmarks.kernels import model  # scoring needs no transformers

    if is_small:
        model.write_tokenizer(folder, _SMALL["vocab_size"])
        (folder / "config.json").write_text(json.dumps(_SMALL))
    else:
        model.write_model(folder)


def _install_levers(site: Path) -> None:
    info = site / "levers-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: levers\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nlevers = levers:register\n")
    shutil.copy(levers.__file__, site)


class Engine(engines.Engine):
    """It is started with other flags, and may be on the CPU."""

    def __init__(self, name: str, *, out: Path, scratch: Path, more_flags: list[str]) -> None:
        self.name, self.out, self.is_on_cpu = name, out / name, name in ON_THE_CPU
        self.ranks = 2 if name == "cpu-ranks" else 1
        self.out.mkdir(parents=True)
        _install_levers(site := scratch / name)
        _write_model(site / "model", is_small=self.is_on_cpu)
        self.turn = (site / "turn").open("w")
        fcntl.flock(self.turn, fcntl.LOCK_EX)
        paths = [str(site), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        environment = engine_environment(
            **_KEY,
            EVERYTOKEN_CPU=str(int(self.is_on_cpu)),
            PYTHONPATH=os.pathsep.join(filter(None, paths)),
            BENCHMARK_TURN_FILE=self.turn.name,
            VLLM_ENGINE_READY_TIMEOUT_S="3600",
            OMP_NUM_THREADS="1",
            **({"CUDA_VISIBLE_DEVICES": ""} if self.is_on_cpu else {}),
        )
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(site / "model")]
        command += (_CPU_FLAGS if self.is_on_cpu else FLAGS).split()
        command += [*(ON_THE_CPU | ON_A_CARD)[name], "--served-model-name", "m"]
        command += ["--no-enable-prefix-caching", "--port", str(port), *more_flags]
        self.log = self.out / "engine.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=site,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_compiled(self) -> None:
        if self.is_on_cpu:
            self.wait_until_ready()
        else:
            super().wait_until_compiled()

    def proxy(self, traces: Path, *, fetches_steps: bool = True):
        flags = ["--trace-dir", traces, "--tenant", "header:x-team"]
        return running_proxy(self.url, *flags, env=_KEY if fetches_steps else {})
