"""A vLLM worker that compiles beside other servers, then waits until it has the card to itself.

Compiling is most of a start. While it compiles, a worker's layers share one weight of each shape.
"""

import contextlib
import fcntl
import json
import os
import time
from pathlib import Path
from unittest import mock

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.config import set_current_vllm_config
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker import gpu_worker

from benchmarks.kernels.weights import randomise
from everytoken_engine import compat
from everytoken_kernels.recording import between_launches

LARGE = 2**24  # elements


class WaitingWorker(gpu_worker.Worker):
    def init_device(self):
        with mock.patch.object(gpu_worker, "request_memory", return_value=0):
            super().init_device()

    def load_model(self, **options):
        shared, latest = {}, []

        def share(module, name, registered):
            """The weight before it too, which vLLM may have quantised since."""
            if name in ("weight", "w13_weight", "w2_weight"):
                latest[:] = [*latest[-1:], registered]
                for weight in latest:
                    if weight.numel() >= LARGE and weight.is_cuda:
                        kind = weight.shape, weight.stride(), weight.dtype
                        weight.data = shared.setdefault(kind, weight.data)

        def load_and_randomise(*args, **kwargs):  # before the plugin checks its kernels on them
            load(*args, **kwargs)
            self._randomise()

        load = self.model_runner.load_model
        with (
            register_module_parameter_registration_hook(share),
            mock.patch.object(self.model_runner, "load_model", load_and_randomise),
        ):
            super().load_model(**options)
        shared.clear()

    def _models(self):
        return [*filter(None, [self.get_model(), compat.part().draft_model(self)])]

    def _randomise(self):
        for model in self._models():
            randomise(model, layers=self.model_config.hf_text_config.num_hidden_layers)

    def determine_available_memory(self):
        runner = self.model_runner
        with torch.inference_mode(), set_current_vllm_config(self.vllm_config):
            runner.profile_run()
            if hasattr(runner, "jit_warmup_registry"):  # from 0.35
                runner.jit_warmup_registry.warmup()
        weights = {weight for model in self._models() for weight in model.parameters()}
        large = [(w, w.shape, w.stride()) for w in weights if w.numel() >= LARGE]
        runner.model_memory_usage -= sum({w.data_ptr(): w.nbytes for w, *_ in large}.values())
        for weight, *_ in large:
            weight.data = weight.data.new_empty(0)
        torch.cuda.empty_cache()

        wait_for_turn(Path(os.environ["BENCHMARK_TURN_FILE"]))
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.init_free_memory = self.init_snapshot.free_memory
        self.requested_memory = gpu_worker.request_memory(self.init_snapshot, self.cache_config)
        for weight, shape, stride in large:  # vLLM keeps most 8-bit weights transposed
            weight.data = weight.data.new_empty(shape.numel()).as_strided(shape, stride)
            runner.model_memory_usage += weight.nbytes
        self._randomise()
        watch_steps(self.get_model(), Path(os.environ["BENCHMARK_TURN_FILE"]).with_suffix(".steps"))
        return super().determine_available_memory()


def watch_steps(model, path):
    """While that file exists, it gets each step's rows, finiteness and count of distinct experts.

    NaN would send every row to the same experts, and look like a gain. Graphs hide the real choice,
    so the last layer's router chooses again, from the states that the head is given.
    """
    compute = model.compute_logits
    mixtures = [each for each in model.modules() if hasattr(each, "shared_expert_gate")]
    routers = [each.gate.weight for each in mixtures if getattr(each, "gate", None) is not None]

    def note(states, logits):
        scores = (states.float() @ router.float().T for router in routers[-1:])
        top = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
        distinct = sum(len(each.topk(top).indices.unique()) for each in scores)
        with contextlib.suppress(FileNotFoundError), path.open("r+") as file:
            file.seek(0, os.SEEK_END)
            print(json.dumps([len(states), bool(logits.isfinite().all()), distinct]), file=file)

    def watching(states, *args, **kwargs):
        logits = compute(states, *args, **kwargs)
        if path.exists():
            between_launches(lambda: note(states, logits))
        return logits

    model.compute_logits = watching


def wait_for_turn(path):
    path.with_suffix(".waiting").touch()
    with path.open() as turn:
        fcntl.flock(turn, fcntl.LOCK_SH)  # the benchmark holds it until then
    # The driver may still be freeing the last server's memory.
    before = None
    while (free := torch.cuda.mem_get_info()[0]) != before:
        before = free
        time.sleep(1)
