from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.explain.asking import LONG
from tests.explain.scheduler import EPOCH, Sent, serve, streams, write
from tests.replay import recordings
from tests.support.command import everytoken

AT_2_S = "2027-01-15T08:00:02Z"  # after EPOCH


def incident(**keys):
    sent = [*streams(tenant="team-b"), Sent("req-77c0", 3, 21_400, tenant="team-a")]
    return serve([*sent, Sent("late", 4, tenant="team-b")], reports_cached=True, **keys)


@pytest.fixture
def run(tmp_path):
    return write(tmp_path / "run", incident())


def test_a_request_is_explained_in_one_sentence(run):
    lines = everytoken("explain", run, "--request", "stream-0").out.splitlines()
    assert lines[0].startswith(
        "stream-0 (team-b) took 16.3 s: 4.3 s stalled behind req-77c0 (team-a), "
        "an uncached prefill of 21,400 tokens"
    )
    assert "stalled ~4.3 s" in lines[1]


def test_a_run_gives_incidents_tenants_and_a_next_step(run):
    out = everytoken("explain", run, "--slowest", "2").out
    assert out.startswith("5 requests, 1 incident\n")
    assert out.count(" took ") == 2
    assert "4 requests lost 16.2 s behind req-77c0 (team-a)" in out
    assert ["team-a", "1", "16.2", "s", "-"] in [line.split() for line in out.splitlines()]
    assert "team-a caused 100% of all delay" in out


def test_json_has_the_promised_keys_slowest_first(run):
    found = everytoken("explain", run, "--json").json
    durations = [request["duration_s"] for request in found["requests"]]
    assert (found["schema"], len(durations)) == (1, 5)
    assert durations == sorted(durations, reverse=True)
    slowest = found["requests"][0]
    assert list(slowest["parts"]) == "queue prefill decode stalled client unexplained".split()  # noqa: SIM905
    culprit = {key: slowest["culprits"][0][key] for key in ("id", "tenant", "part", "seconds")}
    seconds = pytest.approx(4.28, abs=0.02)
    assert culprit == {"id": "req-77c0", "tenant": "team-a", "part": "stalled", "seconds": seconds}


def test_a_culprit_outside_the_selection_is_still_named(run):
    found = everytoken("explain", run, "--json", "--tenant", "team-b", "--until", AT_2_S).json
    assert {request["id"] for request in found["requests"]} == {f"stream-{n}" for n in range(3)}
    assert found["requests"][0]["culprits"][0]["id"] == "req-77c0"
    assert "until 2027-01-15" in found["selection"]
    assert found["tenants"][0]["caused_s"] == pytest.approx(3 * 4.28, abs=0.1)


def test_replicas_without_an_instance_are_told_apart_by_their_folders(tmp_path):
    traces = incident()
    write(tmp_path / "a", traces[:3])
    write(tmp_path / "b", traces[3:])
    for runs in ([tmp_path], [tmp_path / "a", tmp_path / "b"]):
        found = everytoken("explain", *runs, "--json").json
        blaming = [request["id"] for request in found["requests"] if request["culprits"]]
        assert (found["request_count"], blaming) == (5, ["late"])


def stalls(instance, *, later_s=0):
    sent = [*streams(tenant="chat"), Sent("long", 3, 20_000, tenant="batch")]
    return [
        replace(each, id=f"{instance}-{each.id}", started_at=each.started_at + later_s)
        for each in serve(sent, instance=instance)
    ]


@pytest.mark.parametrize(
    ("folders", "later_s", "incidents"),
    [
        (["run", "run"], 60, {None: 2}),
        (["run", "run"], 1, {"first": 1, "second": 1}),
        (["a", "b"], 60, {"a": 1, "b": 1}),
        (["a/run", "b/run"], 1, {"a/run": 1, "b/run": 1}),
    ],
)
def test_a_proxy_that_restarts_is_one_replica(tmp_path, folders, later_s, incidents):
    traces = {folder: [] for folder in folders}
    traces[folders[0]] += stalls("first")
    traces[folders[1]] += stalls("second", later_s=later_s)
    for folder, its in traces.items():
        write(tmp_path / folder, its)
    found = everytoken("explain", tmp_path, "--json").json
    assert {each["replica"]: each["count"] for each in found["incidents"]} == incidents


