"""Real vLLM with our kernels, against the fp32 logprobs of small random models.

On a card it runs with graphs, beside stock. Without one, it runs in Triton's interpreter.
"""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.plugin import small_models
from tests.plugin.quantised import FORMATS, PARTLY_INT8
from tests.plugin.stand_ins import is_0_36, is_latest
from tests.plugin.watcher import CANARY
from tests.support.real_engine import INTERPRETED, engine_environment, own_cache

pytestmark = [pytest.mark.slow, pytest.mark.engine]
ON_CARD = torch.cuda.is_available()
pytestmark += [] if ON_CARD else [pytest.mark.spread]
on_card = [pytest.mark.gpu, pytest.mark.skipif(not ON_CARD, reason="needs a card")]
interpreted = pytest.mark.skipif(ON_CARD, reason="the card's tests cover it")
latest = pytest.mark.skipif(not is_latest(), reason="needs vLLM 0.35 or later")

ATTENTION = {"_prepare", "prefill_attention", "_decode_attention", "_merge_splits"}
UNFUSED = ATTENTION | {"vector_product", "_gdn_convolve", "_gdn_chunks", "_gdn_recur"}
FUSIONS = {"_gdn_decode", "_rotate_and_cache", "_gated_norm", "_rms_norm", "_silu_and_mul"}
EVERY = UNFUSED | FUSIONS
DENSE = {"_silu_and_mul"}
EXPERTS = {"up_by_row", "down_by_row", "grouped_product"}
SLICED = {"sliced_experts"} if ON_CARD and torch.cuda.get_device_capability() == (9, 0) else set()
DRAFT_HEAD = {"_score_leaders"} if is_0_36() else set()
EIGHT_BIT = {"_quantise_rows", "_multiply_8bit"}
# A launch that only this kernel makes.
LAUNCHES = {"prefill_attention": "prefill_attention", "decode_attention": "_decode_attention"}
LAUNCHES |= {"gdn_prefill": "_gdn_chunks", "fusions": "_gdn_decode"}
ALL, INT8_CACHE = {"EVERYTOKEN_KERNELS": "all"}, {"EVERYTOKEN_KV_CACHE": "int8"}
PACED = {"EVERYTOKEN_MAX_GAP": "0.005"}
# As `serve` loads the model, and with the prefix cache that 0.35 has by default.
AS_SERVED = {"language_model_only": False, "enable_prefix_caching": True}
AS_SERVED |= {"mm_encoder_attn_backend": "TORCH_SDPA", "limit_mm_per_prompt": {"video": 0}}
TWO_RANKS = {"tensor_parallel_size": 2, "worker_cls": "tests.plugin.two_ranks.Worker"}
TWO_RANKS |= {"distributed_executor_backend": "mp", "enforce_eager": True}

PARTIAL_HITS = {"enable_prefix_caching": True, "prefix_match_unit": 64 if ON_CARD else 2}
if ON_CARD:
    PARTIAL_HITS["compilation_config"] = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 256]}

MTP = {"method": "mtp", "num_speculative_tokens": 3}
DRAFTS = {
    "speculative_config": MTP,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 3 << 30,
}
FP8_HEAD = DRAFTS | {"speculative_config": MTP | {"draft_lm_head_quantization": "fp8"}}
INTERPRETED_DRAFTS = {"speculative_config": MTP, "enable_prefix_caching": True, "warm_up": True}
INTERPRETED_DRAFTS |= {"worker_cls": "tests.support.speculating_worker.Worker"}
# With drafts, a step of plain decodes may never come.
VERIFYING = EVERY - {"_gdn_decode"} | {"_gdn_verify"}
EIGHT_BITS = ALL | INT8_CACHE | {"EVERYTOKEN_PREFILL": "int8"}


# The prefix cache would cut a step of 2,048 tokens to fewer than 8 bits take.
LARGE_STEPS = {"max_num_batched_tokens": 4096} if ON_CARD else {}


class Variant(NamedTuple):
    variables: dict
    launches: set  # the kernels that must run
    options: dict | None = None
    model: str = "qwen"
    stock: str = "stock"  # the variant that it is held to


