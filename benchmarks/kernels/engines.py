"""The servers that `server` measures: each variant's flags, and its process."""

import contextlib
import fcntl
import gzip
import json
import os
import re
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import httpx

from tests.support.real_engine import free_port

FLAGS = """
    --dtype bfloat16 --max-model-len 32768 --max-num-seqs 128 --max-num-batched-tokens 4096
    --gpu-memory-utilization 0.8 --load-format dummy --language-model-only
    --gdn-prefill-backend triton --cudagraph-capture-sizes 1 2 4 8 16 32 64 128 256 320 384 512
    --host 127.0.0.1 --worker-cls benchmarks.kernels.turn.WaitingWorker
"""
ALL = {"EVERYTOKEN_KERNELS": "all"}
FLASH = ["--attention-backend", "FLASH_ATTN"]
MTP = {"method": "mtp", "num_speculative_tokens": 3}
DRAFTS = ["--speculative-config", json.dumps(MTP)]
FP8_DRAFTS = ["--speculative-config", json.dumps(MTP | {"draft_lm_head_quantization": "fp8"})]
PARTIAL_HITS = ["--prefix-match-unit", "64"]  # from 0.36
VARIANTS = {
    "ours": (ALL, []),
    "auto": ({"EVERYTOKEN_KERNELS": "auto"}, []),
    "flash": ({}, FLASH),
    "triton": ({}, ["--attention-backend", "TRITON_ATTN"]),
    "ours-drafts": (ALL, DRAFTS),
    "flash-drafts": ({}, FLASH + DRAFTS),
    "flash-fp8-drafts": ({}, FLASH + FP8_DRAFTS),
    "ours-partial-hits": (ALL, PARTIAL_HITS),
    "flash-partial-hits": ({}, FLASH + PARTIAL_HITS),
    "int8-cache": (ALL | {"EVERYTOKEN_KV_CACHE": "int8"}, []),
    "vllm-int8-cache": ({}, ["--kv-cache-dtype", "int8_per_token_head"]),  # from 0.35
    "int8-prefill": (ALL | {"EVERYTOKEN_PREFILL": "int8"}, []),
    "fp8-prefill": (ALL | {"EVERYTOKEN_PREFILL": "fp8"}, []),
}
client = httpx.Client(timeout=600, trust_env=False, limits=httpx.Limits(max_connections=None))


class Engine:
    """Starts at once, and takes the card at `wait_until_ready`."""

    def __init__(self, name, model, out, *, more_flags):
        variables, flags = VARIANTS[name]
        self.drafts = "--speculative-config" in flags
        self.traces, self.log = model.parent / name, out / f"{name}.log"
        self.turn = (model.parent / f"{name}.turn").open("w")
        fcntl.flock(self.turn, fcntl.LOCK_EX)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        profiler = {"profiler": "torch", "torch_profiler_dir": str(self.traces)}
        profiler |= {"torch_profiler_with_stack": False}
        profiler |= {"torch_profiler_dump_cuda_time_total": False}
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += [*FLAGS.split(), *more_flags]
        command += [*flags, "--port", str(port), "--profiler-config", json.dumps(profiler)]
        limits = [after for flag, after in pairwise(command) if flag == "--max-num-seqs"]
        self.most_requests = int(limits[-1])
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        env = {key: value for key, value in os.environ.items() if not key.startswith("EVERYTOKEN_")}
        env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "VLLM_NO_USAGE_STATS": "1"}
        env |= {"BENCHMARK_TURN_FILE": self.turn.name, "VLLM_ENGINE_READY_TIMEOUT_S": "3600"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=model.parent,
                env=env | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait(self, condition):
        """Whether it came to hold before the process ended."""
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if condition():
                    return True
            time.sleep(0.2)
        return False

    def wait_until_chosen(self):
        self._wait(lambda: re.search("yet to be proved|kernels in use", self.log.read_text()))

    def wait_until_compiled(self):
        self._wait(Path(self.turn.name).with_suffix(".waiting").exists)

    def wait_until_ready(self):
        self.turn.close()
        if not self._wait(lambda: client.get(f"{self.url}/health").is_success):
            raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-3000:]}")

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def facts(self):
        log = self.log.read_text()
        tokens = re.findall(r"KV cache size: ([\d,]+)", log)[-1]
        kernels = re.search(r"kernels in use: (.*)", log)
        return {"cache_tokens": int(tokens.replace(",", "")), "kernels": kernels and kernels[1]}

    def steps(self, work):
        """Of each step during `work`: its rows, whether its logits are finite, and its experts."""
        (path := Path(self.turn.name).with_suffix(".steps")).touch()
        work()
        lines = path.read_text().splitlines()
        path.unlink()
        return [json.loads(line) for line in lines]

    def kernels(self, work):
        """The card's kernels during `work`, in order."""
        client.post(f"{self.url}/start_profile").raise_for_status()
        work()
        client.post(f"{self.url}/stop_profile").raise_for_status()
        trace = max(self.traces.glob("*rank*.json.gz"), key=lambda path: path.stat().st_mtime)
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        return sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
