"""Splits shell text into commands and words, and follows its variables. It runs nothing."""

import re
from collections.abc import Iterator

from everytoken.errors import UserError

_CLOSERS = {"$(": ")", "(": ")", "${": "}", "`": "`", '"': '"', "'": "'", "$'": "'"}
# Inside each, what can close it, open another or escape the next character.
_ANYWHERE = r"\\.|\$[({]|`"
_INSIDE = {
    **dict.fromkeys(("$(", "("), re.compile(rf"{_ANYWHERE}|\$'|['\"()]", re.DOTALL)),
    "${": re.compile(rf"{_ANYWHERE}|['\"}}]", re.DOTALL),
    '"': re.compile(rf'{_ANYWHERE}|"', re.DOTALL),
    "`": re.compile(r"\\.|`", re.DOTALL),
    "'": re.compile("'"),
    "$'": re.compile(r"\\.|'", re.DOTALL),
}
_EXPANSION = r"(?P<opener>\$[({]|`)|(?P<variable>\$(?:[A-Za-z_]\w*|[\d@*#?!$]))"
_PIECE = re.compile(rf"""(?P<quote>\$?'|")|\\(?P<escaped>.?)|{_EXPANSION}|.""", re.DOTALL)
_QUOTED_PIECE = re.compile(rf"""\\(?P<escaped>["\\$`])|{_EXPANSION}|.""", re.DOTALL)
_REFERENCE = re.compile(
    r"\$\{?(?P<name>\w+)(?:\[[@*]\])?(?::?(?P<operator>[-=+?])(?P<operand>.*))?\}?(?<=[\w}])",
    re.DOTALL,
)
_BETWEEN_WORDS = re.compile(
    r"[^\S\n]+|#.*|(?P<redirection>(?:\d{0,2}|&)(?:>>|>[&|]?|<<<|<<-?|<&?))"
    r"|(?P<array>\w+\+?=)\(|(?P<end>[\n;&|()])"
)
_ENDS_WORD = re.compile(r"[\s<>|&;()]")
_ASSIGNMENT = re.compile(r"(?P<name>\w+)(?P<adds>\+?)=")
_BEFORE_ASSIGNMENTS = ("export", "local", "readonly", "declare", "then", "else", "do", "{")
_NEXT_FIELD = "\0"  # where an expansion makes one word several
_MAX_CHARACTERS = 1 << 20  # of all that the variables give


def _end_of(opener: str, text: str, start: int) -> int:
    """Just past what closes the quotation or substitution whose content begins at `start`."""
    at = start
    while found := _INSIDE[opener].search(text, at):
        at = found.end()
        if found[0] == _CLOSERS[opener]:
            return at
        if found[0] in _CLOSERS:
            at = _end_of(found[0], text, at)
    line = text[start:].partition("\n")[0][:40]
    raise UserError(f"the command cannot be read: no closing quotation for {opener}{line}")


