"""A verdict in one sentence: the limits, the speed, the answers and the accuracy."""

from everytoken.gate.accuracy import AccuracyVerdict
from everytoken.gate.changes import Change
from everytoken.gate.outputs import Outputs
from everytoken.gate.verdict import Comparison


def _limits(result: Comparison, *, service_would_fail: bool, is_noisy: bool) -> str:
    if result.verdict == "pass":
        if service_would_fail:
            return f"Within the limits of `{result.gate}`, but `service` would fail it"
        return "Within every limit, allowing for noise" if is_noisy else "Within every limit"
    first, *rest = result.reasons
    lead = "Fails" if result.verdict == "fail" else "Too little evidence"
    first = first.partition(" (")[0].partition("; ")[0]
    return f"{lead} ({first}{f'; first of {1 + len(rest)} reasons' if rest else ''})"


def _speed(change: Change | None) -> str:
    if change is None or change.change is None:
        return "speed not compared"
    ratio = 1 + change.change
    times, is_faster = max(ratio, 1 / ratio), ratio > 1
    if times < 1.005:
        return "the same speed"
    if times >= 1.995:
        words = f"{times:.1f} times {'faster' if is_faster else 'slower'}"
    else:
        words = f"{times - 1:.0%} {'faster' if is_faster else 'slower'}"
    if change.finding == "noise" and times >= 1.5:
        return f"{words} as measured, amid much noise"
    if change.finding == "noise":
        return "no clear change in speed" + (f" ({words}, within noise)" if times > 1.1 else "")
    return words


def _answers(outputs: Outputs | None, *, has_changed_behaviour: bool) -> str:
    if outputs is None:
        return "answers behave otherwise" if has_changed_behaviour else "answers not compared"
    if not outputs.changed_answers:
        same = f"all {outputs.answers:,} answers"
        return f"{same} keep their tokens" if has_changed_behaviour else f"{same} match"
    some = f"{outputs.changed_answers:,} of {outputs.answers:,} answers"
    if outputs.unrelated_answers > outputs.changed_answers / 2:
        return f"{some} differ from the start"
    return f"{some} changed" if has_changed_behaviour else f"{some} drift"


def _accuracy(accuracy: AccuracyVerdict | None) -> str:
    if accuracy is None:
        return "accuracy not measured"
    words = []
    drops = {name: task.drop for name, task in accuracy.tasks.items() if task.drop is not None}
    if drops:
        worst = max(drops, key=drops.__getitem__)
        fell = drops[worst] >= 0.0005
        words.append(f"accuracy down {drops[worst]:.1%} in {worst}" if fell else "accuracy holds")
    if accuracy.perplexity:
        words.append(f"perplexity {accuracy.perplexity.change:+.1%}")
    return ", ".join(words) or "accuracy not measured"


def summarize(
    result: Comparison,
    *,
    service_would_fail: bool,
    is_noisy: bool = False,
    has_changed_behaviour: bool = False,
) -> str:
    parts = [_limits(result, service_would_fail=service_would_fail, is_noisy=is_noisy)]
    if result.tiers:
        parts.append(_speed(result.speed))
        parts.append(_answers(result.outputs, has_changed_behaviour=has_changed_behaviour))
    else:
        parts.append("speed not measured")
    return "; ".join([*parts, _accuracy(result.accuracy)])
