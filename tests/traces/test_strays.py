"""A copy, however it is edited or named, counts once, or is named in a bill that is not whole."""

import json
import shutil
from pathlib import Path

import pytest

from everytoken.selection import Selection
from everytoken.store import books
from everytoken.store.folder import made_at, new_name
from everytoken.store.table import read_table
from tests.traces.test_copies import bill, each, forget, serve
from tests.traces.test_ledger import NOON, trace
from tests.traces.test_trace_writer import Writer, files

RELEASES = Path(__file__).parents[1] / "promises/releases"

NAMES = {
    "another": lambda path: "copy.jsonl",
    "Explorer's": lambda path: f"{path.stem} - Copy.jsonl",
    "the same, below": lambda path: f"saved/{path.name}",
    "an older proxy's": lambda path: new_name(".jsonl", at=made_at(path) - 60),
    "a later proxy's": lambda path: new_name(".jsonl", at=made_at(path) + 86_400),
    "a proxy's, below": lambda path: f"saved/{new_name('.jsonl')}",
}
EDITS = {
    "an earlier arrival": lambda row: row | {"started_at": row["started_at"] - 0.5},
    "another id and day, and no crc": lambda row: (
        {key: row[key] for key in row if key != "crc"} | {"id": "x" + row["id"], "started_at": 1e9}
    ),
}


def copy_of(path, name, edit=None):
    (copy := path.parent / NAMES[name](path)).parent.mkdir(exist_ok=True)
    lines = path.read_text().splitlines()
    if edit:
        lines = [json.dumps(EDITS[edit](json.loads(each)), separators=(",", ":")) for each in lines]
    copy.write_text("".join(f"{line}\n" for line in lines))
    return copy


def is_named(file, run):
    return any(file.name in said for said in read_table([run]).warnings)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", NAMES)
def test_an_edited_copy_is_left_out_and_named_also_after_a_purge(tmp_path, name, edit):
    serve(tmp_path, range(12))
    copy = copy_of(files(tmp_path)[1], name, edit)
    assert bill(tmp_path) == (each(6), False) and is_named(copy, tmp_path)
    for tenant in each(6):
        forget(tmp_path, tenant)
    assert not copy.exists()
    assert bill(tmp_path) == (each(6), False) and is_named(copy, tmp_path)


def test_an_edited_copy_is_left_out_of_a_folder_without_its_hidden_files(tmp_path):
    serve(tmp_path, range(12))
    for hidden in tmp_path.glob(".*"):
        hidden.unlink()
    copy_of(files(tmp_path)[1], "another", "an earlier arrival")
    assert bill(tmp_path) == (each(6), False)


def test_a_copy_is_not_billed_to_the_tenant_that_it_was_given(tmp_path):
    serve(tmp_path, range(12))
    row = json.loads(files(tmp_path)[0].read_text().splitlines()[0]) | {"tenant": "eve"}
    (tmp_path / "eve.jsonl").write_text(json.dumps(row))
    table = read_table([tmp_path], Selection(tenants=frozenset(["eve"])))
    assert table.rows.is_empty() and not table.is_whole


@pytest.mark.parametrize("name", ["another", "Explorer's", "a later proxy's", "a proxy's, below"])
def test_a_true_copy_counts_once_and_is_named_once_the_cap_has_the_original(tmp_path, name):
    serve(tmp_path, range(12))
    copy = copy_of(files(tmp_path)[1], name)
    assert bill(tmp_path) == (each(6), True)
    serve(tmp_path, range(12, 100))
    assert bill(tmp_path) == (each(50), False) and is_named(copy, tmp_path)
    for tenant in each(50):
        forget(tmp_path, tenant)
    assert not copy.exists() and not bill(tmp_path)[1]


@pytest.mark.parametrize("edit", [None, *EDITS])
def test_a_copy_that_the_cap_takes_for_a_proxys_file_stays_named(tmp_path, edit):
    serve(tmp_path, range(12))
    copy = copy_of(files(tmp_path)[1], "an older proxy's", edit)
    serve(tmp_path, range(12, 100))
    assert not copy.exists() and not bill(tmp_path)[1] and is_named(copy, tmp_path)
    assert read_table([tmp_path], Selection(since_s=NOON + 12)).ledger.untotalled == []


def test_deleted_traces_that_are_added_to_a_proxys_file_count_once(tmp_path):
    serve(tmp_path, range(12))
    saved = files(tmp_path)[0].read_bytes()
    serve(tmp_path, range(12, 100))
    (last := files(tmp_path)[-1]).write_bytes(last.read_bytes() + saved)
    assert bill(tmp_path) == (each(50), False) and is_named(last, tmp_path)
    serve(tmp_path, range(100, 200))
    assert not last.exists() and not bill(tmp_path)[1]


@pytest.mark.parametrize("name", [None, "keep.jsonl"])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_releases_file_is_billed_in_full_in_a_folder_that_has_receipts(
    tmp_path, release, name
):
    (old,) = (RELEASES / release / "traces").glob("*.jsonl")
    kept = shutil.copy(old, tmp_path / (name or new_name(".jsonl", at=NOON)))
    for numbers in (range(12), range(12, 100)):
        serve(tmp_path, numbers)
        table = read_table([tmp_path])
        assert bill(tmp_path)[0].total() == 8 + numbers.stop
        assert table.is_whole and not table.ledger.mishaps
    assert books.books_of(tmp_path) and kept.exists() == bool(name)


def test_a_line_that_another_proxys_of_the_same_time_has_replaced_is_missed(tmp_path):
    for numbers in ([1, 3, 5], [2, 4, 6]):
        with Writer(tmp_path) as writer:
            writer.write(*map(trace, numbers))
    first, second = (path.read_bytes().splitlines() for path in files(tmp_path))
    assert bill(tmp_path) == ({None: 6}, True)
    files(tmp_path)[0].write_bytes(files(tmp_path)[0].read_bytes().replace(first[1], second[1]))
    assert bill(tmp_path) == ({None: 5}, False)
