"""Each tier's prompts: the user's, sorted by length in tokens, or a length for random ones."""

import math
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import msgspec

from everytoken.drive.sweep.plan import Plan
from everytoken.errors import UserError
from everytoken.files import json_files, read_json_values
from everytoken.gate.gate import Tier
from everytoken.store.run import tier_holding

# The mean lengths of the contest's prompts.
_MEAN_TOKENS = {(4096, 8192): 6315, (8192, 16384): 13295, (16384, 32768): 21562}
_TEMPLATE_TOKENS = 64  # room for what a chat template adds
_OPEN_TIER_TOKENS = 1024  # how far into a tier with no upper end its random prompts reach

# A prompt's length in tokens; None if the engine finds it too long to count.
TokenCounter = Callable[[str], Awaitable[int | None]]


class TierPrompts(msgspec.Struct, kw_only=True):
    prompts: list[str] = []
    random_tokens: int = 0


class Workload(msgspec.Struct, kw_only=True):
    schema: int = 1
    tiers: dict[str, TierPrompts] = {}
    warnings: list[str] = []


def read_prompts(paths: Sequence[Path]) -> list[str]:
    """The distinct prompts of files and folders. A repeat would be answered from the cache."""
    prompts: list[str] = []
    for path in paths:
        before = len(prompts)
        for file in json_files(path) if path.is_dir() else [path]:
            for line, value in read_json_values(file):
                for row in value if isinstance(value, list) else [value]:
                    prompt = row.get("prompt") if isinstance(row, dict) else None
                    if not isinstance(prompt, str) or not prompt.strip():
                        raise UserError(f'{file}, line {line}: expected {{"prompt": "some text"}}')
                    prompts.append(prompt.encode(errors="replace").decode())
        if len(prompts) == before:
            raise UserError(f"{path} holds no prompts")
    return list(dict.fromkeys(prompts))


async def make_workload(plan: Plan, count_tokens: TokenCounter, context_tokens: int) -> Workload:
    """A tier that no usable prompt falls in is left out, with a warning."""
    longest = context_tokens - plan.load.output_tokens - _TEMPLATE_TOKENS
    limit = (
        f"the engine's {context_tokens:,} tokens of context "
        f"with --output-tokens {plan.load.output_tokens}"
    )
    if plan.prompts:
        workload = await _sorted(plan, count_tokens, longest, limit)
    else:
        workload = Workload()
        for name, tier in plan.gate.tiers.items():
            tokens = min(_random_tokens(tier), longest)
            if tokens >= max(tier.prompt_tokens[0], 1):
                workload.tiers[name] = TierPrompts(random_tokens=tokens)
            else:
                workload.warnings.append(f"tier {name} is left out: it does not fit {limit}")
    if not workload.tiers:
        causes = "; ".join(workload.warnings)
        raise UserError(f"no tier can be run: {causes}. --gate FILE sets other tiers")
    return workload


def _random_tokens(tier: Tier) -> int:
    low, high = tier.prompt_tokens
    if math.isinf(high):
        return int(low) + _OPEN_TIER_TOKENS
    return _MEAN_TOKENS.get((int(low), int(high)), int(low + high) // 2)


async def _sorted(plan: Plan, count_tokens: TokenCounter, longest: int, limit: str) -> Workload:
    tiers: dict[str, list[str]] = {name: [] for name in plan.gate.tiers}
    too_long = outside = 0
    for prompt in plan.prompts:
        if all(len(prompts) == plan.load.requests for prompts in tiers.values()):
            break
        tokens = await count_tokens(prompt)
        if tokens is None or tokens > longest:
            too_long += 1
        elif (name := tier_holding(tokens, plan.gate.named_ranges)) is None:
            outside += 1
        elif len(tiers[name]) < plan.load.requests:
            tiers[name].append(prompt)
    workload = Workload()
    if too_long:
        workload.warnings.append(f"{too_long:,} prompt(s) are left out: they do not fit {limit}")
    if outside:
        workload.warnings.append(f"{outside:,} prompt(s) are left out: they are in no tier")
    for name, prompts in tiers.items():
        if not prompts:
            workload.warnings.append(f"tier {name} is left out: it has no prompt")
            continue
        workload.tiers[name] = TierPrompts(prompts=prompts)
        if len(prompts) < plan.load.requests:
            workload.warnings.append(f"tier {name} has only {len(prompts)} prompt(s)")
    return workload
