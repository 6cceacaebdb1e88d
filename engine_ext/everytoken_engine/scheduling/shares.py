"""Whose prompt is read next.

Tenants share the time that goes to prompts, by their weights: the one that has had least goes next.
Within a tenant the prompt with least left goes first, and the oldest keeps a quarter of the time.
A short prompt may go before its turn in both, and the time is paid back afterwards.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

_OWED_TO_THE_OLDEST = 1 / 3  # of the time of those who pass it
_MOST_IDLE_TENANTS = 4096
_LONGEST_NEGLECT = 32  # steps, since ever new tenants would each go before an old one


class Share(NamedTuple):
    tenant: str = ""
    weight: float = 1.0


@dataclass(eq=False, slots=True)
class Prompt:
    """A request that has tokens to be read: its prompt, and after a preemption its output too."""

    name: str
    share: Share
    number: int  # in order of arrival
    is_stream: bool
    length: int = 0
    offset: int = 0  # read so far; until it is admitted, what the cache had when last asked
    hashes: Sequence[Hashable] = ()  # of its blocks, if it uses the prefix cache
    is_admitted: bool = False
    was_preempted: bool = False
    overtaken: int = 0  # by the tokens of later prompts, while the cache had no room for it
    refused_at: int | None = None  # the step in which the engine last did not admit it

    @property
    def unread(self) -> int:
        return self.length - self.offset


@dataclass(slots=True)
class _Account:
    had_s: float  # over its weight
    owed_s: float = 0.0  # to its oldest prompt


class Turn(NamedTuple):
    prompt: Prompt
    debt: float  # what each second of it adds to that owed to the tenant's oldest


def _urgency(prompt: Prompt) -> tuple[bool, int]:
    return not prompt.was_preempted, prompt.length - prompt.offset


class Shares:
    def __init__(self, *, credit_s: float, is_short: Callable[[Prompt], bool]) -> None:
        self._credit_s, self._is_short = credit_s, is_short
        self._accounts: dict[str, _Account] = {}
        self._level_s = 0.0  # what the tenant that has had least has had
        self._lines: dict[str, list[Prompt]] = {}
        self._oldest: Prompt | None = None
        self._neglect = 0

    def line_up(self, prompts: Iterable[Prompt]) -> None:
        """Begin a step. A tenant saves up nothing while it has no prompt to read."""
        self._lines = {}
        by_age = sorted(prompts, key=attrgetter("number"))
        for prompt in by_age:
            self._lines.setdefault(prompt.share.tenant, []).append(prompt)
        self._oldest = by_age[0] if by_age else None
        self._neglect += 1
        if len(self._accounts) > len(self._lines) + _MOST_IDLE_TENANTS:
            self._accounts = {t: a for t, a in self._accounts.items() if t in self._lines}
        for tenant in self._lines:
            account = self._accounts.setdefault(tenant, _Account(self._level_s))
            account.had_s = max(account.had_s, self._level_s)

    def next(self) -> Turn | None:
        """Each prompt comes once in a step."""
        if not self._lines:
            return None
        if self._oldest and self._neglect > _LONGEST_NEGLECT:
            turn = Turn(self._oldest, 0.0)
        else:
            turn = min(map(self._turn_of, self._lines), key=self._place)
        if turn.prompt is self._oldest:
            self._oldest, self._neglect = None, 0
        tenant = turn.prompt.share.tenant
        self._lines[tenant].remove(turn.prompt)
        if not self._lines[tenant]:
            del self._lines[tenant]
        return turn

    def charge(self, turn: Turn, seconds: float) -> None:
        account = self._accounts[turn.prompt.share.tenant]
        account.had_s += seconds / turn.prompt.share.weight
        account.owed_s += seconds * turn.debt

    def settle(self, tenants: Iterable[str]) -> None:
        """End a step, in which these could have been read."""
        had_s = [self._accounts[tenant].had_s for tenant in tenants]
        self._level_s = min(had_s, default=self._level_s)

    def _turn_of(self, tenant: str) -> Turn:
        line = self._lines[tenant]
        oldest, quickest = line[0], min(line, key=_urgency)
        if quickest is oldest:
            return Turn(oldest, 0.0)
        if self._accounts[tenant].owed_s > self._credit_of(quickest):
            return Turn(oldest, -1.0)
        return Turn(quickest, _OWED_TO_THE_OLDEST)

    def _place(self, turn: Turn) -> tuple[float, int]:
        tenant, weight = turn.prompt.share
        had_s = self._accounts[tenant].had_s
        return had_s - self._credit_of(turn.prompt) / weight, turn.prompt.unread

    def _credit_of(self, prompt: Prompt) -> float:
        return self._credit_s if self._is_short(prompt) else 0.0
