"""The trials that each kernel must pass for a model: its shapes, and its stock peer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from everytoken_engine import stock
from everytoken_engine.settings import EIGHT_BIT, Request
from everytoken_engine.survey import Projection, Survey
from everytoken_kernels.attention.cases import DecodeCase, PrefillCase
from everytoken_kernels.case import Case
from everytoken_kernels.eight_bit.cases import EightBitCase
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnPrefillCase
from everytoken_kernels.int8_cache.cases import WriteCase
from everytoken_kernels.linear.cases import LinearCase
from everytoken_kernels.linear.kernel import MAX_ROWS
from everytoken_kernels.norm.cases import GatedNormCase
from everytoken_kernels.rotary.cases import RotaryCase

# The long tier's mean prompt, and the gate's concurrency.
_CONTEXT = 21562
_CACHED = 16384
_CHUNK = 4096
_CONCURRENCY = 10
ROW_LIMITS = (1, 4, MAX_ROWS)  # a projection is tried apart for each range of rows


class Trial(NamedTuple):
    name: str  # also the key under which the engine looks its settings up
    checked: Case
    timed: Case | None = None
    peer: Callable[[Any, Any], stock.Call] | None = None  # without one, only tiles compete


def projection_name(shape: Projection, limit: int | str) -> str:
    neighbours = {"norm": shape.normed, str(shape.side): shape.side, "silu": shape.gated}
    fused = [name for name, used in (neighbours | {"residual": shape.residual}).items() if used]
    return f"{'+'.join([f'{shape.n}x{shape.k}', *fused])} {limit}"


def _attention(kernel: str, survey: Survey, request: Request) -> Iterator[Trial]:
    shape = {**survey.attention, "dtype": survey.dtype, "int8": request.int8_cache}
    page, context = shape["page"], min(survey.context, _CONTEXT)
    peer = None if request.int8_cache else partial(stock.attention, survey.stock_attention)
    gated = bool(survey.fused) and "fusions" in request.kernels
    if kernel == "prefill_attention":
        new = min(survey.chunk, _CHUNK, context)
        rows = ((1, page + 1), (new // 4 + 3, context), (min(new, 150),) * 2, (2, page))
        timed = PrefillCase(**shape, rows=((new, min(context, _CACHED + new)),))
        yield Trial("prefill", PrefillCase(**shape, rows=rows, gated=gated), timed, peer)
        if request.int8_cache:
            # Few rows take another path.
            yield Trial("short prefill", PrefillCase(**shape, rows=rows[1:3], gated=gated))
            del shape["heads"], shape["int8"]
            yield Trial("cache write", WriteCase(**shape, tokens=9))
        return
    one = DecodeCase(**shape, rows=((1, context),))
    yield Trial("decode 1", replace(one, gated=gated), one, peer)
    edges = tuple((1, length) for length in (context, 1, page, page + 1, 0))
    many = replace(one, rows=one.rows * _CONCURRENCY)
    yield Trial("decode many", replace(one, rows=edges, gated=gated), many, peer)


def _gdn_prefill(survey: Survey) -> Iterator[Trial]:
    shape = {**survey.gdn, "dtype": survey.dtype}
    checked = GdnPrefillCase(**shape, rows=((1, True), (131, True), (2, False), (64, False)))
    timed = GdnPrefillCase(**shape, rows=((min(survey.chunk, _CHUNK), True),))
    yield Trial("gdn prefill", checked, timed, partial(stock.gdn, survey.stock_gdn))


def _fusions(survey: Survey, request: Request) -> Iterator[Trial]:
    dtype, gdn = survey.dtype, survey.gdn
    checked = GdnDecodeCase(**gdn, dtype=dtype, rows=((1, True), (1, None), (1, True)))
    timed = replace(checked, rows=((1, True),))
    yield Trial("gdn decode", checked, timed, partial(stock.gdn, survey.stock_gdn))
    # The rest replace several stock launches with one, so they are checked and not timed.
    norm = GatedNormCase(dtype=dtype, tokens=5, heads=gdn["heads"], size=gdn["size"])
    yield Trial("gated norm", norm)
    shape = {**survey.attention, "dtype": dtype, "int8": request.int8_cache}
    yield Trial("rotary", RotaryCase(**shape, tokens=9, sections=survey.sections))
    mlp = next(each for each in survey.fused if each.gated)
    yield Trial("norm and silu", LinearCase(**mlp._asdict(), dtype=dtype, rows=MAX_ROWS + 1))


def _eight_bit(projections: tuple[Projection, ...], survey: Survey, kind: str) -> Iterator[Trial]:
    for shape in projections:
        bare = Projection(shape.n, shape.k)
        if bare in survey.eight_bit[kind]:
            # A side weight stays in 16 bits, and so needs the normed input written out.
            main = bare if shape.side else shape
            checked = EightBitCase(**main._asdict(), dtype=survey.dtype, kind=kind, rows=131)
            timed = replace(checked, rows=min(survey.chunk, _CHUNK))
            yield Trial(projection_name(shape, "large"), checked, timed, stock.projection)


def trials(kernel: str, survey: Survey, request: Request, fused: bool) -> Iterator[Trial]:
    projections = survey.fused if fused else survey.plain
    if kernel == "linear":
        for shape in (*projections, *survey.heads):
            for limit in ROW_LIMITS:
                rows = min(limit, _CONCURRENCY)
                case = LinearCase(**shape._asdict(), dtype=survey.dtype, rows=rows)
                yield Trial(projection_name(shape, limit), case, case, stock.projection)
    elif kernel == EIGHT_BIT:
        assert request.prefill
        yield from _eight_bit(projections, survey, request.prefill)
    elif kernel == "gdn_prefill":
        yield from _gdn_prefill(survey)
    elif kernel == "fusions":
        yield from _fusions(survey, request)
    else:
        yield from _attention(kernel, survey, request)
