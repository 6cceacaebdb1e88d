"""Where the operator gave no value and vLLM's default cannot fit, the engine starts even so."""

import importlib.metadata
import json

import pytest

from everytoken.errors import UserError
from everytoken.launch.engine import Engine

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
