"""`everytoken check`, as typed."""

import importlib.metadata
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
        "--device-memory-utilization 0.9 --disable-prefix-caching --disable-lora",
        "vllm serve awq-lab/print4-27B",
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
        ("--enable-return-routed-experts", "enable-return-routed-experts", "locked"),
        ("--chat-template t.jinja", "chat-template", "locked"),
        ("--override-generation-config.max_new_tokens 9", "override-generation-config", "locked"),
        ('--speculative-config \'{"method": "mtp"}\'', "speculative-config", "forbidden"),
        ("--speculative_config.method=ngram", "speculative-config", "forbidden"),
        ("""-sc '{"method":"mtp"}'""", "speculative-config", "forbidden"),
        ("-sc.method mtp --calculate-kv-scales", "speculative-config", "forbidden"),
        ("--spec-method mtp", "spec-method", "forbidden"),
        ("--disable-chunked-prefill", "enable-chunked-prefill", "locked"),
        ("--max-num-scheduled-tokens 512", "max-num-scheduled-tokens", "locked"),
        ("--quantization-config.linear fp8", "quantization-config", "forbidden"),
        ("vllm serve Qwen/Qwen3.5-27B-FP8", "model", "forbidden"),
        ("vllm serve org/model.w8a8", "model", "forbidden"),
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
        ("-- --config date.yaml", "date.yaml: day is out of range"),
        ("-- --config aliases.yaml", "aliases make more than"),
        ("-- --config merges.yaml", "aliases make more than"),
        ("-- --config loop.yaml", "aliases make more than"),
        ("-- --config deep.yaml", "nested too deeply"),
        ("-- --config brackets.yaml", "nested too deeply"),
        ("--vllm 0.20 -- --seed 1", "--vllm must be 0.18.1 or 0.21.0 or 0.35.0 or 0.36.0"),
        ("-- missing.sh", "cannot read missing.sh"),
        ("-- bench.sh", "no command that starts vLLM"),
        ("-- deep.sh", "nested too deeply"),
        ("-- doubling.sh", "variables make more than"),
        ("""-- "vllm serve m --seed '1" """, "no closing quotation"),
        ("-- --config a.yaml --config=b.yaml", "only one --config file"),
        ("-- --config c.json", "only a .yaml or .yml file"),
    ],
)
def test_what_cannot_be_read_is_an_error_and_never_a_pass(check, tmp_path, flags, message):
    (tmp_path / "bad.yaml").write_text("a: 1\nb: c: d\n")
    (tmp_path / "list.yaml").write_text("- a\n")
    (tmp_path / "date.yaml").write_text("revision: 2026-02-30\n")
    for name, value in {"aliases": "[{0}, {0}]", "merges": "{{<<: [{0}, {0}]}}"}.items():
        lines = [f"a{n}: &a{n} " + value.format(f"*a{n - 1}") for n in range(1, 40)]
        (tmp_path / f"{name}.yaml").write_text("\n".join(["a0: &a0 {b: c}", *lines]))
    (tmp_path / "loop.yaml").write_text("a: &a [*a]\n")
    (tmp_path / "deep.yaml").write_text("- " * 2000)
    (tmp_path / "brackets.yaml").write_text("a: " + "[" * 33 + "]" * 33)
    (tmp_path / "bench.sh").write_text("vllm bench serve --model m\n")
    (tmp_path / "deep.sh").write_text("$(" * 5000)
    (tmp_path / "doubling.sh").write_text("A=a\n" + "A=$A$A\n" * 60)
    code, output = check(flags)
    assert code == 2
    assert message in output
    assert len(output.splitlines()) == 1


def test_it_says_whose_rules_they_are_and_the_way_round(check):
    notes = json.loads(check("--json -- --max-num-seqs 256")[1])["notes"]
    assert "contest" in notes[-1] and "without --profile bench" in notes[-1]


def test_a_checkpoint_that_was_not_seen_is_noted(check, tmp_path):
    (tmp_path / "named-fp8").mkdir()
    (tmp_path / "named-fp8/config.json").write_text('{"model_type": "qwen3_5"}')
    assert "config.json was not seen" in check("-- vllm serve Qwen/Qwen3.5-27B")[1]
    code, output = check("-- vllm serve named-fp8")
    assert code == 0 and "not seen" not in output


def test_where_the_versions_differ_it_says_so(check):
    code, output = check("-- -dc 2")  # to 0.18.1, short for -dcp
    assert code == 0
    assert "as vLLM 0.35.0 reads this, --diffusion-config 2 is locked" in output
    assert check("--vllm 0.35 -- -dc 2")[0] == 1


@pytest.mark.parametrize(("version", "code"), [("0.18", 0), ("0.21.0+das", 0), ("0.35", 1)])
def test_false_in_a_config_file_counts_where_vllm_reads_it(
    check, tmp_path, monkeypatch, version, code
):
    (tmp_path / "c.yaml").write_text("enable-chunked-prefill: false\n")
    result, output = check(f"--vllm {version} c.yaml")
    assert result == code
    assert ("ignores `enable-chunked-prefill: false`" in output) == (code == 0)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    assert check("c.yaml")[0] == code


@pytest.mark.parametrize(
    "flags",
    ["--enable-prefill-hold", "--prefill-hold-max-wait 2", "--prefill-hold-ttft-weight 0.5"],
)
def test_the_schedulers_newest_options_are_locked(check, flags):
    code, output = check(f"-- {flags}")
    assert code == 1 and f"{flags} is locked: scheduler" in output


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("export EVERYTOKEN_STEPS_KEY=s3cret\nvllm serve m", 1),
        ("EVERYTOKEN_MAX_GAP=0.1 vllm serve m", 1),
        ("docker run --env=EVERYTOKEN_STEPS_KEY=$K vllm/vllm-openai m", 1),
        ("everytoken serve m --max-gap 0.1", 1),
        ("EVERYTOKEN_STEPS_KEY=off EVERYTOKEN_KERNELS=all vllm serve m", 0),
        ("echo EVERYTOKEN_MAX_GAP=1; vllm serve m", 0),
    ],
)
def test_our_own_ways_into_the_scheduler_are_forbidden(check, tmp_path, script, code):
    (tmp_path / "start.sh").write_text(script)
    result, output = check("start.sh")
    assert result == code and "s3cret" not in output
    assert ("enters the scheduler" in output) == bool(code)


def test_a_script_or_a_config_file_is_named_alone(check, tmp_path):
    (tmp_path / "c.yaml").write_text("max-num-seqs: 256\n")
    (tmp_path / "start").write_bytes(b"\xef\xbb\xbfvllm serve m \\\r\n --config c.yaml &\r\n")
    for name in ("c.yaml", "start"):
        code, output = check(name)
        assert code == 1 and "--max-num-seqs 256 (in c.yaml) is locked" in output


def test_control_characters_stay_text(check):
    assert "\\x1b[2J" in check("-- --chat-template \x1b[2J")[1]
