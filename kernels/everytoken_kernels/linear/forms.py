"""The three GEMM kernels' tiles. A trial passes one around, and saves it, as `Settings`."""

from typing import NamedTuple

from everytoken_kernels.card import Settings

MOST_SPLIT_TILES = 1024


class Vector(NamedTuple):
    """One row."""

    BLOCK_N: int
    BLOCK_K: int
    STAGES: int
    num_warps: int
    PACKED: int = 0  # whether it takes Hopper's sums: `packed` in 8 bits, and `quads` in bf16


class Matrix(NamedTuple):
    """Several rows, on any card."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    STAGES: int
    num_warps: int
    SPLITS: int  # programs that share a tile's columns
    SPLIT_TILES: int = MOST_SPLIT_TILES  # the most tiles that are shared so


class Copied(NamedTuple):
    """Several rows, through Hopper's copy engine."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    BUFFERS: int
    PACE: int
    num_warps: int
    SPLITS: int
    SPLIT_TILES: int = MOST_SPLIT_TILES


Tile = Vector | Matrix | Copied
_FORMS: tuple[type[Tile], ...] = (Vector, Matrix, Copied)


def settings_of(tile: Tile) -> Settings:
    return {"form": _FORMS.index(type(tile)), **tile._asdict()}


def tile_of(settings: Settings) -> Tile:
    fields = dict(settings)
    return _FORMS[fields.pop("form")](**fields)
