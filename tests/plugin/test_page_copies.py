"""A cache hit that ends inside a page has vLLM copy that page."""

import numpy as np
import pytest
import torch

from everytoken_engine import compat
from everytoken_engine.compat.patches import Patches
from tests.plugin.stand_ins import is_0_36

pytestmark = [
    pytest.mark.engine,
    pytest.mark.both_vllms,
    pytest.mark.skipif(not is_0_36(), reason="needs vLLM 0.36"),
]

LAYERS, PAGES, TOKENS, HEADS = 3, 5, 16, 4


@pytest.mark.parametrize("tokens_first", [True, False])
def test_each_layers_page_is_copied_as_one_run(monkeypatch, tokens_first):
    from vllm.v1.worker import utils
    from vllm.v1.worker.gpu import model_runner

    pool = torch.randn(LAYERS, PAGES, *((TOKENS, HEADS) if tokens_first else (HEADS, TOKENS)), 8)
    caches = [each.transpose(1, 2) if tokens_first else each for each in pool]
    expected, runs = pool[:, [0, 1, 2, 1, 4]], []

    def counting(given, *others):
        given = list(given)
        runs.extend(utils._block_copy_runs(each, np.array([[1], [3]])).shape[1] for each in given)
        utils.copy_kv_cache_blocks_inplace(given, *others)

    monkeypatch.setattr(model_runner, "copy_kv_cache_blocks_inplace", counting)
    monkeypatch.setattr(utils, "async_tensor_h2d", torch.tensor)
    with Patches() as patches:
        compat.part().copy_pages_whole(patches)
        model_runner.copy_kv_cache_blocks_inplace(caches, PAGES, [(1, 3)])
    assert runs == [1] * LAYERS
    assert torch.equal(pool, expected)
