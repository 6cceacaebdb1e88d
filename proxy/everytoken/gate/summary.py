"""A verdict in one sentence: the limits, the coverage, the speed, the answers and the accuracy."""

import re

from everytoken.gate.accuracy import AccuracyVerdict
from everytoken.gate.changes import Change
from everytoken.gate.outputs import Outputs
from everytoken.gate.verdict import IN_DOUBT, Comparison, Coverage, Judgement


def _without_asides(reason: str, *, is_doubt: bool) -> str:
    """A reason ends in its figures, and a doubt in its next step. A name may hold anything."""
    if reason.endswith(IN_DOUBT):
        breach = _without_asides(reason.removesuffix(IN_DOUBT), is_doubt=False)
        return f"{breach}, perhaps by chance"
    return reason.rsplit(": ", 1)[0] if is_doubt else re.sub(r" \([^()]*\)$", "", reason)


def _limits(result: Comparison, judgement: Judgement) -> str:
    if result.verdict == "pass":
        if judgement.advice:
            return f"Within the limits of `{result.gate}`, but `service` would fail it"
        if any(group.breaches for group in result.groups):
            return "Within every limit, allowing for noise"
        return "Within every limit"
    first, *rest = result.reasons
    lead = "Fails" if result.verdict == "fail" else "Too little evidence"
    first = _without_asides(first, is_doubt=result.verdict == "unknown")
    return f"{lead} ({first}{f'; first of {1 + len(rest)} reasons' if rest else ''})"


def _coverage(coverage: Coverage) -> str:
    requests = f"{coverage.requests:,} requests"
    if not coverage.is_same_traffic:
        return f"other traffic, with {coverage.compared:,} of the baseline's {requests} compared"
    if coverage.compared == coverage.requests:
        return f"all {requests} sent, answered and compared"
    counts = f"{coverage.sent:,} sent, {coverage.answered:,} answered and {coverage.compared:,}"
    return f"of {requests}, {counts} compared"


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
        return (
            f"{outputs.answers:,} answers keep their tokens"
            if has_changed_behaviour
            else f"{same} match"
        )
    some = f"{outputs.changed_answers:,} of {outputs.answers:,} answers"
    unrelated = outputs.unrelated_answers
    if unrelated == outputs.changed_answers:
        return f"{some} differ from the start, and are unrelated"
    if unrelated:
        return f"{some} changed, and {unrelated:,} {'is' if unrelated == 1 else 'are'} unrelated"
    return (
        f"{some} changed"
        if has_changed_behaviour or outputs.unmeasured_answers
        else f"{some} drift"
    )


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


def summarize(result: Comparison, judgement: Judgement) -> str:
    parts = ["speed not measured"]
    if result.coverage:
        answers = _answers(result.outputs, has_changed_behaviour=judgement.has_changed_behaviour)
        parts = [_coverage(result.coverage), _speed(result.speed), answers]
    return "; ".join([_limits(result, judgement), *parts, _accuracy(result.accuracy)])
