"""How much of a prompt came from the prefix cache, and why not more.

The engine's steps know what its rank had read before. Captures know what any request had sent, and
where a prompt changed. Either can do without the other.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np

from everytoken import units
from everytoken.explain.curve import Floats, Ints, places_of, ratio, sum_by
from everytoken.explain.evidence import Evidence
from everytoken.explain.history import owners_of
from everytoken.store.captures.blocks import shape_tokens_at
from everytoken.store.ranks import MISSES, Rank, Rows

Cause = Literal[
    "hit", "cold", "changed", "evicted", "state", "draft", "rank", "off", "missed", "unknown"
]
Key = tuple[str, float]  # a request's id and arrival, since ids repeat

_MISSES: dict[str, str] = {
    "evicted": "had been evicted",
    "state": "had no saved state, which a hybrid model keeps only where a prompt ended or forked",
    "draft": "were in the last block, which these drafts read again",
    "rank": "were cached on another data-parallel rank",
    "missed": "were not cached: evicted, on another rank, or past a hybrid model's last state",
}
_WORDS = {
    "cold": "were cold, with nothing earlier to reuse",
    "changed": "were read again after a change in the prompt",
    "off": "did not use the prefix cache, which is off or was skipped, as for prompt_logprobs",
    **_MISSES,
}
_WHOLE = ("cold", "off")  # these miss all of a prompt
_SHARED = [("rank", "i4"), ("block", "i4"), ("miss", "i1"), ("read_s", "f8")]
_TOKENS = ("prompt", "cached", "seen")
_SEQUENCE = np.dtype([*_SHARED, *((name, "i4") for name in (*_TOKENS, "owner")), ("number", "i8")])
_FACTS = np.dtype([*_SHARED, *((name, "i8") for name in (*_TOKENS, "most"))])
_MOST_AT_ONCE = 100_000  # requests to sum, which bounds memory


class Reuse(msgspec.Struct, kw_only=True, gc=False):
    prompt_tokens: int
    cached_tokens: int | None  # None if the engine reports none at all
    reusable_tokens: int  # what a cache that forgets nothing would hold, had the prompt not changed
    missed_tokens: int = 0  # those that `cause` kept from the cache
    cause: Cause = "unknown"
    changed_at_token: int | None = None  # counted from 0
    exact: bool = True  # or else the change lies within the block that starts there
    earlier: str | None = None  # the request whose prompt could have been reused
    seconds: float | None = None  # of its prefill, what `missed_tokens` took

    def sentence(self) -> str:
        reusable = f"{self.reusable_tokens:,} of {self.prompt_tokens:,} prompt tokens"
        if self.cause == "unknown":
            return f"{reusable} could be reused; the engine did not say how many were"
        if self.cause == "hit":
            return f"{self.cached_tokens:,} of {self.prompt_tokens:,} prompt tokens were cached"
        cost = "" if self.seconds is None else f" (about {units.seconds(self.seconds)})"
        missed = f"{self.missed_tokens:,}"
        if self.cause == "cold":
            return f"cold: nothing earlier could be reused for {missed} prompt tokens{cost}"
        if self.cause == "off":
            return f"{missed} prompt tokens {_WORDS['off']}"
        if self.cause in _MISSES:
            source = f" from {self.earlier}" if self.earlier else ""
            return f"{reusable} could be reused{source}, but {missed} {_MISSES[self.cause]}{cost}"
        at = self.changed_at_token or 0
        where = (
            f"at token {at:,}"
            if self.exact
            else f"in tokens {at:,} to {at + shape_tokens_at(at) - 1:,}"
        )
        return f"the prompt changed {where} since {self.earlier}: {missed} were read again{cost}"


def _sequences(rank: Rank, rows: Rows) -> Rows:
    """The facts of each that the rank admitted for a traced request."""
    stays, reads = rank.stays, rank.reads
    found = np.zeros(len(stays), _SEQUENCE)
    found["rank"], found["block"] = rank.rank, rank.block_tokens or 1
    found["owner"] = owners_of(stays["tag"], rows)
    found["number"], found["miss"] = stays["number"], stays["miss"]
    found["prompt"], found["cached"] = stays["prompt_tokens"], stays["cached_tokens"]
    found["seen"] = np.maximum(stays["seen_tokens"], stays["cached_tokens"])
    reader = places_of(reads["stay"], stays["number"]) + 1
    seconds = reads["share"] * rank.steps["seconds"][reads["step"]] * ~reads["is_again"]
    found["read_s"] = sum_by(reader, seconds, len(stays) + 1)[1:]
    del reader, seconds
    return found[(found["owner"] >= 0) & (found["cached"] >= 0)]


def _prompts(evidence: Evidence) -> Rows:
    """A sequence for each. Of a prompt's choices, the first reads it for them all.

    Usage counts a prompt once, which tells the choices. Where it cannot, the first stands for all.
    """
    found = np.concatenate([_sequences(rank, evidence.rows) for rank in evidence.ranks])
    owner, rows = found["owner"], evidence.rows
    choices = ratio(sum_by(owner, found["prompt"] * 1.0, len(rows)), rows["prompt_tokens"])
    is_known = (choices >= 1) & (choices % 1 == 0)
    order = np.lexsort((found["number"], found["prompt"] * is_known[owner], owner))
    place = np.arange(len(found)) - np.searchsorted(owner[order], owner[order])
    firsts: Rows = found[order[place % np.where(is_known, choices, np.inf)[owner[order]] == 0]]
    return firsts


def _facts_of(evidence: Evidence) -> Rows:
    """Summed over each request's prompts."""
    size, found = len(evidence.rows), _prompts(evidence)
    facts = np.full(size, -1, _FACTS)
    for name in ("rank", "block", "miss"):
        np.maximum.at(facts[name], found["owner"], found[name])
    for name in ("prompt", "cached", "seen", "read_s"):
        facts[name] = sum_by(found["owner"], found[name] * 1.0, size)
    # One that ended before all was read missed no more than was read.
    _, read, unread = evidence.reading.T
    facts["most"] = np.where(unread > 0, read, facts["prompt"])
    return facts


