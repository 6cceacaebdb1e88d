"""Runs as people save them give the same result, or a message with the file, line and cause."""

import gzip
import json

import pytest

from everytoken.store.load import load_run
from everytoken.store.schema import Records, decode_trace
from tests.support.command import everytoken
from tests.support.runs import bench, tiered, trace, write, write_bench

SAVED = {
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n \n" + data.replace(b"\n", b"\n\n"),
    "no last newline": bytes.rstrip,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "gzip": gzip.compress,
    "zeros after a crash": lambda data: data + bytes(100),
}


def figures(path):
    return everytoken("report", path, "--json").json["tiers"]


@pytest.mark.parametrize("rows", [tiered(2), [bench(6000), bench(9000)]], ids=["traces", "bench"])
@pytest.mark.parametrize("way", SAVED)
def test_the_same_result(tmp_path, rows, way):
    file = write(tmp_path / "run.jsonl", rows)
    expected = figures(file)
    file.write_bytes(SAVED[way](file.read_bytes()))
    assert figures(file) == figures(tmp_path) == expected


def test_counts_with_a_decimal_point(report):
    assert report([trace(0, prompt_tokens=6000.0, status=200.0)]) == report([trace(0)])


def test_an_indented_bench_result(tmp_path):
    (indented := tmp_path / "b.json").write_text(json.dumps(bench(6000), indent=2))
    assert figures(indented) == figures(write(tmp_path / "a.json", [bench(6000)]))


def test_indented_traces_are_refused_with_the_fix(tmp_path):
    (file := tmp_path / "run.json").write_text(json.dumps(trace(0), indent=2))
    everytoken("report", file).refused(file, "line 2", "jq -c")


@pytest.mark.parametrize(
    "stray",
    [
        "".join(json.dumps(trace(number), indent=2) + "\n" for number in range(2)),
        json.dumps([trace(0), trace(1)], indent=2),
        json.dumps([trace(0), trace(1)]),
    ],
    ids=["indented", "an indented array", "an array"],
)
def test_in_a_folder_they_are_named_and_the_rest_is_read(tmp_path, stray):
    (file := tmp_path / "pretty.json").write_text(stray)
    everytoken("report", tmp_path).refused(file, "jq -c")
    write(tmp_path / "run.jsonl", [trace(0), trace(1), trace(2)])
    report, explanation = (everytoken(c, tmp_path, "--json").json for c in ("report", "explain"))
    assert report["usage"]["requests"] == explanation["request_count"] == 3
    assert not report["usage_is_whole"]  # it may have requests that the others lack
    for said in (report["warnings"][0], explanation["warnings"][0]):
        assert said.startswith(f"{file} is left out") and "jq -c" in said


def test_an_explanation_that_is_saved_in_the_folder_changes_no_report(tmp_path):
    write(tmp_path / "run.jsonl", [trace(0), trace(1)])
    expected = everytoken("report", tmp_path, "--json").json
    (tmp_path / "why.json").write_text((why := everytoken("explain", tmp_path, "--json")).out)
    (tmp_path / "slow.jsonl").write_text(json.dumps(why.json["requests"][0]) + "\n")
    assert everytoken("report", tmp_path, "--json").json == expected


def test_other_files_in_the_folder_are_passed_over(tmp_path):
    expected = figures(write_bench(tmp_path))
    (tmp_path / "report.json").write_text(everytoken("report", tmp_path, "--json").out)
    (tmp_path / "verdict.json").write_text(everytoken("compare", tmp_path, tmp_path, "--json").out)
    write(tmp_path / "prompts.jsonl", [{"prompt": json.dumps(trace(0))}])
    write(tmp_path / "4-8K.pytorch.json", [[{"extra_info": bench(6000)}]])
    write(tmp_path / "older" / "4-8K.json", [bench(6000, ttft_s=9)])
    (tmp_path / "._4-8K.json").write_bytes(b"\0\5\26\7\xff")
    (tmp_path / "notes.txt").write_text("a run")
    (tmp_path / "empty.json").touch()
    assert figures(tmp_path) == expected