class Shell:
    def __init__(self) -> None:
        self.unseen: dict[str, None] = {}  # what stands in the words for each unknown value
        self.doubts: dict[str, str] = {}  # by value: why it may not be what a real run would have
        self.variables: dict[str, list[str]] = {}
        self._reassigned: set[str] = set()
        self._characters = 0

    def commands(self, text: str) -> Iterator[list[str]]:
        """Each simple command's words, without its redirections. Assignments are no commands."""
        text = re.sub(r"\\[ \t]*\n", "", text.replace("\r\n", "\n") + "\n") + "\n"
        at, redirection, array = 0, "", ""
        words: list[str] = []
        document_ends: list[str] = []
        while at < len(text):
            if not (gap := _BETWEEN_WORDS.match(text, at)):
                fields, at = self._word(text, at)
                document_ends += fields if redirection in ("<<", "<<-") else []
                words += [] if redirection else fields
                redirection = ""
                continue
            at = gap.end()
            redirection = gap["redirection"] or ("" if gap["end"] else redirection)
            if gap["array"]:
                array, words = gap["array"], []
            elif array and gap["end"] == ")":
                self._assign(array, words, is_array=True)
                array, words = "", []
            elif gap["end"] and not array:
                if not self._takes_assignments(words):
                    yield words
                words = []
            while gap["end"] == "\n" and document_ends:  # a here-document's lines are no commands
                last_line = re.compile(rf"(?m)^\t*{re.escape(document_ends.pop(0))}$")
                at = found.end() if (found := last_line.search(text, at)) else at

    def _word(self, text: str, start: int) -> tuple[list[str], int]:
        """One word as the shell expands it, and its end. A variable can make it several."""
        parts, at = [], start
        splits = not _ASSIGNMENT.match(text, start)
        while at < len(text) and not _ENDS_WORD.match(text, at):
            part, at = self._piece(_PIECE, text, at, splits=splits)
            parts.append(part)
        word = "".join(parts)
        return word.split(_NEXT_FIELD) if word or text[start:at] in ("''", '""') else [], at

    def _expanded(self, pattern: re.Pattern[str], text: str) -> str:
        parts, at = [], 0
        while at < len(text):
            part, at = self._piece(pattern, text, at, splits=False)
            parts.append(part)
        return "".join(parts)

    def _piece(
        self, pattern: re.Pattern[str], text: str, at: int, *, splits: bool
    ) -> tuple[str, int]:
        piece = pattern.match(text, at)
        assert piece is not None  # any character is one
        end = piece.end()
        if piece.lastgroup in ("quote", "opener"):
            end = _end_of(piece[0], text, end)
        if piece.lastgroup == "quote":
            content = text[piece.end() : end - 1]
            return self._expanded(_QUOTED_PIECE, content) if piece[0] == '"' else content, end
        if piece.lastgroup in ("opener", "variable"):
            value = self._value(text[at:end])
            if splits:
                return _NEXT_FIELD.join(" ".join(value).split()), end
            return (_NEXT_FIELD if "[@]" in text[at:end] else " ").join(value), end
        return piece["escaped"] or piece[0], end

    def _value(self, typed: str) -> list[str]:
        reference = _REFERENCE.fullmatch(typed)
        name, operator = reference.group("name", "operator") if reference else ("", None)
        operand = reference["operand"][:-1] if reference and operator else ""
        value = self.variables.get(name)
        if typed.startswith("`#"):  # a comment in the middle of a command
            value = []
        elif operator == "+" and value is not None:
            value = [self._expanded(_PIECE, operand)] if any(value) else []
        elif operator in ("-", "=") and not any(value or ()):
            value = [self._expanded(_PIECE, operand)]
            self.doubts[value[0]] = f"${name} was judged by its default"
            if operator == "=":
                self.variables[name] = value
        elif value is None:
            first, *more = typed.split()  # one word, so that no expansion splits it
            value = [f"{first}...{typed[-1]}" if more else typed]
            self.unseen[value[0]] = None
        elif name in self._reassigned:
            doubt = f"${name} is set more than once, and only its last value was judged"
            self.doubts[next(iter(" ".join(value).split()), "")] = doubt
        self._characters += sum(map(len, value)) + len(value)
        if self._characters > _MAX_CHARACTERS:
            raise UserError("the command cannot be read: its variables make more than 1 MiB")
        return value

    def _takes_assignments(self, words: list[str]) -> bool:
        assignments = [word for word in words if word not in _BEFORE_ASSIGNMENTS]
        if not all(map(_ASSIGNMENT.match, assignments)):
            return False
        for word in assignments:
            self._assign(word, [word.partition("=")[2]], is_array=False)
        return True

    def _assign(self, target: str, value: list[str], *, is_array: bool) -> None:
        assignment = _ASSIGNMENT.match(target)
        assert assignment is not None
        name = assignment["name"]
        earlier = self.variables.get(name, [])
        if assignment["adds"]:
            value = earlier + value if is_array else ["".join(earlier + value)]
        elif not {*" ".join(earlier).split()} <= {*" ".join(value).split()}:  # A="$A b" keeps all
            self._reassigned.add(name)
        self.variables[name] = value
