"""Bills and purges of folders that were globbed, zipped, renamed, damaged or left by a kill."""

import gzip
import json
import lzma
import os
import shutil

import pytest

from everytoken.store import books
from everytoken.store.discovery import find
from everytoken.store.folder import lock, new_name
from everytoken.store.ledger import read_ledger
from everytoken.store.orders import Warden
from tests.replay.recordings import request, write
from tests.support.command import everytoken
from tests.traces.test_ledger import trace
from tests.traces.test_purge import ALICE, lines, purge, put
from tests.traces.test_trace_writer import Writer, files


def bill(*runs):
    report = json.loads(everytoken("report", *runs, "--json").out)
    return report["usage"]["requests"], report["usage_is_whole"]


@pytest.fixture
def kept(tmp_path):
    """The file with two of a run's three requests. The other is in its ledger."""
    entries = books.Entries()
    entries.totals.add(trace(9, tenant=ALICE), cause="cap")
    books.enter(tmp_path, entries)
    return put(tmp_path, lines(ALICE, "bob"))


def test_files_without_their_ledger_are_no_whole_bill(kept):
    assert bill(kept) == (2, False)
    assert bill(kept, kept.parent / "ledger") == bill(kept.parent) == (3, True)
    put(kept.parent / "capture", b"", new_name(".capture"))
    assert bill(*kept.parent.iterdir()) == (3, True)


@pytest.mark.parametrize("name", ["{}.1", "{}.bak", "keep.txt"])
def test_a_renamed_file_is_billed_even_after_a_purge_that_keeps_usage(kept, name):
    kept.rename(kept.with_name(name.format(kept.name)))
    assert bill(kept.parent) == (3, True)
    assert purge(kept.parent, "--keep-usage").code == 0
    assert bill(kept.parent) == (3, True)


def test_a_backup_from_before_a_purge_that_keeps_usage_doubles_nothing(kept, tmp_path_factory):
    backup = shutil.copytree(kept.parent, tmp_path_factory.mktemp("backup") / "run")
    for tenant in (ALICE, "bob"):
        assert purge(kept.parent, "--keep-usage", tenant=tenant).code == 0
        assert bill(kept.parent) == (3, True)
        assert bill(kept.parent, backup) == bill(backup, kept.parent) == (3, True)


def test_a_copy_of_a_file_that_the_cap_deleted_counts_once(kept):
    entries = books.Entries()
    for number, tenant in enumerate([ALICE, "bob"]):
        entries.totals.add(trace(number, tenant=tenant), cause="cap")
    entries.deleted.append(books.mark_of(kept.name))
    books.enter(kept.parent, entries)
    kept.rename(f"{kept}.bak")
    assert bill(kept.parent) == (3, True)


@pytest.mark.parametrize(
    ("suffix", "packer", "billed"), [(".gz", gzip, (3, True)), (".xz", lzma, (1, False))]
)
def test_a_packed_file_is_read_or_missed(kept, suffix, packer, billed):
    for path in [kept, *books.books_of(kept.parent) * (packer is gzip)]:
        put(path.parent, packer.compress(path.read_bytes()), path.name + suffix)
        path.unlink()
    put(kept.parent / "capture", packer.compress(b""), new_name(".capture") + suffix)
    assert bill(kept.parent) == billed
    assert any(".capture" in warning for warning in find([kept.parent]).warnings)


def test_a_purge_erases_from_a_gzipped_ledger_and_keeps_the_others_totals(kept):
    entries = books.Entries()
    entries.totals.add(trace(8, tenant="bob"), cause="cap")
    books.enter(kept.parent, entries)
    for path in books.books_of(kept.parent):
        put(path.parent, gzip.compress(path.read_bytes()), f"{path.name}.gz")
        path.unlink()
    assert purge(kept.parent).code == 0
    for path in (kept.parent / "ledger").iterdir():
        assert ALICE not in str(books.read_book(path))
    assert bill(kept.parent, "--tenant", "bob") == (2, True)


def test_a_kill_is_told_before_the_next_start(kept):
    with put(kept.parent, b"", ".everytoken-proxy-" + "0" * 16).open() as proxy:
        lock(proxy.fileno())
        assert bill(kept.parent) == (3, True)
    assert bill(kept.parent) == (3, False)