def test_a_folder_for_each_tier(tmp_path):
    write(tmp_path / "short" / "result.json", [bench(6000)])
    write(tmp_path / "long" / "result.json", [bench(9000)])
    assert list(figures(tmp_path)) == ["4-8K", "8-16K"]


@pytest.mark.parametrize("row", [trace(0), bench(6000)], ids=["traces", "bench"])
def test_a_copy_counts_once(tmp_path, row):
    file = write(tmp_path / "run.json", [row])
    (tmp_path / "run.json.gz").write_bytes(gzip.compress(file.read_bytes()))
    assert figures(tmp_path) == figures(file)


@pytest.mark.parametrize("rows", [(trace(0), trace(1, replay_of="x")), (bench(6000), bench(6001))])
def test_two_runs_are_never_mixed(tmp_path, rows):
    for name, row in zip("ab", rows, strict=True):
        write(tmp_path / name / "run.json", [row])
    write(tmp_path / "b" / "replay.json", [{"interrupted": False}])
    everytoken("report", tmp_path).refused("several runs")


@pytest.mark.slow
def test_a_last_line_cut_at_any_byte_is_left_out_and_named(tmp_path):
    row = trace(1, tokens=2, model="通义", held_back_s=1e-7, status=None)
    line = json.dumps(row, ensure_ascii=False, separators=(",", ":")).encode()
    file = write(tmp_path / "run.jsonl", [trace(0)])
    whole = file.read_bytes()
    for length in range(1, len(line)):
        file.write_bytes(whole + line[:length])
        warnings = []
        assert len(list(Records(file, decode_trace, warnings=warnings))) == 1
        assert warnings == [f"{file}, line 2: the line is cut short, and is left out"]
    assert load_run(file).warnings == warnings


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"Segmentation fault", "not a trace record"),
        (b'{"id": "caf\xe9"}', "not UTF-8"),
        (json.dumps(trace(1, schema=2, outcome=[])).encode(), "upgrade everytoken"),
        (json.dumps(trace(1, duration_s="n/a")).encode(), "duration_s"),
        (json.dumps(trace(1, duration_s="nan")).encode(), "not a finite number"),
        (json.dumps(trace(1, duration_s=-2)).encode(), "negative"),
        (json.dumps(trace(1) | {"prompt_tokens": -2}).encode(), "negative"),
        (json.dumps(trace(1, outcome="fine")).encode(), "outcome"),
        (json.dumps(trace(1, output_tokens=10**30)).encode(), "not a trace record"),
        (json.dumps(trace(1)).encode()[:50] + json.dumps(trace(2)).encode(), "not a trace record"),
    ],
    ids=range(10),
)
def test_a_damaged_line_is_named(tmp_path, line, words):
    file = write(tmp_path / "run.jsonl", [trace(0)])
    file.write_bytes(file.read_bytes() + line + b"\n" + file.read_bytes())
    everytoken("report", file).refused(f"{file}, line 2", words)


@pytest.mark.parametrize("command", ["report", "explain"])
def test_a_chunk_from_before_its_request_is_damage(tmp_path, command):
    row = trace(1)
    row["choices"][0]["chunk_at_us"][3] = -1
    file = write(tmp_path / "run.jsonl", [trace(0), row])
    everytoken(command, file).refused(f"{file}, line 2", "negative")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (json.dumps(bench(6000)).encode()[:700], "cut short"),
        (json.dumps(bench(6000, completed="many")).encode(), "completed"),
        (json.dumps(bench(6000, ttfts=[1.0])).encode(), "differ in length"),
        (json.dumps(bench(6000, duration=0)).encode(), "duration of 0"),
    ],
    ids=range(4),
)
def test_a_damaged_bench_result_stops_the_whole_folder(tmp_path, content, words):
    (file := write_bench(tmp_path) / "4-8K.json").write_bytes(content)
    everytoken("report", tmp_path).refused(file, words)


