"""Finds vLLM's arguments in a shell command or a start script. It runs nothing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePath

from everytoken.errors import UserError

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`"
_VARIABLE = rf"\$\{{[^}}]*\}}|\$(?:[A-Za-z_]\w*|[\d@*#?!$])|{_SUBSTITUTION}"
_PIECE = re.compile(
    rf"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|{_SUBSTITUTION}|(?!\$\()[^"\\`])*)"|"""
    rf"""\\(?P<escaped>.)|(?P<variable>{_VARIABLE})|(?P<plain>[^\s'"\\`<>|&;()])""",
    re.DOTALL,
)
_FIELD = re.compile(rf"(?:{_VARIABLE}|\S)+")
_IN_DOUBLE_QUOTES = re.compile(rf'\\(?P<escaped>["\\$`])|{_VARIABLE}')
_REFERENCE = re.compile(r"\$\{?(?P<name>\w+)(?:\[[@*]\])?(?::?[-=](?P<default>.*?)|:?\?.*?)?\}?")
_BETWEEN_WORDS = re.compile(
    r"(?P<skipped>[^\S\n]+|#.*)|(?P<redirection>(?:\d*|&)(?:>>|>[&|]?|<<<|<&?))"
    r"|(?P<array>\w+\+?=)\(|(?P<end>[\n;&|()])"
)
_ASSIGNMENT = re.compile(r"(?P<name>\w+)(?P<adds>\+?)=")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *['"]?(\w+)['"]?(.*\n)(?:.*\n)*?\t*\1(?:\n|$)""")
_OPERATOR = re.compile(r"\d*[<>]|&>|[;&|]+$")
_DECLARES = ("export", "local", "readonly", "declare", "then", "else", "do", "{")
_ONLY_MENTIONS = ("echo", "printf", "grep", "pgrep", "pkill")
_MAX_CHARACTERS = 1 << 20  # in all, with the variables written out


@dataclass
class Script:
    starts: list[list[str]] = field(default_factory=list)  # the arguments of each `vllm serve`
    unseen: dict[str, None] = field(default_factory=dict)  # variables of unknown value, as typed
    notes: list[str] = field(default_factory=list)


def read_words(words: Sequence[str]) -> Script:
    """A command that a shell has already split, or its flags alone."""
    kept = [word for word in words if word.strip() != "\\"]
    end = next((at for at, word in enumerate(kept) if _ends_command(word)), len(kept))
    reader = _Reader()
    reader.take(kept[:end])
    reader.script.starts = reader.script.starts or [kept[:end]]
    return reader.script


def read_script(text: str, *, flags_alone: bool) -> Script:
    """With `flags_alone`, one command that names no vLLM is taken for its arguments."""
    reader = _Reader()
    commands = reader.read(text)
    if not reader.script.starts:
        if not (flags_alone and len(commands) == 1):
            raise UserError("found no command that starts vLLM, such as `vllm serve MODEL`")
        reader.script.starts = commands
    return reader.script


def _ends_command(word: str) -> bool:
    """A chat template may begin with `<` too, but a file's name has no spaces or brackets."""
    operator = _OPERATOR.match(word)
    return bool(operator and re.fullmatch(r"[>&]?[\w./-]*", word[operator.end() :]))


