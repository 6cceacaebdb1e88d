"""A purge fails while another encoding hides the tenant's name, and not for other text."""

import json
import shutil
import unicodedata
from urllib.parse import quote

import pytest

from tests.support.command import everytoken
from tests.traces.test_ledger import trace
from tests.traces.test_purge import purge
from tests.traces.test_strays import RELEASES
from tests.traces.test_trace_writer import Writer, files

# Each with another tenant that looks like it, and an encoding that has both.
NAMES = {
    "café-three": ("cafè-three", "cp1252"),
    "Zoë": ("Zoé", "mac-roman"),
    "Иван": ("Пётр", "cp1251"),
    "ソフト": ("ハード", "shift-jis"),
}
GARBLINGS = {
    "its own code page": lambda text, page: text.encode(page, "replace"),
    "PowerShell": lambda text, _: text.encode().decode("cp437").encode("utf-16"),
    "without a BOM": lambda text, _: text.encode().decode("cp437").encode("utf-16-le"),
    "Latin-1": lambda text, _: text.encode().decode("latin-1").encode(),
    "twice": lambda text, _: text.encode().decode("cp850").encode().decode("cp850").encode(),
}


def serve(run, name):
    with Writer(run) as writer:
        writer.write(trace(0, tenant=name), trace(1, tenant=NAMES[name][0]))


def saved(run, what):
    if what == "report":
        return everytoken("report", run, "--by", "tenant").out
    text = files(run)[0].read_text()
    rows = map(json.loads, text.splitlines())
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize("how", GARBLINGS)
@pytest.mark.parametrize("what", ["report", "traces"])
@pytest.mark.parametrize("name", NAMES)
def test_a_garbled_name_is_erased_or_fails_the_purge(tmp_path, name, what, how):
    serve(tmp_path, name)
    (odd := tmp_path / "saved").write_bytes(GARBLINGS[how](saved(tmp_path, what), NAMES[name][1]))
    done = purge(tmp_path, tenant=name)
    if (what, how) == ("traces", "its own code page"):  # too damaged to name a tenant
        assert not odd.exists()
    else:
        done.refused("NOT wholly erased", odd)
        odd.unlink()
    assert purge(tmp_path, tenant=name).code == 0


@pytest.mark.parametrize(
    "spelling",
    [
        quote("café-three"),
        "caf&eacute;-three",
        "caf\\u251c\\u2310-three",
        "caf?-three",
        unicodedata.normalize("NFD", "café-three"),
    ],
)
def test_an_escaped_name_fails_the_purge(tmp_path, spelling):
    (notes := tmp_path / "notes.txt").write_text(f"Ask {spelling} to pay.")
    purge(tmp_path, tenant="café-three").refused(notes, "another encoding")


def test_a_proxys_file_that_was_garbled_in_its_place_fails_the_purge(tmp_path):
    serve(tmp_path, "café-three")
    (path := files(tmp_path)[0]).write_bytes(GARBLINGS["Latin-1"](saved(tmp_path, "traces"), None))
    purge(tmp_path, tenant="café-three").refused(path, "another encoding")


@pytest.mark.parametrize("name", NAMES)
def test_notes_and_the_files_of_a_tenant_that_looks_alike_do_not(tmp_path, name):
    serve(tmp_path, name)
    other = NAMES[name][0]
    everytoken(
        "report", tmp_path, "--by", "tenant", "--tenant", other, "--html", tmp_path / "a.html"
    )
    (tmp_path / "extract.jsonl").write_text(saved(tmp_path, "traces"))
    (tmp_path / "bill.json").write_text(json.dumps({"groups": {other: 1}}))
    (tmp_path / "notes.txt").write_text("Met at the café — счёт оплачен. Why? 三 tenants left.\n")
    assert purge(tmp_path, tenant=name).code == 0
    assert json.loads((tmp_path / "extract.jsonl").read_text())["tenant"] == other


def test_nor_does_such_a_tenant_in_an_old_releases_file(tmp_path):
    shutil.copytree(RELEASES / "0.2.0/traces", tmp_path, dirs_exist_ok=True)
    rows = map(json.loads, (path := files(tmp_path)[0]).read_text().splitlines())
    rows = (row | {"tenant": ("Иван", "Пётр")[n % 2]} for n, row in enumerate(rows))
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    done = purge(tmp_path, tenant="Иван")
    assert done.code == 0 and "4 traces" in done.out
