"""The settings worth trying for a product on each kind of card, the likeliest first."""

from typing import NamedTuple

import triton

from everytoken_kernels.card import Settings, family, has_gluon, processors
from everytoken_kernels.linear.kernel import LIBRARY, MAX_ROWS, ROW_LIMITS

_DIRECT_ROWS = 4
_HOPPER_SHARED_BYTES = 228 << 10
_RESERVED_BYTES = 1152  # for each program: the card's own, and our barriers
# Where folding won on an H200. By the limit of rows and the weight's shape: N, K and buffers.
_FOLDED = {
    (4, 16384, 5120): (32, 256, 6),
    (4, 14336, 5120): (32, 256, 6),  # not timed apart: it takes the tile above
    (4, 5120, 6144): (32, 256, 6),
    (4, 34816, 5120): (16, 256, 7),
    (16, 5120, 6144): (16, 512, 2),
    (16, 34816, 5120): (32, 256, 4),
    (32, 34816, 5120): (32, 256, 2),
}


class Product(NamedTuple):
    rows: int
    n: int  # the weight's rows
    k: int
    normed: bool
    gated: bool
    eight_bit: bool
    blocked: bool  # whether its scales go by blocks

    @property
    def limit(self) -> int:
        return next(limit for limit in ROW_LIMITS if self.rows <= limit)

    def splits(self, block_n: int, programs: int) -> int:
        """Into how many shares the columns go, for the card to have about that many programs."""
        return max(1, min(programs // triton.cdiv(self.n, block_n), self.k // 512, 8))


def _vector(n: int, k: int, warps: int, stages: int) -> Settings:
    return {"BLOCK_M": 1, "BLOCK_N": n, "BLOCK_K": k, "STAGES": stages, "num_warps": warps}


def _matrix(product: Product, n: int, warps: int, stages: int, splits: int) -> Settings:
    tile = {"BLOCK_M": max(16, product.limit), "BLOCK_N": n, "BLOCK_K": 128}
    return {**tile, "STAGES": stages, "SPLITS": splits, "num_warps": warps}


def _direct(n: int, k: int, warps: int, stages: int, rolled: int) -> Settings:
    tile = {"BLOCK_M": _DIRECT_ROWS, "BLOCK_N": n, "BLOCK_K": k}
    return {**tile, "STAGES": stages, "ROLLED": rolled, "num_warps": warps}


def _copied(product: Product, n: int, k: int, buffers: int) -> Settings:
    """Its buffers should let just one or two programs onto a processor.

    With room for more, the card deals them out unevenly, which cost up to a fifth.
    """
    m = max(8, product.limit)
    room = buffers * k * (n * (1 if product.eight_bit else 2) + 2 * m)
    wave = processors() * (_HOPPER_SHARED_BYTES // (room + _RESERVED_BYTES))
    tiles = triton.cdiv(product.n, n)
    shares = {"SPLITS": product.splits(n, max(wave, processors() * 128 // n))}
    if tiles > wave and 0 < tiles % wave <= wave // 8:  # too few to be a wave of their own
        shares = {"SPLITS": 8, "SPLIT_TILES": tiles % wave}
    tile = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}
    return {**tile, "BUFFERS": buffers, **shares, "num_warps": n // 16}


def _folded(product: Product) -> list[Settings]:
    found = _FOLDED.get((product.limit, product.n, product.k))
    if product.eight_bit or not found:
        return []
    n, k, buffers = found
    tile = {"BLOCK_M": product.limit, "BLOCK_N": n, "BLOCK_K": k}
    return [{**tile, "BUFFERS": buffers, "FOLD": 64 // n, "num_warps": 4}]


def portable(product: Product, amd: bool) -> list[Settings]:
    """None of these has been timed by us."""
    if product.rows > 1:
        shapes = ((64, 4, 320), (32, 2, 320), (32, 2, 0))
        tiles = [
            _matrix(product, n, warps, 2, product.splits(n, most)) for n, warps, most in shapes
        ]
        return [tile for index, tile in enumerate(tiles) if tile not in tiles[:index]]
    narrow = [_vector(4, 1024, 2, 1), _vector(8, 512, 1, 2), _vector(2, 2048, 4, 1)]
    # The fastest known on a DCU: 16 warps, and a thread for each 8 weights of a short row.
    wide = [_vector(4, 2048, 16, 1), _vector(8, 2048, 16, 1)]
    if 4096 < product.k <= 8192 and not product.eight_bit:
        wide = [_vector(2, 8192, 16, 1), _vector(4, 8192, 16, 1), wide[0]]
    return [*wide, *narrow] if amd else narrow


def _hopper_vector(product: Product) -> list[Settings]:
    """Kernels overlap here, so the first was tuned inside a whole layer and not alone."""
    if not product.eight_bit:
        first = _vector(2, 1024, 4, 5) if product.k > 8192 else _vector(4, 1024, 4, 4)
        return [_vector(2, 1024, 4, 6) if product.gated else first, _vector(2, 1024, 4, 3)]
    plain = _vector(8, 1024, 4, 3)
    if product.k % 128:
        return [plain]
    if product.k > 8192:
        first = _vector(4, 1024, 4, 7)
    else:
        first = _vector(4, 1024, 4, 3) if product.gated else _vector(8, 1024, 4, 4)
    return [{**first, "PACKED": 1}, plain]


def _hopper_16_bit(product: Product) -> list[Settings]:
    """Tuned on an H200, with a layer's four products in a row."""
    few_tiles = product.n <= 8192
    if product.rows <= 8 and few_tiles:
        return [_copied(product, 64, 512, 3) if product.k > 8192 else _copied(product, 64, 128, 5)]
    if product.rows <= 8:
        return [_copied(product, 64, 256, 3), _copied(product, 64, 256, 2)]
    if product.rows <= 32:
        return [_copied(product, 64, 128, 5 if few_tiles and product.rows <= 16 else 4)]
    narrow, wide = _copied(product, 64, 128, 3), _copied(product, 128, 128, 3)
    return [narrow, wide] if few_tiles else [wide, narrow]


def _hopper_8_bit(product: Product) -> list[Settings]:
    if product.rows > 32:
        return [_copied(product, 128, 128, 3)]
    copied = _copied(product, 64, 256, 4 if product.rows <= 16 else 3)
    if product.rows > _DIRECT_ROWS:
        return [copied]
    if product.gated:
        direct = _direct(16, 1024, 4, 1, 1) if product.blocked else _direct(16, 1024, 4, 2, 0)
    elif product.n > 8192:
        direct = _direct(16, 512, 2, 1, 1)
    elif product.blocked:
        direct = _direct(8, 1024, 4, 2, 1) if product.k > 8192 else _direct(16, 1024, 4, 2, 0)
    else:
        direct = _direct(8, 1024, 4, 3, 0)
    return [direct, copied]


def candidates(product: Product) -> list[Settings]:
    if product.rows > MAX_ROWS:
        return [LIBRARY]
    if family() == "interpreter":  # where a program takes as long whatever its size
        if product.rows == 1:
            return [_vector(128, min(triton.next_power_of_2(product.k), 1024), 4, 1)]
        return [_matrix(product, 256, 4, 1, 1)]
    if family() != "hopper":
        return portable(product, amd=family() == "hip")
    if product.rows == 1:
        return _hopper_vector(product)
    gluon = has_gluon() and product.k % 128 == 0
    tuned = _hopper_8_bit if product.eight_bit else _hopper_16_bit
    first = [*_folded(product), *tuned(product)] if gluon else []
    return [*first, _matrix(product, 64, 4, 4, product.splits(64, 2 * processors()))]
