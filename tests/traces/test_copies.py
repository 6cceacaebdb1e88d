"""Backups, mirrors and clones of a run's folder, which are purged and read beside it."""

import gzip
import json
import os
import random
import shutil
from collections import Counter
from contextlib import closing

import pytest

from everytoken.selection import Selection
from everytoken.store import books, orders
from everytoken.store.billing import BILLED
from everytoken.store.receipts import receipt_of
from everytoken.store.table import read_table
from tests.traces.test_ledger import NOON, trace
from tests.traces.test_purge import purge
from tests.traces.test_trace_writer import Writer, files

TENANTS = ("ann", "bob")


def serve(run, numbers, cap=40_000):
    with Writer(run, max_bytes=cap) as writer:
        for number in numbers:
            writer.writer.ended(trace(number, tenant=TENANTS[number % 2]))


def each(count):
    return dict.fromkeys(TENANTS, count)


def bill(*runs):
    """Each tenant's requests, and whether they are called whole."""
    table = read_table(runs, derive=[BILLED])
    requests = Counter(table.rows["tenant"].to_list())
    for total in table.ledger.totals:
        requests[total.tenant] += total.usage.requests
    return requests, table.is_whole and not table.ledger.untotalled


def forget(run, tenant="bob"):
    assert purge(run, "--keep-usage", tenant=tenant).code == 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 25))]
)
def test_a_backup_that_is_synced_and_purged_at_any_time_changes_no_bill(
    tmp_path, monkeypatch, seed
):
    chance, live, backup = random.Random(seed), tmp_path / "live", tmp_path / "backup"
    serve(live, range(sent := 12))
    shutil.copytree(live, backup)
    for _ in range(10):
        # At times each addition begins a book, as a new hour does.
        monkeypatch.setattr(books, "_FULL_ENTRIES", chance.choice([1, 5000, 5000]))
        match chance.randrange(4):
            case 0:
                serve(live, range(sent, sent := sent + chance.choice([2, 10, 30])))
            case 1:
                shutil.copytree(live, backup, dirs_exist_ok=True)
            case _:
                forget(chance.choice([live, backup, tmp_path]), chance.choice(TENANTS))
        assert bill(live) == bill(tmp_path) == (each(sent // 2), True)


def test_a_purge_of_both_leaves_each_copy_its_own_bill(tmp_path):
    serve(live := tmp_path / "live", range(12))
    shutil.copytree(live, backup := tmp_path / "backup")
    forget(tmp_path)
    assert bill(live) == bill(backup) == bill(tmp_path) == (each(6), True)


def test_copies_that_were_rid_of_different_tenants_may_have_files_of_one_size(tmp_path):
    serve(live := tmp_path / "live", range(4))
    shutil.copytree(live, backup := tmp_path / "backup")
    forget(live, "ann")
    forget(backup, "bob")
    assert bill(tmp_path) == (each(2), True)


def test_a_purge_of_a_backup_with_half_a_file_takes_nothing_from_the_whole_one(tmp_path):
    serve(live := tmp_path / "live", range(4), cap=1 << 30)
    forget(live)
    with Writer(live) as writer:
        writer.write(*(trace(number, tenant=TENANTS[number % 2]) for number in range(4, 6)))
        shutil.copytree(live, backup := tmp_path / "backup")
        writer.write(*(trace(number, tenant=TENANTS[number % 2]) for number in range(6, 12)))
    forget(backup)
    assert bill(tmp_path) == (each(6), True)


def test_erasing_a_tenant_from_an_old_backup_too_costs_the_other_nothing(tmp_path):
    serve(live := tmp_path / "live", range(44))
    shutil.copytree(live, tmp_path / "backup")
    serve(live, range(44, 140, 2))
    assert purge(tmp_path, tenant="bob").code == 0
    assert bill(tmp_path)[0] == {"ann": 70}


@pytest.mark.parametrize("before", [12, 44])
def test_clones_that_were_both_served_are_right_alone_and_marked_together(tmp_path, before):
    serve(first := tmp_path / "first", range(before))
    shutil.copytree(first, second := tmp_path / "second")
    serve(first, range(100, 200))
    serve(second, range(200, 300))
    assert bill(first) == bill(second) == (each(before // 2 + 50), True)
    assert not bill(tmp_path)[1]
    assert any("read each folder alone" in said for said in read_table([tmp_path]).warnings)


def test_a_purged_extract_of_deleted_traces_is_still_doubted(tmp_path):
    serve(tmp_path, range(12))
    rows = [json.loads(line) for path in files(tmp_path) for line in path.read_text().splitlines()]
    extract = "".join(json.dumps(row) + "\n" for row in rows if row["tenant"] == "bob")
    (tmp_path / "bob.jsonl").write_text(extract)
    serve(tmp_path, range(12, 100))
    forget(tmp_path)
    assert not bill(tmp_path)[1]


def keep_by_renaming(path):
    path.rename(path.with_name("keep.jsonl"))


def copy_and_truncate(path):
    shutil.copy(path, f"{path}.1")
    path.write_bytes(b"")


def copy_to_a_subfolder(path):
    (path.parent / "saved").mkdir()
    shutil.copy(path, path.parent / "saved")


@pytest.mark.parametrize("save", [keep_by_renaming, copy_and_truncate, copy_to_a_subfolder])
def test_a_file_that_is_saved_from_the_cap_counts_once(tmp_path, save):
    serve(tmp_path, range(12))
    save(files(tmp_path)[2])
    serve(tmp_path, range(12, 100))
    assert bill(tmp_path) == (each(50), True)
    forget(tmp_path)
    assert bill(tmp_path) == (each(50), True)


def test_a_backup_that_is_put_over_a_running_proxys_file_is_told(tmp_path):
    with Writer(live := tmp_path / "live") as writer:
        writer.write(trace(1))
        shutil.copytree(live, backup := tmp_path / "backup")
        writer.write(trace(2), trace(3))
        shutil.copytree(backup, live, dirs_exist_ok=True)
        writer.write(trace(4))
    assert read_table([live]).ledger.missing_traces == 2


def test_a_folder_whose_receipts_are_zipped_is_not_vouched_for(tmp_path):
    serve(tmp_path, range(12))
    for path in map(receipt_of, files(tmp_path)):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert bill(tmp_path)[1]
    receipt_of(files(tmp_path)[0]).unlink()
    table = read_table([tmp_path])
    assert not table.is_whole and table.ledger.mishaps > 12
    assert any(f"gunzip {tmp_path}" in said for said in table.warnings)


def test_a_copy_without_its_hidden_files_says_what_it_cannot_see(tmp_path):
    serve(live := tmp_path / "live", range(12))
    shutil.copytree(live, copy := tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    [said] = read_table([copy]).warnings
    assert said.startswith(f"{copy} lacks its hidden files")
    assert not read_table([live]).warnings


@pytest.mark.parametrize("copy", [shutil.copy2, os.link])
def test_purging_a_backup_of_a_running_proxy_makes_no_kill_of_it(tmp_path, monkeypatch, copy):
    monkeypatch.setattr(orders, "_LOOK_EVERY_S", 0.02)
    serve(live := tmp_path / "live", range(4))
    with closing(orders.Warden(live)) as warden:
        warden.start([], on_loop=lambda call: call())
        shutil.copytree(live, tmp_path / "backup", copy_function=copy)
        forget(tmp_path)
        assert bill(tmp_path) == (each(2), True)
        assert not list(tmp_path.glob("*/.everytoken-proxy-*.*"))


@pytest.mark.parametrize("gone", [slice(0, 2), slice(2, 3)])
def test_files_that_are_deleted_with_their_receipts_are_missed_in_their_period(tmp_path, gone):
    serve(tmp_path, range(12))
    for path in files(tmp_path)[gone]:
        receipt_of(path).unlink()
        path.unlink()
    table = read_table([tmp_path])
    assert not table.is_whole and table.ledger.mishaps > 12
    assert read_table([tmp_path], Selection(since_s=NOON + 2 * gone.stop)).is_whole


def test_so_is_an_open_one(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write(trace(1), trace(2))
        for path in list(tmp_path.iterdir()):
            path.unlink()
        writer.write(trace(3))
    assert read_table([tmp_path]).ledger.missing_traces == 2


def test_a_file_that_a_backup_outdates_with_its_receipt_is_told_by_the_next(tmp_path):
    with Writer(live := tmp_path / "live") as writer:
        writer.write(trace(1))
        shutil.copytree(live, backup := tmp_path / "backup")
        writer.write(trace(2))
    serve(live, [3])
    assert bill(tmp_path)[1]
    shutil.copytree(backup, live, dirs_exist_ok=True)
    assert not bill(live)[1]


def test_a_file_that_a_purge_has_emptied_is_not_missed(tmp_path):
    for numbers in ([0], [1], [2]):
        serve(tmp_path, numbers)
    assert purge(tmp_path, tenant="bob").code == 0
    assert len(files(tmp_path)) == 2 and read_table([tmp_path]).is_whole
