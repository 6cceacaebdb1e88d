"""Drafts get a head of their own, through vLLM's real classes. The model's must stay whole."""

from types import SimpleNamespace

import pytest
import torch

from tests.plugin.stand_ins import is_0_36

pytestmark = [
    pytest.mark.engine,
    pytest.mark.both_vllms,
    pytest.mark.skipif(not is_0_36(), reason="needs vLLM 0.36"),
]

TOKENS, HIDDEN = 128, 16


@pytest.fixture
def engine():
    from vllm.model_executor.layers import vocab_parallel_embedding as heads
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.models.qwen3_5_mtp import Qwen3_5MTP

    from everytoken_engine.compat.engine import Engine
    from everytoken_engine.compat.patches import Patches

    def bare(kind, **attributes):
        made = kind.__new__(kind)
        torch.nn.Module.__init__(made)
        for name, value in attributes.items():
            setattr(made, name, value)
        return made

    head = bare(
        heads.ParallelLMHead,
        weight=torch.nn.Parameter(torch.randn(TOKENS, HIDDEN)),
        quant_method=SimpleNamespace(apply=lambda layer, x, bias: x @ layer.weight.T),
        num_embeddings_per_partition=TOKENS,
        embedding_dim=HIDDEN,
        tp_size=1,
    )
    plain = {"logits_as_input": False, "soft_cap": None, "scale": 1.0, "head_dtype": None}
    processor = bare(LogitsProcessor, org_vocab_size=TOKENS, **plain)
    draft = bare(Qwen3_5MTP, lm_head=head, logits_processor=processor)
    drafting = SimpleNamespace(draft_sample_method="greedy", use_local_argmax_reduction=False)
    engine = Engine.__new__(Engine)
    engine.patches, engine.models = Patches(), lambda: [None, draft]
    engine.call_outside_compile = lambda _: None
    engine._config = SimpleNamespace(speculative_config=drafting)
    engine._ranks = SimpleNamespace(world_size=1)
    return engine


def test_only_the_drafts_take_it_and_only_while_it_is_attached(engine):
    x, head = torch.randn(3, HIDDEN), engine.models()[1].lm_head
    whole = engine.draft_logits(x)
    with engine.patches:
        engine.use_draft_head(lambda rows: [-rows @ head.weight.T])
        assert torch.equal(engine.draft_logits(x), -whole)
        assert torch.equal(head.quant_method.apply(head, x, None), whole)
    assert torch.equal(engine.draft_logits(x), whole)


@pytest.mark.parametrize(
    ("name", "value", "feature"),
    [
        ("draft_sample_method", "probabilistic", "sampling the drafts"),
        ("use_local_argmax_reduction", True, "use_local_argmax_reduction"),
        ("org_vocab_size", TOKENS - 1, "a head with padding"),
        ("head_dtype", torch.float64, "a head in another type"),
    ],
)
def test_what_reads_more_than_the_largest_logit_keeps_the_plain_head(engine, name, value, feature):
    assert not any(engine.draft_features().values())
    for owner in (engine._config.speculative_config, engine.models()[1].logits_processor):
        if hasattr(owner, name):
            setattr(owner, name, value)
    assert [each for each, used in engine.draft_features().items() if used] == [feature]
