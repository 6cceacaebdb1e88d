"""Compare ways to build the table of requests, by CPU time and memory.

    python -m benchmarks.table_library [--requests N] [--tokens N]

Each way reads the same synthetic traces, in a process of its own on one thread, and gives what a
report needs: a row for each request, and how often each gap between tokens occurred.
"""

import argparse
import os
import struct
import sys
import tempfile
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.report_scale import cost, write_traces
from everytoken.meter.record import Record

KEYS = ("id", "started_at", "model", "outcome", "duration_s", "ttft_s", "output_tokens")


def duckdb_parses(files: list[Path]) -> tuple[int, int]:
    import duckdb

    database = duckdb.connect(config={"threads": 1})
    types = "VARCHAR DOUBLE VARCHAR VARCHAR DOUBLE DOUBLE BIGINT".split()  # noqa: SIM905
    columns = dict(zip(KEYS, types, strict=True))
    columns["choices"] = "STRUCT(chunk_at_us BIGINT[], chunk_tokens INT[])[]"
    database.execute(
        "CREATE TABLE requests AS FROM (VALUES ('', 0e0, '', '', 0e0, 0e0, 0)) LIMIT 0"
    )
    gaps = 0
    for file in files:
        database.execute(
            f"CREATE OR REPLACE TABLE part AS FROM read_json('{file}', columns={columns})"
        )
        database.execute("INSERT INTO requests SELECT * EXCLUDE choices FROM part")
        times = database.sql("SELECT unnest(choices[1].chunk_at_us) AS us FROM part").fetchnumpy()
        gaps += _tally(times["us"])
    return len(database.table("requests")), gaps


def polars_parses(files: list[Path]) -> tuple[int, int]:
    import polars as pl

    types = pl.String, pl.Float64, pl.String, pl.String, pl.Float64, pl.Float64, pl.Int64
    choice = pl.Struct({"chunk_at_us": pl.List(pl.Int64), "chunk_tokens": pl.List(pl.Int32)})
    schema = {**dict(zip(KEYS, types, strict=True)), "choices": pl.List(choice)}
    parts, gaps = [], 0
    for file in files:
        part = pl.read_ndjson(file, schema=schema)
        gaps += _tally(part["choices"].explode().struct.field("chunk_at_us").explode().to_numpy())
        parts.append(part.drop("choices"))
    return len(pl.concat(parts)), gaps


class _Choice(msgspec.Struct):
    chunk_at_us: list[int]
    chunk_tokens: list[int]


class _Record(Record, kw_only=True):
    choices: list[_Choice] = []  # noqa: RUF012


def _decoded(file: Path) -> tuple[dict[str, tuple], int]:
    decode, pick = msgspec.json.Decoder(_Record).decode, attrgetter(*KEYS)
    rows, times = [], bytearray()
    with file.open() as lines:
        for record in map(decode, lines):
            rows.append(pick(record))
            chunks = record.choices[0].chunk_at_us
            times += struct.pack(f"{len(chunks)}q", *chunks)
    columns = dict(zip(KEYS, zip(*rows, strict=True), strict=True))
    return columns, _tally(np.frombuffer(times, np.int64))


def msgspec_into_duckdb(files: list[Path]) -> tuple[int, int]:
    import duckdb

    database, gaps = duckdb.connect(config={"threads": 1}), 0
    database.execute(
        "CREATE TABLE requests AS FROM (VALUES ('', 0e0, '', '', 0e0, 0e0, 0)) LIMIT 0"
    )
    for columns, count in map(_decoded, files):
        database.register("part", {key: np.array(values) for key, values in columns.items()})
        database.execute("INSERT INTO requests FROM part")
        gaps += count
    return len(database.table("requests")), gaps


def msgspec_into_polars(files: list[Path]) -> tuple[int, int]:
    import polars as pl

    parts = [(pl.DataFrame(columns), count) for columns, count in map(_decoded, files)]
    return len(pl.concat(part for part, _ in parts)), sum(count for _, count in parts)


def _tally(times_us: np.ndarray) -> int:
    gaps_us = np.diff(times_us)
    return int(np.bincount(gaps_us[(gaps_us > 0) & (gaps_us < 1 << 20)]).sum())


WAYS = {
    way.__name__: way
    for way in (duckdb_parses, polars_parses, msgspec_into_duckdb, msgspec_into_polars)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--tokens", type=int, default=250, help="mean output tokens a request")
    parser.add_argument("--way", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        print(*WAYS[options.way[0]](sorted(Path(options.way[1]).glob("*.jsonl"))))
        return
    os.environ["POLARS_MAX_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as run:
        write_traces(Path(run), options.requests, options.tokens)
        for way in WAYS:
            took = cost(sys.executable, "-m", "benchmarks.table_library", "--way", way, run)
            rows, gaps = took.output.decode().split()
            figures = f"{took.cpu_s:5.1f} s of CPU, {took.peak_bytes / 1e6:4.0f} MB"
            print(f"{way:20} {figures}: {rows} rows, {gaps} gaps", flush=True)


if __name__ == "__main__":
    main()
