"""Start commands as people write them, read by us and run by bash."""

import subprocess

import pytest

from everytoken.launch.review import review_script
from everytoken.launch.start_script import read_script, read_words
from everytoken.launch.vllm_options import KNOWN

RUNNABLE = [
    "nohup vllm serve m -tp 2 >vllm.log 2>&1 &\nwait",
    "A=1 env B=2 timeout 60 nice -n 5 vllm serve m --seed 1 2>&1 | tee -a log",
    "cd . && exec ./vllm serve m --seed 1 &>>log </dev/null; echo vllm serve other",
    "#!/bin/bash\n# vllm serve old\nset -e\nvllm serve m \\\n  --seed 1 \\\n  -tp 2  # two cards",
    'export M=/models/"a b"\nN=4\nvllm serve "$M" --max-num-seqs ${N}0 --seed=${S:-7} $EMPTY',
    'X="--seed 1"\nX="$X -tp 2"\nX+=" -O3"\nvllm serve m $X',
    'A=(\n  --seed 1  # why\n  -sc \'{"a": "b c"}\'\n)\nA+=(-tp 2)\nvllm serve m "${A[@]}"',
    r"""vllm serve m -cc "{\"a\": \"\$b\"}" --chat-template '<|a|> $b; #c' --x a#b --y ''""",
    """bash -c 'cd . && vllm serve m --seed 1 > log'""",
    "cat > notes <<'EOF'\nit's vllm serve other\nEOF\nvllm serve m > \"log-$(date +%F)\"",
    r"""D="$(cd "$(dirname "$0")" && echo "it's")"; n=$((${#D}+1)); echo $'it\'s'; vllm serve m""",
    'A=a; : "${N:=1}"; vllm serve "${M:-${A}/"b c"}" `# why` --seed $N ${A:+-tp 2} ${EMPTY:+-q x}',
    'case a in\n b) f() { echo "(don\'t)"; } ;;\nesac\nvllm serve m > >(tee "$(echo log)") 2>&1',
    "if true; then\n  ( vllm serve m --seed 1 )\nfi",
]


@pytest.mark.parametrize("text", RUNNABLE)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_we_find_the_arguments_that_bash_gives(tmp_path, text, newline):
    text = f"EMPTY=\n{text}\n"
    (tmp_path / "vllm").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" > arguments\n")
    (tmp_path / "vllm").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    subprocess.run(["bash", "-c", text], cwd=tmp_path, env=env, capture_output=True, check=True)
    serve, *given = (tmp_path / "arguments").read_text().split("\0")[:-1]
    assert serve == "serve"
    assert read_script(text.replace("\n", newline), flags_alone=False).starts == [given]


@pytest.mark.parametrize(
    "command",
    [
        "numactl --cpunodebind=0 --membind 0 /opt/venv/bin/vllm serve m --seed 1",
        "uv run --with vllm vllm serve m --seed 1",
        "python3 -u -m vllm.entrypoints.cli.main serve m --seed 1",
        "python -m vllm.entrypoints.openai.api_server m --seed 1",
        "docker run --gpus all -p 8000:8000 vllm/vllm-openai:v0.18.1 m --seed 1",
        "docker run --entrypoint vllm vllm/vllm-openai serve m --seed 1",
        "srun --gres=gpu:1 $VLLM_BIN serve m --seed 1",
        "everytoken serve m --port 9000 -- --seed 1",
        "nohup vllm serve m \\ --seed 1 > vllm.log 2>&1 &".replace("\\ ", "\\ \n"),
        "m --seed 1",
    ],
)
def test_wrappers_are_left_out(command):
    assert read_script(command, flags_alone=True).starts == [["m", "--seed", "1"]]
    assert read_words(command.split()).starts == [["m", "--seed", "1"]]


def judge(text):
    review = review_script(read_script(text, flags_alone=False), KNOWN)
    return [each.name for each in review.findings if each.broken], "\n".join(review.notes)


def test_what_a_variable_hides_is_noted_and_the_rest_is_judged():
    broken, notes = judge(
        'vllm serve $EARLY "$MODEL" --max-model-len $(cat len) --max-num-seqs 256 -sc "$DRAFTS" '
        '--config $FILE --served-model-name $NAME --seed 1 "$@"'
    )
    assert broken == ["max-num-seqs", "speculative-config"]
    for name in ("$EARLY", "$MODEL", "$(cat...)", "$FILE", "$@"):
        assert f"{name} has no value here" in notes


def test_a_variable_set_in_two_branches_is_noted():
    broken, notes = judge(
        "if a; then N=256; else N=128; fi\nvllm serve m --max-num-seqs $N --max-model-len ${L:-9}"
    )
    assert broken == ["max-model-len"]
    assert "$N is set more than once" in notes and "$L was judged by its default" in notes


def test_every_start_in_a_script_is_judged():
    broken, notes = judge("pkill -f 'vllm serve'\nvllm serve a -q fp8 &\nvllm serve b --dtype half")
    assert broken == ["quantization", "dtype"]
    assert "started 2 times" in notes


def test_flags_alone_may_span_lines_and_end_in_a_backslash():
    assert read_script("--seed 1\n-tp 2 \\", flags_alone=True).starts == [
        ["--seed", "1", "-tp", "2"]
    ]


def test_flags_after_a_comment_are_judged_with_a_warning():
    broken, notes = judge("vllm serve m \\\n  # --seed 1\n  --max-num-seqs 256\n")
    assert broken == ["max-num-seqs"]
    assert "a shell stops there" in notes
