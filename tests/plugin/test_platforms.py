"""The plugin under vLLM's real platform classes, with the 27B model on the meta device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.kernels.model import QWEN_27B, write_model
from tests.plugin.stand_ins import is_latest
from tests.support.real_engine import own_cache

pytestmark = [pytest.mark.slow, pytest.mark.engine]
ALL = {"EVERYTOKEN_KERNELS": "all"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("platforms")
    write_model(folder / "model", QWEN_27B | {"num_hidden_layers": 4, "vocab_size": 1024})
    return folder


def run(folder, program, *arguments, env):
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | env | own_cache(folder) | {"PYTHONPATH": paths}
    env |= {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    env |= {"HIP_VISIBLE_DEVICES": ""} if is_latest() else {}  # or 0.35 turns Triton off
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", f"tests.plugin.{program}", *arguments]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stdout}


def probe(folder, platform, env, **arguments):
    return run(folder, "platform_probe", platform, "model", json.dumps(arguments), env=env)


def test_installed_alone_it_changes_nothing(folder):
    found = probe(folder, "rocm", {})
    assert found["attention"] == "vllm.v1.attention.backends.triton_attn"
    assert (found["layer"], found["compile_key"]) == ("Qwen3_5DecoderLayer", None)
    assert "everytoken:" not in found["log"]


@pytest.mark.parametrize(
    ("platform", "cache", "pages"),
    [
        ("rocm", "off", (784, 832)),
        pytest.param("rocm", "int8", (1552, 1600), marks=pytest.mark.both_vllms),
        ("cuda", "int8", (1552, None)),  # 0.35's platform does not import without a driver
    ],
)
def test_it_takes_effect(folder, platform, cache, pages):
    if not (page := pages[is_latest()]):
        pytest.skip("needs NVIDIA's driver")
    found = probe(folder, platform, ALL | {"EVERYTOKEN_KV_CACHE": cache})
    assert found["attention"] == "everytoken_engine.compat.backend"
    assert (found["layer"], found["head"]) == ("FusedLayer", "everytoken_engine.compat.engine")
    assert found["cache"] == ("torch.int8" if cache == "int8" else "torch.bfloat16")
    assert found["page"] == page
    assert found["tried_pages"] == [page]
    assert "fusions" in found["compile_key"]


def test_an_unsupported_feature_gets_stock_and_a_line(folder):
    found = probe(folder, "rocm", ALL, kv_cache_dtype="fp8")
    assert found["attention"] == "vllm.v1.attention.backends.triton_attn"
    assert found["log"].count("prefill_attention: stock, because --kv-cache-dtype fp8") == 1
    assert "yet to be proved: linear, gdn_prefill\n" in found["log"]


@pytest.mark.both_vllms
@pytest.mark.skipif(not is_latest(), reason="needs vLLM 0.35")
def test_dflash_which_drafts_a_block_at_once_stays_stock(folder):
    drafter = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "dtype": "bfloat16"}
    drafter |= {"hidden_size": 5120, "vocab_size": 1024, "num_hidden_layers": 1}
    drafter |= {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1]}}
    (folder / "drafter").mkdir()
    (folder / "drafter/config.json").write_text(json.dumps(drafter))
    drafting = {"method": "dflash", "model": "drafter", "num_speculative_tokens": 3}
    found = probe(folder, "rocm", ALL, speculative_config=drafting)
    assert found["layer"] == "Qwen3_5DecoderLayer"
    assert "kernels in use: none, because speculation by dflash is not supported" in found["log"]


@pytest.mark.both_vllms
@pytest.mark.skipif(not is_latest(), reason="needs vLLM 0.35")
def test_top_k_and_top_p_are_warmed_up_where_vllm_skips_its_own_warm_up(folder):
    compiled = run(folder, "sampler_probe", "model", env={})["compiled"]
    split = {f"_topp_sb_{part}_kernel" for part in ("stats", "step", "mask")}
    on_0_35, on_0_36 = {"_topk_topp_kernel", *split}, {"_levels_kernel", "_filter_kernel"}
    assert on_0_35 <= set(compiled) or on_0_36 <= set(compiled)
