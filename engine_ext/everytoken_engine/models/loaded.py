"""A loaded model: its layers of each kind, their shapes, and whether its weights lie as we read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from everytoken_engine.compat import experts, layers, part
from everytoken_engine.compat.engine import Engine
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.weights import first_transposed, rotary_of, weight_of
from everytoken_engine.models import FAMILIES
from everytoken_engine.models.block import Block, GatedAttention, GatedMlp, MixtureOfExperts
from everytoken_engine.models.shapes import Projection, Shapes
from everytoken_engine.settings import first_unsupported
from everytoken_kernels.cache_layout import SCALE_BYTES
from everytoken_kernels.draft_head.cases import DraftHeadCase
from everytoken_kernels.eight_bit.reference import fits
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.linear.cases import LinearCase

T = TypeVar("T")
TRANSPOSED_HINT = "On Hygon's build, set VLLM_USE_NN=0"


@dataclass(frozen=True, kw_only=True)
class Site:
    """A projection in the model, and the neighbours that are fused into it."""

    layer: Layer
    side: Layer | None = None  # a second, small projection of the same input
    norm: Layer | None = None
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
        is_gate_up = layers.name_of(self.layer).endswith("gate_up_proj")
        return Projection(case, eight_bit=("int8", "fp8") if is_gate_up else ("int8",))


def _format(layer: Layer) -> str | None:
    weight = weight_of(layer)
    return weight.format if weight else None


def sites_of(block: Block) -> list[Site]:
    """In the order that they run."""
    sites = [
        Site(layer=block.project_in, side=block.project_side, norm=block.first_norm),
        Site(layer=block.project_out, residual=True),
    ]
    if isinstance(block.mlp, GatedMlp):
        sites.append(Site(layer=block.mlp.gate_up, norm=block.second_norm, gated=True))
        sites.append(Site(layer=block.mlp.down, residual=True))
    return sites


def _unique(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


class Model:
    """The language model, with its draft layers."""

    def __init__(self, engine: Engine, *, int8_cache: bool) -> None:
        self.engine, models = engine, engine.models()
        self.attention: list[Layer] = [
            layer for each in models for layer in layers.attention_layers(each)
        ]
        self.gdn = [layer for each in models for layer in layers.gdn_layers(each)]
        self._linear = [layer for each in models for layer in layers.linear_layers(each)]
        self._heads = [head for head in _unique(map(layers.head_layer, models)) if head is not None]
        family = FAMILIES.get(engine.model_type, lambda _: "they are made for Qwen3.5")
        found = [family(each) for each in models]
        self.unfusable = next((each for each in found if isinstance(each, str)), None)
        self.blocks = [block for each in found if not isinstance(each, str) for block in each]
        cases = self._mixtures()
        self.mixture_obstacle = cases if isinstance(cases, str) else None
        self.mixtures = {} if isinstance(cases, str) else cases
        self.draft_head = layers.head_layer(models[1]) if models[1:] else None
        self.shapes = Shapes(
            limits=engine.limits,
            stock_gdn=engine.stock_gdn,
            plain=self._projections(fused=False),
            fused=self._projections(fused=True),
            chained=_unique(
                (first.projection(engine.limits.dtype), second.projection(engine.limits.dtype))
                for first, second in self.chained_sites()
            ),
            mixtures=_unique(self.mixtures.values()),
            draft_head=self._draft_head_case(),
            **self._attention_shape(int8_cache),
            **self._gdn_shape(),
        )

    def lone_sites(self, *, fused: bool) -> list[Site]:
        """The projections that our products can serve, less those that the fusions take."""
        taken = {layer for block in self.blocks for layer in block.projections() if fused}
        for block in self.blocks if fused else ():
            if isinstance(block.mlp, MixtureOfExperts):  # ours as a whole, or else all stock's
                taken.update(layers.linear_layers(block.mlp.layer))
        sites = [Site(layer=layer) for layer in self._linear if layer not in taken]
        sites += [Site(layer=head, is_head=True) for head in self._heads]
        return [site for site in sites if weight_of(site.layer)]

    def plain_layers(self) -> list[Layer]:
        """One 16-bit projection of each shape."""
        plain = (each for each in self._linear if layers.is_unquantised(each) and weight_of(each))
        return list({layers.features(each): each for each in plain}.values())

    def chained_sites(self) -> list[tuple[Site, Site]]:
        """Fused projections with just a norm between them. Several ranks add theirs up there."""
        pairs = []
        for block in self.blocks if self.engine.is_only_rank else ():
            if isinstance(block.mlp, GatedMlp):
                _, project_out, gate_up, down = sites_of(block)
                following = self.site_after(block)
                pairs += [(project_out, gate_up), *([(down, following)] if following else [])]
        return pairs

    def site_after(self, block: Block) -> Site | None:
        """The projection whose norm takes a block's output as it is."""
        if block.is_last or not self.engine.is_only_rank:
            return None
        return sites_of(self.blocks[self.blocks.index(block) + 1])[0]

    def _mixtures(self) -> dict[Block, ExpertsCase] | str:
        """Each mixture's case, or else why our kernels serve none."""
        cases = {}
        for block in self.blocks:
            if isinstance(block.mlp, MixtureOfExperts):
                features = experts.features(block.mlp.layer)
                features["returning the routed experts"] = self.engine.returns_routed_experts
                if obstacle := self.transposed() or first_unsupported(features):
                    return obstacle
                try:
                    cases[block] = ExpertsCase.like(experts.weights_of(block.mlp.layer))
                except ValueError as reason:
                    return f"this layout is not supported ({reason})"
        return cases

    def _draft_head_case(self) -> DraftHeadCase | None:
        head = self.draft_head
        if head is None or not layers.is_unquantised(head) or not weight_of(head):
            return None
        n, k = layers.features(head)
        case = DraftHeadCase(dtype=self.engine.limits.dtype, rows=1, n=n, k=k)
        return case if any(isinstance(each.mlp, MixtureOfExperts) for each in self.blocks) else None

    @property
    def is_quantised(self) -> bool:
        return not all(map(layers.is_unquantised, self._linear))

    def unknown_format(self) -> str | None:
        """Of the first quantised projection that our products cannot read."""
        for layer in self._linear:
            if not layers.is_unquantised(layer) and not weight_of(layer):
                method = layers.method_name(layer)
                return f"the weights of {method} are in a format that is not supported"
        return None

    def transposed(self) -> str | None:
        """One weight on its side makes every square one suspect."""
        found = first_transposed(projections=(*self._linear, *self._heads), gdn=self.gdn)
        return found and f"{found}. {TRANSPOSED_HINT}"

    def _projections(self, *, fused: bool) -> tuple[Projection, ...]:
        sites = [site for block in self.blocks for site in sites_of(block) if fused]
        sites += self.lone_sites(fused=fused)
        return _unique(site.projection(self.engine.limits.dtype) for site in sites)

    def _attention_shape(self, int8_cache: bool) -> dict[str, Any]:
        if not self.attention:
            return {}
        shape = layers.attention_shape(self.attention[0])
        size = getattr(torch, self.engine.limits.dtype).itemsize
        head_bytes = shape.head + SCALE_BYTES if int8_cache else shape.head * size
        rotaries = (
            rotary_of(mixer.rotary, q_norm=mixer.q_norm, k_norm=mixer.k_norm)
            for block in self.blocks
            if isinstance(mixer := block.mixer, GatedAttention)
        )
        return {
            "stock_attention": layers.attention_backend(self.attention[0]),
            "attention": {
                "heads": shape.heads,
                "kv_heads": shape.kv_heads,
                "head": shape.head,
                "page": self.engine.page(token_bytes=2 * shape.kv_heads * head_bytes),
                "order": part().cache_order,
            },
            "sections": next((tuple(each.sections) for each in rotaries), ()),
        }

    def _gdn_shape(self) -> dict[str, Any]:
        if not self.gdn:
            return {}
        shape = layers.gdn_shape(self.gdn[0])
        return {
            "gdn": {
                "key_heads": shape.key_heads,
                "heads": shape.heads,
                "size": shape.size,
                "state_dtype": shape.state_dtype,
                "drafts": self.engine.limits.drafts,
            },
            "checkpoints": part().exports_checkpoints(self.gdn[0]),
        }
