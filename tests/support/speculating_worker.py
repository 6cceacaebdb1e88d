"""A CPU worker for vLLM 0.18.1 and 0.21 that makes and verifies drafts.

vLLM does that with Triton kernels, so it needs `real_engine.INTERPRETED` in its environment.
"""

from contextlib import suppress
from unittest import mock

from everytoken_engine.compat import part_name
from everytoken_engine.compat.cpu.v0_18 import worker
from tests.kernels.interpreter import adjust_the_interpreter

adjust_the_interpreter()


class Runner(worker.Runner):
    def __init__(self, *args):
        with suppress(AssertionError):  # vLLM refuses drafts just before these last steps
            super().__init__(*args)
        self.use_cuda_graph = self.cascade_attn_enabled = False
        self._postprocess_tensors()

    def load_model(self, **options):
        super().load_model(**options)
        self.drafter.load_model(self.model)

    # vLLM copies drafts to the host on a CUDA stream.

    def _copy_draft_token_ids_to_cpu(self, scheduler_output, zeros_only=False):
        self._draft_token_req_ids = self.input_batch.req_ids.copy()

    def _get_draft_token_ids_cpu(self):
        drafts = self._draft_token_ids
        if isinstance(drafts, list):
            return drafts, self.input_batch.req_ids
        return drafts.tolist(), self._draft_token_req_ids


class Worker(worker.Worker):
    def make_runner(self):
        with mock.patch.object(worker, "Runner", Runner):
            return super().make_runner()


if part_name() == "v0_21":  # whose own runner takes drafts, with the kernels that ours leaves it
    from everytoken_engine.compat.cpu.v0_21.worker import Worker  # noqa: F401
