"""Which projections and which steps take 8 bits."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from everytoken_engine.settings import EIGHT_BIT, read_request


def qwen(**limits):
    from everytoken_engine.models.shapes import qwen_27b

    shapes = qwen_27b(stock_attention="TRITON_ATTN")
    return replace(shapes, limits=replace(shapes.limits, **limits))


def tried(kind, fused):
    from everytoken_engine.operations.projections import Projections

    operation = Projections(qwen(), read_request({"EVERYTOKEN_PREFILL": kind}))
    trials = operation.trials(SimpleNamespace(uses=lambda _: fused, settings=lambda _: None))
    cases = [trial.checked for trial in trials if trial.kernel == EIGHT_BIT]
    return [(case.kind, case.n, case.gated) for case in cases]


@pytest.mark.parametrize("fused", [False, True])
def test_int8_takes_every_large_projection_and_fp8_the_gate_and_up(fused):
    assert [n for _, n, _ in tried("int8", fused)] == [16384, 14336, 5120, 34816, 5120]
    assert tried("fp8", fused) == [("fp8", 34816, fused)]


@pytest.mark.parametrize(
    ("prefix", "outputs", "formats"),
    [
        ("attn.qkv_proj", 512, ("int8",)),
        ("mlp.gate_up_proj", 512, ("int8", "fp8")),
        ("router", 8, ()),
    ],
)
def test_fp8_goes_by_the_layer_and_not_by_its_shape(prefix, outputs, formats):
    from everytoken_engine.models.loaded import Site

    layer = SimpleNamespace(prefix=prefix, output_partition_sizes=[outputs], input_size=64)
    assert Site(layer=layer).projection("bfloat16").eight_bit == formats


@pytest.mark.parametrize(
    ("chunk", "requests", "drafts", "least"),
    [(2048, 128, 0, None), (1024, 128, 0, 2048), (2048, 2048, 0, 2049), (2048, 1024, 3, 4097)],
)
def test_a_server_whose_steps_are_all_too_small_says_so(chunk, requests, drafts, least):
    from everytoken_engine.operations.projections import eight_bit_obstacle

    reason = f"it takes steps of {least} tokens or more, and --max-num-batched-tokens is {chunk}"
    shapes = qwen(chunk=chunk, requests=requests, drafts=drafts, graph_tokens=512)
    assert eight_bit_obstacle(shapes) == (reason if least else None)


@pytest.mark.parametrize(("chunk", "served"), [(2048, False), (2351, False), (2352, True)])
def test_the_prefix_cache_cuts_a_hybrid_models_steps_to_whole_pages(chunk, served):
    from everytoken_engine.operations.projections import eight_bit_obstacle

    reason = eight_bit_obstacle(qwen(chunk=chunk, prefix_caching=True))
    assert reason is None if served else reason.endswith("for the prefix cache, it needs 2352")
