"""Trace files: real ones against HolisticTraceAnalysis's figures, and small ones with known answers."""

import gzip
import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dbgext
from dbgext import DbgextError
from dbgext.analysis.speed.intervals import Intervals
from dbgext.sources import trace_files
from tests import simulation
from tests.harness import SHARED, cli

KINETO = SHARED / "data/kineto"
needs_real_traces = pytest.mark.skipif(not KINETO.is_dir(), reason=f"the third-party traces are not in {KINETO}")


def event(name, ts, dur, cat="cpu_op", tid=7, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 7, "tid": tid, "ts": ts, "dur": dur, "args": args}


def trace(rank, work=100, steps=5, clock=0, name="aten::mm", **more):
    """Steps of 1000 µs: an operator of `work` µs, then an all_reduce that ends at 990."""
    events = []
    for step in range(steps):
        at = clock + 1000 * step
        events += [event(f"ProfilerStep#{step}", at, 1000, "user_annotation"), event("aten::linear", at, work + 10)]
        events += [
            event(name, at + 5, work),
            event("gloo:all_reduce", at + work + 10, 980 - work, "user_annotation", 8),
        ]
    return json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events, **more}).encode()


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_bytes(content)
    return dbgext.connect(folder)


@needs_real_traces
@pytest.mark.parametrize(
    ("folder", "rank", "figures"),
    [
        ("nccl_2rank", 0, [53.56, 17.71, 28.74, 11.81]),
        ("nccl_2rank", 1, [54.72, 22.57, 22.72, 20.05]),
        ("alexnet", 0, [99.49, 0.08, 0.43, math.nan]),
        ("amd_mi250", 0, [98.53, 1.08, 0.39, math.nan]),
    ],
)
def test_real_traces_agree_with_holistic_trace_analysis(folder, rank, figures):
    profile = dbgext.connect(KINETO / folder).profile()
    row = profile.breakdown.set_index("rank").loc[rank, ["idle_pct", "compute_pct", "other_pct", "overlap_pct"]]
    assert row.tolist() == pytest.approx(figures, abs=0.5, nan_ok=True)
    assert profile.failures == {}
    assert "device idle" in profile._repr_html_()


@needs_real_traces
@pytest.mark.parametrize("folder", ["nccl_2rank", "nccl_args", "cpu_only"])
def test_the_shares_of_real_traces_add_up(folder):
    rows = str(dbgext.connect(KINETO / folder).profile()).split("\n\n")[1].splitlines()[1:]
    assert [sum(percentages(row)) for row in rows] == pytest.approx([100] * len(rows), abs=0.25)


def percentages(row):
    return [float(share) for share in re.findall(r"([\d.]+)%", row)]


def test_each_moment_of_a_device_counts_once_and_the_overlap_is_told(tmp_path):
    kernels = [("gemm", 0, 400, 1), ("ncclKernel_AllReduce", 200, 500, 2), ("gemm", 900, 100, 1)]
    events = [event(name, start, length, "kernel", stream) for name, start, length, stream in kernels]
    profile = write(tmp_path, a=json.dumps({"traceEvents": events}).encode()).profile()
    _, table, note, *_ = str(profile).split("\n\n")
    assert percentages(table) == [50, 30, 0, 0, 20]
    assert note.startswith("Computation overlaps 40.0% of")


def test_traces_are_not_called_dumps(tmp_path):
    job = write(tmp_path / "run", a=trace(0), b=trace(1), config=b"{}")
    assert repr(job) == f"<dbgext traces in {tmp_path / 'run'}>"
    for verb in (job.ranks, job.stacks, job.collectives, job.heatmap, job.env, lambda: job.save(tmp_path / "x.zip")):
        with pytest.raises(DbgextError, match="holds profiler traces") as refusal:
            verb()
        assert "dump" not in str(refusal.value).replace(str(tmp_path), "")
    assert (job.diagnose().state, job.diagnose().culprits) == ("unknown", [])

    run = simulation.Run([[0, 1]], {rank: [simulation.Call(0, "barrier")] for rank in (0, 1)})
    folder = simulation.write(tmp_path / "both", run.dumps())
    assert repr(dbgext.connect(folder)).startswith("<dbgext dumps in")
    both = write(folder, kineto=trace(0))
    assert repr(both).startswith("<dbgext dumps and traces in")
    assert both.diagnose().state == "healthy"
    assert both.diagnose().failures == both.collectives().failures == both.profile().failures == {}


@needs_real_traces
def test_a_real_trace_with_no_device_and_the_last_step_on_request():
    row = dbgext.connect(KINETO / "cpu_only").profile().breakdown.iloc[0]
    assert (row["rank"], row["basis"]) == (34, "thread")
    assert row["collective_pct"] > 50
    job = dbgext.connect(KINETO / "nccl_2rank")
    assert (job.profile(all_steps=True).breakdown["span_ms"] > 1.9 * job.profile().breakdown["span_ms"]).all()