def test_nothing_never_passes(tmp_path):
    good = write(tmp_path / "good.jsonl", tiered(2))
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "cut.jsonl").write_bytes(good.read_bytes()[:200])
    write(tmp_path / "other.json", [{"a": 1}])
    for name in ("folder", "empty.jsonl", "cut.jsonl", "other.json", "absent"):
        everytoken("compare", good, tmp_path / name).refused(tmp_path / name)
        everytoken("compare", tmp_path / name, good).refused(tmp_path / name)
    everytoken("compare", good, good, "--skip", 2).refused("--skip 2 leaves none")


def swept(folder, *sizes):
    """One combination's folder, as `vllm bench sweep serve` leaves it."""
    repeats = [bench(6000, ttft_s=1 + n / 10, run_number=n) for n in range(3)]
    results = [bench(size, run_number=0) for size in sizes] or repeats
    folder.mkdir(parents=True)
    for number, result in enumerate(results):
        (folder / f"run={number}.json").write_text(json.dumps(result, indent=4))
    (folder / "summary.json").write_text(json.dumps(results, indent=4))
    write(folder / "warmup.json", [bench(6000, count=2)])
    return folder


def test_each_result_of_vllms_sweep_counts_once(tmp_path):
    folder = swept(tmp_path / "20260101_000000" / "SERVE--max_num_seqs=8-BENCH--seed=1")
    for run in (tmp_path, folder, folder / "summary.json"):
        report = everytoken("report", run, "--json").json
        assert report["total"]["requests"] == 30
        assert not any("copy" in warning for warning in report["warnings"])
    write(folder / "run=3.failure.json", [{"error": "no memory"}])
    assert "run=3.failure.json records a benchmark that failed" in everytoken("report", folder).out


def test_vllms_sweep_pools_one_servers_loads_and_never_two_servers(tmp_path):
    swept(tmp_path / "SERVE--max_num_seqs=8-BENCH--len=100", 100)
    swept(tmp_path / "SERVE--max_num_seqs=8-BENCH--len=900", 900)
    assert figures(tmp_path)["0-4K"]["requests"] == 20
    swept(tmp_path / "SERVE--max_num_seqs=64-BENCH--len=100", 101)
    everytoken("report", tmp_path).refused("several runs", "max_num_seqs=64")


def test_sglangs_duration(tmp_path):
    latencies = {"mean_e2e_latency_ms": 2500, "median_e2e_latency_ms": 2400}
    result = bench(6000, detailed=False, request_rate=float("inf"), **latencies)
    duration = figures(write(tmp_path / "sglang.jsonl", [result]))["4-8K"]["duration_s"]
    assert (duration["mean"], duration["p50"]) == (2.5, 2.4)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        bytes(500),
        b'{"date": "2026',
        b"<html>502</html>",
        b'{"total_output_tokens": 5}',
        gzip.compress(json.dumps(bench(6000)).encode())[:-30],
    ],
    ids=range(6),
)
def test_a_damaged_file_among_good_ones_is_named(tmp_path, content):
    write_bench(tmp_path / "run")
    (file := tmp_path / "run" / "32K+.json").write_bytes(content)
    for arguments in (("report", file.parent), ("compare", file.parent, file.parent)):
        warnings = everytoken(*arguments, "--json").json["warnings"]
        assert sum(warning.startswith(str(file)) for warning in warnings) == 1


def test_a_clock_that_stepped_back_is_named(tmp_path):
    rows = [trace(n, started_at=1.7e9 + 2 * n - 5 * (n >= 5)) for n in range(10)]
    write(tmp_path / "everytoken-20260101T000000.000000Z-0123abcd.jsonl", rows)
    assert "line 6: the clock stepped back by 3.0 s" in everytoken("report", tmp_path).out
