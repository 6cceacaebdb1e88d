"""Which kernels run, and with which settings."""

import math
from dataclasses import dataclass, field

from everytoken_engine.tuning.trial import Result, Trial
from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case

_NEAR_TIE = 0.95  # of stock's speed


@dataclass
class Choice:
    results: list[Result] = field(default_factory=list)
    _by_case: dict[Case, Result] = field(default_factory=dict)
    _warm: list[Case] = field(default_factory=list)

    def add(self, trial: Trial, result: Result) -> None:
        self.results.append(result)
        self._by_case[trial.checked] = result
        if trial.warm:
            self._warm.append(trial.checked)

    def warm_up(self, device: str) -> None:
        for case in self._warm:
            if not (result := self._by_case[case]).off:
                case.run(case.inputs(device), result.settings)

    def settings(self, trial: Trial) -> Settings | None:
        """None where it was not tried, or lost."""
        result = self._by_case.get(trial.checked)
        return result.settings if result and not result.off else None

    def uses(self, kernel: str) -> bool:
        return any(each.kernel == kernel and not each.off for each in self.results)

    def first_loss(self, kernel: str) -> str | None:
        return next((each.off for each in self.results if each.kernel == kernel and each.off), None)

    def switch_off(self, kernel: str, reason: str) -> None:
        for each in self.results:
            if each.kernel == kernel:
                each.off = each.off or reason

    def win_as_one(self, kernel: str) -> None:
        if loss := self.first_loss(kernel):
            self.switch_off(kernel, loss)

    def win_on_balance(self, kernel: str, *, slack_us: float) -> None:
        """As one, but a near tie in one trial does not undo a larger gain in another.

        It also wins if it loses no trial by `slack_us` or more.
        """
        results = [each for each in self.results if each.kernel == kernel]
        gains = [each.gain for each in results if each.gain]
        only_slower = all(each.gain for each in results if each.off)
        is_ahead = min(gains, default=0) > _NEAR_TIE and math.prod(gains) > 1
        is_close = all(
            (each.ours_us or 0) - (each.stock_us or math.inf) < slack_us for each in results
        )
        if only_slower and (is_ahead or is_close):
            for each in results:
                each.off = None
        self.win_as_one(kernel)

    def describe(self, kernel: str) -> str:
        results = [each for each in self.results if each.kernel == kernel]
        won, lost = ([each for each in results if bool(each.off) == off] for off in (False, True))
        if not won:
            return f"stock, because {lost[0].off if lost else 'the model has no use for it'}"
        errors = [each.error for each in won if each.error is not None]
        text = f"on, error {max(errors):.1e}" if errors else "on"
        gains = [each.gain for each in won if each.gain]
        if gains:
            text += f", {' to '.join(dict.fromkeys(f'{f(gains):.2f}' for f in (min, max)))}x stock"
        return text + (f"; stock for {', '.join(each.trial for each in lost)}" if lost else "")
