"""The cases that the tests run: Qwen3.5-27B's own on a card, and small ones in the interpreter."""

import itertools
from dataclasses import replace

import torch

from everytoken_kernels.attention.cases import DecodeCase, PrefillCase
from everytoken_kernels.cache_layout import ORDERS
from everytoken_kernels.draft_head.cases import DraftHeadCase
from everytoken_kernels.eight_bit.cases import EightBitCase
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.experts.weights import Order
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnPrefillCase, GdnVerifyCase
from everytoken_kernels.int8_cache.cases import WriteCase
from everytoken_kernels.linear.cases import LinearCase, SharedNormCase
from everytoken_kernels.norm.cases import GatedNormCase
from everytoken_kernels.rotary.cases import RotaryCase

ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
DTYPE = "bfloat16" if ON_CARD else "float16"  # the interpreter has no bf16 arithmetic

QWEN = {"heads": 24, "kv_heads": 4, "head": 256, "page": 784}
HALF_QWEN = {"heads": 12, "kv_heads": 2, "head": 256, "page": 784}  # each of two cards
SECTIONS = (11, 11, 10)
KINDS = ("int8", "fp8")


def _decodes(*lengths):
    return tuple((1, length) for length in lengths)


def _attention_edges():
    """Pages smaller than a tile, rows that end on and around a page's edge, and padding rows."""
    for int8 in (False, True):
        for heads, kv_heads, head, page in [(6, 2, 64, 16), (2, 2, 128, 48), (7, 1, 64, 80)]:
            shape = {"heads": heads, "kv_heads": kv_heads, "head": head, "page": page, "int8": int8}
            mixed = ((1, 2 * page), (40, 40), (2, page + 1), (1, 1), (33, 3 * page - 1), (0, 0))
            yield PrefillCase(**shape, rows=mixed, gated=head == 64)
            yield DecodeCase(**shape, rows=_decodes(1, page, page + 1, 0, 5 * page - 1, 0))
        drafted = ((4, page + 2), (1, 1), (0, 0), (3, 3))
        yield DecodeCase(**shape, rows=drafted, most_new=4, gated=True)
        yield PrefillCase(**HALF_QWEN, rows=((30, 800), (3, 784)), gated=True, int8=int8)
        yield DecodeCase(**HALF_QWEN, rows=_decodes(785, 0), gated=True, int8=int8)


def _other_layouts(attention, gdn):
    """vLLM 0.35's caches and states."""
    for index, (order, int8) in enumerate(itertools.product(ORDERS, (False, True))):
        page = attention["page"] + (0, 16, 48)[index % 3]
        shape = attention | {"page": page, "order": order, "int8": int8}
        yield PrefillCase(**shape, rows=((19, page + 70), (2, page)))
        yield DecodeCase(**shape, rows=_decodes(page + 70, 0))
        yield RotaryCase(**shape, tokens=4, sections=SECTIONS)
        del shape["heads"]
        yield WriteCase(**shape, tokens=4)
    for channels_first in (False, True):
        shape = gdn | {"drafts": 3, "channels_first": channels_first}
        yield GdnPrefillCase(**shape, rows=((1, True), (131, False), (66, True)), checkpoints=True)
        yield GdnDecodeCase(**shape, rows=((1, None), (1, True)))


def _projections(hidden, inner, wide):
    yield {"n": wide, "k": hidden, "normed": True, "side": 96}
    yield {"n": 2 * inner, "k": hidden, "normed": True, "gated": True}
    yield {"n": hidden, "k": inner, "residual": True}
    yield {"n": wide + 6, "k": hidden}


def _shared_norm(first, second, **fields):
    first, second = LinearCase(**first, **fields), LinearCase(**second, **fields)
    tiles = first.candidates()[0], second.candidates()[0]
    return SharedNormCase(first=first, second=second, tiles=tiles)


def _others(projections, gdn, tokens, attention, kinds):
    for shape, other in zip(projections, ("fp8-tensor", "int8", "fp8-channel", None), strict=True):
        yield from (LinearCase(rows=rows, **shape) for rows in (1, 3, 5, 17, 33, 65))
        yield from (LinearCase(rows=rows, weights="fp8-block", **shape) for rows in (1, 16))
        if other:
            formats = {"weights": other, "side_weights": other if "side" in shape else None}
            yield from (LinearCase(rows=rows, **formats, **shape) for rows in (1, 17))
        if "side" not in shape:
            yield from (EightBitCase(rows=tokens, kind=kind, **shape) for kind in kinds)
    rows = ((1, True), (tokens, True), (2, False), (64, False), (0, None))
    yield GdnPrefillCase(**gdn, rows=rows)
    yield GdnDecodeCase(**gdn, rows=((1, True),))
    yield GdnDecodeCase(**gdn, rows=((1, True), (1, None), (1, True)))
    yield GdnDecodeCase(**gdn, rows=((1, True), (1, None), *[(1, True)] * 3))
    drafted = ((4, True), (1, True), (2, None), (3, True), (4, True), (0, None))
    yield GdnVerifyCase(**gdn, rows=drafted, drafts=3)
    yield GdnVerifyCase(**gdn, rows=((3, True), (2, True)), drafts=2, channels_first=True)
    yield from (DraftHeadCase(rows=rows, n=2500, k=shape["k"]) for rows in (1, 3))
    yield GatedNormCase(tokens=5, heads=gdn["heads"], size=gdn["size"])
    for int8 in (False, True):
        yield RotaryCase(tokens=9, **attention, sections=SECTIONS, int8=int8)
    yield WriteCase(tokens=9, **{name: attention[name] for name in ("kv_heads", "head", "page")})


