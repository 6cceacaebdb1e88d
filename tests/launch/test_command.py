"""What the engine is started with: profiles, paths, hardware and refusals."""

import json

import pytest

from everytoken.errors import UserError
from everytoken.launch.command import plan_launch
from everytoken.launch.flags import read_flags
from everytoken.launch.hardware import choose_hardware
from everytoken.launch.rules import breaches

CPU = {"EVERYTOKEN_CPU": "1"}


def plan(model, *flags, profile=None, **env):
    return plan_launch(model, flags, profile, {**CPU, **env})


def test_bench_starts_with_the_locked_flags_and_passes_its_own_check():
    launch = plan("Qwen/Qwen3.5-27B", "--block-size", "32", profile="bench")
    command = launch.command(1234)
    assert {
        *("--max-model-len=32768", "--max-num-seqs=128", "--max-num-batched-tokens=4096"),
        *("--dtype=bfloat16", "--gpu-memory-utilization=0.95", "--reasoning-parser=qwen3"),
        *("--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder", "--block-size=32"),
        *("--host=127.0.0.1", "--port=1234"),
    } <= set(command)
    assert not breaches(read_flags(command[command.index("serve") + 1 :]))


def test_bench_gives_qwens_parsers_only_to_qwen(tmp_path):
    assert "reasoning-parser" not in plan("org/llama", profile="bench").settings
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5"}')
    assert plan(str(tmp_path), profile="bench").settings["reasoning-parser"] == "qwen3"


def test_the_users_flags_override_a_profiles_defaults():
    assert plan("m", "--no-enforce-eager", profile="dev").settings["enforce-eager"] is False
    assert (
        plan("m", "--gpu-mem", "0.8", profile="bench").settings["gpu-memory-utilization"] == "0.8"
    )


@pytest.mark.parametrize(
    ("model", "flags", "profile", "message"),
    [
        ("m", ["--max_num_seqs=256"], "bench", "bench refuses: --max-num-seqs 256 is locked"),
        ("m", ["-q", "fp8"], "bench", "--quantization fp8 is forbidden"),
        ("m", [], "fast", "no profile 'fast': choose bench or dev"),
        ("m", ["--host", "0.0.0.0"], None, "stays on loopback"),
        ("m", ["--por=9"], None, "stays on loopback"),
        ("m", ["--uds", "x"], None, "plain HTTP"),
        ("m", ["--model", "n"], None, "two models"),
        ("m", ["--dtype"], None, "expected one argument"),
        ("m", ["--max-num", "1"], None, "ambiguous"),
        ("m", ["stray"], None, "belongs to no option"),
        ("m", ["--config", "absent.yaml"], None, "absent.yaml: No such file"),
        ("./absent", [], None, "no such model folder"),
        ("", [], None, "is not a model"),
    ],
)
def test_bad_settings_are_refused_in_one_line(model, flags, profile, message):
    with pytest.raises(UserError, match=message) as caught:
        plan(model, *flags, profile=profile)
    assert "\n" not in str(caught.value)


def test_relative_paths_survive_the_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("model", "adapter", "auto", "cache"):
        (tmp_path / folder).mkdir()
    (tmp_path / "chat.jinja").touch()
    (tmp_path / "serve.yaml").write_text("chat_template: chat.jinja\ngeneration-config: auto\n")
    launch = plan(
        "model",
        *("--config", "serve.yaml", "--download-dir", "new", "--tokenizer", "org/name"),
        *("--lora-modules", "a=adapter", '{"name": "adapter", "path": "adapter"}'),
        *("--profiler-config.torch_profiler_dir", "profiles", "--dtype", "auto"),
        *("--vendor-table=./table", "--vendor-mode", "auto"),
        PYTHONPATH="site:/opt/site",
        HF_HOME="cache",
    )
    settings = launch.settings
    assert (launch.model, launch.served_name) == (f"{tmp_path}/model", "model")
    assert settings["chat-template"] == f"{tmp_path}/chat.jinja"
    assert settings["download-dir"] == f"{tmp_path}/new"
    assert settings["lora-modules"][0] == f"a={tmp_path}/adapter"
    assert json.loads(settings["lora-modules"][1])["name"] == "adapter"
    assert json.loads(settings["lora-modules"][1])["path"] == f"{tmp_path}/adapter"
    assert json.loads(settings["profiler-config"]) == {"torch_profiler_dir": f"{tmp_path}/profiles"}
    untouched = [settings[name] for name in ("tokenizer", "dtype", "generation-config")]
    assert untouched == ["org/name", "auto", "auto"]
    assert launch.unknown == [f"--vendor-table={tmp_path}/table", "--vendor-mode", "auto"]
    assert launch.env["PYTHONPATH"] == f"{tmp_path}/site:/opt/site"
    assert launch.env["HF_HOME"] == f"{tmp_path}/cache"


def test_the_users_own_choices_stand():
    launch = plan("m", "--served-model-name", "a", "b", EVERYTOKEN_KERNELS="")
    assert (launch.served_name, launch.env["EVERYTOKEN_KERNELS"]) == ("a", "")
    assert plan("m").env["VLLM_HOST_IP"] == "127.0.0.1"
    assert plan("m", NCCL_SOCKET_IFNAME="ib0").env["NCCL_SOCKET_IFNAME"] == "ib0"
    one_machine = {"VLLM_HOST_IP", "NCCL_SOCKET_IFNAME", "_EVERYTOKEN_LOOPBACK"}
    assert one_machine <= {*plan("m").env} and not one_machine & {*plan("m", "--nnodes", "2").env}


def machine(root, *files, pci=()):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for index, (vendor, kind) in enumerate(pci):
        device = root / f"sys/bus/pci/devices/{index}"
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")
    return root


@pytest.mark.parametrize(
    ("files", "pci", "expected"),
    [
        ([], [], "the CPU, because"),
        ([], [("0x1d94", "0x060000"), ("0x10de", "0x040300")], "the CPU, because"),
        (["dev/nvidia3"], [], "an NVIDIA card"),
        (["dev/kfd"], [], "a ROCm card"),
        (["dev/kfd", "dev/mkfd"], [], "a Hygon DCU"),
        ([], [("0x10de", "0x030200")], "an NVIDIA card whose driver is not loaded"),
        ([], [("0x1002", "0x120000")], "a ROCm card whose driver is not loaded"),
        ([], [("0x1d94", "0x0b4000")], "a Hygon DCU whose driver is not loaded"),
    ],
)
def test_any_trace_of_a_card_rules_out_the_cpu(tmp_path, files, pci, expected):
    root = machine(tmp_path, *files, pci=pci)
    hardware = choose_hardware({}, root)
    assert hardware.description.startswith(expected)
    assert hardware.is_cpu == expected.startswith("the CPU")
    assert choose_hardware({"EVERYTOKEN_CPU": "1"}, root).is_cpu
    assert not choose_hardware({"EVERYTOKEN_CPU": "0"}, root).is_cpu


def test_an_unclear_cpu_setting_is_refused():
    with pytest.raises(UserError, match="must be 1 or 0"):
        choose_hardware({"EVERYTOKEN_CPU": "yes"})