class _Reader:
    def __init__(self) -> None:
        self.script = Script()
        self._variables: dict[str, list[str]] = {}
        self._reassigned: set[str] = set()
        self._characters = 0

    def read(self, text: str) -> list[list[str]]:
        text = re.sub(r"\\[ \t]*\n", "", text.replace("\r\n", "\n"))
        commands: list[list[str]] = []
        for words in self._split(_HERE_DOCUMENT.sub(r"\2", text)):
            if commands and words[0].startswith("-"):
                self._note(f"the line before {words[0]} does not end in \\, so a shell stops there")
                commands[-1] += words
            elif not self._assigns(words):
                commands.append(words)
        for words in commands:
            self.take(words)
        return commands

    def take(self, words: list[str]) -> None:
        """Keep the arguments if this command starts vLLM, under whatever wrappers."""
        if words and words[0] in _ONLY_MENTIONS:
            return
        if (arguments := _vllm_arguments(words)) is not None:
            self.script.starts.append(arguments)
        for option, inner in pairwise(words):
            if arguments is None and re.fullmatch(r"-[a-z]*c", option):  # bash -c '...'
                self.read(inner)

    def _split(self, text: str) -> Iterator[list[str]]:
        """Each simple command's words, less its redirections. It reads no further than it must."""
        at, is_target, array = 0, False, ""
        words: list[str] = []
        text += "\n"
        while at < len(text):
            if not (gap := _BETWEEN_WORDS.match(text, at)):
                fields, at = self._word(text, at)
                words += [] if is_target else fields
                is_target = False
                continue
            at = gap.end()
            is_target = is_target or bool(gap["redirection"])
            if gap["array"]:
                array, words = gap["array"], []
            elif array and gap["end"] == ")":
                self._assign(array, words)
                array, words = "", []
            elif gap["end"] and words and not array:
                yield words
                words = []

    def _word(self, text: str, at: int) -> tuple[list[str], int]:
        """One word as the shell expands it, and its end. A variable can make it several."""
        parts: list[str] = []  # a NUL separates the fields
        start = at
        while piece := _PIECE.match(text, at):
            if piece["double"] is not None:
                parts.append(_IN_DOUBLE_QUOTES.sub(self._quoted, piece["double"]))
            elif piece["variable"]:
                value = " ".join(self._value(piece[0]))
                is_whole = _ASSIGNMENT.match(text, start)
                parts.append(value if is_whole else "\0".join(_FIELD.findall(value)))
            else:
                parts.append(piece["single"] or piece["escaped"] or piece["plain"] or "")
            at = piece.end()
        if at == start or text[at] in "'\"`":
            line = text[at:].partition("\n")[0][:40]
            raise UserError(f"the command cannot be read: no closing quotation for {line}")
        word = "".join(parts)
        return word.split("\0") if word or text[start:at] in ("''", '""') else [], at

    def _quoted(self, found: re.Match[str]) -> str:
        return found["escaped"] or ("\0" if "[@]" in found[0] else " ").join(self._value(found[0]))

    def _value(self, typed: str) -> list[str]:
        reference = _REFERENCE.fullmatch(typed)
        if reference and reference["name"] in self._variables:
            value = self._variables[reference["name"]]
            if reference["name"] in self._reassigned:
                self._note(f"{typed} is set more than once, and only its last value was judged")
        elif reference and reference["default"] is not None:
            value = [reference["default"].strip("'\"")]
            self._note(f"{typed} was judged by its default")
        else:
            self.script.unseen[typed] = None
            value = [typed]
        self._characters += sum(map(len, value)) + len(value)
        if self._characters > _MAX_CHARACTERS:
            raise UserError("the command cannot be read: its variables make more than 1 MiB")
        return value

    def _assigns(self, words: list[str]) -> bool:
        assignments = [word for word in words if word not in _DECLARES]
        if not all(map(_ASSIGNMENT.match, assignments)):
            return False
        for word in assignments:
            self._assign(word, [word.partition("=")[2]], is_text=True)
        return True

    def _assign(self, target: str, value: list[str], *, is_text: bool = False) -> None:
        assignment = _ASSIGNMENT.match(target)
        assert assignment is not None
        name = assignment["name"]
        earlier = self._variables.get(name, [])
        if assignment["adds"]:
            value = ["".join(earlier + value)] if is_text else earlier + value
        elif not {*" ".join(earlier).split()} <= {*" ".join(value).split()}:  # A="$A b" keeps all
            self._reassigned.add(name)
        self._variables[name] = value

    def _note(self, note: str) -> None:
        if note not in self.script.notes:
            self.script.notes.append(note)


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
