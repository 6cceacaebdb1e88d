"""The settings worth trying for a product on each kind of card, the likeliest first."""

from typing import NamedTuple

import triton

from everytoken_kernels.card import Settings, family, has_gluon, processors
from everytoken_kernels.linear.forms import Copied, Matrix, Vector, settings_of
from everytoken_kernels.linear.kernel import LIBRARY, MAX_ROWS, ROW_LIMITS

_HOPPER_SHARED_BYTES = 228 << 10
_RESERVED_BYTES = 1152  # for each program: the card's own, and our barriers

# Tuned on an H200, as `benchmarks.kernels.layer` runs them. For up to 4, 8, 16, 32 and 64 rows: a
# tile's N and K, its buffers, and how many of those it asks for at a time as it starts.
_Ring = tuple[int, int, int, int]
_RINGS_16_BIT: dict[str, list[_Ring]] = {
    "in": [(16, 512, 5, 3), (64, 256, 3, 3), (64, 128, 4, 4), (64, 128, 4, 4), (128, 128, 3, 3)],
    "out": [(32, 256, 6, 1), (16, 512, 3, 3), (16, 512, 2, 2), (64, 128, 4, 1), (64, 128, 3, 3)],
    "up": [(16, 512, 5, 3), (32, 256, 5, 5), (32, 256, 4, 4), (64, 128, 4, 4), (64, 128, 3, 3)],
    "down": [(16, 512, 3, 1), (64, 128, 6, 6), (64, 128, 5, 1), (64, 128, 4, 1), (128, 128, 4, 1)],
    "head": [(16, 512, 5, 5), (64, 256, 3, 3), (64, 128, 4, 4), (128, 128, 2, 2), (128, 128, 3, 3)],
}
_RINGS_8_BIT: dict[str, list[_Ring]] = {
    "in": [(32, 512, 3, 3), (64, 256, 4, 1), (64, 256, 4, 4), (64, 256, 3, 3), (64, 256, 2, 2)],
    "out": [(16, 1024, 3, 1), (64, 256, 3, 1), (32, 512, 3, 1), (64, 256, 3, 3), (64, 128, 4, 1)],
    "up": [(32, 512, 3, 3), (32, 512, 3, 1), (64, 256, 4, 4), (64, 256, 3, 3), (64, 256, 2, 2)],
    "down": [(16, 1024, 3, 1), (64, 256, 4, 4), (64, 256, 4, 4), (64, 256, 3, 3), (64, 256, 2, 2)],
    "head": [(32, 512, 3, 1), (64, 256, 4, 4), (64, 256, 4, 4), (64, 256, 3, 3), (128, 128, 3, 3)],
}
_RINGS_BY_BLOCK: dict[tuple[str, int], _Ring] = {  # where scales by block favour another
    ("in", 4): (16, 1024, 3, 3),
    ("up", 4): (32, 512, 3, 1),
    ("out", 16): (32, 256, 4, 1),
    ("up", 16): (32, 512, 2, 1),
    ("down", 16): (64, 256, 3, 1),
}
# For a few rows of a model as narrow as the 35B-A3B, by whether its weights have 8 bits.
_NARROW_RINGS: dict[bool, _Ring] = {False: (16, 512, 2, 2), True: (32, 512, 2, 2)}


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

    @property
    def role(self) -> str:
        """The projection of Qwen3.5-27B that its shape is most like."""
        if self.n <= 8192:
            return "down" if self.k > 8192 else "out"
        return "head" if self.n > 65536 else "up" if self.n > 20480 else "in"

    @property
    def is_narrow(self) -> bool:
        """As the 35B-A3B's are."""
        return min(self.n, self.k) == 2048

    def splits(self, block_n: int, programs: int) -> int:
        """Into how many shares the columns go, for the card to have about that many programs."""
        return max(1, min(programs // triton.cdiv(self.n, block_n), self.k // 512, 8))


def _vector(n: int, k: int, warps: int, stages: int, *, packed: bool = False) -> Settings:
    tile = Vector(BLOCK_N=n, BLOCK_K=k, STAGES=stages, num_warps=warps, PACKED=int(packed))
    return settings_of(tile)


def _matrix(product: Product, n: int, warps: int, stages: int, splits: int) -> Settings:
    m = max(16, product.limit)
    tile = Matrix(BLOCK_M=m, BLOCK_N=n, BLOCK_K=128, STAGES=stages, num_warps=warps, SPLITS=splits)
    return settings_of(tile)


def _copied(product: Product, ring: _Ring) -> Settings:
    """Its buffers should let just a few programs onto a processor.

    With room for more, the card deals them out unevenly, which cost up to a fifth.
    """
    n, k, buffers, pace = ring
    lanes = max(n, 64)
    m = max(product.limit, 8 * n // lanes)
    room = buffers * k * (n * (1 if product.eight_bit else 2) + 2 * m)
    wave = processors() * (_HOPPER_SHARED_BYTES // (room + _RESERVED_BYTES))
    tile = Copied(
        BLOCK_M=m,
        BLOCK_N=n,
        BLOCK_K=k,
        BUFFERS=buffers,
        PACE=pace,
        num_warps=lanes // 16,
        SPLITS=product.splits(n, max(wave, processors() * 128 // lanes)),
    )
    tiles = triton.cdiv(product.n, n)
    if n == lanes and tiles > wave and 0 < tiles % wave <= wave // 8:  # too few to be a wave
        tile = tile._replace(SPLITS=8, SPLIT_TILES=tiles % wave)
    return settings_of(tile)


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
    is_narrow_input = product.is_narrow and product.role == "in"
    if not product.eight_bit:
        first = _vector(2, 1024, 4, 5) if product.k > 8192 else _vector(4, 1024, 4, 4)
        if is_narrow_input:
            first = _vector(4, 2048, 8, 2)
        elif (product.n, product.k) == (2048, 4096):  # its output projection
            first = _vector(4, 1024, 4, 5, packed=True)
        return [_vector(2, 1024, 4, 6) if product.gated else first, _vector(2, 1024, 4, 3)]
    plain = _vector(8, 1024, 4, 3)
    if product.k % 128:
        return [plain]
    if product.k > 8192:
        return [_vector(4, 1024, 4, 7, packed=True), plain]
    n, stages = (4, 3) if product.gated or (is_narrow_input and not product.blocked) else (8, 4)
    return [_vector(n, 1024, 4, stages, packed=True), plain]


def _hopper_rings(product: Product) -> list[Settings]:
    """The one that was tuned, then a plain one for shapes that are unlike the 27B's."""
    rings = _RINGS_8_BIT if product.eight_bit else _RINGS_16_BIT
    tuned = rings[product.role][ROW_LIMITS[1:].index(product.limit)]
    if product.blocked:
        tuned = _RINGS_BY_BLOCK.get((product.role, product.limit), tuned)
    is_small_input = product.eight_bit and (product.role, product.limit) == ("in", 16)
    if (product.limit == 4 or is_small_input) and product.is_narrow:
        tuned = _NARROW_RINGS[product.eight_bit]
    plain = (64, 256 if product.eight_bit else 128, 3, 3)
    return [_copied(product, ring) for ring in dict.fromkeys([tuned, plain])]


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
    first = _hopper_rings(product) if has_gluon() and product.k % 128 == 0 else []
    return [*first, _matrix(product, 64, 4, 4, product.splits(64, 2 * processors()))]
