"""A change to what a proxy stored is found, whatever then becomes of the file."""

import errno
import gzip
import io
import json
import random
import shutil
import warnings
from collections import Counter
from contextlib import closing

import polars as pl
import pytest

from everytoken import traces
from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.store import books
from everytoken.store.billing import BILLED
from everytoken.store.captures.index import index_of
from everytoken.store.columns import Derive
from everytoken.store.frames import read_frames
from everytoken.store.receipts import receipt_of
from everytoken.store.table import read_table
from everytoken.store.trace_files import TraceFiles
from tests.explain import scheduler
from tests.replay.recordings import request, write
from tests.support.command import everytoken
from tests.traces.test_ledger import NOON, trace
from tests.traces.test_purge import ALICE, purge
from tests.traces.test_trace_writer import Writer, files

CAP = 40_000
IDS = Derive({"ids": pl.Int64()}, lambda record: (len(record.choices[0].token_ids or ()),))


def serve(run, numbers):
    with Writer(run, max_bytes=CAP) as writer:
        for number in numbers:
            writer.writer.ended(trace(number * 700, tenant=(ALICE, "bob")[number % 2]))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """44 requests, of which the first are in the ledger."""
    run = tmp_path_factory.mktemp("run")
    serve(run, range(44))
    assert books.books_of(run) and len(files(run)) > 3
    return run


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


def bill(run, chosen=EVERYTHING):
    """All that a bill is made of, and whether it is called whole."""
    table = read_table([run], chosen, derive=[BILLED])
    is_whole = table.is_whole and not table.ledger.untotalled
    assert is_whole or table.warnings
    return (table.rows.rows(), table.ledger.totals), is_whole


def changed(text, chance):
    """In a digit, a bit, or a stretch that ends where a line does, as after a power cut."""
    at, how = chance.randrange(len(text)), chance.randrange(3)
    if how == 0:
        at = chance.choice([at for at, byte in enumerate(text) if byte in b"0123456789"])
        return text[:at] + b"%d" % ((text[at] + chance.randrange(1, 10) - 48) % 10) + text[at + 1 :]
    if how == 1:
        return text[:at] + bytes([text[at] ^ 1 << chance.randrange(8)]) + text[at + 1 :]
    start = text.rfind(b"\n", 0, at) + 1
    return text[:start] + bytes(len(text) - start)


