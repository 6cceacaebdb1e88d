"""The four tasks, and how a task's answers become its result."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Final, Literal

import msgspec

from everytoken.drive.accuracy import metrics
from everytoken.store.accuracy import TaskResult


@dataclass(frozen=True)
class Task:
    name: str
    metric: str
    score: Callable[[str, list[str]], float]
    max_tokens: int
    file_names: tuple[str, ...]  # how its files' names begin
    template: str | None = None  # for LongBench rows, which hold no prompt


_QUESTION = (
    "Read these passages, then answer the question that follows them.\n\n{context}\n\n"
    "Question: {input}\nReply with the answer alone, in as few words as you can."
)
_SUMMARY = (
    "Below is a report from a government agency.\n\n{context}\n\n"
    "Summarize the report above in about one page."
)

TASKS = {
    task.name: task
    for task in (
        Task("hotpotqa", "token F1", metrics.token_f1, 1024, ("hotpotqa",), _QUESTION),
        Task("gov_report", "ROUGE-L", metrics.rouge_l, 1024, ("gov_report",), _SUMMARY),
        Task("retrieval", "multiset", metrics.same_multiset, 96, ("retrieval", "niah")),
        Task("aggregation", "multiset", metrics.same_multiset, 128, ("aggregation", "cwe", "fwe")),
    )
}


# Rows in RULER's own form are scored as RULER scores them, whatever their task.
RECALL: Final = "substring recall"
_RULER_MAX_TOKENS = 128


class Sample(msgspec.Struct, frozen=True, omit_defaults=True):
    prompt: str
    gold: list[str]  # LongBench: references, of which one is enough; RULER: all the items
    metric: Literal["substring recall"] | None = None  # if not its task's

    def max_tokens(self, task: Task) -> int:
        return _RULER_MAX_TOKENS if self.metric else task.max_tokens


class GeneratedSample(Sample, frozen=True):
    """One of our own, which the contest never scores."""


class Answer(msgspec.Struct, kw_only=True, omit_defaults=True):
    """As JSON, one line of a predictions file."""

    prediction: str | None  # null if the request failed
    gold: list[str]
    metric: Literal["substring recall"] | None = None
    generated: bool = False
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def score_answers(task: Task, answers: list[Answer]) -> TaskResult:
    """The answers have one metric."""
    metric = answers[0].metric or task.metric
    score_of = metrics.substring_recall if metric == RECALL else task.score
    is_contests = score_of is metrics.same_multiset and not answers[0].generated
    contest_zeros = []
    samples: dict[str, float | None] = {}
    seen: Counter[str] = Counter()
    for row, answer in enumerate(answers, 1):
        # Saved predictions hold no prompt, so the reference is what identifies a sample.
        key = digest(sorted(item.casefold() for item in answer.gold))
        seen[key] += 1
        score = None
        if answer.prediction is not None:
            # An engine without a reasoning parser leaves the thinking in the answer.
            text = answer.prediction.rpartition("</think>")[2].strip()
            score = score_of(text, answer.gold)
            if is_contests and score and not metrics.is_strict_match(text, answer.gold):
                contest_zeros.append(row)
        samples[f"{key}-{seen[key]}"] = score
    scores = [score for score in samples.values() if score is not None]
    lengths = [answer.prompt_tokens for answer in answers if answer.prompt_tokens is not None]
    errors = Counter(a.error or "no prediction" for a in answers if a.prediction is None)
    return TaskResult(
        metric=metric,
        contest_zeros=contest_zeros,
        score=100 * fmean(scores) if scores else None,
        answered=len(scores),
        failed=errors.total(),
        cut_off=sum(answer.finish_reason == "length" for answer in answers),
        mean_prompt_tokens=fmean(lengths) if lengths else None,
        errors=dict(errors),
        samples=samples,
    )
