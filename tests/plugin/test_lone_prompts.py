"""Which prompts run as one graph. `test_logprobs` shows on a card that they are right."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

from everytoken_engine.compat.patches import Patches
from tests.plugin.stand_ins import is_0_36

pytestmark = [
    pytest.mark.engine,
    pytest.mark.both_vllms,
    pytest.mark.skipif(not is_0_36(), reason="needs vLLM 0.36"),
]

Batch = namedtuple("Batch", "lengths longest", defaults=[9])
Step = namedtuple("Step", "batch has_prefills", defaults=[True])


class Whole:
    """Stands for a graph, which reads the tensors that it was captured with."""

    def __init__(self, step):
        self.step, self.entries = step, {"captured"}

    def __call__(self):
        offset, slot = self.step.checkpoint.checkpoint_offsets, self.step.checkpoint.state_indices
        saving = f", saving {offset.item()} in {slot.item()}" if slot else ""
        return f"whole on slot {self.step.non_spec_state_indices_tensor.item()}{saving}"


@pytest.fixture
def prompts(monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    from everytoken_engine.compat import backend, lone_prompts

    context = SimpleNamespace()
    monkeypatch.setattr(lone_prompts, "get_forward_context", lambda: context)
    monkeypatch.setattr(lone_prompts, "_capture", lambda *given: Whole(given[-1]["gdn"]))
    monkeypatch.setattr(ModelCudaGraphManager, "run_pw_graph", lambda *_: "pieces")

    def run(size, *, slot=1, rows=1, checkpoint=None):
        attention = object.__new__(backend.Metadata)
        attention.ours = Step(Batch(lengths=[9] * rows))
        if checkpoint:
            offset, saved = torch.tensor(checkpoint)[:, None]
            checkpoint = SimpleNamespace(checkpoint_offsets=offset, state_indices=saved)
        gdn = SimpleNamespace(
            num_prefills=1,
            checkpoint=checkpoint,
            non_spec_state_indices_tensor=torch.tensor([slot]),
            non_spec_query_start_loc=torch.tensor([0, size]),
            has_initial_state=torch.tensor([False]),
        )
        context.attn_metadata = {"gdn": gdn, "attention": attention}
        context.batch_descriptor = SimpleNamespace(num_tokens=size)
        return ModelCudaGraphManager.run_pw_graph(SimpleNamespace(use_breakable_cg=True), None, {})

    with Patches() as patches:
        found = lone_prompts.LonePrompts(patches, print, has_checkpoints=True)
        found.run = run
        found.begin_learning()
        yield found


def test_a_graph_gets_each_steps_own_slot_and_serves_only_a_lone_prompt(prompts):
    assert [prompts.run(64, slot=slot) for slot in (1, 7)] == ["pieces", "whole on slot 7"]
    assert prompts.run(64, rows=2) == "pieces"
    assert prompts.run(1024) == prompts.run(1024) == "pieces"


@pytest.mark.parametrize("first", [None, (64, 3)])
def test_a_graph_saves_a_state_only_in_a_step_that_asks_for_it(prompts, first):
    prompts.run(256, checkpoint=first)
    served = [prompts.run(256, checkpoint=each) for each in (None, (128, 5), None)]
    assert served == ["whole on slot 1", "whole on slot 1, saving 128 in 5", "whole on slot 1"]


def test_only_what_the_proof_has_played_serves(prompts):
    for size in (16, 16, 32):
        prompts.run(size)
    prompts.end_learning()
    served = [prompts.run(size) for size in (16, 32, 32, 64, 64)]
    assert served == ["whole on slot 1", *["pieces"] * 4]
