"""The loads: those from which a tenant is taken away, and those on which advice is followed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.explain.load import Limits, Sent, Speed

VICTIM, CULPRIT = "chat", "batch"
_CHATS, _CHAT_STEPS, _STEPS_APART = 10, 70, 26
_READ_STEPS = 55  # how long one of the culprit's prompts takes


@dataclass(frozen=True)
class Removal:
    limits: Limits
    on_a_card: Limits
    streamed_of_two: int = 1
    has_rival: bool = False  # a third tenant's shorter prompts arrive with the culprit's
    cpu_read_steps: int = _READ_STEPS  # more, where the harm would drown in a CPU's noise

    def load(self, speed: Speed, *, ranks: int, is_on_cpu: bool) -> list[Sent]:
        read_steps = self.cpu_read_steps if is_on_cpu else _READ_STEPS
        step_s, prompt = speed.step_s, round(read_steps * speed.read_a_step)
        output = round(_CHAT_STEPS * speed.tokens_a_step)
        load = [
            Sent(VICTIM, n * _STEPS_APART * step_s, 8, output, n % 2 < self.streamed_of_two, rank)
            for n in range(_CHATS)
            for rank in range(ranks)
        ]
        for n, at_s in enumerate([58 * step_s, 188 * step_s]):
            load.append(Sent(CULPRIT, at_s, prompt, 2, n < self.streamed_of_two))
            if self.has_rival:
                load.append(Sent("rival", at_s - step_s, round(0.4 * prompt), 2))
        return load


_LARGE = Limits(budget=2048), Limits(budget=4096)
REMOVALS = {
    "large": Removal(*_LARGE),
    "small": Removal(Limits(budget=12, places=12), Limits(budget=256), cpu_read_steps=95),
    "unstreamed": Removal(*_LARGE, streamed_of_two=0),
    "threshold": Removal(
        Limits(threshold=128), Limits(4096, threshold=1024), streamed_of_two=2, has_rival=True
    ),
}


@dataclass(frozen=True)
class Advice:
    """`explain` must say `words` of `load` under `before`, and `after` must cut `figure`."""

    words: str
    load: Callable[[Speed], list[Sent]]
    figure: str  # of `Timed`, as the mean over the victims
    before: Limits
    after: Limits
    gap_steps: int = 0  # `after` also has a gap of so many steps
    is_inferred: bool = False  # it is said without the engine's steps


def _short_behind_long(speed: Speed) -> list[Sent]:
    shorts = [Sent(VICTIM, (20 + n) * speed.step_s, 8, 1) for n in range(6)]
    return [Sent("open", 0, 8, 40), Sent(CULPRIT, 10 * speed.step_s, 3000, 1), *shorts]


def _streams_beside_long(speed: Speed) -> list[Sent]:
    return [*[Sent(VICTIM, 0, 8, 40)] * 3, Sent(CULPRIT, 10 * speed.step_s, 3000, 1)]


def _chats_behind_small_steps(speed: Speed) -> list[Sent]:
    chats = [Sent(VICTIM, (20 + n) * speed.step_s, 8, 2) for n in range(4)]
    return [*[Sent("open", 0, 8, 150)] * 4, Sent(CULPRIT, 15 * speed.step_s, 700, 1, False), *chats]


def _chats_behind_answers(speed: Speed) -> list[Sent]:
    chats = [Sent(VICTIM, 30 * speed.step_s, 8, 4)] * 3
    return [*[Sent(CULPRIT, 0, 8, 110)] * 3, *chats]


_ALL, _THRESHOLD = Limits(), Limits(threshold=256)
_FEW_TOKENS = Limits(budget=12, places=12)
# By the names in `everytoken.explain.advice`.
ADVICE = {
    "queued": Advice("-threshold 256 lets short", _short_behind_long, "ttft_s", _ALL, _THRESHOLD),
    "stalled": Advice(
        "-threshold 1024 makes each",
        _streams_beside_long,
        "longest_gap_s",
        _ALL,
        Limits(threshold=1024),
        is_inferred=True,
    ),
    "starved": Advice(
        "Raise --max-num-batched-tokens",
        _chats_behind_small_steps,
        "ttft_s",
        _FEW_TOKENS,
        replace(_FEW_TOKENS, budget=2048),
    ),
    "full": Advice("Raise --max-num-seqs", _chats_behind_answers, "ttft_s", Limits(places=3), _ALL),
    "cache": Advice("more memory", _chats_behind_answers, "ttft_s", Limits(cache_tokens=384), _ALL),
    "unpaced": Advice("--max-gap", _streams_beside_long, "longest_gap_s", _ALL, _ALL, gap_steps=4),
}