def test_a_mirror_is_whole_once_it_has_the_clean_stop(kept, tmp_path_factory):
    run, mirror = kept.parent, tmp_path_factory.mktemp("mirror")
    (warden := Warden(run)).start([], on_loop=lambda function: function())
    shutil.copytree(run, mirror, dirs_exist_ok=True)
    assert (bill(mirror), bill(mirror, run)) == ((3, False), (3, True))
    warden.close()
    assert (bill(mirror), bill(mirror, run)) == ((3, False), (3, True))
    shutil.copytree(run, mirror, dirs_exist_ok=True)
    assert bill(mirror) == (3, True)
    assert purge(mirror, "--keep-usage").code == 0
    assert bill(mirror) == (3, True)


@pytest.mark.parametrize("part", ["ledger", "."])
def test_an_earlier_ledger_put_back_is_told_even_after_more_serving(tmp_path, part):
    def serve(start):
        with Writer(run, max_bytes=10_000) as writer:
            writer.write(*map(trace, range(start, start + 60)))

    run = tmp_path / "run"
    serve(0)
    backup = shutil.copytree(run, tmp_path / "backup")
    serve(60)
    assert bill(run) == bill(backup, run) == (120, True)
    if len(books.books_of(run)) > 1:
        pytest.skip("the hour turned, so the backup's book is not the one that grew")
    shutil.copytree(backup / part, run / part, dirs_exist_ok=True)
    for start in (120, 180):
        requests, is_whole = bill(run)
        assert requests < start and not is_whole
        serve(start)


@pytest.mark.parametrize("options", [[], ["--keep-usage"]])
def test_a_purge_of_a_renamed_file_leaves_other_bills_whole(tmp_path, options):
    with Writer(tmp_path) as writer:
        writer.write(*(trace(n, tenant=[ALICE, "bob"][n % 2]) for n in range(6)))
    files(tmp_path)[0].rename(renamed := tmp_path / "keep.jsonl")
    assert purge(tmp_path, *options).code == 0
    assert bill(tmp_path, "--tenant", "bob") == (3, True)
    assert bill(tmp_path) == ((6, True) if options else (3, False))
    renamed.write_text(renamed.read_text().partition("\n")[2])
    assert bill(tmp_path, "--tenant", "bob") == (2, False)


def test_a_purge_of_part_of_a_folder_fails_while_the_rest_has_the_tenant(kept):
    done = purge(kept)
    assert done.code == 2
    assert "give the whole folder" in done.err
    assert purge(kept.parent).code == purge(kept).code == 0


def test_damaged_lines_that_a_purge_clears_away_are_still_told(kept):
    kept.write_bytes(kept.read_bytes() + b'{"schema":1,"id":"cut')
    assert purge(kept.parent, "--keep-usage").code == 0
    assert b"cut" not in kept.read_bytes()
    assert bill(kept.parent) == (3, False)


def test_damaged_frames_that_a_purge_clears_away_are_still_told(tmp_path):
    write(tmp_path, [request(number, tenant="bob") for number in range(2)])
    (path,) = (tmp_path / "capture").iterdir()
    os.truncate(path, path.stat().st_size - 5)
    assert purge(tmp_path).code == 0
    (told,) = read_ledger(find([tmp_path])).warnings("captures")
    assert "were damaged" in told


@pytest.mark.parametrize("tenant", ["bob", "O'Neil & Sons", 'a "b" c'])
@pytest.mark.parametrize("form", ["html", "json", "csv"])
def test_a_bill_that_names_the_tenant_fails_the_purge(tmp_path, tenant, form):
    put(tmp_path, lines(tenant, "carol"))
    saved = tmp_path / f"bill.{form}"
    page = ["--html", saved] * (form == "html")
    report = everytoken("report", tmp_path, "--by", "tenant", "--json", *page)
    cell = tenant if tenant.isalpha() else '"' + tenant.replace('"', '""') + '"'
    if form != "html":
        saved.write_text(report.out if form == "json" else f"Tenant,Requests\n{cell},1\n")
    assert f"{saved}: it names the tenant" in purge(tmp_path, tenant=tenant).err
    assert purge(tmp_path, tenant="ob").code == 0
