"""What `benchmarks.kernels.experts` tries: for each case, its first candidate and then others."""

from dataclasses import replace

from everytoken_kernels.attention.cases import DecodeCase
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.experts.tiles import Slices, Tile, tiles_of
from everytoken_kernels.gdn.cases import GdnDecodeCase
from everytoken_kernels.linear import tiles as linear
from everytoken_kernels.linear.cases import LinearCase

HEAD = LinearCase(rows=1, n=248320, k=2048)
_KEY_RINGS = [(32, 3), (32, 4), (32, 6), (64, 2), (64, 3)]
FORMATS = (None, "fp8-block")  # INT8 shares most of FP8's tiles


def layer(rows, weights):
    shape = {"hidden": 2048, "width": 512, "experts": 256, "top": 8}
    return [
        LinearCase(rows=rows, n=12288, k=2048, side=64, normed=True, weights=weights),
        GdnDecodeCase(key_heads=16, heads=32, size=128, rows=((1, True),) * rows),
        LinearCase(rows=rows, n=2048, k=4096, residual=True, weights=weights),
        ExpertsCase(rows=rows, **shape, weights=weights, shared_weights=weights),
    ]


def _with_first(case, others):
    first = case.candidates()[0]
    return [(case, first), *((case, each) for each in others if each != first)]


def _others(rows, weights):
    """Tiles for the gated product, and for the other."""
    if rows == 1:
        return [(8 if weights else 4, 512, 2)], [(2, 256, 2), (4, 256, 2), (8, 512, 4), (4, 512, 8)]
    ups = [(32, 128, 4, 3, 8, 4), (32, 128, 2, 3, 8, 2), (16, 128, 2, 4, 8, 2), (32, 128, 2, 6, 8)]
    downs = [(32, 128, 4, 0, 8, 4), (32, 128, 2, 0, 8), (32, 128, 2, 0, 8, 2), (16, 128, 1, 0, 8)]
    if weights:
        ups += [(16, 128, 4, 4, 8, 4), (16, 128, 1, 3, 8, 4), (16, 128, 1, 4, 8, 2)]
        downs += [(16, 128, 1, 0, 8, 4), (32, 128, 1, 0, 8), (32, 128, 2, 3, 8, 2)]
    if weights and rows < 32:
        ups += [(16, 128, 4, 0, 8, 4), (64, 128, 4, 3, 8, 4)]
        downs += [(64, 128, 4, 0, 8, 4), (64, 128, 4, 0, 8)]
    return ups, downs


def experts():
    for weights in FORMATS:
        for rows in (1, 4, 10, 32):
            case = layer(rows, weights)[-1]
            first = tiles_of(next(each for each in case.candidates() if "grouped" in each))
            ups, downs = _others(rows, weights) if weights or rows < 32 else ((), ())
            others = [first._replace(up=Tile(*each)) for each in ups]
            others += [first._replace(down=Tile(*each)) for each in downs]
            if weights and rows > 1:
                slices = [Slices(width, count, 4) for width in (128, 256, 512) for count in (2, 5)]
                others += [first, *slices]
            if rows == 4:  # the other form
                others.append(tiles_of(replace(case, rows=1).candidates()[0]))
            yield from _with_first(case, [each.settings() for each in others])
    for rows in (64, 128):
        case = layer(rows, "int8")[-1]
        first, wide = tiles_of(case.candidates()[0]), [Tile(n, 128, 2, 3, 8) for n in (32, 64, 128)]
        others = [first._replace(**{side: tile}) for side in ("up", "down") for tile in wide]
        yield from _with_first(case, [each.settings() for each in others])


def _products(case):
    if case.rows == 1:
        shapes = [(2, 1024, 4), (4, 1024, 4), (8, 1024, 4), (4, 2048, 8), (8, 2048, 8), (2, 512, 2)]
        if case.weights:
            return [{**linear._vector(2 * n, k, warps, 9), "PACKED": 1} for n, k, warps in shapes]
        return [linear._vector(*each, 9) for each in shapes]
    rings = [(16, 512, 4, 4), (16, 512, 2, 2), (32, 256, 4, 4), (64, 128, 4, 4), (64, 256, 3, 3)]
    if case.weights:
        rings = [(16, 1024, 2, 2), (32, 512, 2, 2), (32, 512, 4, 4), (64, 256, 4, 4)]
    return [linear._copied(case.product, ring) for ring in rings if case.rows < 32 or ring[0] > 16]


def projections():
    for rows in (1, 4, 10, 32):
        cases = [each for weights in FORMATS for each in layer(rows, weights)[0:3:2]]
        for case in (*cases, replace(HEAD, rows=rows)):
            yield from _with_first(case, _products(case))


def attention():
    shape = {"heads": 16, "kv_heads": 2, "head": 256, "page": 1056, "gated": True}
    tiles = [(132, 32, 4, 4), (132, 64, 4, 3), (264, 32, 4, 3), (264, 32, 2, 3), (66, 64, 4, 3)]
    for requests, new, length in [(1, 1, 21562), (1, 1, 6000), (1, 4, 21562), (10, 1, 600)]:
        case = DecodeCase(**shape, rows=((new, length),) * requests, most_new=new)
        others = [
            {"programs": programs, "BLOCK_N": keys, "num_warps": warps, "num_stages": stages}
            for programs, keys, warps, stages in tiles
        ]
        rings = [{"programs": 132, "BLOCK_N": n, "BUFFERS": count} for n, count in _KEY_RINGS]
        yield from _with_first(case, [*others, *rings])


GROUPS = {"experts": experts, "linear": projections, "attention": attention}