def test_a_copied_file_counts_once(run):
    (run / "copy.jsonl").write_bytes((run / "traces.jsonl").read_bytes())
    found = everytoken("explain", run, "--json").json
    assert found["request_count"] == 5
    assert found["warnings"][0] == "5 request(s) appear twice, and are counted once"


def test_captured_prompts_have_their_cache_misses_explained(run):
    prompt = list(range(2000))
    captured = [
        recordings.request("stream-1", prompt, at=0.1, cached_tokens=0, ttft_s=0.4),
        recordings.request("stream-2", prompt, at=0.2, cached_tokens=1984, ttft_s=0.02),
        recordings.request("late", prompt, at=4, cached_tokens=0, ttft_s=0.4),
    ]
    recordings.write(run, captured)
    out = everytoken("explain", run, "--request", "late").out
    assert "could be reused from stream-2, but 1,984 were not cached" in out
    found = everytoken("explain", run, "--json").json
    causes = {each["id"]: each["cache"]["cause"] for each in found["requests"] if each["cache"]}
    assert causes == {"stream-1": "cold", "stream-2": "hit", "late": "missed"}
    assert "2 of 5 requests are left out" in everytoken("explain", run).out


def test_the_first_releases_traces_are_explained():
    ran = everytoken("explain", Path(__file__).parents[1] / "traces/schema-1.jsonl", "--slowest", 9)
    assert ran.out.count(" took ") == 7
    assert "Token times show no request held up by another." in ran.out


def test_names_cannot_steer_the_terminal(tmp_path):
    traces = [replace(trace, id=f"\x1b[2J{trace.id}", tenant="a\nb") for trace in incident()]
    out = everytoken("explain", write(tmp_path, traces)).out
    assert "\x1b" not in out and "\\x1b[2Jreq-77c0 (a\\nb)" in out


def test_mistakes_are_named(run, tmp_path):
    everytoken("explain", run, "--request", "nobody").refused("'nobody'", "x-request-id")
    everytoken("explain", run, "--request", "late", "--slowest", 1).refused("not both")
    everytoken("explain", run, "--tenant", "team-c").refused("team-c", "'team-a', 'team-b'")
    everytoken("explain", run, "--until", "2020-01-01").refused("they run from 2027-01-15")
    everytoken("explain", tmp_path / "none").refused("no such file")
    broken = replace(incident()[0], started_at=EPOCH, duration_s=-1)
    everytoken("explain", write(tmp_path / "bad", [broken])).refused("line 1", "negative")


def test_a_tenants_share_of_the_engine_counts_what_bypassed_it_once(tmp_path):
    sent = [Sent("a", 0, LONG, tenant="a"), *(Sent(f"b{n}", 9 * n, LONG, tag=0) for n in (1, 2, 3))]
    traces = serve(sent, instance="x")
    write(tmp_path / "x", traces, traces.steps)
    write(tmp_path / "y", [], [line.replace(b'"x"', b'"y"') for line in traces.steps])
    for until, expected in (("2030-01-01", "25.0%"), ("2027-01-15T08:00:10Z", "50.0%")):
        out = everytoken("report", tmp_path, "--by", "tenant", "--until", until).out
        assert next(line for line in out.splitlines() if "20,000" in line).endswith(expected)
        assert "bypassed the proxy had another" in " ".join(out.split())


def test_requests_without_a_tenant_can_be_chosen(tmp_path):
    names = [None, "(none)", "a"]
    write(tmp_path, serve([Sent(str(n), n, tenant=name) for n, name in enumerate(names)]))
    for given, name in zip(["(none)", r"\(none)", "a"], names, strict=True):
        (request,) = everytoken("explain", tmp_path, "--tenant", given, "--json").json["requests"]
        assert request["tenant"] == name
        report = everytoken("report", tmp_path, "--tenant", given, "--by", "tenant", "--json").json
        assert list(report["groups"]) == [name or ""]