def small():
    gdn = {"key_heads": 2, "heads": 6, "size": 32}
    others = _others(_projections(192, 1088, 40), gdn, 70, HALF_QWEN | {"page": 16}, KINDS)
    layouts = _other_layouts(
        {"heads": 4, "kv_heads": 2, "head": 64, "page": 32}, gdn | {"key_heads": 1, "heads": 2}
    )
    return [replace(case, dtype=DTYPE) for case in (*_attention_edges(), *layouts, *others)]


def qwen(cards=1, kinds=KINDS):
    attention = QWEN if cards == 1 else HALF_QWEN
    for shape in (attention, attention | {"page": 1552, "int8": True}):
        mixed = (*_decodes(21562, 784), (3000, 19384), (1094, 1094))
        yield PrefillCase(**shape, rows=mixed, gated=True)
        yield PrefillCase(**shape, rows=((1, 900), (240, 21562)), gated=True)
        yield DecodeCase(**shape, rows=_decodes(21562), gated=True)
        yield DecodeCase(**shape | {"heads": 32}, rows=((4, 21562),), most_new=4, gated=True)
        yield DecodeCase(**shape, rows=((4, 21562),), most_new=4, gated=True)
        yield DecodeCase(**shape, rows=((8, 785), (0, 0), (5, 3000)), most_new=8, gated=True)
        yield DecodeCase(**shape, rows=_decodes(*range(0, 3840, 30)), gated=True)
    gdn = {"key_heads": 16 // cards, "heads": 48 // cards, "size": 128}
    projections = side, gated, residual, _ = [*_projections(5120, 17408 // cards, 16384 // cards)]
    yield _shared_norm(residual, side, rows=3)
    yield _shared_norm(residual, gated, rows=33)
    yield _shared_norm(residual, gated, rows=65)
    yield from _others(projections, gdn, 1000, attention, kinds)
    yield from mixtures(cards)


def _narrow_projections():
    """Those of the 35B-A3B that have tiles of their own."""
    for weights in (None, "int8"):
        yield LinearCase(rows=1, n=12288, k=2048, side=64, normed=True, weights=weights)
    yield LinearCase(rows=1, n=2048, k=4096, residual=True)


def mixtures(cards=1):
    """The 35B-A3B's in each format, and the 122B-A10B's."""
    small = ExpertsCase(rows=1, hidden=2048, width=512 // cards, experts=256, top=8)
    large = replace(small, hidden=3072, width=1024 // cards)
    yield from (replace(small, rows=rows, order=Order(True, 32)) for rows in (1, 2, 4))
    for kind, shape, rows in [("int8", small, 10), ("fp8-block", large, 64), (None, large, 32)]:
        formats = {"weights": kind, "shared_weights": kind}
        yield from (replace(shape, rows=each, **formats) for each in (1, rows))


def hopper_only():
    """One case for each way through the kernels that the interpreter cannot run."""
    side, gated, residual, _ = _projections(5120, 17408, 16384)
    yield PrefillCase(**QWEN, rows=((64, 900),), order="LBHNC")
    yield DecodeCase(**QWEN | {"heads": 32}, rows=_decodes(900), order="LBHNC")
    yield DecodeCase(**QWEN, rows=((4, 900), (4, 9)), most_new=4, order="LBNHC")
    yield DecodeCase(**QWEN, rows=_decodes(900), order="LBNHC")
    yield DecodeCase(**QWEN | {"page": 1552}, rows=_decodes(900), order="LBHNC", int8=True)
    yield GdnVerifyCase(key_heads=16, heads=48, size=128, rows=((4, True),), drafts=3)
    yield from (
        GdnDecodeCase(key_heads=16, heads=48, size=128, rows=((1, True),) * n) for n in (1, 9)
    )
    yield from _narrow_projections()
    yield LinearCase(rows=4, **gated)
    yield _shared_norm(residual, side, rows=4)
    yield from (LinearCase(rows=64, **shape) for shape in (gated, side))
    yield LinearCase(rows=16, weights="fp8-block", **side)
    yield LinearCase(rows=4, weights="fp8-block", **side)
    yield LinearCase(rows=4, weights="int8", **residual)
    yield LinearCase(rows=1, weights="fp8-block", **side)
    yield LinearCase(rows=1, weights="int8", **gated)
    yield from (each for each in mixtures() if each.hidden == 3072)  # which hold the most
    yield from (next(mixtures(cards)) for cards in (1, 2, 4))  # from 4, too narrow for `quads`
    (by_channel,) = (each for each in mixtures() if each.rows == 10)
    yield from (replace(by_channel, rows=rows) for rows in (10, 128))
    yield from (replace(each, rows=4) for each in mixtures() if each.rows == 64)


def full():
    layouts = _other_layouts(QWEN, {"key_heads": 16, "heads": 48, "size": 128})
    return [*_attention_edges(), *layouts, *_narrow_projections(), *qwen(), *qwen(cards=2)]


def name(case):
    if isinstance(case, SharedNormCase):
        return f"{name(case.first)}-into-{name(case.second)}"
    fields = {key: value for key, value in vars(case).items() if value and key != "dtype"}
    if isinstance(fields.get("rows"), tuple):
        fields["rows"] = len(case.rows)
    return "-".join([type(case).__name__, *(f"{key}={value}" for key, value in fields.items())])