def test_breakdown_operators_and_timeline_of_known_traces(tmp_path):
    profile = write(tmp_path, a=trace(0), b=gzip.compress(trace(1, work=800)), c=trace(2)).profile()
    assert profile.breakdown["compute_pct"].tolist() == pytest.approx([11, 81, 11])
    assert profile.breakdown["collective_pct"].tolist() == pytest.approx([88, 18, 88])
    assert profile.slow == [1]
    assert profile.operators.iloc[0].tolist() == pytest.approx([1, 3.5, 0.5, 4.0, 0.5])
    assert profile.operators.loc["aten::linear", 1] == pytest.approx(0.05)  # Without the aten::mm inside it.
    computing = next(bars for bars in profile.timeline.data if bars.name == "compute")
    assert sum(x for x, y in zip(computing.x, computing.y, strict=True) if y == "rank 1") == pytest.approx(4.05, 0.01)
    assert len(json.loads(cli("profile", "--job", tmp_path, "--ranks", "1", "--json").stdout)["rows"]) == 20


def test_compare_scales_runs_of_different_length(tmp_path):
    before = write(tmp_path / "before", a=trace(0), b=trace(1)).profile()
    after = write(tmp_path / "after", a=trace(0, 300, steps=20), b=trace(1, 100, steps=20)).profile()
    change = before.compare(after).df.set_index("operator")
    assert change.index[0] == "aten::mm"
    assert change.loc["aten::mm", ["before_ms", "after_ms"]].tolist() == pytest.approx([0.5, 1.0])
    assert change.loc["aten::linear", "change_ms"] == pytest.approx(0)
    assert after.compare(1, 0).df["change_ms"][0] == after.compare(0).df["change_ms"][0] == pytest.approx(4.0)
    assert "No operator differs" in str(before.compare(before))
    with pytest.raises(DbgextError, match="no rank 5"):
        after.compare(0, 5)


def test_clocks_that_differ_by_seconds_are_aligned_by_collectives(tmp_path):
    job = write(tmp_path / "in", a=trace(0), b=trace(1, 800, clock=3e6), c=trace(2, baseTimeNanoseconds=9 * 10**9))
    profile = job.profile(output=tmp_path / "merged.json.gz")
    assert "aligned by the ends of collectives" in profile.alignment
    merged = json.loads(gzip.decompress((tmp_path / "merged.json.gz").read_bytes()))["traceEvents"]
    assert [e["args"]["name"] for e in merged if e["name"] == "process_name"] == ["rank 0", "rank 1", "rank 2"]
    with pytest.raises(dbgext.DbgextError, match="merged trace of several ranks"):
        dbgext.connect(tmp_path / "merged.json.gz").profile()
    ends = [e["ts"] + e["dur"] for e in merged if e["name"] == "gloo:all_reduce"]
    assert ends == pytest.approx([990, 1990, 2990, 3990, 4990] * 3)
    assert profile.df.groupby("rank")["start_us"].min().tolist() == [0, 0, 0]
    unmatched = write(tmp_path / "short", a=trace(0), b=trace(1, steps=1, clock=3e6)).profile()
    assert "unknown error, on rank 1" in unmatched.alignment


def test_bad_files_are_named_and_the_others_load(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "MAX_TRACE_BYTES", 1 << 20)
    profile = write(
        tmp_path,
        good=trace(0),
        cut=trace(1)[:-200],
        cut_gzip=gzip.compress(trace(2, steps=500))[:-200],
        bomb=gzip.compress(trace(3)[:-1] + b" " * (4 << 20) + b"}"),
        odd=b'{"distributedInfo": {"rank": 4}, "traceEvents": [3]}',
        hollow=b'{"distributedInfo": {"rank": 5}, "traceEvents": []}',
        quirks=trace(6).replace(b"aten::mm", b"aten::\xff\t").replace(b'"args": {}', b'"args": {"GB/s": inf}'),
        config=b'{"lr": 1}',
        empty=b"",
    ).profile()
    assert profile.breakdown["rank"].tolist() == [0, 6]
    reasons = dict(reason.split(".json: ") for reason in profile.failures.values())
    assert {name: " ".join(reason.split()[:4]) for name, reason in reasons.items()} == {
        **dict.fromkeys(["cut", "cut_gzip"], "it is cut short"),
        **dict.fromkeys(["odd", "empty"], "it is not a"),
        "bomb": "it is over the",
        "hollow": "its trace holds no",
    }
    for name, says in (("cut", "cut.json: it is cut short"), ("config", "config.json is read as a log")):
        done = cli("profile", "--job", tmp_path / f"{name}.json")
        assert (done.returncode, says in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_names_in_a_trace_stay_text(tmp_path):
    profile = write(tmp_path, a=trace(0), b=trace(1, 800, name="aten::<img src=x>\x1b[2J")).profile()
    for result in (profile, profile.compare(0, 1)):
        assert "&lt;img src=x&gt;" in result._repr_html_()
        assert "<img" not in result._repr_html_()
        assert "\x1b" not in str(result)


spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@given(spans, spans)
def test_intervals_behave_as_sets(first, second):
    a, b = (Intervals.covering([s for s, _ in each], [e for _, e in each]) for each in (first, second))
    x, y = ({moment for start, end in each for moment in range(start, end)} for each in (first, second))
    assert [(a | b).length, (a & b).length, (a - b).length] == [len(x | y), len(x & y), len(x - y)]
    assert a.length_before([15])[0] == sum(moment < 15 for moment in x)
