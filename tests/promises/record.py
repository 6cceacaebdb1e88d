"""Has a release write the files that it stores, and lists its interface, for the tests beside this.

Usage: PYTHONPATH=RELEASE_CHECKOUT/proxy python -m tests.promises.record
"""

import json
import shutil
import tempfile
from pathlib import Path

import everytoken
from everytoken.cli.main import _COMMANDS
from tests.promises import interface

GATE = """\
name = "mine"

[limits]
ttft_p99_ratio = 1.25

[tiers.long]
weight = 60
prompt_tokens = [20, 400]

[tiers.short]
weight = 40
prompt_tokens = [0, 20]

[score]
parity = 0.5

[accuracy]
tasks = ["hotpotqa"]
"""


def write_inputs(folder):
    (folder / "gate.toml").write_text(GATE)
    (folder / "predictions").mkdir()
    questions = [
        {"context": f"Text {n}.", "input": "Which city?", "answers": [city]}
        for n, city in enumerate(["Paris", "Paris", "Paris", "Rome"])
    ]
    predictions = [{"pred": "Paris", "answers": each["answers"]} for each in questions]
    for path, rows in {
        "hotpotqa.jsonl": questions,
        "predictions/hotpotqa.jsonl": predictions,
    }.items():
        (folder / path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def record(folder, scratch):
    """Return the interface, and leave the stored files in `folder`."""
    write_inputs(folder)
    facts = {"options": interface.observe_options(_COMMANDS)}
    facts["proxy"] = interface.observe_proxy(folder / "traces")
    shell = interface.Shell(folder, scratch / "vllm")
    shell.run(interface.SWEEP).check_returncode()
    shutil.copy(folder / "sweep/baseline/accuracy/accuracy.json", folder)
    for mode in ("shape", "full"):
        interface.record_traffic(folder / mode, mode)
        facts[f"replay {mode}"], prompts = interface.observe_replay(shell, mode, f"{mode}-replayed")
        (folder / f"{mode}-prompts.json").write_text(json.dumps(prompts) + "\n")
        shell.run(f"export {mode} --format mooncake --out {mode}-mooncake.jsonl").check_returncode()
    shell.run("export full --format episodes --out episodes.jsonl").check_returncode()
    for log in folder.rglob("*.log"):  # they name this machine's paths, and no command reads them
        log.unlink()
    shell.folder = shutil.copytree(folder, scratch / "copy")
    return facts | {line: shell.observe(line) for line in interface.COMMANDS}


def shortest(facts):
    """A key with its type says all that the key alone does."""
    return sorted(facts - {fact.rpartition(": ")[0] for fact in facts})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        stored = Path(name, "stored")
        stored.mkdir()
        promised = {key: shortest(each) for key, each in record(stored, Path(name)).items()}
        (stored / "interface.json").write_text(json.dumps(promised, indent=0) + "\n")
        shutil.copytree(stored, Path(__file__).with_name("releases") / everytoken.__version__)
