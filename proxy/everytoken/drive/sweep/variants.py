"""What a sweep tries: variants, each a set of changes to the common flags and environment."""

import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from everytoken.errors import UserError
from everytoken.launch import pacing

BASELINE = "baseline"
CONTROL = "baseline-again"
KERNELS = "EVERYTOKEN_KERNELS"
KV_CACHE = "EVERYTOKEN_KV_CACHE"

_STANDARD_BLOCK_SIZES = "16,32,64"
_NAME = re.compile(r"[A-Za-z0-9][\w+-]{0,99}", re.ASCII)
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Variant:
    name: str  # also its folder
    flags: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def read_variant(name: str, changes: str) -> Variant:
    """`changes` is written as in a shell: variables, then flags."""
    try:
        words = shlex.split(changes)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    env = {}
    while words and (variable := _VARIABLE.fullmatch(words[0])):
        env[variable[1]] = variable[2]
        del words[0]
    if words and not words[0].startswith("-"):
        raise UserError(f"{name}: {words[0]!r} is neither VARIABLE=VALUE nor a vLLM flag")
    return Variant(name, words, env)


def make_variants(
    block_sizes: str = "",
    kv_caches: str = "",
    kernel_sets: str = "",
    named: Sequence[str] = (),
    max_gaps: str = "",
) -> list[Variant]:
    """Every combination of the four comma-separated lists, then the `NAME: CHANGES` ones."""
    if not (block_sizes or kv_caches or kernel_sets or max_gaps or named):
        block_sizes = _STANDARD_BLOCK_SIZES
    lists = [(_block_size, block_sizes), (_kv_cache, kv_caches), (_kernel_set, kernel_sets)]
    lists += [(_max_gap, max_gaps)]
    axes = [[make(item.strip()) for item in text.split(",")] for make, text in lists if text]
    variants = [_combined(parts) for parts in itertools.product(*axes) if parts]
    for text in named:
        name, colon, changes = text.partition(":")
        if not colon or not _NAME.fullmatch(name.strip()):
            raise UserError(
                f"--variant {text!r} must begin with a name of letters, digits and dashes, "
                "as in 'eager: --enforce-eager'"
            )
        variants.append(read_variant(name.strip(), changes))
    names = [BASELINE, CONTROL, *(variant.name for variant in variants)]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"two variants are called {repeated}")
    return variants


def _combined(parts: Sequence[Variant]) -> Variant:
    return Variant(
        "_".join(part.name for part in parts),
        [flag for part in parts for flag in part.flags],
        {name: value for part in parts for name, value in part.env.items()},
    )


def _block_size(text: str) -> Variant:
    if not re.fullmatch(r"[1-9][0-9]{0,6}", text):
        raise UserError(f"--block-size takes numbers of tokens such as 16,32,64, not {text!r}")
    return Variant(f"block-{text}", ["--block-size", text])


def _kv_cache(text: str) -> Variant:
    if not _NAME.fullmatch(text):
        raise UserError(f"--kv-cache takes types such as auto,fp8,int8, not {text!r}")
    if text == "int8":  # ours: vLLM's flag refuses it
        return Variant("kv-int8", env={KV_CACHE: text})
    return Variant(f"kv-{text}", ["--kv-cache-dtype", text])


def _max_gap(text: str) -> Variant:
    gap_s = pacing.parse_max_gap_s(text)
    name = f"{1e3 * gap_s:g}ms".replace(".", "_") if gap_s else "off"
    return Variant(f"gap-{name}", env={pacing.VARIABLE: str(gap_s or "off")})


def _kernel_set(text: str) -> Variant:
    if not _NAME.fullmatch(text):
        raise UserError(f"--kernels takes sets such as auto,all,linear+fusions, not {text!r}")
    return Variant(f"kernels-{text}", env={KERNELS: text.replace("+", ",")})
