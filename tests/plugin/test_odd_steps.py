"""Steps in which stock spoils a recurrent state."""

import ctypes
import json
from types import SimpleNamespace

import pytest
import torch

from everytoken_engine.compat import short_prompts, undrafted
from tests.plugin.stand_ins import is_0_21, is_latest
from tests.support.real_engine import run_module

pytestmark = [pytest.mark.engine, pytest.mark.both_vllms]
before_0_35 = pytest.mark.skipif(is_latest(), reason="its runner tells them apart")
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
NGRAMS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
NGRAMS["speculative_config"] |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
# A state moves on to the next block after 832 tokens.
CACHED = {"enable_prefix_caching": True, "max_model_len": 1024, "max_num_batched_tokens": 1024}
on_card = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("qwen", {}, marks=before_0_35, id="plain"),
        pytest.param("drafting", DRAFTS, marks=on_card, id="mtp"),
        pytest.param("drafting", NGRAMS, marks=[*on_card, before_0_35], id="ngram"),
        pytest.param("drafting", NGRAMS | CACHED, marks=[*on_card, before_0_35], id="cached"),
    ],
)
def test_under_serve_they_are_as_close_to_fp32_as_others(tmp_path, kind, options):
    variables = {"_EVERYTOKEN_FIT": "1", "EVERYTOKEN_CPU": str(int(not torch.cuda.is_available()))}
    run_module("tests.plugin.odd_steps", kind, str(tmp_path), json.dumps(options), **variables)
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert max(errors.values()) < 3 * errors["usual"] < 0.2, errors


@before_0_35
@pytest.mark.parametrize(("drafted", "takes_the_graph"), [("ab", True), ("a", False), ("", False)])
def test_only_a_step_of_drafts_takes_their_graph(drafted, takes_the_graph):
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    class Runner(GPUModelRunner):
        def execute_model(self, step):
            return self._is_uniform_decode(
                max_num_scheduled_tokens=4, uniform_decode_query_len=4, num_tokens=8, num_reqs=2
            )

    runner, hybrid = object.__new__(Runner), SimpleNamespace(is_hybrid=True)
    short_prompts.tell_from_decodes(
        SimpleNamespace(model_runner=runner, model_config=hybrid, speculative_config=DRAFTS)
    )
    step = SimpleNamespace(
        num_scheduled_tokens={"a": 4, "b": 4},
        scheduled_spec_decode_tokens={name: [9] * 3 for name in drafted},
        scheduled_new_reqs=[],
        scheduled_cached_reqs=SimpleNamespace(req_ids=["a", "b"], num_computed_tokens=[50, 50]),
    )
    assert runner.execute_model(step) is takes_the_graph


@before_0_35
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("accepted", [1, 2, 4])
def test_a_request_without_drafts_gets_the_state_that_vllm_would_copy(first, accepted):
    from vllm.model_executor.layers.mamba import mamba_utils

    names = ["undrafted", "drafted", "finished", "preempted", "resumed"]
    state = [torch.randn(25, 6, 8), torch.randn(25, 2, 4, 4)]
    expected = [each.clone() for each in state]
    blocks = torch.randperm(25).view(5, 5).tolist()
    copies = mamba_utils.get_conv_copy_spec, mamba_utils.get_temporal_copy_spec
    for before, after, copy in zip(state, expected, copies, strict=True):
        source = copy(before, blocks[0], first, accepted)
        ctypes.memmove(
            after[blocks[0][first]].data_ptr(), source.start_addr, 4 * source.num_elements
        )

    counts = [accepted] * 5
    groups = [SimpleNamespace(layer_names=[name]) for name in ("attention", "gdn")]
    runner = SimpleNamespace(
        input_batch=SimpleNamespace(
            req_id_to_index={name: row for row, name in enumerate(names)},
            num_accepted_tokens_cpu=counts,
        ),
        requests={
            name: SimpleNamespace(output_token_ids=[9], block_ids=([], own))
            for name, own in zip(names, blocks, strict=True)
        },
        num_accepted_tokens_event=SimpleNamespace(synchronize=lambda: None),
        mamba_state_idx=dict.fromkeys(names, first) if first else {},
        kv_cache_config=SimpleNamespace(kv_cache_groups=groups),
    )
    step = SimpleNamespace(
        scheduled_spec_decode_tokens={"drafted": [9]},
        finished_req_ids={"finished"},
        preempted_req_ids={"preempted"},
        scheduled_cached_reqs=SimpleNamespace(resumed_req_ids={"resumed"}),
    )
    layer = SimpleNamespace(prefix="gdn", kv_cache=state if is_0_21() else [state])
    undrafted.settle(runner, step, [layer])
    assert all(map(torch.equal, state, expected))
    assert counts == [1, *[accepted] * 4]


@before_0_35
def test_drafts_behind_another_row_get_their_own_gates(monkeypatch):
    step = SimpleNamespace(spec_token_indx=torch.tensor([1, 2]))
    context = SimpleNamespace(attn_metadata={"gdn": step})
    monkeypatch.setattr("vllm.forward_context.get_forward_context", lambda: context)
    gates = {"a": torch.tensor([10, 11, 12]), "b": torch.tensor([20, 21, 22])}
    given = undrafted.with_own_gates(
        dict, "gdn", **gates, q=torch.ones(1, 2), num_accepted_tokens=1
    )
    assert given["a"].tolist() == [11, 12] and given["b"].tolist() == [21, 22]