def _priced(reuse: Reuse, prefill_s: float) -> Reuse:
    """Without steps, a miss costs its tokens' share of the request's own prefill, if that shows."""
    if not prefill_s or reuse.cause == "unknown":
        return reuse
    cached = reuse.cached_tokens
    if cached is None:
        cached = max(0, reuse.reusable_tokens - reuse.missed_tokens)
    share = reuse.missed_tokens / max(1, reuse.missed_tokens, reuse.prompt_tokens - cached)
    return msgspec.structs.replace(reuse, seconds=round(prefill_s * share, 6))


class Reuses:
    def __init__(
        self, evidence: Evidence, captured: Mapping[Key, Reuse] | None, *, prefill_s: Floats
    ) -> None:
        """`captured` is None for a run without captures. `prefill_s` is that part of each row."""
        self._prefill_s = prefill_s
        self._evidence, self._captured = evidence, captured or {}
        self._has_source = captured is not None or bool(evidence.ranks)
        self._facts = _facts_of(evidence) if evidence.ranks else np.zeros(0, _FACTS)
        self._ranks_of_ids: dict[str, set[int]] = {}
        self._has_ranks = len({rank.rank for rank in evidence.ranks}) > 1
        if captured and self._has_ranks:
            for name, number in zip(
                evidence.table["id"], self._facts["rank"].tolist(), strict=True
            ):
                self._ranks_of_ids.setdefault(name, set()).add(number)

    def _key(self, row: int) -> Key:
        return self._evidence.id_of(row), self._evidence.rows["started_at"][row]

    def of(self, row: int) -> Reuse | None:
        captured = self._captured.get(self._key(row)) if self._captured else None
        if not len(self._facts) or self._facts["rank"][row] < 0:
            return captured and _priced(captured, float(self._prefill_s[row]))
        rank, block, miss, read_s, prompt, cached, seen, most = self._facts[row].tolist()
        reuse = Reuse(
            prompt_tokens=prompt,
            cached_tokens=cached,
            reusable_tokens=seen,
            cause=MISSES[miss] or ("hit" if cached else "cold"),  # type: ignore[arg-type]
        )
        if captured and captured.earlier:
            ranks = self._ranks_of_ids.get(captured.earlier, {rank})
            reusable = captured.reusable_tokens // block * block
            is_more = reusable > reuse.reusable_tokens and not miss
            if is_more and captured.cause == "changed":
                reuse = msgspec.structs.replace(
                    captured, cached_tokens=cached, reusable_tokens=reusable
                )
            elif is_more and ranks.isdisjoint((rank, -1)):
                reuse.cause, reuse.reusable_tokens = "rank", reusable
            reuse.earlier = captured.earlier if reuse.reusable_tokens else None
        is_whole = reuse.cause in _WHOLE
        reuse.missed_tokens = prompt if is_whole else reuse.reusable_tokens - cached
        reuse.missed_tokens = min(reuse.missed_tokens, most)
        reuse.seconds = round(read_s * reuse.missed_tokens / max(1, min(prompt - cached, most)), 6)
        return reuse

    @staticmethod
    def _add_at_once(facts: Rows, totals: "Totals") -> int:
        """What `of` gives without captures, summed by cause. Returns how many were cold."""
        facts = facts[facts["rank"] >= 0]
        causes = np.array(MISSES)[facts["miss"]]
        causes = np.where(causes != "", causes, np.where(facts["cached"], "hit", "cold"))
        for cause in np.unique(causes).tolist():
            some = facts[causes == cause]
            prompt, cached, seen = some["prompt"], some["cached"], some["seen"]
            missed = np.minimum(prompt if cause in _WHOLE else seen - cached, some["most"])
            read = np.minimum(prompt - cached, some["most"]).clip(1)
            summed = Reuse(
                prompt_tokens=int(prompt.sum()),
                cached_tokens=int(cached.sum()),
                reusable_tokens=int(seen.sum()),
                missed_tokens=int(missed.sum()),
                cause=cause,
                seconds=float(some["read_s"] @ (missed / read)),
            )
            totals.add(summed, requests=len(some))
        return int(np.count_nonzero(causes == "cold"))

    def summary(self, rows: Ints) -> list[str]:
        """A few lines on all these requests."""
        if not self._has_source:
            return []
        totals = Totals()
        unseen = 0
        if len(self._facts) and not self._captured:
            for first in range(0, len(rows), _MOST_AT_ONCE):
                unseen += self._add_at_once(self._facts[rows[first:][:_MOST_AT_ONCE]], totals)
            singly = rows[:0]
        else:
            singly = rows
        for row in map(int, singly):
            if reuse := self.of(row):
                totals.add(reuse)
                unseen += reuse.cause == "cold" and self._key(row) not in self._captured
        lines = totals.lines()
        prompted = int(np.count_nonzero(self._evidence.rows["prompt_tokens"][rows] > 0))
        if prompted > totals.count:
            lines.append(
                f"{prompted - totals.count:,} of {prompted:,} requests are left out: no step "
                "shows the engine reading them, and no capture has their ids."
            )
        if unseen:
            other = " or was on another rank" * self._has_ranks
            lines.append(
                f"For {unseen:,} of the cold ones, a prompt that changed{other} cannot be told "
                "from a new one. That takes --capture, and an answer to a single prompt from a "
                "route other than /v1/messages."
            )
        return lines


