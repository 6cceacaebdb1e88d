"""Reads `vllm serve` flags the way vLLM does, without importing it, and writes them back.

Every spelling comes to one form, so the rules see the settings that the engine will run with.
"""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from everytoken.errors import UserError
from everytoken.launch import vllm_options

# A switch is a bool, an option with several values a list, and anything else its text.
Value = bool | str | list[str]

_REPEATABLE = "middleware"  # the one option whose repeats add up


@dataclass(frozen=True)
class Flags:
    """The outcome of a command line: of two values for one option, the one that vLLM keeps."""

    settings: dict[str, Value] = field(default_factory=dict)  # by full name, without dashes
    model: str | None = None
    unknown: list[str] = field(default_factory=list)  # a vendor's options, or mistakes, as typed
    sources: dict[str, str] = field(default_factory=dict)  # the config file behind a setting
    notes: list[str] = field(default_factory=list)


def read_flags(arguments: Sequence[str]) -> Flags:
    """Read what follows `vllm serve`, with or without a model."""
    settings, rest = _parse(arguments, "vLLM flags")
    model = rest.pop(0) if rest and not rest[0].startswith("-") else None
    if rest and not rest[0].startswith("-"):
        raise UserError(f"vLLM flags: {rest[0]!r} belongs to no option")
    sources, notes = {}, []
    if (path := settings.pop("config", None)) is not None:
        stored_arguments = _config_arguments(str(path))
        stored, stored_rest = _parse(stored_arguments, str(path))
        # Read again as one line, since dotted keys merge across the file and the command. The
        # option between the two ends any list that closes the file.
        merged, _ = _parse([*stored_arguments, "--config=", *arguments], "vLLM flags")
        del merged["config"]
        sources = {name: str(path) for name in stored if merged.get(name) != settings.get(name)}
        settings, rest = merged, stored_rest + rest
        if "--config" not in arguments:
            notes.append("a plain `vllm serve` ignores --config=FILE: write --config FILE")
    named = settings.pop("model", None)
    if model and named and "model" not in sources:
        raise UserError(f"vLLM flags: two models, {model} and {named}")
    return Flags(settings, model or (str(named) if named else None), rest, sources, notes)


def write_flags(settings: Mapping[str, Value]) -> list[str]:
    """Spell settings as arguments."""
    arguments = []
    for name, value in settings.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, str):
            arguments.append(f"--{name}={value}")
        elif name == _REPEATABLE:
            arguments += [f"--{name}={item}" for item in value]
        else:
            arguments += [f"--{name}", *value]
    return arguments


def decoded(text: str) -> Any:
    """The JSON value of `text`, or else the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class _Parser(argparse.ArgumentParser):
    """argparse, as in vLLM, so that prefixes and short options resolve alike."""

    def __init__(self, origin: str) -> None:
        super().__init__(prog=origin, add_help=False, argument_default=argparse.SUPPRESS)
        self._add(vllm_options.SWITCHES, action=argparse.BooleanOptionalAction)
        self._add(vllm_options.BARE, action="store_true")
        self._add(vllm_options.LISTS, nargs="+")
        self._add(vllm_options.OPTIONAL, nargs="?", const=True)
        self._add(vllm_options.VALUES - {_REPEATABLE})
        self._add([_REPEATABLE], action="append")

    def _add(self, names: Iterable[str], **shape: Any) -> None:
        for name in sorted(names):
            short = [vllm_options.SHORT[name]] if name in vllm_options.SHORT else []
            self.add_argument(f"--{name}", *short, dest=name, **shape)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}")


def _parse(arguments: Sequence[str], origin: str) -> tuple[dict[str, Value], list[str]]:
    parser = _Parser(origin)
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        option, equals, value = argument.partition("=")
        if argument.startswith("-O"):
            level = argument[2:].removeprefix("=")
            plain += ["--optimization-level", level] if level else ["--optimization-level"]
            continue
        if not _is_option(option):
            plain.append(argument)
            continue
        name, *keys = option.split(".")
        name = name.replace("_", "-") if name.startswith("--") else name
        if not keys:
            plain.append(name + equals + value)
        elif (text := value if equals else next(remaining, None)) is None:
            parser.error(f"argument {option}: expected one argument")
        else:
            _set_key(objects.setdefault(name, {}), keys, text)
    # vLLM puts an option's dotted keys last, where they replace any whole object given for it.
    plain += [f"{name}={json.dumps(members)}" for name, members in objects.items()]
    namespace, rest = parser.parse_known_args(plain)
    return vars(namespace), rest


def _is_option(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _set_key(members: dict[str, Any], keys: list[str], text: str) -> None:
    *parents, key = keys
    for parent in parents:
        if not isinstance(members.get(parent), dict):
            members[parent] = {}
        members = members[parent]
    value = text.split(",") if key.endswith("+") else decoded(text)
    key = key.removesuffix("+")
    earlier = members.get(key)
    if isinstance(value, list) and isinstance(earlier, list):
        value = earlier + value
    elif isinstance(value, dict) and isinstance(earlier, dict):
        value = earlier | value
    members[key] = value


def _config_arguments(path: str) -> list[str]:
    if not path.endswith((".yaml", ".yml")):
        raise UserError(f"{path}: vLLM takes only a .yaml or .yml file for --config")
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where}: {cause}") from None
    if not isinstance(config, dict):
        raise UserError(f"{path}: expected lines of `option: value`")
    arguments = []
    for name, value in config.items():
        if value is False or value == []:  # vLLM drops these; `false` does not mean --no-NAME
            continue
        arguments.append(f"--{name}")
        if isinstance(value, list):
            arguments += map(str, value)
        elif isinstance(value, dict):
            arguments.append(json.dumps(value, default=str))
        elif value is not True:
            arguments.append(str(value))
    return arguments
