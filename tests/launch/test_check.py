"""`everytoken check`, as typed."""

import json
import shlex
import sys

import pytest

from everytoken.cli.main import main

SERVICE = (
    "vllm serve Qwen/Qwen3.5-27B --served-model-name Qwen3.5-27B --max-model-len 32768 "
    "--max-num-seqs 128 --max-num-batched-tokens 4096 --dtype bfloat16 --port 8001 "
    "--gpu-memory-utilization 0.95 --reasoning-parser qwen3 --enable-auto-tool-choice "
    "--tool-call-parser qwen3_coder --default-chat-template-kwargs '{\"enable_thinking\": false}'"
)


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["everytoken", "check", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "flags",
    [
        SERVICE,
        shlex.quote(SERVICE),
        f"VLLM_NO_USAGE_STATS=1 {SERVICE}",
        "--block-size 32 --kv-cache-dtype fp8 -tp 2 -O3 -cc.cudagraph_mode=FULL",
        "--max-model-len 32K --max-num-batched-tokens=4K",
        "--max-num-seqs 256 --max-num-seqs 128",
        "--enable-lora --no-enable-lora --quantization None --scheduling-policy fcfs",
    ],
)
def test_what_the_rules_allow_passes(check, flags):
    code, output = check(f"-- {flags}")
    assert (code, output.splitlines()[-1]) == (0, "pass: no rule is broken")


@pytest.mark.parametrize(
    ("flags", "name", "kind"),
    [
        ("--max-num-seqs 256", "max-num-seqs", "locked"),
        ("--max_num_seqs=256", "max-num-seqs", "locked"),
        ("--max-num-s 256", "max-num-seqs", "locked"),
        ("--max-model-len 32k", "max-model-len", "locked"),
        ("--max-model-len -1", "max-model-len", "locked"),
        ("--no-enable-chunked-prefill", "enable-chunked-prefill", "locked"),
        ("--async-scheduling", "async-scheduling", "locked"),
        ("--stream-interval 8", "stream-interval", "locked"),
        ("--served-model-name other", "served-model-name", "locked"),
        ("--chat-template t.jinja", "chat-template", "locked"),
        ("--override-generation-config.max_new_tokens 9", "override-generation-config", "locked"),
        ('--speculative-config \'{"method": "mtp"}\'', "speculative-config", "forbidden"),
        ("--speculative_config.method=ngram", "speculative-config", "forbidden"),
        ("--num-speculative-tokens 3", "num-speculative-tokens", "forbidden"),
        ("-qfp8", "quantization", "forbidden"),
        ("--dtype float16", "dtype", "forbidden"),
        ("--hf-overrides.text_config.num_hidden_layers 8", "hf-overrides", "forbidden"),
        ("--scheduler-cls my.Scheduler", "scheduler-cls", "forbidden"),
        ("--lora-modules a=b", "lora-modules", "forbidden"),
    ],
)
def test_each_breach_is_named(check, flags, name, kind):
    code, output = check(f"--json -- {flags}")
    broken = [(f["name"], f["kind"]) for f in json.loads(output)["findings"] if f["broken"]]
    assert (code, broken) == (1, [(name, kind)])


@pytest.mark.parametrize("spelling", ["--config c.yaml", "--config=c.yaml"])
def test_a_config_file_is_read_and_the_command_line_wins(check, tmp_path, spelling):
    text = "\ufeffmax_num_seqs: 256\r\nmax-model-len: 9\r\nspeculative-config:\r\n  method: mtp\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode())
    code, output = check(f"-- --max-model-len 32768 {spelling}")
    assert code == 1
    assert "BROKEN  --max-num-seqs 256 (in c.yaml) is locked: it must be 128" in output
    assert "kept    --max-model-len 32768" in output
    assert "fail: 2 settings break the rules" in output
    assert ("ignores --config=FILE" in output) == ("=" in spelling)


def test_a_quantised_checkpoint_is_named(check, tmp_path):
    (tmp_path / "awq").mkdir()
    (tmp_path / "awq/config.json").write_text('{"quantization_config": {"bits": 4}}')
    code, output = check("-- vllm serve awq")
    assert code == 1
    assert "quantization_config (in awq/config.json) is forbidden" in output


def test_unknown_and_missing_flags_are_noted(check):
    code, output = check("-- --vendor-mode 2 --max-num-seqs 128")
    assert code == 0
    assert "--vendor-mode is not an option of vLLM 0.18.1" in output
    assert "also needs --max-model-len 32768 --max-num-batched-tokens 4096," in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to check"),
        ("-- --max-num-seqs", "expected one argument"),
        ("-- --speculative-config.method", "expected one argument"),
        ("-- --spec.method ngram", "ambiguous option"),
        ("-- --config bad.yaml", "bad.yaml, line 2:"),
        ("-- --config list.yaml", "expected lines of `option: value`"),
        ("-- --config c.json", "only a .yaml or .yml file"),
    ],
)
def test_what_cannot_be_read_is_an_error_and_never_a_pass(check, tmp_path, flags, message):
    (tmp_path / "bad.yaml").write_text("a: 1\nb: c: d\n")
    (tmp_path / "list.yaml").write_text("- a\n")
    code, output = check(flags)
    assert code == 2
    assert message in output
    assert len(output.splitlines()) == 1
