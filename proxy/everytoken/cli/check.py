"""`everytoken check`: name the locked or forbidden settings in a `vllm serve` command."""

import json
import shlex
from collections.abc import Sequence

import typer

from everytoken.errors import UserError
from everytoken.launch.flags import Flags, read_flags
from everytoken.launch.rules import LOCKED_SIZES, Finding, review

app = typer.Typer(add_completion=False)


@app.command(context_settings={"ignore_unknown_options": True})
def check(
    words: list[str] | None = typer.Argument(
        None, metavar="-- FLAGS", help="vLLM flags, or a whole `vllm serve` command."
    ),
    as_json: bool = typer.Option(False, "--json", help="Print the findings as JSON."),
) -> int:
    """Name each locked or forbidden setting among vLLM flags. Exits with 1 if a rule is broken."""
    flags = read_flags(_arguments(words or []))
    findings = review(flags)
    notes = _notes(flags, findings)
    broken = sum(finding.broken for finding in findings)
    if as_json:
        listed = [
            {"name": f.name, "kind": f.kind, "broken": f.broken, "message": _line(f)}
            for f in findings
        ]
        verdict = "fail" if broken else "pass"
        print(json.dumps({"schema": 1, "verdict": verdict, "findings": listed, "notes": notes}))
    else:
        for finding in findings:
            print(f"{'BROKEN' if finding.broken else 'kept':<7} {_line(finding)}")
        for note in notes:
            print(f"note    {note}")
        count = "1 setting breaks" if broken == 1 else f"{broken} settings break"
        print(f"fail: {count} the rules" if broken else "pass: no rule is broken")
    return 1 if broken else 0


def _arguments(words: list[str]) -> Sequence[str]:
    """The part of a pasted command that follows `vllm serve`."""
    if len(words) == 1 and " " in words[0] and "=" not in words[0].split()[0].partition("--")[2]:
        try:  # the whole command in one pair of quotes
            words = shlex.split(words[0].replace("\\\n", " "))
        except ValueError as error:
            raise UserError(f"the command cannot be read: {error}") from None
    if not words:
        raise UserError("nothing to check. Try: everytoken check -- --max-num-seqs 256")
    for index, word in enumerate(words):
        if word.startswith("--"):
            break
        if word in ("serve", "vllm.entrypoints.openai.api_server"):
            return words[index + 1 :]
    return words


def _line(finding: Finding) -> str:
    return str(finding) if finding.broken else finding.spelled


def _notes(flags: Flags, findings: list[Finding]) -> list[str]:
    judged = {f"--{finding.name}" for finding in findings}
    options = [word.partition("=")[0] for word in flags.unknown if word.startswith("-")]
    notes = [
        f"{option} is not an option of vLLM 0.18.1, and was not judged"
        for option in options
        if option not in judged
    ]
    unset = [
        f"--{name} {size}" for name, size in LOCKED_SIZES.items() if name not in flags.settings
    ]
    if unset:
        notes.append(f"a benchmark also needs {' '.join(unset)}, which --profile bench sets")
    return notes + flags.notes
