"""A purge does not pass over what may be the tenant's: other spellings, and others' files."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import zipfile
import zlib
from contextlib import closing

import pytest

from everytoken.relay.identity import Identity
from everytoken.store.captures.format import SIGNATURE
from tests.replay.recordings import request, write
from tests.support.command import everytoken
from tests.traces.test_ledger import trace
from tests.traces.test_purge import purge, put
from tests.traces.test_trace_writer import Writer, files, lines


def serve(run, *tenants):
    with Writer(run) as writer:
        writer.write(*(trace(n, tenant=tenant) for n, tenant in enumerate(tenants)))


def stored(name, encoding):
    return Identity(tenant_source="header:a").tenant_of_headers([(b"a", name.encode(encoding))])


@pytest.mark.parametrize(
    ("name", "other", "encoding"),
    [("Müller", "Möller", "latin-1"), ("张三", "李四", "gbk"), ("ソフト", "ハード", "shift-jis")],
)
def test_a_name_sent_in_another_encoding_fails_the_purge_until_it_is_given(
    tmp_path, name, other, encoding
):
    serve(tmp_path, name, theirs := stored(name, encoding), others := stored(other, encoding))
    purge(tmp_path, tenant=name).refused("NOT wholly erased", f"--tenant '{theirs}'")
    assert purge(tmp_path, "--tenant", theirs, tenant=name).code == 0
    assert [line["tenant"] for line in lines(tmp_path)] == [others]


def test_so_does_a_saved_bill_with_that_spelling(tmp_path):
    bill = put(tmp_path, json.dumps({stored("Müller", "latin-1"): 5}).encode(), "bill.json")
    purge(tmp_path, tenant="Müller").refused(bill, "another encoding")


def test_a_name_that_is_nowhere_is_not_called_erased(tmp_path):
    serve(tmp_path, "acme", "bob")
    done = purge(tmp_path, tenant="acne")
    assert done.code == 0 and done.out.startswith("Found nothing of this tenant")
    assert "Erased" not in done.out and "is left" not in done.out
    out = purge(tmp_path, "--tenant", "acme", tenant="acne").out
    assert "and 1 traces" in out and "nothing of --tenant number 2" in out and "number 1" not in out


def test_a_database_cannot_be_searched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "bill.db")) as database, database:
        database.execute("create table t as select 'id7' id, 'acme' tenant, 's1' session")
    purge(tmp_path, tenant="acme").refused(tmp_path / "bill.db", "cannot be searched")


def test_nor_can_a_repository_which_is_named_once(tmp_path):
    for name in "ab":
        put(tmp_path / ".git/objects/00", zlib.compress(b'{"tenant":"acme"}' * 9, 1), name)
    (done := purge(tmp_path, tenant="acme")).refused(tmp_path / ".git", "cannot be searched")
    assert done.err.count("cannot be searched") == 1


@pytest.mark.parametrize("name", ["acme.jsonl", "Acme_march.csv", "of-acme-2026.txt", "acme/ids"])
def test_a_file_that_is_named_after_the_tenant_fails_the_purge(tmp_path, name):
    extract = put((tmp_path / name).parent, b'{"ids":[1,2]}\n', (tmp_path / name).name)
    purge(tmp_path, tenant="acme").refused(extract, "named after")


def test_names_that_only_look_like_it_and_a_terminals_log_do_not(tmp_path):
    serve(run := tmp_path / "acme", "acme", "acme-eu", "1")
    for name in ("acme-eu.jsonl", "acmeology.txt", "run-1.log"):
        put(run, b"\x1b[1mready\x1b[0m\x07\r\n", name)
    assert purge(run, "--tenant", "1", tenant="acme").code == 0


@pytest.mark.parametrize(("named", "code"), [("张三丰", 0), ("张三", 2)])
def test_a_bill_of_a_tenant_with_a_longer_name_is_not_theirs(tmp_path, named, code):
    serve(tmp_path, "张三", "张三丰")
    bill = everytoken("report", tmp_path, "--by", "tenant", "--tenant", named, "--json").out
    put(tmp_path, bill.encode(), "bill.json")
    assert purge(tmp_path, tenant="张三").code == code


def zipped(text):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", text)
    return packed.getvalue()


PACKERS = {
    "captures": lambda text: SIGNATURE + zlib.compress(text),
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zip": zipped,
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "UTF-16, high byte first": lambda text: text.decode().encode("utf-16-be"),
}


@pytest.mark.parametrize("save", [bytes, gzip.compress], ids=["plain", "gzipped"])
@pytest.mark.parametrize("start", ["traces", "a long log"])
@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_what_was_joined_to_text_fails_the_purge_and_stays_as_it_is(tmp_path, pack, start, save):
    serve(tmp_path, "acme", "bob")
    own = files(tmp_path)[0].read_bytes()
    text = save((own if start == "traces" else b"all is well\n" * 100_000) + pack(own))
    joined = put(tmp_path, text, "all.jsonl")
    purge(tmp_path, tenant="acme").refused(joined)
    assert joined.read_bytes() == text
    joined.unlink()
    assert purge(tmp_path, tenant="acme").code == 0


@pytest.mark.parametrize("name", ["acme", "ab"])
def test_text_that_was_joined_to_traces_loses_the_lines_that_name_the_tenant(tmp_path, name):
    serve(tmp_path, name, "bob")
    bill = f"id,tenant,tokens\nx,{name},many\ny,bob,few\n".encode()
    joined = put(tmp_path, files(tmp_path)[0].read_bytes() + bill, "all.jsonl")
    assert purge(tmp_path, tenant=name).code == 0
    assert joined.read_bytes() == files(tmp_path)[0].read_bytes() + b"id,tenant,tokens\ny,bob,few\n"


@pytest.mark.parametrize("tenant", ["acme", "nobody"])
@pytest.mark.parametrize("name", ["all.jsonl", "all.capture"])
def test_traces_that_were_joined_to_captures_are_not_wiped_as_damage(tmp_path, name, tenant):
    serve(write(tmp_path, map(request, range(4))), "acme", "bob")
    text = b"".join(path.read_bytes() for path in (*tmp_path.glob("capture/*"), *files(tmp_path)))
    joined = put(tmp_path, text, name)
    purge(tmp_path, tenant=tenant).refused(joined, "more than captures")
    assert joined.read_bytes() == text


def test_nor_is_a_book_that_was_joined_to_traces(tmp_path):
    serve(tmp_path, "acme", "bob")
    assert purge(tmp_path, "--keep-usage", tenant="acme").code == 0
    text = b"".join(path.read_bytes() for path in (*files(tmp_path), *tmp_path.glob("ledger/*")))
    joined = put(tmp_path, text, "all.jsonl")
    purge(tmp_path, tenant="acme").refused(joined, "joined")
    assert joined.read_bytes() == text