VARIANTS = {
    "stock": Variant({}, set()),
    "all": Variant(ALL, EVERY),
    "unfused": Variant({"EVERYTOKEN_KERNELS": "all,-fusions"}, UNFUSED),
    "stock-attention": Variant({"EVERYTOKEN_KERNELS": "fusions,gdn_prefill"}, FUSIONS),
    "auto": Variant({"EVERYTOKEN_KERNELS": "auto"}, set()),
    "stock-served": Variant({}, set(), AS_SERVED),
    "served": Variant(ALL, EVERY, AS_SERVED | {"warm_up": True}, stock="stock-served"),
    "stock-partial-hits": Variant({}, set(), PARTIAL_HITS),
    "partial-hits": Variant(ALL, EVERY, PARTIAL_HITS, stock="stock-partial-hits"),
    "two-ranks": Variant(ALL, EVERY, TWO_RANKS),
    "transposed": Variant(ALL, ATTENTION, {"transposed": "all"}),
    "transposed-squares": Variant(ALL, ATTENTION, {"transposed": "squares"}),
    "int8-cache": Variant(ALL | INT8_CACHE, EVERY),
    "int8-cache-alone": Variant(INT8_CACHE, ATTENTION | {"_write_cache"}),
    "int8-prefill": Variant(ALL | {"EVERYTOKEN_PREFILL": "int8"}, EVERY | EIGHT_BIT, LARGE_STEPS),
    "fp8-prefill": Variant(ALL | {"EVERYTOKEN_PREFILL": "fp8"}, EVERY | EIGHT_BIT, LARGE_STEPS),
    "stock-drafts": Variant({}, set(), DRAFTS, model="drafting"),
    "drafts": Variant(ALL, VERIFYING, DRAFTS, model="drafting", stock="stock-drafts"),
    "drafts-interpreted": Variant(ALL | INTERPRETED, VERIFYING, INTERPRETED_DRAFTS, "drafting"),
    "drafts-fp8-head": Variant(ALL, VERIFYING, FP8_HEAD, model="drafting", stock="stock-drafts"),
    "drafts-int8": Variant(
        EIGHT_BITS,
        VERIFYING | EIGHT_BIT,
        DRAFTS | LARGE_STEPS,
        model="drafting",
        stock="stock-drafts",
    ),
    "llama": Variant(ALL, ATTENTION | {"vector_product"}, model="llama"),
}
WITH_EXPERTS = ("experts", "experts-fp8-block", "experts-int8")
for kind in (*WITH_EXPERTS, PARTLY_INT8):
    launches = EVERY if kind == PARTLY_INT8 else EVERY - DENSE | EXPERTS
    launches |= SLICED if kind == "experts-fp8-block" else set()
    VARIANTS[f"stock-{kind}"] = Variant({}, set(), model=kind)
    VARIANTS[kind] = Variant(ALL, launches, model=kind, stock=f"stock-{kind}")
for name in ("served", "drafts", "two-ranks"):
    VARIANTS[f"paced-{name}"] = VARIANTS[name]._replace(variables=ALL | PACED)
VARIANTS["experts-two-ranks"] = VARIANTS["experts"]._replace(options=TWO_RANKS)
VARIANTS["experts-in-parallel"] = VARIANTS["experts"]._replace(
    launches=EVERY - DENSE, options=TWO_RANKS | {"enable_expert_parallel": True}
)
DRAFTING_EXPERTS = (*WITH_EXPERTS, "experts-122b-fp8-block")
for kind in DRAFTING_EXPERTS:
    drafting = {"options": DRAFTS, "model": f"drafting-{kind}"}
    VARIANTS[f"stock-drafts-{kind}"] = Variant({}, set(), **drafting)
    VARIANTS[f"drafts-{kind}"] = Variant(
        ALL, VERIFYING - DENSE | EXPERTS | DRAFT_HEAD, **drafting, stock=f"stock-drafts-{kind}"
    )
    VARIANTS[f"drafts-{kind}-two-ranks"] = VARIANTS[f"drafts-{kind}"]._replace(
        options=DRAFTS | TWO_RANKS
    )
