"""The expert layer's tiles, and those worth trying on each kind of card, the likeliest first."""

from typing import NamedTuple

from everytoken_kernels.card import Settings, family

ROW_LIMITS = (1, 4, 16, 32, 64)  # each range of rows has its own tiles
MAX_ROWS = ROW_LIMITS[-1]


class Tile(NamedTuple):
    """Of one product. A size that does not divide the matrix is cut to one that does."""

    n: int  # rows of weights, with both halves of a gated matrix
    k: int
    warps: int
    stages: int = 1
    group: int = 16  # rows of input that a program multiplies at once. Triton 3.4 needs 16
    prefetch: int = 0  # whether a program first asks for its whole tile. It needs a Hopper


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

    @classmethod
    def of(cls, settings: Settings) -> "Tiles":
        up, down = (
            Tile(*(settings[f"{name}_{field}"] for field in Tile._fields))
            for name in ("up", "down")
        )
        return cls(grouped=bool(settings["grouped"]), up=up, down=down)


def portable(rows: int) -> list[Tiles]:
    """None of these has been timed by us."""
    if rows == 1:
        return [
            Tiles(False, up=Tile(4, 2048, 4), down=Tile(4, 512, 4)),
            Tiles(False, up=Tile(8, 1024, 2), down=Tile(4, 512, 8)),
        ]
    return [Tiles(True, up=tile, down=tile) for tile in (Tile(64, 128, 4, 2), Tile(32, 128, 2, 2))]


def _hopper(rows: int, eight_bit: bool) -> Tiles:
    if rows == 1:
        return Tiles(False, up=Tile(8 << eight_bit, 1024, 4), down=Tile(4, 512, 4))
    return Tiles(True, up=Tile(32, 128, 2, 4, 8), down=Tile(64, 128, 2, 3, 8))


def candidates(rows: int, *, eight_bit: bool) -> list[Tiles]:
    if family() == "interpreter":  # where a program takes as long whatever its size
        tile = Tile(256, 512, 1)
        return [Tiles(rows > 1, up=tile, down=tile)]
    if family() == "hopper":
        return [_hopper(rows, eight_bit), portable(rows)[0]]
    return portable(rows)