@dataclass(slots=True)
class _Misses:
    requests: int = 0
    tokens: int = 0
    seconds: float | None = None
    unpriced: int = 0
    changes: Counter[int] = field(default_factory=Counter)


class Totals:
    def __init__(self) -> None:
        self.count = self._tokens = self._reusable = 0
        self._cached: int | None = None
        self._by_cause: defaultdict[str, _Misses] = defaultdict(_Misses)

    def add(self, reuse: Reuse, *, requests: int = 1) -> None:
        self.count += requests
        if reuse.cause != "off":  # what those could have reused, nobody knows
            self._tokens += reuse.prompt_tokens
            self._reusable += reuse.reusable_tokens
        if reuse.cached_tokens is not None:
            self._cached = (self._cached or 0) + reuse.cached_tokens
        misses = self._by_cause[reuse.cause]
        misses.requests += requests
        misses.tokens += reuse.missed_tokens
        if reuse.seconds is None:
            misses.unpriced += requests
        else:
            misses.seconds = (misses.seconds or 0.0) + reuse.seconds
        if reuse.changed_at_token is not None:
            misses.changes[reuse.changed_at_token] += 1

    def _headline(self) -> list[str]:
        if not self._tokens:
            return []
        could = f"{self._reusable / self._tokens:.0%} of prompt tokens could be reused"
        if self._cached is None:
            return [f"{could}; the engine reported no hits (see --enable-prompt-tokens-details)."]
        return [f"{could}, and {self._cached / self._tokens:.0%} were."]

    def lines(self) -> list[str]:
        lines = self._headline()
        for cause, words in _WORDS.items():
            if not (misses := self._by_cause.get(cause)):
                continue
            requests = "1 request" if misses.requests == 1 else f"{misses.requests:,} requests"
            line = f"{misses.tokens:,} tokens of {requests} {words}"
            if misses.seconds is not None:
                line += f": about {units.seconds(misses.seconds)}"
                line += f" for {misses.requests - misses.unpriced:,} of them" * (
                    misses.unpriced > 0
                )
            for at, count in misses.changes.most_common(1):
                line += f"; {count:,} of them changed near token {at:,}" if count > 1 else ""
            lines.append(f"{line}.")
        return lines
