"""Where the operator gave no value and vLLM's default cannot fit, the engine starts even so."""

import importlib.metadata
import json
import re
from types import SimpleNamespace

import httpx
import pytest

from everytoken.errors import UserError
from everytoken.launch.engine import Engine
from everytoken_engine import room
from tests.support.real_engine import engine_environment

# As vLLM words them.
SEQUENCES = "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (389). Each ..."
CONTEXT = "ValueError: To serve at least one ... the estimated maximum model length is 110544."
SAMPLER = "RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy ..."
SHARE = (
    "ValueError: Free memory on device cuda:0 (40.0/79.18 GiB) on startup is less than desired "
    "GPU memory utilization (0.9, 71.26 GiB)."
)
BLOCK = (
    "AssertionError: In Mamba cache align mode, block_size (2096) must be <= "
    "max_num_batched_tokens (2048)."
)
PICTURE = (
    "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than "
    "max_num_batched_tokens (2048)."
)


def needing(errors, *flags):
    return Engine("m", flags, env={"FAKE_NEEDS": json.dumps(errors)})


@pytest.mark.parametrize(
    ("error", "option", "value"),
    [
        (SEQUENCES, "--max-num-seqs", "368"),
        (SAMPLER, "--max-num-seqs", "256"),
        (CONTEXT, "--max-model-len", "102400"),
        (SHARE, "--gpu-memory-utilization", "0.45"),
        (BLOCK, "--max-num-batched-tokens", "4096"),
        (PICTURE, "--max-num-batched-tokens", "4096"),
    ],
    ids=["states", "sampler", "context", "share", "block", "picture"],
)
@pytest.mark.slow
async def test_a_refused_default_is_replaced_and_named(fake_vllm, capsys, error, option, value):
    engine = needing({option: error})
    await engine.start()
    await engine.stop()
    _, second = fake_vllm.events("serve")
    assert f"{option}={value}" in second["argv"]
    assert f"starting again with {option} {value}, because" in capsys.readouterr().err
    assert not fake_vllm.survivors()


async def test_several_are_replaced_and_a_later_failure_names_the_last(fake_vllm):
    errors = {"--max-model-len": CONTEXT, "--max-num-seqs": SEQUENCES, "--never": SEQUENCES}
    with pytest.raises(UserError, match=r"exceeds .* This start had --max-num-seqs 368"):
        await needing(errors).start()
    *_, last = starts = fake_vllm.events("serve")
    assert len(starts) == 3
    assert {"--max-model-len=102400", "--max-num-seqs=368"} <= set(last["argv"])


@pytest.mark.parametrize("how", ["flag", "file"])
async def test_the_operators_own_value_is_never_replaced(fake_vllm, tmp_path, how):
    (tmp_path / "c.yaml").write_text("max_num_seqs: 1024\n")
    flags = {"flag": ["--max-num-seqs=1024"], "file": ["--config", str(tmp_path / "c.yaml")]}
    with pytest.raises(UserError, match="exceeds available Mamba cache blocks"):
        await needing({"--never": SEQUENCES}, *flags[how]).start()
    assert len(fake_vllm.events("serve")) == 1


@pytest.mark.parametrize("version", ["0.18.1", "0.21.0", "0.35.0", "0.36.0"])
async def test_false_in_a_config_file_reaches_vllm_or_is_named(
    fake_vllm, tmp_path, monkeypatch, capsys, version
):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    (tmp_path / "c.yaml").write_text("enable-prefix-caching: false\n")
    engine = Engine("m", ["--config", str(tmp_path / "c.yaml")])
    await engine.start()
    await engine.stop()
    is_passed = "--no-enable-prefix-caching" in fake_vllm.events("serve")[0]["argv"]
    is_named = "give --no-enable-prefix-caching" in capsys.readouterr().err
    assert (is_passed, is_named) == (version >= "0.35", version < "0.35")


def test_the_27b_is_reckoned_from_its_config():
    text = SimpleNamespace(
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 16,
        hidden_size=5120,
        intermediate_size=17408,
        vocab_size=248320,
        num_attention_heads=24,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    )
    assert room.parameters(text) == pytest.approx(26.9e9, rel=0.005)

    def on(card_gib):
        cache_bytes = 0.92 * card_gib * 2**30 - 2 * room.parameters(text)
        return room.room(text, cache_bytes=cache_bytes, state_item_bytes=4)

    # vLLM finds 389 blocks on an 80 GB card, and a running sequence takes four at least.
    assert 389 / 4 <= on(79.2).sequences <= 389 <= on(79.2).blocks < 1024
    assert on(139.8).blocks > 1024


@pytest.mark.engine
@pytest.mark.both_vllms
async def test_real_vllm_gets_limits_that_its_cache_can_keep(tmp_path, capsys):
    from tests.plugin.small_models import FOR_THE_INTERPRETER, SmallQwen

    model = SmallQwen(tmp_path / "qwen", FOR_THE_INTERPRETER, "float32", "cpu")
    flags = ["--kv-cache-memory-bytes=512K", "--block-size=16", "--language-model-only"]
    engine = Engine(str(model.folder), flags, env=engine_environment(EVERYTOKEN_KERNELS="off"))
    try:
        await engine.start()
        said = capsys.readouterr().err
        assert "using --max-num-seqs 32, because" in said
        assert ("starting again" in said) == importlib.metadata.version("vllm").startswith("0.18")
        context = int(re.search(r"--max-model-len (\d+), because", said)[1])
        held = int(found[1]) if (found := re.search(r"holds only (\d+)", said)) else context
        assert 512 <= context <= held <= 960  # of 32 blocks, states take one or two, and vLLM one

        async with httpx.AsyncClient(base_url=engine.url, trust_env=False, timeout=120) as client:
            for prompt, status in ((context - 2, 200), (context + 1, 400)):
                body = {"prompt": [9] * prompt, "max_tokens": 2, "ignore_eos": True}
                assert (await client.post("/v1/completions", json=body)).status_code == status
    finally:
        await engine.stop()
