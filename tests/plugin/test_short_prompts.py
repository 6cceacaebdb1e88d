"""Prompts that stock takes for decodes."""

import json
from types import SimpleNamespace

import pytest
import torch

from everytoken_engine.compat import short_prompts
from tests.plugin.stand_ins import is_latest
from tests.support.real_engine import run_module

pytestmark = [pytest.mark.engine, pytest.mark.both_vllms]
before_0_35 = pytest.mark.skipif(is_latest(), reason="its runner tells them apart")
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("qwen", {}, marks=before_0_35),
        pytest.param(
            "drafting",
            DRAFTS,
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
            ],
        ),
    ],
)
def test_under_serve_they_are_as_close_to_fp32_as_others(tmp_path, kind, options):
    variables = {"_EVERYTOKEN_FIT": "1", "EVERYTOKEN_CPU": str(int(not torch.cuda.is_available()))}
    run_module("tests.plugin.short_prompts", kind, str(tmp_path), json.dumps(options), **variables)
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
