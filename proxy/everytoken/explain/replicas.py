"""The name by which an operator knows each engine. A proxy that restarts is the same replica."""

import os
from pathlib import PurePath

import msgspec
import numpy as np
import polars as pl

from everytoken.explain.curve import Floats, Ints


def _folder_names(folders: list[str]) -> list[str]:
    """Their last parts, or as much as tells them apart."""
    names = [PurePath(folder).name for folder in folders]
    if len(set(names)) == len(set(folders)):
        return names
    parent = os.path.commonpath(map(os.path.abspath, folders))
    return [os.path.relpath(folder, parent) for folder in folders]


def _ran_together(engine: Ints, started_at: Floats) -> bool:
    in_order = engine[np.argsort(started_at, kind="stable")]
    return bool(np.count_nonzero(np.diff(in_order)) > engine.max())


def replica_names(table: pl.DataFrame, *, engine: Ints, started_at: Floats) -> list[str | None]:
    """By the labels of `serve --label`, or else by folder, or else by instance."""
    engines = table[np.unique(engine, return_index=True)[1]]
    others: list[str | None] = [None] * len(engines)
    if "folder" in engines.columns and engines["folder"].n_unique() > 1:
        others = [*_folder_names(engines["folder"].to_list())]
    elif len(engines) > 1 and _ran_together(engine, started_at):
        others = engines["instance"].to_list()
    names = []
    for text, other in zip(engines["labels"], others, strict=True):
        labels = msgspec.json.decode(text or "{}")
        name = labels.get("replica") or " ".join(f"{key}={value}" for key, value in labels.items())
        names.append(name or other or None)
    return names
