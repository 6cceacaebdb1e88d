"""What a mutation is, and the cases in which it is tried."""

import importlib
import itertools
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.mutations import faults
from benchmarks.mutations.reply import Ask, Reply
from benchmarks.mutations.service import Case
from everytoken.wire.request import ENDPOINTS

Mutate = Callable[[Ask, Reply], None]
Where = Callable[[Case], bool]

MODULES = [module.name for module in pkgutil.iter_modules(faults.__path__)]

_CASES = [
    Case(*values)
    for values in itertools.product(("chat", "agents"), ENDPOINTS, (True, False), ("all", "group"))
]


class Mutation(NamedTuple):
    name: str
    report: int | None  # the issue or pull request of vllm-project/vllm that it is modelled on
    mutate: Mutate
    where: Where  # the cases in which it can happen
    beyond: Where  # those in which the manual lists it as beyond the gate
    admits: str  # words that the verdict must then have, among what it did not judge

    def cases(self) -> list[Case]:
        """A few that hold every pair of values that its cases have between them."""

        def pairs(case: Case) -> set[object]:
            return set(itertools.combinations(enumerate(case), 2))

        possible = list(filter(self.where, _CASES))
        wanted, chosen = set().union(*map(pairs, possible)), []
        while wanted:
            chosen.append(max(possible, key=lambda case: len(pairs(case) & wanted)))
            wanted -= pairs(chosen[-1])
        return chosen


def mutation(
    report: int | None = None,
    *,
    where: Where = lambda _: True,
    beyond: Where = lambda _: False,
    admits: str = "",
) -> Callable[[Mutate], Mutation]:
    is_excused = beyond if admits else lambda _: False
    return lambda mutate: Mutation(mutate.__name__, report, mutate, where, is_excused, admits)


def mutations_in(module: str) -> list[Mutation]:
    values = vars(importlib.import_module(f"{faults.__name__}.{module}")).values()
    return [value for value in values if isinstance(value, Mutation)]


def with_tools(case: Case) -> bool:
    return case.has_tools


def in_sessions(case: Case) -> bool:
    return case.traffic == "agents"


def with_reasoning(case: Case) -> bool:
    return case.route != "/v1/completions"


def streamed(case: Case) -> bool:
    return case.stream


def without_ids(case: Case) -> bool:
    return not case.has_ids
