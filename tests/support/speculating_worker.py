"""A CPU worker for vLLM 0.18.1 that verifies drafts, for greedy requests alone."""

from contextlib import suppress

import torch
from vllm.v1.sample import rejection_sampler

from everytoken_engine.compat.cpu.v0_18 import worker


def _accept_greedily(drafts, counts, most, _ends, _probabilities, logits, bonuses, sampling):
    """In place of vLLM's Triton kernel: the model's own tokens, up to the first wrong draft."""
    assert sampling.all_greedy
    out = torch.full((len(counts), most + 1), -1, dtype=torch.int32)
    rows = zip(drafts.split(counts), logits.argmax(1).split(counts), bonuses, strict=True)
    for row, (drafted, own, bonus) in enumerate(rows):
        accepted = int((drafted == own).cumprod(0).sum())
        out[row, : accepted + 1] = torch.cat([own, bonus])[: accepted + 1]
    return out


class Runner(worker.Runner):
    def __init__(self, *args):
        with suppress(AssertionError):  # vLLM refuses drafts just before these last steps
            super().__init__(*args)
        self.use_cuda_graph = self.cascade_attn_enabled = False
        self._postprocess_tensors()


class Worker(worker.Worker):
    def make_runner(self):
        rejection_sampler.rejection_sample = _accept_greedily
        return Runner(self.vllm_config, self.device)
