"""Reads vLLM's refusal of a setting that cannot fit, and finds a value that does."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

# The next start measures its memory anew, and may find a little less.
_MARGIN = 0.95
_SHARE_OF_FREE = 0.9  # as vLLM takes of an empty card


@dataclass(frozen=True)
class Refit:
    name: str
    value: str
    reason: str

    def __str__(self) -> str:
        return f"--{self.name} {self.value}, because {self.reason}"


def refit(error: str) -> Refit | None:
    """None if the error is of another kind, or if no value would do."""
    for pattern, name, fitting, reason in _REFUSALS:
        if found := re.search(pattern, error):
            value = fitting(*map(float, found.groups()))
            return Refit(name, str(value), reason.format(*found.groups())) if value else None
    return None


def _under(most: float) -> int:
    """A round number, a little less."""
    value = int(most * _MARGIN)
    return value - value % (1 << max(0, value.bit_length() - 5))


def _share(free_gib: float, total_gib: float) -> float:
    return math.floor(100 * _SHARE_OF_FREE * free_gib / total_gib) / 100


def _power_of_two(least: float) -> int:
    return 1 << (int(least) - 1).bit_length()


# vLLM's words, the setting, its value from the numbers in those words, and ours.
_REFUSALS: list[tuple[str, str, Callable[..., float], str]] = [
    (
        r"max_num_seqs \(\d+\) exceeds available Mamba cache blocks \((\d+)\)",
        "max-num-seqs",
        _under,
        "the cache has only {} blocks for the sequences' states",
    ),
    (
        r"out of memory occurred when warming up (?:sampler|pooler \(.*?\)) with (\d+) dummy",
        "max-num-seqs",
        lambda rows: int(rows) // 4,
        "a step of {} sequences ran out of memory",
    ),
    (
        r"the estimated maximum model length is (\d+)",
        "max-model-len",
        _under,
        "the cache holds only {} tokens, less than the model's context",
    ),
    (
        r"Free memory on device \S+ \(([\d.]+)/([\d.]+) GiB\) on startup is less than desired",
        "gpu-memory-utilization",
        _share,
        "only {} of the card's {} GiB are free",
    ),
    (
        r"block_size \((\d+)\) must be <= max_num_batched_tokens",
        "max-num-batched-tokens",
        _power_of_two,
        "a step must hold a block of {} tokens",
    ),
    (
        r"max_tokens_per_mm_item \((\d+)\) is larger than max_num_batched_tokens",
        "max-num-batched-tokens",
        _power_of_two,
        "a step must hold a picture or a video of {} tokens",
    ),
]
