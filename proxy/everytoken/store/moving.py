"""Moves one folder of traces into another, with all that vouches for their being whole."""

from pathlib import Path

from everytoken.store import books
from everytoken.store.folder import make_private


def move_into(target: Path, *, source: Path) -> None:
    """No proxy may be writing to either, and both are on one file system."""
    make_private(target)
    for path in sorted(source.iterdir()):
        there = target / path.name
        if not there.exists():
            path.rename(there)
        elif path.is_dir():
            move_into(there, source=path)
        elif path.name == books.NEWEST:
            there.write_bytes(max(there.read_bytes(), path.read_bytes()))
        elif path.name == books.STOPPED:
            there.write_bytes(there.read_bytes() + path.read_bytes())
        else:
            raise FileExistsError(f"{there} is there already")
