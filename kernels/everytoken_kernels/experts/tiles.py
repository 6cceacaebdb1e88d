"""The expert layer's tiles, and those worth trying on each kind of card, the likeliest first."""

import math
from typing import NamedTuple

from everytoken_kernels.card import Settings, family, has_gluon

ROW_LIMITS = (1, 2, 4, 16, 32, 64, 128)  # each range of rows has its own tiles
MAX_ROWS = ROW_LIMITS[-1]
_MOST_BY_ROW = 2  # with more, rows share enough experts to be worth grouping


class Tile(NamedTuple):
    """Of one product. A size that does not divide the matrix is cut to one that does."""

    n: int  # rows of weights, with both halves of a gated matrix
    k: int
    warps: int
    stages: int = 0  # of its pipeline. With none, all its weights are asked for before its input
    group: int = 16  # rows of input that a program multiplies at once. Triton 3.4 needs 16
    splits: int = 1  # runs of k columns that a step shares out among the warps


class Tiles(NamedTuple):
    grouped: bool  # the form: `grouped`, or else `vector`
    up: Tile
    down: Tile

    def settings(self) -> dict[str, int]:
        """As a choice is saved."""
        flat = {"grouped": int(self.grouped)}
        for name, tile in (("up", self.up), ("down", self.down)):
            flat |= {f"{name}_{field}": value for field, value in tile._asdict().items()}
        return flat


class Slices(NamedTuple):
    """Of the form in `sliced_hopper`."""

    width: int  # of an expert's, for one program: 128, 256 or 512
    buffers: int
    scored: int  # rows of the router for one program

    @property
    def grouped(self) -> bool:
        return True

    def settings(self) -> dict[str, int]:
        return self._asdict()


def tiles_of(settings: Settings) -> Tiles | Slices:
    if "grouped" not in settings:
        return Slices(**settings)
    up, down = (
        Tile(*(settings[f"{name}_{field}"] for field in Tile._fields)) for name in ("up", "down")
    )
    return Tiles(grouped=bool(settings["grouped"]), up=up, down=down)


def row_limit(rows: int) -> int:
    return next(limit for limit in ROW_LIMITS if rows <= limit)


def most_rows(weights: str | None) -> int:
    """Larger steps are left to stock. At 128 rows on an H200, only its INT8 is clearly slower."""
    return MAX_ROWS if family() == "hopper" and weights == "int8" else 64


def portable(rows: int) -> list[Tiles]:
    """None of these has been timed by us."""
    if rows <= _MOST_BY_ROW:
        return [
            Tiles(False, up=Tile(4, 2048, 4), down=Tile(4, 512, 4)),
            Tiles(False, up=Tile(8, 1024, 2), down=Tile(2, 512, 4)),
        ]
    return [Tiles(True, up=tile, down=tile) for tile in (Tile(64, 128, 4, 2), Tile(32, 128, 2, 2))]


def _hopper(rows: int, *, width: int, weights: str | None) -> Tiles:
    """Tuned on an H200 at the 35B-A3B's shape, as `benchmarks.kernels.experts` runs them."""
    if rows <= _MOST_BY_ROW:
        down = Tile(4 if width <= 512 else 2, 512, 4)  # all of it waits in registers
        if weights == "int8" and width <= 512:
            down = down._replace(warps=2)
        return Tiles(False, up=Tile(16, 1024, 4) if weights else Tile(4, 512, 2), down=down)
    if not weights:
        return Tiles(True, up=Tile(32, 256, 2, 3, 8), down=Tile(64, 128, 2, 3, 8))
    if rows > 64:  # most programs find that another does their work, so fewer and wider ones win
        return Tiles(True, up=Tile(64, 128, 2, 3, 8), down=Tile(128, 128, 2, 3, 8))
    down = Tile(64, 128, 2, 3, 8) if rows > 32 else Tile(32, 128, 1, 3, 8)
    return Tiles(True, up=Tile(32, 128, 2, 3, 8, 2), down=down)


def slices(rows: int, *, hidden: int, width: int) -> list[Slices]:
    """For FP8 by block. Fewer rows choose fewer experts, which are cut finer to fill the card."""
    if family() != "hopper" or not has_gluon() or hidden % 512 or hidden > 4096:
        return []
    if not _MOST_BY_ROW < rows <= 32:  # with more, its router costs all that it gains
        return []
    parts, buffers, scored = {4: (4, 5, 4), 16: (2, 2, 4), 32: (2, 2, 8)}[row_limit(rows)]
    return [Slices(max(128, math.gcd(width // parts, 512)), buffers, scored)]


def candidates(rows: int, *, width: int, weights: str | None) -> list[Tiles]:
    if family() == "interpreter":  # where a program takes as long whatever its size
        tile = Tile(256, 512, 1)
        return [Tiles(rows > 1, up=tile, down=tile)]
    if family() == "hopper":
        return [_hopper(rows, width=width, weights=weights), portable(rows)[0]]
    return portable(rows)
