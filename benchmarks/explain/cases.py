"""The loads from which a tenant is taken away."""

from dataclasses import dataclass

from benchmarks.explain.load import Limits, Sent, Speed

VICTIM, CULPRIT = "chat", "batch"
_CHATS, _CHAT_STEPS, _STEPS_APART = 10, 70, 26
_READ_STEPS = 55  # how long one of the culprit's prompts takes
_CPU_READ_STEPS = 95  # less harm would drown in a CPU's noise


@dataclass(frozen=True)
class Removal:
    limits: Limits
    on_a_card: Limits
    streamed_of_two: int = 1
    has_rival: bool = False  # a third tenant's shorter prompts arrive with the culprit's
    answers: int = 0  # if any, the culprit sends a burst of these, and no long prompts
    gives_up: bool = False  # its prompts are twice as long, and are cancelled halfway

    def load(self, speed: Speed, *, ranks: int, is_on_cpu: bool) -> list[Sent]:
        read_steps = _CPU_READ_STEPS if is_on_cpu else _READ_STEPS
        step_s, prompt = speed.step_s, round(read_steps * speed.read_a_step)
        output = round(_CHAT_STEPS * speed.tokens_a_step)
        load = [
            Sent(VICTIM, n * _STEPS_APART * step_s, 8, output, n % 2 < self.streamed_of_two, rank)
            for n in range(_CHATS)
            for rank in range(ranks)
        ]
        if self.answers:
            return load + [
                Sent(CULPRIT, 30 * step_s, 8, output, n % 2 == 0) for n in range(self.answers)
            ]
        for n, at_s in enumerate([58 * step_s, 188 * step_s]):
            long = Sent(CULPRIT, at_s, prompt, 2, n < self.streamed_of_two)
            if self.gives_up:
                long = long._replace(prompt=2 * prompt, patience_s=read_steps * step_s)
            load.append(long)
            if self.has_rival:
                load.append(Sent("rival", at_s - step_s, round(0.4 * prompt), 2))
        return load


_LARGE = Limits(budget=2048), Limits(budget=4096)
REMOVALS = {
    "large": Removal(*_LARGE),
    "small": Removal(Limits(budget=12, places=12), Limits(budget=256)),
    "backlog": Removal(Limits(places=4), Limits(4096, places=4), answers=12),
    "cancelled": Removal(Limits(budget=256), Limits(budget=4096), gives_up=True),
    "unstreamed": Removal(*_LARGE, streamed_of_two=0),
    "threshold": Removal(
        Limits(threshold=128), Limits(4096, threshold=1024), streamed_of_two=2, has_rival=True
    ),
}
