"""All that the trials need to know of a model and its server, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from everytoken_engine.compat.steps import Limits
from everytoken_kernels.draft_head.cases import DraftHeadCase
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.linear.cases import LinearCase

LEAST_EIGHT_BIT_TOKENS = 2048  # below this, quantising the weights can cost more than it saves


@dataclass(frozen=True)
class Projection:
    case: LinearCase  # of one row
    eight_bit: tuple[str, ...] = ()  # the formats in which a large step may multiply it


@dataclass(frozen=True, kw_only=True)
class Shapes:
    limits: Limits
    stock_attention: str = "TRITON_ATTN"
    stock_gdn: str = "triton"
    attention: dict[str, Any] = field(default_factory=dict)  # the fields of an AttentionCase
    gdn: dict[str, Any] = field(default_factory=dict)  # those of a GdnCase
    checkpoints: bool = False  # whether a prefill leaves states for the prefix cache
    sections: tuple[int, ...] = ()  # rotary's frequencies on each axis
    plain: tuple[Projection, ...] = ()  # without fusions
    fused: tuple[Projection, ...] = ()  # with them
    chained: tuple[tuple[Projection, Projection], ...] = ()  # fused ones with just a norm between
    mixtures: tuple[ExpertsCase, ...] = ()  # of one row
    draft_head: DraftHeadCase | None = None  # of one row, in a mixture with drafts

    @property
    def eight_bit_tokens(self) -> int:
        """The least step that multiplies in 8 bits. No step of decodes alone is so large."""
        return max(LEAST_EIGHT_BIT_TOKENS, self.limits.decode_tokens + 1)


def qwen_27b(*, stock_attention: str, order: str | None = None, int8_cache: bool = False) -> Shapes:
    """The target model on one card, for when none is loaded."""

    def projection(n: int, k: int, **neighbours: Any) -> Projection:
        formats = ("int8", "fp8") if n == 34816 else ("int8",) * (96 < n < 248320)
        return Projection(LinearCase(rows=1, n=n, k=k, **neighbours), formats)

    layers = (
        projection(16384, 5120, side=96, normed=True),
        projection(14336, 5120, normed=True),
        projection(5120, 6144, residual=True),
        projection(34816, 5120, normed=True, gated=True),
        projection(5120, 17408, residual=True),
    )
    bare = [projection(each.case.n, each.case.k) for each in layers]
    head, page = projection(248320, 5120), 1552 if int8_cache else 784
    return Shapes(
        limits=Limits(dtype="bfloat16", context=32768, chunk=4096, requests=128),
        stock_attention=stock_attention,
        attention={"heads": 24, "kv_heads": 4, "head": 256, "page": page, "order": order},
        gdn={"key_heads": 16, "heads": 48, "size": 128},
        sections=(11, 11, 10),
        plain=(projection(96, 5120), *bare, head),
        fused=(*layers, head),
        chained=((layers[2], layers[3]), (layers[4], layers[0]), (layers[4], layers[1])),
    )