@pytest.mark.parametrize("trials", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_whatever_byte_changes_the_bill_is_the_same_or_is_marked(run, trials):
    found = Counter()
    periods = [EVERYTHING, Selection(since_s=NOON + 7 * 3600)]
    right = {period: bill(run, period) for period in periods}
    assert all(is_whole for _, is_whole in right.values())
    kinds = [files(run), books.books_of(run), sorted(set(run.glob(".*")) - {run / books.STOPPED})]
    for trial in range(trials):
        chance = random.Random(trial)  # its own, since names and checksums differ in each run
        path, period = chance.choice(kinds[trial % 3]), chance.choice(periods)
        path.write_bytes(new := changed(text := path.read_bytes(), chance))
        billed, is_whole = bill(run, period)
        assert not is_whole or billed == right[period][0], path
        is_under_a_seal = path.name != books.NEWEST and not new.startswith(text.rstrip())
        assert not (is_whole and period is EVERYTHING and is_under_a_seal), (path, new)
        found[path.suffix] += not is_whole
        path.write_bytes(text)
    assert all(found[suffix] for suffix in (".jsonl", ".json", ".receipt"))


@pytest.mark.parametrize("pattern", ["*.jsonl", "ledger/*", ".*.receipt"])
def test_a_changed_last_line_ending_bills_the_same_or_is_marked(run, pattern):
    right, text = bill(run)[0], (path := max(run.glob(pattern))).read_bytes()
    for bit in range(8):
        path.write_bytes(bytes([ord("\n") ^ 1 << bit]).join(text.rsplit(b"\n", 1)))
        billed, is_whole = bill(run)
        assert billed == right or not is_whole


def test_whatever_byte_changes_steps_and_captures_are_the_same_or_are_missed(tmp_path):
    def read():
        said, captured = [], []
        frames = [frame for _, frame in read_frames(tmp_path.glob("*.steps"), warnings=said)]
        try:
            with closing(index_of(tmp_path)) as index:
                captured = [(each.entry, index.content(each)) for each in index.by_arrival()]
                said += index.warnings + ["dropped" for _, content in captured if not content]
        except UserError as error:
            said.append(error)
        return frames, captured, said

    with Writer(write(tmp_path, map(request, range(4)))) as writer:
        for line in scheduler.serve([scheduler.Sent(str(n), 9 * n) for n in range(3)]).steps:
            writer.writer.put_steps(line)
    chance, right = random.Random(0), read()
    assert list(map(len, right)) == [3, 4, 0]
    for path in sorted([*tmp_path.glob("*.steps"), *tmp_path.glob("capture/*")]) * 50:
        text = path.read_bytes()
        at = chance.randrange(len(text))
        path.write_bytes(text[:at] + bytes([text[at] ^ 1 << chance.randrange(8)]) + text[at + 1 :])
        assert (now := read()) == right or now[2], (path, at)
        path.write_bytes(text)


def edit(path, old, new):
    text = path.read_bytes()
    assert old in text
    path.write_bytes(text.replace(old, new, 1))


def zip_and_move(run):
    for path in files(run):
        path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


def rename_without_receipts(run):
    for number, path in enumerate(files(run)):
        receipt_of(path).unlink()
        path.rename(run / f"{number}.jsonl")


FATES = {
    "left alone": lambda run: None,
    "zipped": zip_and_move,
    "renamed": rename_without_receipts,
    "renamed and purged": lambda run: (rename_without_receipts(run), purge(run, "--keep-usage")),
    "purged": lambda run: purge(run, "--keep-usage"),
    "deleted by the cap": lambda run: serve(run, range(44, 100)),
    "rid of its ids": lambda run: TraceFiles(run, max_bytes=CAP, on_deleted=print).expire_ids(0),
}


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_changed_trace_is_left_out_and_stays_told(run, fate, is_changed):
    if is_changed:
        for path in files(run)[1:3]:
            text = path.read_bytes().splitlines(keepends=True)
            text[:2] = (line.replace(b'tokens":100', b'tokens":900') for line in text[:2])
            path.write_bytes(b"".join(text))  # a trace of each tenant
    FATES[fate](run)
    table = read_table([run], derive=[BILLED])
    tokens = sum(total.usage.prompt_tokens for total in table.ledger.totals)
    requests = (100 if "cap" in fate else 44) - 4 * is_changed
    assert tokens + table.rows["billed_prompt_tokens"].sum() == 100 * requests
    assert bill(run)[1] != (is_changed or fate == "renamed and purged")  # which had no receipts


SAVED_AS = {
    "a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "padded": lambda text: text.encode() + b"\x1a",
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("fate", ["left alone", "deleted by the cap", "rid of its ids"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_that_was_saved_anew_is_billed_in_full(run, form, fate):
    for path in files(run):
        path.write_bytes(SAVED_AS[form](path.read_text()))
    FATES[fate](run)
    report = everytoken("report", run, "--json").json
    assert report["usage"]["requests"] == (100 if "cap" in fate else 44)
    assert report["usage_is_whole"]
    if "ids" in fate:
        assert read_table([run], derive=[IDS], unread=()).rows["ids"].sum() == 0


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_purge_of_a_file_that_was_saved_anew_keeps_the_bill(run, form):
    for path in files(run):
        path.write_bytes(SAVED_AS[form](path.read_text()))
    assert purge(run, "--keep-usage").code == 0
    assert bill(run)[1] and everytoken("report", run, "--json").json["usage"]["requests"] == 44


OBJECTS_SAVED_AS = SAVED_AS | {
    "indented": lambda text: json.dumps(json.loads(text), indent=8).encode(),
}


@pytest.mark.parametrize("form", OBJECTS_SAVED_AS)
@pytest.mark.parametrize("pattern", ["ledger/*", ".*.receipt"])
def test_a_book_or_a_receipt_that_was_saved_anew_is_billed_in_full_and_purged(run, pattern, form):
    for path in run.glob(pattern):
        path.write_bytes(OBJECTS_SAVED_AS[form](path.read_text()))
    report = everytoken("report", run, "--json").json
    assert report["usage"]["requests"] == 44 and report["usage_is_whole"]
    assert purge(run).code == 0
    assert everytoken("report", run, "--json").json["usage"]["requests"] == 22
    assert bill(run, Selection(tenants=frozenset(["bob"])))[1]


@pytest.mark.parametrize("form", OBJECTS_SAVED_AS)
def test_a_receipt_that_was_saved_anew_still_tells_of_a_loss_and_of_an_edit(run, form):
    receipt = receipt_of(path := files(run)[1])
    text, count = receipt.read_text(), len(path.read_bytes().splitlines())
    path.unlink()
    receipt.write_bytes(OBJECTS_SAVED_AS[form](text))
    assert read_table([run]).ledger.missing_traces == count
    receipt.write_bytes(OBJECTS_SAVED_AS[form](text.replace(f'"traces":{count}', '"traces":0')))
    assert any(f"{receipt} is damaged" in said for said in read_table([run]).warnings)


def test_the_cap_bills_a_trace_that_is_too_long_for_readers(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("everytoken.files.MAX_LINE_BYTES", 100)
        serve(run, range(44, 100))
    assert bill(run)[1] and everytoken("report", run, "--json").json["usage"]["requests"] == 100


def test_the_cap_keeps_a_file_that_it_cannot_read_now(run, monkeypatch):
    before, opened = files(run), io.FileIO

    def but_for_traces(path):
        if path.suffix == ".jsonl":
            raise OSError(errno.EMFILE, "many")
        return opened(path)

    with monkeypatch.context() as patch:
        patch.setattr("everytoken.files.io.FileIO", but_for_traces)
        serve(run, range(44, 100))
    assert files(run)[: len(before)] == before
    assert bill(run)[1] and everytoken("report", run, "--json").json["usage"]["requests"] == 100


def test_the_cap_goes_on_past_gzip_data_that_is_cut(run):
    (path := files(run)[0]).write_bytes(gzip.compress(path.read_bytes())[:-20])
    serve(run, range(44, 100))
    assert not path.exists() and not bill(run)[1]


def test_a_purge_knows_a_trace_whose_tenants_name_is_what_changed(run):
    edit(files(run)[1], ALICE.encode(), ALICE.upper().encode())
    assert purge(run).code == 0
    assert not any(ALICE.upper().encode() in path.read_bytes() for path in files(run))
    assert not bill(run, Selection(tenants=frozenset(["bob"])))[1]


def test_a_trace_that_is_written_over_with_its_neighbour_is_missed(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write(trace(1), trace(2))
    edit(files(tmp_path)[0], *files(tmp_path)[0].read_bytes().splitlines())
    assert not bill(tmp_path)[1]


def another_files_lines(run):
    lost, other = files(run)[1:3]
    count = len(lost.read_bytes().splitlines())
    lines = [*other.read_bytes().splitlines(keepends=True), *[b""] * count][:count]
    lost.write_bytes(b"".join(lines))


def a_lowered_receipt(run):
    path = files(run)[1]
    _, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(rest))
    edit(receipt_of(path), b'"traces":%d' % (len(rest) + 1), b'"traces":%d' % len(rest))


def alices_line_twice_and_bobs_gone(run):
    lines = files(run)[1].read_bytes().splitlines(keepends=True)
    hers = next(line for line in lines if ALICE.encode() in line)
    edit(files(run)[1], next(line for line in lines if b'"bob"' in line), hers)


@pytest.mark.parametrize("fate", ["left alone", "zipped", "purged", "deleted by the cap"])
@pytest.mark.parametrize(
    "change", [another_files_lines, a_lowered_receipt, alices_line_twice_and_bobs_gone]
)
def test_a_loss_that_leaves_the_count_right_stays_told(run, change, fate):
    change(run)
    FATES[fate](run)
    assert not bill(run, Selection(tenants=frozenset(["bob"])))[1]
    assert read_table([run]).ledger.mishaps > 0


def test_an_edited_copy_gives_way_to_the_proxys_own_lines(run):
    right = bill(run)[0]
    rows = [json.loads(line) | {"tenant": "x"} for line in files(run)[1].read_text().splitlines()]
    (run / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert bill(run) == (right, True)


def test_a_copy_under_another_name_is_doubted_once_the_cap_has_taken_the_original(run):
    copy = shutil.copy(files(run)[1], run / "backup.jsonl")
    assert bill(run)[1]
    serve(run, range(44, 100))
    assert not bill(run)[1]
    assert any(f"{copy} may be a copy" in said for said in read_table([run]).warnings)
    copy.unlink()
    assert bill(run)[1]


@pytest.mark.parametrize("separators", [None, (",", ":")])
def test_what_a_tool_writes_anew_is_read_as_it_is_but_not_in_the_proxys_place(run, separators):
    rows = [json.loads(line) | {"model": "n"} for line in files(run)[1].read_text().splitlines()]
    text = "".join(json.dumps(row, separators=separators) + "\n" for row in rows)
    (copy := run.with_name(files(run)[1].name)).write_text(text)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [each.model for each in traces.read(copy)] == ["n"] * len(rows)
    assert not any("damaged" in str(each.message) for each in said)
    files(run)[1].write_text(text)
    assert not bill(run)[1]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_deleted_ledger_stays_known_however_its_newest_name_was_saved(run, form):
    newest = run / books.NEWEST
    newest.write_bytes(SAVED_AS[form](newest.read_text() + "\n"))
    shutil.rmtree(run / books.FOLDER)
    serve(run, range(44, 100))
    assert not bill(run)[1]


def test_a_copy_without_its_tenants_is_doubted_once_the_cap_has_deleted_the_original(run):
    lines = files(run)[1].read_text().splitlines()
    shared = [{**json.loads(line), "tenant": "redacted"} for line in lines]
    (run / "share.jsonl").write_text("".join(json.dumps(each) + "\n" for each in shared))
    serve(run, range(44, 100))
    assert not bill(run)[1]
    assert any("share.jsonl may be a copy" in said for said in read_table([run]).warnings)


def test_a_file_that_was_indented_and_then_capped_loses_its_traces_and_not_its_lines(run):
    lines = (path := files(run)[1]).read_text().splitlines()
    path.write_text("".join(json.dumps(json.loads(line), indent=2) + "\n" for line in lines))
    serve(run, range(44, 100))
    lost = read_table([run]).ledger.untotalled
    assert [(each.cause, each.count) for each in lost] == [("damaged", len(lines))]
