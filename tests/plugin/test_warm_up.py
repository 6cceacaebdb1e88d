"""What we add to vLLM's own warm-up."""

from types import SimpleNamespace

import pytest

from tests.plugin.stand_ins import is_latest

pytestmark = [
    pytest.mark.engine,
    pytest.mark.both_vllms,
    pytest.mark.skipif(not is_latest(), reason="needs vLLM 0.35 or later"),
]


@pytest.mark.parametrize(("drafts", "masks"), [(None, [True]), ("mtp", [False, True])])
def test_drafts_are_verified_with_and_without_masked_tokens(monkeypatch, drafts, masks):
    from vllm import SamplingParams
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu import warmup

    from everytoken_engine.compat.v0_35 import widen_own_warm_up

    seen = []
    for module in (warmup, gpu_worker):
        monkeypatch.setattr(
            module, "warmup_kernels", lambda *_: seen.append(SamplingParams.for_sampler_warmup())
        )
    config = SimpleNamespace(kernel_config=SimpleNamespace(enable_jit_warmup=False))
    widen_own_warm_up(SimpleNamespace(vllm_config=config, speculative_config=drafts))
    gpu_worker.warmup_kernels("runner", "execute", "sample")
    assert config.kernel_config.enable_jit_warmup
    assert [each.top_p < 1 for each in seen] == masks
    assert not {each.temperature for each in seen} & {0, 1}, "these would skip the fp32 copy"
