"""Whose prompt is read next.

Tenants share the time that goes to prompts, by their weights: the one that has had least goes next.
Within a tenant the prompt with least left goes first, and the oldest keeps a quarter of the time.
A short prompt may go before its turn in both, and the time is paid back afterwards.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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
    is_scored: bool = False  # its own tokens' logprobs are wanted
    is_admitted: bool = False
    was_preempted: bool = False
    overtaken: int = 0  # by the tokens of later prompts, while the cache had no room for it
    refusals: int = 0  # by the engine, to admit it
    retry_at: int = 0  # the step in which to ask again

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


class _Line:
    """A tenant's prompts that have had no turn in this step."""

    def __init__(self, by_age: list[Prompt]) -> None:
        self._by_age = by_age[::-1]
        self._by_urgency = sorted(self._by_age, key=lambda p: (p.was_preempted, -p.unread))
        self.taken: set[Prompt] = set()

    def oldest(self) -> Prompt | None:
        return self._last_of(self._by_age)

    def most_urgent(self) -> Prompt | None:
        return self._last_of(self._by_urgency)

    def _last_of(self, prompts: list[Prompt]) -> Prompt | None:
        while prompts and prompts[-1] in self.taken:
            prompts.pop()
        return prompts[-1] if prompts else None


class Shares:
    def __init__(self, *, credit_s: float, is_short: Callable[[Prompt], bool]) -> None:
        self._credit_s, self._is_short = credit_s, is_short
        self._accounts: dict[str, _Account] = {}
        self._level_s = 0.0  # what the tenant that has had least has had
        self._neglect = 0  # of the oldest prompt of all

    def turns(self, prompts: Iterable[Prompt]) -> Iterator[Turn]:
        """For one step. Each prompt comes once, and should be charged before the next is taken."""
        by_age = sorted(prompts, key=attrgetter("number"))
        lines = self._open_accounts(by_age)
        self._neglect += 1
        if by_age and self._neglect > _LONGEST_NEGLECT:
            self._neglect = 0
            lines[by_age[0].share.tenant].taken.add(by_age[0])
            yield Turn(by_age[0], 0.0)
        least_s = min((self._accounts[tenant].had_s for tenant in lines), default=0.0)
        heads = [head for line in lines.values() if (head := self._head_of(line, least_s))]
        heapq.heapify(heads)
        while heads:
            turn = heapq.heappop(heads)[-1]
            self._neglect *= turn.prompt is not by_age[0]
            (line := lines[turn.prompt.share.tenant]).taken.add(turn.prompt)
            yield turn
            if head := self._head_of(line, least_s):
                heapq.heappush(heads, head)

    def charge(self, turn: Turn, seconds: float) -> None:
        account = self._accounts[turn.prompt.share.tenant]
        account.had_s += seconds / turn.prompt.share.weight
        account.owed_s += seconds * turn.debt

    def settle(self, prompts: Iterable[Prompt]) -> None:
        """End a step, in which these could have been read."""
        had_s = [self._accounts[prompt.share.tenant].had_s for prompt in prompts]
        self._level_s = min(had_s, default=self._level_s)

    def _open_accounts(self, by_age: list[Prompt]) -> dict[str, _Line]:
        """A tenant saves up nothing while it has no prompt to read."""
        theirs: dict[str, list[Prompt]] = {}
        for prompt in by_age:
            theirs.setdefault(prompt.share.tenant, []).append(prompt)
        if len(self._accounts) > len(theirs) + _MOST_IDLE_TENANTS:
            self._accounts = {name: each for name, each in self._accounts.items() if name in theirs}
        for tenant in theirs:
            account = self._accounts.setdefault(tenant, _Account(self._level_s))
            account.had_s = max(account.had_s, self._level_s)
        return {tenant: _Line(prompts) for tenant, prompts in theirs.items()}

    def _head_of(self, line: _Line, least_s: float) -> tuple[bool, float, int, int, Turn] | None:
        """A tenant's next turn, after its place among the other tenants'.

        Credit says who may go early, but not in what order: over a weight, it favours the light.
        """
        oldest, urgent = line.oldest(), line.most_urgent()
        if not (oldest and urgent):
            return None
        account = self._accounts[oldest.share.tenant]
        if urgent is oldest:
            turn = Turn(oldest, 0.0)
        elif account.owed_s > self._credit_of(urgent):
            turn = Turn(oldest, -1.0)
        else:
            turn = Turn(urgent, _OWED_TO_THE_OLDEST)
        prompt = turn.prompt
        is_early = (account.had_s - least_s) * prompt.share.weight < self._credit_of(prompt)
        return not is_early, account.had_s, prompt.unread, prompt.number, turn

    def _credit_of(self, prompt: Prompt) -> float:
        return self._credit_s if self._is_short(prompt) else 0.0
