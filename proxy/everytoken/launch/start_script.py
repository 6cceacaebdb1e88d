"""Finds vLLM's arguments in a shell command or a start script. It runs nothing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePath

from everytoken.errors import UserError
from everytoken.launch.shell import Shell

_OPERATOR = re.compile(r"\d*[<>]|&>|[;&|]+$")
_ONLY_MENTIONS = ("echo", "printf", "grep", "pgrep", "pkill")


@dataclass
class Script:
    starts: list[list[str]] = field(default_factory=list)  # the arguments of each `vllm serve`
    unseen: list[str] = field(default_factory=list)  # what stands in them for unknown values
    notes: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # the plugin's, where it sets them


def read_words(words: Sequence[str]) -> Script:
    """A command that a shell has already split, or its flags alone."""
    kept = [word for word in words if word.strip() != "\\"]
    end = next((at for at, word in enumerate(kept) if _ends_command(word)), len(kept))
    return _script([kept[:end]], Shell(), flags_alone=True)


def read_script(text: str, *, flags_alone: bool) -> Script:
    """With `flags_alone`, one command that names no vLLM is taken for its arguments."""
    try:
        return _read_script(text, flags_alone=flags_alone)
    except RecursionError:
        raise UserError("the command cannot be read: it is nested too deeply") from None


def _read_script(text: str, *, flags_alone: bool) -> Script:
    shell = Shell()
    commands: list[list[str]] = []
    notes = []
    for words in shell.commands(text):
        if commands and re.match(r"--|-[a-zA-Z]{2}", words[0]):  # not the -f of [[ a && -f b ]]
            notes.append(f"the line before {words[0]} does not end in \\, so a shell stops there")
            commands[-1] += words
        else:
            commands.append(words)
    script = _script(commands, shell, flags_alone=flags_alone)
    script.notes += notes
    return script


def _script(commands: list[list[str]], shell: Shell, *, flags_alone: bool) -> Script:
    starts = list(_starts(commands, shell))
    if not starts and not (flags_alone and len(commands) == 1):
        raise UserError("found no command that starts vLLM, such as `vllm serve MODEL`")
    starts = starts or commands
    arguments = " ".join(word for start in starts for word in start)
    return Script(
        starts=starts,
        unseen=list(shell.unseen),
        notes=[doubt for value, doubt in shell.doubts.items() if value in arguments],
        variables=_plugin_variables(commands, shell),
    )


def _plugin_variables(commands: list[list[str]], shell: Shell) -> dict[str, str]:
    """Set on a line of their own, before a command, for `env` or `docker -e`, or by our option."""
    found = {name: " ".join(value) for name, value in shell.variables.items()}
    for words in commands:
        if not words or words[0] in _ONLY_MENTIONS:
            continue
        for word, following in pairwise([*words, ""]):
            name, equals, value = re.sub(r"^(--env=|-e)", "", word).partition("=")
            if name == "--max-gap":
                found["EVERYTOKEN_MAX_GAP"] = value if equals else following
            elif equals:
                found[name] = value
    return {name: value for name, value in found.items() if name.startswith("EVERYTOKEN_")}


def _starts(commands: Iterable[list[str]], shell: Shell) -> Iterator[list[str]]:
    """The arguments of each command that starts vLLM, under whatever wrappers."""
    for words in commands:
        if not words or words[0] in _ONLY_MENTIONS:
            continue
        if (arguments := _vllm_arguments(words)) is not None:
            yield arguments
            continue
        for option, inner in pairwise(words):
            if re.fullmatch(r"-[a-z]*c", option) and "vllm" in inner.lower():  # bash -c '...'
                yield from _starts(shell.commands(inner), shell)


def _ends_command(word: str) -> bool:
    """A chat template may begin with `<` too, but a file's name has no spaces or brackets."""
    operator = _OPERATOR.match(word)
    return bool(operator and re.fullmatch(r"[>&]?[\w./-]*", word[operator.end() :]))


def _vllm_arguments(words: list[str]) -> list[str] | None:
    for at, word in enumerate(words):
        program = PurePath(words[at - 1]).name.lower() if at else "vllm"
        rest = words[at + 1 :]
        if word == "serve" and program == "everytoken":
            model = [first for first in rest[:1] if not first.startswith("-")]
            return model + (rest[rest.index("--") + 1 :] if "--" in rest else [])
        if word == "serve" and ("vllm" in program or program.startswith("$")):
            return rest
        if re.search(r"vllm[./]entrypoints[./]openai[./]api_server(\.py)?$", word):
            return rest
    # vLLM's own image has `vllm serve` for its entry point.
    image = next((at for at, word in enumerate(words) if "vllm/vllm-openai" in word), None)
    is_plain_run = "run" in words[:image] and not any(w.startswith("--entrypoint") for w in words)
    return words[image + 1 :] if image is not None and is_plain_run else None
