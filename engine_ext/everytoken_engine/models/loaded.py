"""A loaded model: its layers of each kind, their shapes, and whether its weights lie as we read."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch

from everytoken_engine.compat import layers, part
from everytoken_engine.compat.engine import Engine
from everytoken_engine.compat.weights import weight_of
from everytoken_engine.models import FAMILIES
from everytoken_engine.models.block import Block, GatedAttention
from everytoken_engine.models.shapes import Projection, Shapes
from everytoken_kernels.cache_layout import SCALE_BYTES
from everytoken_kernels.eight_bit.reference import fits
from everytoken_kernels.linear.cases import LinearCase

T = TypeVar("T")
TRANSPOSED_HINT = "On Hygon's build, set VLLM_USE_NN=0"


@dataclass(frozen=True, kw_only=True)
class Site:
    """A projection in the model, and the neighbours that are fused into it."""

    layer: Any
    side: Any | None = None  # a second, small projection of the same input
    norm: Any | None = None
    gated: bool = False
    residual: bool = False
    is_head: bool = False

    def projection(self, dtype: str) -> Projection:
        n, k = layers.features(self.layer)
        case = LinearCase(
            dtype=dtype,
            rows=1,
            n=n,
            k=k,
            side=0 if self.side is None else layers.features(self.side)[0],
            normed=self.norm is not None,
            gated=self.gated,
            residual=self.residual,
            weights=_format(self.layer),
            side_weights=None if self.side is None else _format(self.side),
        )
        if self.is_head or case.weights or not fits(n, k):
            return Projection(case)
        # With every other projection in FP8 too, perplexity rises by nearly 2%.
        is_gate_up = self.layer.prefix.endswith("gate_up_proj")
        return Projection(case, eight_bit=("int8", "fp8") if is_gate_up else ("int8",))


def _format(layer: Any) -> str | None:
    weight = weight_of(layer)
    return weight.format if weight else None


def sites_of(block: Block) -> tuple[Site, Site, Site, Site]:
    return (
        Site(layer=block.project_in, side=block.project_side, norm=block.first_norm),
        Site(layer=block.project_out, residual=True),
        Site(layer=block.gate_up, norm=block.second_norm, gated=True),
        Site(layer=block.down, residual=True),
    )


def _unique(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


class Model:
    """The language model, with its draft layers."""

    def __init__(self, engine: Engine, *, int8_cache: bool) -> None:
        self.engine, models = engine, engine.models()
        self.attention = [layer for each in models for layer in layers.attention_layers(each)]
        self.gdn = [layer for each in models for layer in layers.gdn_layers(each)]
        self._linear = [layer for each in models for layer in layers.linear_layers(each)]
        self._heads = [head for head in _unique(map(layers.head_layer, models)) if head is not None]
        family = FAMILIES.get(engine.model_type, lambda _: "they are made for Qwen3.5")
        found = [family(each) for each in models]
        self.unfusable = next((each for each in found if isinstance(each, str)), None)
        self.blocks = [block for each in found if not isinstance(each, str) for block in each]
        self.shapes = Shapes(
            limits=engine.limits,
            stock_gdn=engine.stock_gdn,
            plain=self._projections(fused=False),
            fused=self._projections(fused=True),
            chained=_unique(
                (first.projection(engine.limits.dtype), second.projection(engine.limits.dtype))
                for first, second in self.chained_sites()
            ),
            **self._attention_shape(int8_cache),
            **self._gdn_shape(),
        )

    def lone_sites(self, *, fused: bool) -> list[Site]:
        """The projections that our products can serve, less those that the fusions take."""
        taken = {layer for block in self.blocks for layer in block.projections() if fused}
        sites = [Site(layer=layer) for layer in self._linear if layer not in taken]
        sites += [Site(layer=head, is_head=True) for head in self._heads]
        return [site for site in sites if weight_of(site.layer)]

    def chained_sites(self) -> list[tuple[Site, Site]]:
        """Fused projections with just a norm between them. Several ranks add theirs up there."""
        sites = [sites_of(block) for block in self.blocks if self.engine.is_only_rank]
        pairs = [(project_out, gate_up) for _, project_out, gate_up, _ in sites]
        neighbours = zip(self.blocks, pairwise(sites), strict=False)
        return pairs + [
            (one[-1], other[0]) for block, (one, other) in neighbours if not block.is_last
        ]

    @property
    def is_quantised(self) -> bool:
        return not all(map(layers.is_unquantised, self._linear))

    def unknown_format(self) -> str | None:
        """Of the first quantised projection that our products cannot read."""
        for layer in self._linear:
            if not layers.is_unquantised(layer) and not weight_of(layer):
                method = type(getattr(layer, "scheme", layer.quant_method)).__name__
                return f"the weights of {method} are in a format that is not supported"
        return None

    def transposed(self) -> str | None:
        """One weight on its side makes every square one suspect."""
        expected: list[tuple[Any, tuple[int, ...]]] = [
            (layer, layers.features(layer))
            for layer in (*self._linear, *self._heads)
            if layers.is_unquantised(layer)
        ]
        for gdn in self.gdn:
            channels = (2 * gdn.key_dim + gdn.value_dim) // gdn.tp_size
            expected.append((gdn.conv1d, (channels, 1, gdn.conv_kernel_size)))
        for layer, shape in expected:
            if layer.weight.shape == shape[::-1] != shape:
                name, found = getattr(layer, "prefix", "the head"), tuple(layer.weight.shape)
                return f"{name} is stored transposed, as {found}. {TRANSPOSED_HINT}"
        return None

    def _projections(self, *, fused: bool) -> tuple[Projection, ...]:
        sites = [site for block in self.blocks for site in sites_of(block) if fused]
        sites += self.lone_sites(fused=fused)
        return _unique(site.projection(self.engine.limits.dtype) for site in sites)

    def _attention_shape(self, int8_cache: bool) -> dict[str, Any]:
        if not self.attention or not layers.is_plain_attention(first := self.attention[0]):
            return {}
        size = getattr(torch, self.engine.limits.dtype).itemsize
        head_bytes = first.head_size + SCALE_BYTES if int8_cache else first.head_size * size
        mixers = (block.mixer for block in self.blocks)
        rotary = next((each.rotary for each in mixers if isinstance(each, GatedAttention)), None)
        return {
            "stock_attention": first.attn_backend.get_name(),
            "attention": {
                "heads": first.num_heads,
                "kv_heads": first.num_kv_heads,
                "head": first.head_size,
                "page": self.engine.page(token_bytes=2 * first.num_kv_heads * head_bytes),
                "order": part().cache_order,
            },
            "sections": () if rotary is None else tuple(rotary.mrope_section),
        }

    def _gdn_shape(self) -> dict[str, Any]:
        if not self.gdn:
            return {}
        first = self.gdn[0]
        return {
            "gdn": {
                "key_heads": first.num_k_heads // first.tp_size,
                "heads": first.num_v_heads // first.tp_size,
                "size": first.head_k_dim,
                "state_dtype": str(first.get_state_dtype()[1]).removeprefix("torch."),
                "drafts": self.engine.limits.drafts,
            },
            "checkpoints": part().exports_checkpoints(first),
        }
