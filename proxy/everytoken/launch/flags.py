"""Reads `vllm serve` flags the way vLLM does, without importing it, and writes them back.

Every spelling comes to one form, so the rules see the settings that the engine will run with.
"""

import argparse
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from everytoken.errors import UserError
from everytoken.launch.config_file import config_arguments
from everytoken.launch.vllm_options import Options, installed_options

# A switch is a bool, an option with several values a list, and anything else its text.
Value = bool | str | list[str]

_REPEATABLE = "middleware"  # the one option whose repeats add up
_INVERSES = {"enable": "disable", "disable": "enable"}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT])")


@dataclass(frozen=True)
class Flags:
    """The outcome of a command line: of two values for one option, the one that vLLM keeps."""

    settings: dict[str, Value] = field(default_factory=dict)  # by full name, without dashes
    model: str | None = None
    unknown: list[str] = field(default_factory=list)  # a vendor's options, or mistakes, as typed
    sources: dict[str, str] = field(default_factory=dict)  # the config file behind a setting
    notes: list[str] = field(default_factory=list)


def read_flags(
    arguments: Sequence[str], *, options: Options | None = None, unseen: Collection[str] = ()
) -> Flags:
    """Read what follows `vllm serve`, with or without a model, as the installed vLLM would.

    A word of `unseen` is a shell variable of unknown value, so it may stand anywhere.
    """
    options = options or installed_options()
    if sum(word.partition("=")[0] == "--config" for word in arguments) > 1:
        raise UserError("vLLM flags: vLLM takes only one --config file")
    settings, rest = _parse(arguments, options, origin="vLLM flags")
    model = rest.pop(0) if rest and not rest[0].startswith("-") else None
    rest = [word for word in rest if word not in unseen]
    if model in unseen and ("model" in settings or (rest and not rest[0].startswith("-"))):
        model = None if "model" in settings else rest.pop(0)
    if rest and not rest[0].startswith("-"):
        raise UserError(f"vLLM flags: {rest[0]!r} belongs to no option")
    sources: dict[str, str] = {}
    notes: list[str] = []
    if (path := settings.pop("config", None)) is not None and path not in unseen:
        stored_arguments, notes = config_arguments(str(path), options)
        stored, stored_rest = _parse(stored_arguments, options, origin=str(path))
        # Read again as one line, since dotted keys merge across the file and the command. The
        # option between the two ends any list that closes the file.
        merged, _ = _parse(
            [*stored_arguments, "--config=", *arguments], options, origin="vLLM flags"
        )
        del merged["config"]
        sources = {name: str(path) for name in stored if merged.get(name) != settings.get(name)}
        settings, rest = merged, stored_rest + rest
        if "--config" not in arguments:
            notes.append("a plain `vllm serve` ignores --config=FILE: write --config FILE")
    named = settings.pop("model", None)
    if model and named and "model" not in sources:
        raise UserError(f"vLLM flags: two models, {model} and {named}")
    model = model or (str(named) if named else None)
    return Flags(settings=settings, model=model, unknown=rest, sources=sources, notes=notes)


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


def size_of(text: str) -> int | None:
    """To vLLM, 32K is 32,768 and 32k is 32,000. Only the small letters take a fraction."""
    if not (size := _SIZE.fullmatch(text.strip())):
        return None
    base: int = 1024 if size[2].isupper() else 1000
    return int(float(size[1]) * base ** ("kmgt".index(size[2].lower()) + 1))


class _Parser(argparse.ArgumentParser):
    """argparse, as in vLLM, so that prefixes and short options resolve alike."""

    def __init__(self, options: Options, origin: str) -> None:
        super().__init__(prog=origin, add_help=False, argument_default=argparse.SUPPRESS)
        self._options = options
        self._add(options.switches, action=argparse.BooleanOptionalAction)
        self._add(options.bare, action="store_true")
        self._add(options.lists, nargs="+")
        self._add(options.optional, nargs="?", const=True)
        self._add(options.values - {_REPEATABLE})
        self._add([_REPEATABLE], action="append")
        for name in options.switches if options.has_inverses else ():
            verb, _, subject = name.partition("-")
            if verb in _INVERSES:
                self.add_argument(f"--{_INVERSES[verb]}-{subject}", dest=name, action="store_false")

    def _add(self, names: Iterable[str], **shape: Any) -> None:
        for name in sorted(names):
            others = filter(None, (self._options.short.get(name), self._options.aliases.get(name)))
            self.add_argument(f"--{name}", *others, dest=name, **shape)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}")


def _parse(
    arguments: Sequence[str], options: Options, *, origin: str
) -> tuple[dict[str, Value], list[str]]:
    parser = _Parser(options, origin)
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
            is_size = options.has_dotted_sizes and not option.endswith("+")
            size = size_of(text) if is_size else None
            _set_key(objects.setdefault(name, {}), keys, text if size is None else str(size))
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
