"""Our reading of flags against vLLM's real parser."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from everytoken.errors import UserError
from everytoken.launch import rules, vllm_options
from everytoken.launch.flags import read_flags, write_flags
from everytoken.launch.profiles import NOTICES, apply_profile
from tests.support.real_engine import engine_environment

pytestmark = [pytest.mark.engine, pytest.mark.both_vllms]
OPTIONS = vllm_options.installed_options()

CONFIG = """\
max_num_seqs: 256
max-model-len: 1024
enable_lora: false
enforce-eager: true
enable-chunked-prefill: false
disable-log-stats: false
served-model-name: [a, b]
speculative-config: {method: ngram, num_speculative_tokens: 2}
compilation-config.mode: 0
"""
ACCEPTED = [
    "--max-num-seqs 256 --max_model_len=4K --max-num-batched_tokens 1.5k",
    "--max-num-se 1 --max-num-seqs=2 --gpu-mem=0.5 --max_num_b 3",
    "--hf-overrides.a 4k --hf-overrides.b=2.5m --hf-overrides.c+ 4K --hf-overrides.d 1.5K",
    "--max-model-len -1 --seed -5",
    "-q fp8 -tp 2 -pp=2",
    "-qfp8 -O3",
    "-q=fp8 -O=1",
    "--enable-chunked-prefill --no-enable_chunked_prefill --no-enforce --enforce-e",
    "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
    '--speculative-config.method=mtp --speculative-config \'{"model": "x"}\'',
    "--speculative-c.method ngram",
    "--hf-overrides.text_config.rope.factor 1.5 --hf-overrides.text_config.layers=8",
    "--hf-overrides.a '{\"b\": 1}' --hf-overrides.a.c -2",
    "-cc.custom_ops+ all,-rms_norm -cc.custom_ops+=+silu_and_mul -cc.cudagraph_mode=NONE",
    "-cc.mode=0 --compilation-config.backend eager",
    "--served-model-name a b.c --api-key=k1 --chat-template ./a_b.jinja --hf-token",
    "--chat-template '{{ a.b }} x=1' --download-dir=a_b.c",
    "--middleware a.b --middleware=c.d --cudagraph-capture-sizes 1 2 4",
    "--config CONFIG",
    "--max-num-seqs 128 --config CONFIG --no-enforce-eager --speculative-config.method mtp",
    "--config CONFIG --compilation-config.backend eager",
    "--config CONFIG -cc '{\"mode\": 3}'",
]
if OPTIONS.has_inverses:
    ACCEPTED += [
        """-sc '{"method": "mtp"}' --device-memory-utilization 0.5 --spec-tokens 3""",
        "-sc.method mtp --disable-prefix-caching --enable-custom-all-reduce",
        "--disable-lora --enable-lora --no-disable-sliding-window --disable-chunked-prefill",
    ]
elif OPTIONS is vllm_options.OLDEST:
    ACCEPTED += ["--quant fp8 -O 2 --max-num-s 1 --async-sch"]
REFUSED = ["--max-num 1", "--max-num-seqs", "--enforce-eager=1", "--served-model-name=a b"]
# Touched by a rule, and broken exactly if vLLM reads another number than the locked one.
SIZES = ["32768", "32K", "32k", "32.768k", "+32768", "32_768", "' 32768'", "auto", "032768"]


def ours(line):
    flags = read_flags(line)
    return [flags.model, *write_flags(flags.settings)]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """vLLM's options, and its reading of each line as typed and as we write it back."""
    folder = tmp_path_factory.mktemp("parser")
    (folder / "c.yaml").write_text(CONFIG)
    lines = {}
    for text in [*ACCEPTED, *REFUSED, *(f"--max-model-len {size}" for size in SIZES)]:
        lines[text] = ["m", *shlex.split(text.replace("CONFIG", str(folder / "c.yaml")))]
        if text in ACCEPTED:
            lines[f"ours: {text}"] = ours(lines[text])
    for profile in NOTICES:
        lines[profile] = ["m", *write_flags(apply_profile(profile, read_flags(["qwen3"])).settings)]
    program = Path(__file__).with_name("real_parser.py")
    subprocess.run(
        [sys.executable, program, folder / "out.json"],
        input=json.dumps(list(lines.values())).encode(),
        cwd=folder,
        env=engine_environment(),
        check=True,
    )
    result = json.loads((folder / "out.json").read_text())
    return {"options": result["options"], **dict(zip(lines, result["parsed"], strict=True))}


def long_name(option):
    return next(word[2:] for word in option["spellings"] if word.startswith("--"))


def test_our_table_of_options_is_vllms(vllm):
    shapes = {
        "switch": OPTIONS.switches,
        "0": OPTIONS.bare,
        "+": OPTIONS.lists,
        "?": OPTIONS.optional,
        "None": OPTIONS.values,
    }
    known = {name: shape for shape, names in shapes.items() for name in names}
    assert known == {long_name(option): option["shape"] for option in vllm["options"]}
    short = {long_name(o): s for o in vllm["options"] for s in o["spellings"] if s[1] != "-"}
    assert short == OPTIONS.short


def test_the_rules_name_real_options_and_every_scheduler_setting(vllm):
    scheduler = {long_name(o) for o in vllm["options"] if o["group"] == "SchedulerConfig"}
    known = [options.names for options in vllm_options.KNOWN]
    assert scheduler and scheduler <= set(rules._RULES) <= set().union(*known)


@pytest.mark.parametrize("text", ACCEPTED)
def test_vllm_reads_our_form_as_it_reads_the_users(vllm, text):
    assert vllm[text] is not None
    assert vllm[f"ours: {text}"] == vllm[text]


@pytest.mark.parametrize("text", REFUSED)
def test_we_refuse_what_vllm_refuses(vllm, text):
    assert vllm[text] is None
    with pytest.raises(UserError):
        read_flags(["m", *shlex.split(text)])


@pytest.mark.parametrize("size", SIZES)
def test_a_size_means_to_us_what_it_means_to_vllm(vllm, size):
    text = f"--max-model-len {size}"
    is_kept = not rules.breaches(read_flags(shlex.split(text)))
    assert is_kept == (vllm[text]["max_model_len"] == "32768")


@pytest.mark.parametrize("profile", NOTICES)
def test_vllm_accepts_each_profile(vllm, profile):
    assert vllm[profile] is not None
