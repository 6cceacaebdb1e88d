"""Whether two runs hold enough for a pass."""

from collections.abc import Iterator

from everytoken.gate.gate import Evidence
from everytoken.gate.matching import Runs
from everytoken.gate.noise import FEWEST
from everytoken.gate.part import LATENCIES, Part


def lacks_in_run(runs: Runs, whole: Part, evidence: Evidence) -> Iterator[str]:
    for side, figures in (("baseline", whole.before), ("candidate", whole.after)):
        if figures.completed < evidence.min_requests:
            yield (
                f"the {side} has {figures.completed:,} completed request(s), and a verdict needs "
                f"{evidence.min_requests:,}"
            )
    if (coverage := runs.coverage()) and coverage[0] < evidence.min_coverage * coverage[1]:
        yield (
            f"the candidate has {coverage[0]:,} of the baseline's {coverage[1]:,} prompts, "
            "as if its run was cut short"
        )
    if not any(None not in whole.percentiles(name, 50) for name in LATENCIES):
        yield "no latency was measured in both runs: stream in both, or in neither"


def _is_missing(before: int, after: int, scale: float) -> bool:
    """Whether the candidate has too few to judge, and far fewer than its size leads to expect."""
    expected = before * min(scale, 1.0)
    return expected >= FEWEST and after < min(FEWEST, expected / 2)


def lacks_in_part(part: Part, *, scale: float) -> Iterator[str]:
    """`scale` is the candidate's requests over the baseline's, in the whole runs."""
    before, after = part.before, part.after
    if _is_missing(before.completed, after.requests, scale):
        yield f"the candidate has {after.requests:,} request(s) against {before.requests:,}"
    elif part.detailed and before.completed:
        for name, label in LATENCIES.items():
            old, new = map(len, part.samples(name))
            if _is_missing(old, new, after.completed / before.completed):
                yield f"{label} has {new:,} sample(s) in the candidate, and {old:,} in the baseline"