for kind in FORMATS:
    options = {"quantization": "fp8"} if kind == "fp8-tensor" else {}
    VARIANTS[f"stock-{kind}"] = Variant({}, set(), options, model=kind)
    VARIANTS[kind] = Variant(ALL, EVERY, options, model=kind, stock=f"stock-{kind}")
    drafting = {"options": options | DRAFTS, "model": f"drafting-{kind}"}
    VARIANTS[f"stock-drafts-{kind}-weights"] = Variant({}, set(), **drafting)
    VARIANTS[f"drafts-{kind}-weights"] = Variant(
        ALL, VERIFYING, **drafting, stock=f"stock-drafts-{kind}-weights"
    )
REPLAYED = ("served", "drafts", "experts-fp8-block", "drafts-experts", "partial-hits")


def has_replays():
    return ON_CARD and is_0_36()


class Engines:
    """On a card all variants start at once, since starting is most of the work."""

    def __init__(self, folder, names):
        self.folder, self.processes = folder, {}
        self.errors = functools.cache(self._errors)
        self._model = functools.cache(lambda kind: small_models.make(kind, folder / kind))
        for name in names if ON_CARD else ():
            self._start(name)

    def _start(self, name):
        variant = VARIANTS[name]
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        env = engine_environment(PYTHONPATH=os.pathsep.join(filter(None, paths)))
        env = {key: value for key, value in env.items() if not key.startswith("EVERYTOKEN_")}
        env |= variant.variables | own_cache(self.folder / f"cache-{name}")
        env |= {} if ON_CARD else {"EVERYTOKEN_CPU": "1", "TRITON_INTERPRET": "1"}
        if variant.model == "llama" and is_latest() and torch.__version__ < "2.14":
            env["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"  # its torch.compile needs the torch it pins
        arguments = [self._model(variant.model).folder, f"{name}.json"]
        options = {"compare_replays": True} if name in REPLAYED and has_replays() else {}
        arguments.append(json.dumps(options | (variant.options or {})))
        with (self.folder / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "tests.plugin.generate", *arguments],
                cwd=self.folder,
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def result(self, name):
        if name not in self.processes:
            self._start(name)
        failed = self.processes[name].wait()
        log = (self.folder / f"{name}.log").read_text(errors="replace")
        assert not failed and "could not be warmed up" not in log, log[-6000:]
        return json.loads((self.folder / f"{name}.json").read_text()) | {"log": log}

    def in_use(self, name):
        """But for `replays`, which has its own test."""
        listed = re.search(r"kernels in use: (.*)", self.result(name)["log"])[1]
        return listed.removesuffix(", replays").split(", ")

    def _errors(self, name):
        """Also checks that the variant's kernels ran, and that none compiled inside a request."""
        variant, result = VARIANTS[name], self.result(name)
        model = self._model(variant.model)
        errors = {batch: model.error(replies) for batch, replies in result["batches"].items()}
        print(name, errors, "compiled in a request:", result["compiled"])
        assert not {name for name in variant.launches if name not in " ".join(result["launched"])}
        if variant.launches:
            print(*re.findall("proved the whole model.*", result["log"]))
            assert "proved the whole model" in result["log"]
        if variant.launches >= EVERY & VERIFYING - DENSE and result["warmed_up"]:
            assert result["compiled"] == [CANARY]
        return errors

    def assert_near_stock(self, name, *, times):
        """Stock has no 16-bit kernels in the interpreter, so there the limit is a fixed one."""
        errors = self.errors(name)
        stock = self.errors(VARIANTS[name].stock) if ON_CARD else dict.fromkeys(errors, 0.0032)
        limit = 0.3 if small_models.format_of(VARIANTS[name].model) else 0.1
        assert max(stock.values()) < limit, "the reference is not this model"
        for batch, error in errors.items():
            assert error <= times * stock[batch], batch


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    tests = [item for item in request.session.items if item.module is request.module]
    names = {item.callspec.params["name"] for item in tests if not _is_skipped(item)}
    engines = Engines(
        tmp_path_factory.mktemp("logprobs"), names | {VARIANTS[name].stock for name in names}
    )
    yield engines
    for process in engines.processes.values():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


def card_only(*names):
    return [pytest.param(name, marks=on_card) for name in names]


@pytest.mark.parametrize("name", card_only("stock"))
def test_installed_alone_it_launches_nothing(engines, name):
    assert not any("_decode_attention" in each for each in engines.result(name)["launched"])


@pytest.mark.parametrize(
    "name", card_only("all", "unfused", "stock-attention", "auto", "two-ranks")
)
def test_exact_kernels_are_as_close_to_fp32_as_stock(engines, name):
    engines.assert_near_stock(name, times=1.25)


@pytest.mark.both_vllms
@pytest.mark.parametrize("name", ["served"])
def test_so_are_a_second_turn_from_the_prefix_cache_and_a_picture(engines, name):
    engines.assert_near_stock(name, times=1.25)
    batches = engines.result(name)["batches"]
    assert batches["turn"][0]["cached"] >= len(batches["alone"][0]["prompt"]) // 2
    assert batches["image"][0]["prompt"].count(3) == 15
    assert {"turn", "image"} <= set(engines.errors(name))
    assert engines.result(name)["warmed_up"], "so that a kernel that compiled would have failed it"


@latest
@pytest.mark.both_vllms
@pytest.mark.parametrize("name", ["partial-hits"])
def test_so_is_a_turn_that_resumes_inside_a_page(engines, name):
    engines.assert_near_stock(name, times=1.25)
    batches = engines.result(name)["batches"]
    unread = len(batches["alone"][0]["prompt"]) - batches["turn"][0]["cached"]
    assert unread <= PARTIAL_HITS["prefix_match_unit"]
    if has_replays():
        assert [each["cached"] for each in batches["brief turn"]] == [0, 128]
        assert engines.result(name)["lone_prompts"] >= len(batches["brief"]) + 2


@pytest.mark.parametrize(
    ("name", "times"),
    [
        pytest.param("drafts", 1.25, marks=on_card),
        pytest.param("drafts-int8", 4, marks=on_card),
        pytest.param("drafts-fp8-head", 1.25, marks=[*on_card, latest]),
        *(pytest.param(f"drafts-{kind}-weights", 1.25, marks=on_card) for kind in FORMATS),
        *(
            pytest.param(f"drafts-{kind}{ranks}", 1.25, marks=on_card)
            for kind in DRAFTING_EXPERTS
            for ranks in ("", "-two-ranks")
        ),
    ],
)
def test_drafts_are_verified_however_many_are_accepted(engines, name, times):
    engines.assert_near_stock(name, times=times)
    ours, stock = engines.result(name), engines.result(VARIANTS[name].stock)
    print("steps by accepted drafts:", ours["accepted"], "stock:", stock["accepted"])
    assert len(ours["accepted"]) == 4 and min(ours["accepted"]) > 0
    assert sum(ours["accepted"]) == pytest.approx(sum(stock["accepted"]), rel=0.15)
    assert ours["batches"]["turn"][0]["cached"] > 0


@pytest.mark.skipif(not has_replays(), reason="needs a card and vLLM 0.36")
@pytest.mark.parametrize("name", card_only(*REPLAYED))
def test_replayed_steps_give_the_same_tokens_and_logprobs_to_the_last_bit(engines, name):
    result = engines.result(name)
    print(name, result["replayed"], "steps were replayed")
    assert re.search("kernels in use: .*replays", result["log"]) and result["replayed"] > 20
    assert result["lone_prompts"] >= len(result["batches"]["brief"])
    assert result["with_replays"] == result["without_replays"]


@pytest.mark.parametrize("name", card_only("paced-served", "paced-drafts", "paced-two-ranks"))
def test_paced_prompts_are_as_close_to_fp32_as_stocks_whole_ones(engines, name):
    engines.assert_near_stock(name, times=1.25)
    assert engines.result(name)["paced_steps"] > 20


@pytest.mark.parametrize("name", [pytest.param("drafts-interpreted", marks=interpreted)])
def test_on_0_18_drafts_and_sampling_need_no_kernel_that_the_warm_up_left_out(engines, name):
    engines.assert_near_stock(name, times=1.25)
    result = engines.result(name)
    assert sum(result["accepted"][1:]) > 0
    assert result["warmed_up"] and result["compiled"] == [CANARY]


@pytest.mark.parametrize("name", card_only(*FORMATS, PARTLY_INT8))
def test_8_bit_checkpoints_are_as_close_to_their_dequantised_weights_as_stock(engines, name):
    engines.assert_near_stock(name, times=1.0)
    assert engines.in_use(name)[2:] == ["linear", "gdn_prefill", "fusions"]


@pytest.mark.both_vllms
@pytest.mark.parametrize("name", ["experts", *card_only(*WITH_EXPERTS[1:], "experts-two-ranks")])
def test_a_mixture_of_experts_is_as_close_to_fp32_as_stock(engines, name):
    engines.assert_near_stock(name, times=1.25)
    assert engines.in_use(name)[2:] == ["linear", "gdn_prefill", "experts", "fusions"]


@pytest.mark.parametrize("name", card_only("experts-in-parallel"))
def test_expert_parallelism_keeps_stocks_experts_within_our_fusions(engines, name):
    engines.assert_near_stock(name, times=1.25)
    assert engines.in_use(name)[2:] == ["linear", "gdn_prefill", "fusions"]
    assert "experts: stock, because expert parallelism" in engines.result(name)["log"]


@pytest.mark.parametrize("name", card_only("auto"))
def test_auto_runs_what_won_its_timed_trials(engines, name):
    result, used = engines.result(name), engines.in_use(name)
    assert used != ["none"] and "x stock" in result["log"]
    assert not re.search("is wrong here|does not run here|could not be|differs", result["log"])
    for kernel, launch in LAUNCHES.items():
        assert any(launch in each for each in result["launched"]) == (kernel in used), kernel


@pytest.mark.parametrize(
    ("name", "kept", "reason"),
    [
        ("transposed", [], "is stored transposed"),
        # No shape gives these away, and only the interpreter's model has one.
        pytest.param(
            "transposed-squares",
            ["gdn_prefill"],
            "differs from",
            marks=[interpreted, pytest.mark.both_vllms],
        ),
    ],
)
def test_transposed_weights_are_left_to_stock(engines, name, kept, reason):
    engines.assert_near_stock(name, times=1.25)
    assert engines.in_use(name) == ["prefill_attention", "decode_attention", *kept]
    for kernel in ("linear", "fusions"):
        line = rf"{kernel}: stock, because .*{reason}.*VLLM_USE_NN=0"
        assert re.search(line, engines.result(name)["log"])


@pytest.mark.parametrize(
    ("name", "times"),
    [
        pytest.param("int8-cache", 1.5 if ON_CARD else 3.75, marks=pytest.mark.both_vllms),
        pytest.param("int8-cache-alone", 1.5, marks=on_card),
        pytest.param("int8-prefill", 4, marks=on_card),
    ],
)
def test_eight_bits_stay_near_stock(engines, name, times):
    engines.assert_near_stock(name, times=times)


@pytest.mark.skipif(ON_CARD and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")
@pytest.mark.parametrize("name", ["fp8-prefill"])
def test_fp8_multiplies_the_gate_and_up_alone(engines, name):
    assert max(engines.errors(name).values()) < 0.15
    [saved] = engines.folder.glob(f"cache-{name}/everytoken/*")
    results = json.loads(saved.read_text())["results"]
    [product] = [each for each in results if each["kernel"] == "low_precision_prefill"]
    assert "+silu" in product["trial"] and not product["off"]


@pytest.mark.parametrize("name", ["llama"])
def test_another_model_gets_the_kernels_that_fit_it(engines, name):
    assert max(engines.errors(name).values()) < (0.05 if ON_CARD else 0.004)
    assert engines.in_use(name) == ["prefill_attention", "decode_attention", "linear"]
