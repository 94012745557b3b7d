"""A file holds what its extension says, and a page makes sense to someone who has no kernel."""

import gzip
import json
import re

import pandas as pd
import pytest

import dbgext
from dbgext import DbgextError
from dbgext.job import Job
from dbgext.results.base import Table
from tests.recordings import replayed
from tests.test_replays import SETTLED_S
from tests.test_snapshots import SAMPLE
from tests.test_traces import trace, write

NEEDS_A_KERNEL = re.compile(r"\.(df|failures|breakdown|operators)\b|%dist_|<button")
STARTS = {".HTML": "<", ".htm": "<", ".md": "# dbgext report", ".txt": "dbgext report"}


class Unasked:
    name, is_live = "job", True

    def ask(self, *_):
        pytest.fail("the job was asked")


@pytest.fixture
def traces(tmp_path):
    """More ranks and more bad files than a screen shows. Rank 1 is slow."""
    ranks = {f"rank{rank}": trace(rank, work=800 if rank == 1 else 100) for rank in range(9)}
    return write(tmp_path / "traces", **ranks, **{f"empty_{letter}": b"" for letter in "abcdefghijklmn"})


@pytest.mark.parametrize("verb", ["heatmap", "diagnose", "profile"])
def test_each_extension_gets_its_format(verb, traces, tmp_path):
    run = getattr(traces if verb == "profile" else dbgext.connect(SAMPLE), verb)
    for extension, start in STARTS.items():
        run(output=(path := tmp_path / f"page{extension}"))
        assert path.read_text().startswith(start)
    result = run(output=tmp_path / "rows.csv")
    assert pd.read_csv(tmp_path / "rows.csv").shape == result.df.shape
    result = run(output=tmp_path / "data.Json")
    written = json.loads((tmp_path / "data.Json").read_text())
    assert "traceEvents" in written if verb == "profile" else written == json.loads(result.to_json())


def test_other_names_keep_the_usual_format(traces, tmp_path):
    profile = traces.profile(output=tmp_path / "run.1")
    assert "traceEvents" in json.loads((tmp_path / "run.1").read_text())
    for name in ("run.gz", "run.pt.trace.JSON.GZ"):
        profile.save(tmp_path / name)
        assert gzip.decompress((tmp_path / name).read_bytes()) == (tmp_path / "run.1").read_bytes()
    dbgext.connect(SAMPLE).heatmap(output=tmp_path / "map")
    assert "<html" in (tmp_path / "map").read_text()


@pytest.mark.parametrize(
    ("verb", "name", "offered"),
    [
        ("heatmap", "x.png", ".html"),
        ("heatmap", "x.html.gz", ".html"),
        ("diagnose", "x.PDF", ".md"),
        ("diagnose", "x", ".md"),
        ("profile", "x.svg", ".json.gz"),
        ("profile", "x.csv.gz", ".json.gz"),
        ("sample", "x.svg", ".html"),
        ("save", "x.json", ".zip"),
        ("save", "x.tar.gz", ".zip"),
    ],
)
def test_a_wrong_name_or_folder_is_refused_before_the_job_is_asked(verb, name, offered, tmp_path):
    def run(path):
        job = Job(Unasked(), 10)
        return job.save(path) if verb == "save" else getattr(job, verb)(output=path)

    (tmp_path / name).write_text("earlier")
    with pytest.raises(DbgextError, match=f"End .* name in .*{offered}"):
        run(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(DbgextError, match="No such file or directory"):
        run(tmp_path / "nowhere" / f"x{offered}")


def test_a_result_refuses_too(traces, tmp_path):
    for result in (traces.profile(), dbgext.connect(SAMPLE).heatmap()):
        with pytest.raises(DbgextError, match=r"as \.png"):
            result.save(tmp_path / "x.png")
    assert not (tmp_path / "x.png").exists()


@pytest.mark.parametrize("extension", ["html", "md", "txt"])
def test_a_report_needs_no_kernel(extension, traces, tmp_path):
    path = tmp_path / f"report.{extension}"
    verdict = replayed("zoo/sigstop_rank", SETTLED_S).diagnose(output=path)
    assert "dbgext stacks --job zoo/sigstop_rank --ranks" in path.read_text()
    assert "kill -CONT" in path.read_text()
    assert "`kill -CONT`" not in path.read_text()
    assert not NEEDS_A_KERNEL.search(path.read_text())
    assert "%dist_stacks" in verdict._repr_html_()

    verdict = traces.diagnose(output=path)
    assert (verdict.state, verdict.cause, verdict.culprits) == ("slow", "straggler", [1])
    assert "aten::mm" in path.read_text()
    assert not NEEDS_A_KERNEL.search(path.read_text())
    profile = traces.profile(output=path)
    assert not NEEDS_A_KERNEL.search(path.read_text())
    assert set(NEEDS_A_KERNEL.findall(profile._repr_html_())) == {"failures", "breakdown", "operators"}


def test_code_spans_are_drawn_as_code(tmp_path):
    job = replayed("nccl_faults/untimed_slow_device", SETTLED_S)
    verdict = job.diagnose(output=tmp_path / "report.html")
    for html in (verdict._repr_html_(), job.heatmap()._repr_html_(), (tmp_path / "report.html").read_text()):
        assert "<code>dbgext run --gpu-timing</code>" in html
        assert "`" not in html


def test_backticks_make_no_markup_of_a_ranks_text():
    text = '`<img src=x>` and `" onclick="x`'
    html = Table(pd.DataFrame(), {}, text, ["value"], [[text]]).bare_html()
    assert "<code>&lt;img src=x&gt;</code>" in html
    assert ">`&lt;img src=x&gt;` and" in html  # A value is shown as it is.
    assert not re.search('<img|" onclick', html)
