"""The steps of a proof: long prompts, a prompt for each graph, and decodes of each batch size."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from everytoken_engine.compat.core import Core

_PREFIX = "everytoken-proof"
_LONGEST = 2600  # three of the 27B's pages, and a step that takes 8 bits
_LONG_ANSWER = 8
_MOST_FILLERS = 8  # prompts beside it, to fill a step
_KINDS_OF_PROMPT = 13  # stock reads each once. A prime, so that no tile of rows repeats another
_EVERY_COUNT = 65  # our products change their tiles up to here
_LEAST_ROWS = 8  # that a batch size gives, for a median to go by
_GRAPH_SPACING = 8  # above this many tokens, one fewer still takes the same graph
_WORDS = range(256, 20_000)  # in real vocabularies, common ones and no special token


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What the server can be asked for."""

    vocabulary: int
    context: int
    chunk: int  # the most tokens in a step
    requests: int
    drafts: int
    step_sizes: tuple[int, ...]  # in tokens: those of the graphs, and of our products' tiles
    batch_sizes: tuple[int, ...]  # in requests: those of the graphs
    repeats: int = 0  # steps of one batch that reach a replay
    page: int = 0
    whole_up_to: int = 0  # so many tokens, a lone prompt has a second graph from its second time on


class Step(NamedTuple):
    kind: str  # for the log, and steps of one kind are judged together
    # For each row of its logits: the request, and how many of its tokens came before. None where
    # no token was drawn from the row, as in the middle of a prompt or after a refused draft.
    rows: list[tuple[str, int] | None]


@dataclass
class Served:
    texts: dict[str, list[int]] = field(default_factory=dict)  # by request
    steps: list[Step] = field(default_factory=list)
    largest_batch: int = 0


def run(core: Core, scope: Scope, *, seed: int = 0) -> Served:
    driver = _Driver(core, scope, seed=seed)
    driver.lone_prompts()
    driver.long_prompts()
    driver.mixed()
    if scope.repeats:
        driver.repeated()
    driver.crowd()
    core.forget()
    return driver.served


class _Driver:
    def __init__(self, core: Core, scope: Scope, *, seed: int) -> None:
        self._core, self._scope, self.served = core, scope, Served()
        self._random = random.Random(seed)
        self._room = min(scope.context - 1, scope.chunk)  # stock takes a text in one step
        # A runner can take a shorter prompt for a decode.
        self._shortest = 2 + scope.drafts
        # Most prompts are beginnings of this one, so stock need read it only once.
        self._text = self._words(max(self._shortest, min(_LONGEST, self._room - 2 * _LONG_ANSWER)))

    def long_prompts(self) -> None:
        """One decodes while others fill whole steps and are cut in two. Then a cache hit."""
        text, scope = self._text, self._scope
        names = [self._submit(text, new_tokens=_LONG_ANSWER, salt="turn")]
        count = min(scope.chunk // len(text) + 1, scope.requests, _MOST_FILLERS)
        names += [
            self._submit(text[: max(self._shortest, len(text) - 7 * at)])
            for at in range(1, count + 1)
        ]
        self._finish(names, kind=f"prompts of up to {len(text):,} tokens")
        turn = self.served.texts[names[0]][:-1]
        again = self._submit(turn, new_tokens=_LONG_ANSWER, salt="turn")
        self._finish([again], kind="a prompt that was read before")

    def lone_prompts(self) -> None:
        """The last one that had a whole graph comes again, and reads the state that it saved."""
        saved = None
        for whole in self._scope.step_sizes:
            size = whole - (whole > _GRAPH_SPACING)  # which leaves padding in its graph
            if self._shortest <= size <= len(self._text):
                for _ in range(1 + (whole <= self._scope.whole_up_to)):
                    name = self._submit(self._text[:size])
                    self._finish([name], kind=f"a prompt of {size} tokens")
                saved = (name, size) if whole <= self._scope.whole_up_to else saved
        if saved:
            again = self._submit(self._text[: saved[1]], new_tokens=_LONG_ANSWER, salt=saved[0])
            self._finish([again], kind="a short prompt that was read before")

    def mixed(self) -> None:
        """A short prompt comes while another request decodes, as every paced step has it."""
        kind = "a prompt beside a decode"
        first = self._submit(self._text[: self._shortest], new_tokens=_LONG_ANSWER)
        self._step(kind)
        self._finish([first, self._submit(self._text[: 4 * self._shortest])], kind=kind)

    def repeated(self) -> None:
        """The same few requests decode for long enough that their step is replayed.

        Meanwhile the first takes a new page.
        """
        scope = self._scope
        near_edge = max(self._shortest, scope.page - scope.repeats * 2 // 3 - scope.drafts)
        lengths = [near_edge, self._shortest, self._shortest + 1][: scope.requests]
        names = [self._submit(self._text[:each], new_tokens=self._room) for each in lengths]
        for _ in range(scope.repeats):
            self._step("steps that repeat")
        self._core.abort(names)

    def crowd(self) -> None:
        """As many requests as the cache admits, then fewer and fewer."""
        scope = self._scope
        counts = {*range(1, _EVERY_COUNT + 1), *scope.batch_sizes}
        counts |= {size // (1 + scope.drafts) for size in scope.step_sizes}
        most = min(max(counts) + 1, scope.requests)
        prompts = [self._words(self._shortest + at % 5) for at in range(_KINDS_OF_PROMPT)]
        names = [
            self._submit(prompts[at % len(prompts)], new_tokens=self._room) for at in range(most)
        ]
        admitted: dict[str, None] = {}
        while len(admitted) < most:
            before = len(admitted)
            admitted |= dict.fromkeys(self._step("many short prompts"))
            if len(admitted) == before:
                break
        self._core.abort([name for name in names if name not in admitted])
        for count in sorted({*counts, len(admitted)} - {0}, reverse=True):
            running = [*filter(self._core.is_open, admitted)]
            if count <= len(running):
                self._core.abort(running[count:])
                for _ in range(-(-_LEAST_ROWS // count)):
                    ran = self._step(f"a decode of {count} request{'s' * (count > 1)}")
                    self.served.largest_batch = max(self.served.largest_batch, len(ran))

    def _words(self, count: int) -> list[int]:
        size = self._scope.vocabulary
        words = _WORDS if size > _WORDS.stop else range(size // 8, size)
        return self._random.choices(words, k=count)

    def _submit(self, prompt: list[int], *, new_tokens: int = 1, salt: str | None = None) -> str:
        name = f"{_PREFIX}-{len(self.served.texts)}"
        new_tokens = max(1, min(new_tokens, self._room + 1 - len(prompt)))
        self._core.submit(name, prompt, new_tokens=new_tokens, salt=salt or name)
        self.served.texts[name] = list(prompt)
        return name

    def _finish(self, names: Iterable[str], *, kind: str) -> None:
        while any(map(self._core.is_open, names)):
            if not self._step(kind):
                raise RuntimeError(f"the scheduler would not run {kind}")

    def _step(self, kind: str) -> list[str]:
        """Returns the requests that were in it."""
        rows: list[tuple[str, int] | None] = []
        for fed in (parts := self._core.step()):
            self.served.texts[fed.request] += fed.gained
            rows += [
                (fed.request, fed.length + at) if at < len(fed.gained) else None
                for at in range(fed.rows)
            ]
        self.served.steps.append(Step(kind, rows))
        return [fed.request for fed in parts]
