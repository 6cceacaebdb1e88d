"""Judges start commands by the contest's rules, and says what could not be seen."""

from collections.abc import Sequence
from dataclasses import dataclass

from everytoken.errors import UserError
from everytoken.launch import rules
from everytoken.launch.flags import Flags, read_flags
from everytoken.launch.rules import Finding
from everytoken.launch.start_script import Script
from everytoken.launch.vllm_options import Options

_WHOSE_RULES = (
    "these are the rules of one public contest. A live service need not keep them: "
    "`serve` without --profile bench, and `sweep` with --no-rules, apply none"
)


@dataclass(frozen=True)
class Review:
    findings: list[Finding]
    notes: list[str]


def review_script(script: Script, versions: Sequence[Options]) -> Review:
    findings = rules.review_variables(script.variables)
    notes = [f"vLLM is started {len(script.starts)} times, and all were judged"]
    notes = notes * (len(script.starts) > 1) + script.notes
    for arguments in script.starts:
        each = _review_start(arguments, versions, variables=script.unseen)
        findings += each.findings
        notes += each.notes
    return Review(list(dict.fromkeys(findings)), list(dict.fromkeys([*notes, _WHOSE_RULES])))


def _review_start(
    arguments: list[str], versions: Sequence[Options], variables: list[str]
) -> Review:
    """The version that knows most of the options reads the command; of equals, the first."""
    variables = [name for name in variables if any(name in word for word in arguments)]
    readings = _readings(arguments, versions, variables)
    version = min(readings, key=lambda each: len(_unknown_options(readings[each])))
    flags = readings.pop(version)
    findings = _seen(rules.review(flags), variables)
    notes = [f"{name} has no value here, so what it holds was not judged" for name in variables]
    named = {finding.name for finding in findings if finding.broken}
    for other_version, other in readings.items():
        more = [each for each in _seen(rules.breaches(other), variables) if each.name not in named]
        if _unknown_options(flags):  # the options are of several versions
            findings += more
        elif not _unknown_options(other):
            notes += [f"as vLLM {other_version} reads this, {finding}" for finding in more]
        else:
            continue
        named |= {finding.name for finding in more}
    judged = {f"--{finding.name}" for finding in findings}
    notes += [
        f"{option} is not an option of vLLM {' or '.join(o.version for o in versions)}, "
        "and was not judged"
        for option in _unknown_options(flags)
        if option not in judged and all(option in _unknown_options(o) for o in readings.values())
    ]
    if flags.model and not rules.model_config(flags.model):
        notes.append(
            f"{flags.model} is no model folder on this machine, so its config.json was not seen: "
            "a quantised checkpoint, or one with drafts of its own, breaks the rules"
        )
    sizes = rules.LOCKED_SIZES.items()
    if unset := [f"--{name} {size}" for name, size in sizes if name not in flags.settings]:
        notes.append(f"a benchmark also needs {' '.join(unset)}, which --profile bench sets")
    return Review(findings, notes + flags.notes)


def _readings(
    arguments: list[str], versions: Sequence[Options], variables: list[str]
) -> dict[str, Flags]:
    unseen = [word for word in arguments if any(name in word for name in variables)]
    unseen += [word.partition("=")[2] for word in unseen if word.startswith("--config=")]
    readings, errors = {}, []
    for options in versions:
        try:
            readings[options.version] = read_flags(arguments, options=options, unseen=unseen)
        except UserError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    return readings


def _seen(findings: list[Finding], variables: list[str]) -> list[Finding]:
    """A setting whose value is unknown is judged only if no value would keep its rule."""
    return [
        finding
        for finding in findings
        if not any(name in finding.spelled for name in variables)
        or rules.takes_no_value(finding.name)
    ]


def _unknown_options(flags: Flags) -> list[str]:
    return [word.partition("=")[0] for word in flags.unknown if word.startswith("-")]
