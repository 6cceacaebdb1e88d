"""Real vLLM with our kernels, against the fp32 logprobs of small random models.

On a card it runs with graphs, beside stock. Without one, it runs in Triton's interpreter.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.plugin.small_models import FOR_A_CARD, FOR_THE_INTERPRETER, SmallLlama, SmallQwen
from tests.support.real_engine import engine_environment

pytestmark = [pytest.mark.slow, pytest.mark.engine]
ON_CARD = torch.cuda.is_available()
on_card = [pytest.mark.gpu, pytest.mark.skipif(not ON_CARD, reason="needs a card")]

ATTENTION = {"_prepare", "prefill_attention", "_decode_attention", "_merge_splits"}
UNFUSED = ATTENTION | {"_linear", "_gdn_convolve", "_gdn_chunks", "_gdn_recur"}
FUSIONS = {"_gdn_decode", "_rotate_and_cache", "_gated_norm", "_rms_norm", "_silu_and_mul"}
EIGHT_BIT = {"_quantise_rows", "_multiply_8bit"}
# A launch that only this kernel makes.
LAUNCHES = {"prefill_attention": "prefill_attention", "decode_attention": "_decode_attention"}
LAUNCHES |= {"gdn_prefill": "_gdn_chunks", "fusions": "_gdn_decode"}
ALL, INT8_CACHE = {"EVERYTOKEN_KERNELS": "all"}, {"EVERYTOKEN_KV_CACHE": "int8"}
# Each variant's variables, and the kernels that it must launch.
VARIANTS = {
    "all": (ALL, UNFUSED | FUSIONS),
    "int8-cache": (ALL | INT8_CACHE, UNFUSED | FUSIONS),
    "stock": ({}, set()),
    "unfused": ({"EVERYTOKEN_KERNELS": "all,-fusions"}, UNFUSED),
    "stock-attention": ({"EVERYTOKEN_KERNELS": "fusions,gdn_prefill"}, FUSIONS),
    "auto": ({"EVERYTOKEN_KERNELS": "auto"}, set()),
    "int8-cache-alone": (INT8_CACHE, ATTENTION | {"_write_cache"}),
    "int8-prefill": (ALL | {"EVERYTOKEN_PREFILL": "int8"}, UNFUSED | FUSIONS | EIGHT_BIT),
    "fp8-prefill": (ALL | {"EVERYTOKEN_PREFILL": "fp8"}, UNFUSED | FUSIONS | EIGHT_BIT),
    "llama": (ALL, ATTENTION | {"_linear"}),
}


class Engines:
    """On a card all variants start at once, since starting is most of the work."""

    def __init__(self, folder, names):
        self.folder, self.processes = folder, {}
        self.errors = functools.cache(self._errors)
        place = (
            (FOR_A_CARD, "bfloat16", "cuda") if ON_CARD else (FOR_THE_INTERPRETER, "float16", "cpu")
        )
        self._qwen = SmallQwen(folder / "model", *place)
        self._llama = SmallLlama(folder / "llama", *place[1:])
        for name in names if ON_CARD else ():
            self._start(name)

    def _model(self, name):
        return self._llama if name == "llama" else self._qwen

    def _start(self, name):
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        env = engine_environment(PYTHONPATH=os.pathsep.join(filter(None, paths)))
        env = {key: value for key, value in env.items() if not key.startswith("EVERYTOKEN_")}
        env |= VARIANTS[name][0] | {"VLLM_CACHE_ROOT": str(self.folder / "cache")}
        env |= {} if ON_CARD else {"EVERYTOKEN_CPU": "1", "TRITON_INTERPRET": "1"}
        arguments = [self._model(name).folder, f"{name}.json"]
        command = [sys.executable, "-m", "tests.plugin.generate", *arguments]
        with (self.folder / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log
            )

    def result(self, name):
        if name not in self.processes:
            self._start(name)
        failed = self.processes[name].wait()
        log = (self.folder / f"{name}.log").read_text(errors="replace")
        assert not failed, log[-6000:]
        return json.loads((self.folder / f"{name}.json").read_text()) | {"log": log}

    def _errors(self, name):
        """Also checks that the variant's kernels ran, and that none compiled inside a request."""
        result = self.result(name)
        for kernel in VARIANTS[name][1]:
            assert any(kernel in each for each in result["launched"]), result["launched"]
        errors = {batch: self._model(name).error(result[batch]) for batch in ("alone", "mixed")}
        print(name, errors, "compiled in a request:", result["compiled"])
        if VARIANTS[name][1] >= UNFUSED | FUSIONS:
            assert not result["compiled"]
        return errors


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    tests = [item for item in request.session.items if item.module is request.module]
    names = {"stock", *(item.callspec.params["name"] for item in tests)}
    engines = Engines(tmp_path_factory.mktemp("logprobs"), names)
    yield engines
    for process in engines.processes.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=on_card) for name in ("all", "unfused", "stock-attention", "auto")],
)
def test_exact_kernels_are_as_close_to_fp32_as_stock(engines, name):
    stock = engines.errors("stock")
    assert not any("_decode_attention" in each for each in engines.result("stock")["launched"])
    assert max(stock.values()) < 0.1, "the reference is not this model"
    for batch, error in engines.errors(name).items():
        assert error <= 1.25 * stock[batch]


@pytest.mark.parametrize("name", [pytest.param("auto", marks=on_card)])
def test_auto_runs_what_won_its_timed_trials(engines, name):
    result = engines.result(name)
    used = re.search(r"kernels in use: (.*)", result["log"])[1].split(", ")
    assert used != ["none"] and "x stock" in result["log"]
    assert not re.search("is wrong here|does not run here|could not be timed", result["log"])
    for kernel, launch in LAUNCHES.items():
        assert any(launch in each for each in result["launched"]) == (kernel in used), kernel


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=on_card)
        for name in ("int8-cache", "int8-cache-alone", "int8-prefill")
    ],
)
def test_eight_bits_stay_near_stock(engines, name):
    stock = engines.errors("stock")
    for batch, error in engines.errors(name).items():
        assert error <= (4 if name == "int8-prefill" else 1.5) * stock[batch]


@pytest.mark.skipif(ON_CARD and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")
@pytest.mark.parametrize("name", ["fp8-prefill"])
def test_fp8_multiplies_the_gate_and_up_alone(engines, name):
    assert max(engines.errors(name).values()) < 0.15
    choices = (json.loads(path.read_text()) for path in engines.folder.glob("cache/everytoken/*"))
    [results] = [each["results"] for each in choices if "fp8" in each["request"]]
    [product] = [each for each in results if each["kernel"] == "low_precision_prefill"]
    assert "+silu" in product["trial"] and not product["off"]


@pytest.mark.parametrize("name", ["llama"])
def test_another_model_gets_the_kernels_that_fit_it(engines, name):
    assert max(engines.errors(name).values()) < (0.05 if ON_CARD else 0.004)
    log = engines.result(name)["log"]
    assert "kernels in use: prefill_attention, decode_attention, linear\n" in log


@pytest.mark.skipif(ON_CARD, reason="the card's tests cover it")
@pytest.mark.parametrize(("name", "limit"), [("all", 0.004), ("int8-cache", 0.012)])
def test_interpreted_kernels_match_fp32(engines, name, limit):
    assert max(engines.errors(name).values()) < limit
    assert "kernels in use: prefill_attention, decode_attention, lin" in engines.result(name)["log"]
