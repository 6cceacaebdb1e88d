"""`everytoken check`: name what the contest's rules lock or forbid in a `vllm serve` command."""

import json
import os
from pathlib import Path

import typer

from everytoken.errors import UserError, printable
from everytoken.files import read_text
from everytoken.launch.review import review_script
from everytoken.launch.rules import Finding
from everytoken.launch.start_script import Script, read_script, read_words
from everytoken.launch.vllm_options import KNOWN, Options, installed_options

_MAX_SCRIPT_BYTES = 256 << 10


def command(
    words: list[str] | None = typer.Argument(
        None,
        metavar="-- FLAGS",
        help="vLLM flags, a whole `vllm serve` command, or the file of a start script.",
    ),
    vllm: str | None = typer.Option(
        None,
        "--vllm",
        metavar="VERSION",
        help="Read the flags as this vLLM does, such as 0.18. By default, as one that knows them.",
    ),
    as_json: bool = typer.Option(False, "--json", help="Print the findings as JSON."),
) -> int:
    """Check vLLM flags against the contest's rules. Exits with 1 if a rule is broken.

    The rules are those of one public inference contest. A live service need not keep them.
    """
    review = review_script(_script(words or []), _versions(vllm))
    broken = sum(finding.broken for finding in review.findings)
    if as_json:
        findings = [
            {"name": f.name, "kind": f.kind, "broken": f.broken, "message": _line(f)}
            for f in review.findings
        ]
        verdict = "fail" if broken else "pass"
        report = {"schema": 1, "verdict": verdict, "findings": findings, "notes": review.notes}
        print(json.dumps(report))
    else:
        for finding in review.findings:
            print(f"{'BROKEN' if finding.broken else 'kept':<7} {printable(_line(finding))}")
        for note in review.notes:
            print(f"note    {printable(note)}")
        count = "1 setting breaks" if broken == 1 else f"{broken} settings break"
        print(f"fail: {count} the rules" if broken else "pass: no rule is broken")
    return 1 if broken else 0


def _script(words: list[str]) -> Script:
    if not "".join(words).strip():
        raise UserError("nothing to check. Try: everytoken check -- --max-num-seqs 256")
    first, *others = words
    if others or os.path.isdir(first):
        return read_words(words)
    if first.endswith((".yaml", ".yml")) and os.path.exists(first):
        return read_words(["--config", first])
    is_one_word = len(first.split()) == 1
    if os.path.exists(first) or (is_one_word and first.endswith(".sh")):
        return read_script(read_text(Path(first), max_bytes=_MAX_SCRIPT_BYTES), flags_alone=False)
    if is_one_word or "=" in first.split()[0].partition("--")[2]:
        return read_words(words)
    return read_script(first, flags_alone=True)  # the whole command in one pair of quotes


def _versions(asked: str | None) -> list[Options]:
    if asked is None:
        installed = installed_options()
        return sorted(KNOWN, key=lambda each: each is not installed)
    release = asked.partition("+")[0]  # without a vendor's suffix
    named = [each for each in KNOWN if release in (each.version, each.version.rpartition(".")[0])]
    if not named:
        raise UserError(f"--vllm must be {' or '.join(o.version for o in KNOWN)}, not {asked}")
    return named


def _line(finding: Finding) -> str:
    return str(finding) if finding.broken else finding.spelled
