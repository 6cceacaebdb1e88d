"""Which projections and which steps take 8 bits."""

from types import SimpleNamespace

import pytest
import torch

from everytoken_engine.settings import EIGHT_BIT, read_request


def tried(kind, fused):
    from everytoken_engine import survey, trials

    request = read_request({"EVERYTOKEN_PREFILL": kind})
    found = trials.trials(EIGHT_BIT, survey.qwen_27b("TRITON_ATTN"), request, fused)
    return [(trial.checked.kind, trial.checked.n, trial.checked.gated) for trial in found]


@pytest.mark.parametrize("fused", [False, True])
def test_int8_takes_every_large_projection_and_fp8_the_gate_and_up(fused):
    assert [n for _, n, _ in tried("int8", fused)] == [16384, 14336, 5120, 34816, 5120]
    assert tried("fp8", fused) == [("fp8", 34816, fused)]


@pytest.mark.parametrize(("qkv_rows", "expected"), [(384, ["mlp.gate_up_proj"]), (512, [])])
def test_fp8_leaves_a_shape_that_another_projection_shares(qkv_rows, expected):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from everytoken_engine.survey import eight_bit_layers

    model = torch.nn.ModuleList()
    for prefix, rows in [("attn.qkv_proj", qkv_rows), ("mlp.gate_up_proj", 512), ("router", 8)]:
        model.append(torch.nn.Linear(64, rows))
        model[-1].prefix, model[-1].quant_method = prefix, UnquantizedLinearMethod()
    assert [layer.prefix for layer in eight_bit_layers(model, "fp8")] == expected
    assert eight_bit_layers(model, "int8") == list(model[:2])


@pytest.mark.parametrize(
    ("chunk", "rows", "reason"),
    [
        (2048, 128, None),
        (1024, 128, "it takes steps of 2048 tokens or more, and --max-num-batched-tokens is 1024"),
        (2048, 2048, "it takes steps of 2049 tokens or more, and --max-num-batched-tokens is 2048"),
    ],
)
def test_a_server_whose_steps_are_all_too_small_says_so(chunk, rows, reason):
    from everytoken_engine.survey import eight_bit_obstacle

    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_batched_tokens=chunk, max_num_seqs=rows),
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=512),
    )
    assert eight_bit_obstacle(config) == reason
