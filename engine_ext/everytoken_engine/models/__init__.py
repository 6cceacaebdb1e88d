"""Model families. A model of no family still gets attention and projections, where they fit."""

from collections.abc import Callable
from typing import Any

from everytoken_engine.models import qwen3_5
from everytoken_engine.models.block import Block

# By the type in a model's config: the decoder layers that can be fused, or else why none can.
FAMILIES: dict[str, Callable[[Any], list[Block] | str]] = {
    "qwen3_5_text": qwen3_5.blocks,
    "qwen3_5_moe_text": qwen3_5.blocks,
}
