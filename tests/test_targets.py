"""Files as a target: what is read, what is passed over, and which files answer a verb."""

import gzip
import io
import json
import os
import pickle
import sys
from pathlib import Path

import pytest

import dbgext
from dbgext import DbgextError
from dbgext.cli import main
from dbgext.sources.dump_names import ranks_of
from tests.leftovers import (
    HARMLESS,
    SAVED_AT,
    SNAPSHOT,
    diagnosed,
    dumps,
    gist,
    lay_out,
    raised,
    tarred,
    unzipped,
    zipped,
)
from tests.log_texts import PY_SPY
from tests.test_traces import trace

RAISED = ("failed", "raised", [2], [])
ABSENT = ("hung", "absent", [2], [])
MISMATCH = ("hung", "mismatch", [2], [])


@pytest.mark.parametrize("name", ["slurm-1.out", "output", "what.json", "log.zip", "a.log.gz", "notes.md"])
def test_a_log_that_is_named_may_have_any_name(name, tmp_path):
    content = gzip.compress(raised(2).encode()) if name.endswith(".gz") else raised(2)
    verdict = dbgext.connect(lay_out(tmp_path, {name: content}) / name).diagnose()
    assert gist(verdict) == RAISED
    assert verdict.files == {"log": [str(tmp_path / name)]}


def test_standard_input_gives_json_and_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(raised(2).encode()))))
    assert main(["diagnose", "--job", "-", "--json", "--ranks", "0", "--output", str(tmp_path / "report.md")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["culprits"], printed["files"]) == ([2], {"log": ["standard input"]})
    assert printed["notes"] == ["A log is judged whole, whatever --ranks says."]
    assert "KeyError: 'bird'" in (tmp_path / "report.md").read_text()


def test_a_pipe_is_read_once_and_judged_as_often_as_asked():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(raised(2))
        job = dbgext.connect(f"/dev/fd/{reading}")
        assert gist(job.diagnose()) == gist(job.diagnose()) == RAISED


def test_other_verbs_say_what_a_log_gives(tmp_path):
    job = dbgext.connect(lay_out(tmp_path, {"a.log": raised(2)}) / "a.log")
    for verb in (job.ranks, job.stacks, job.heatmap, job.profile, job.env, lambda: job.save(tmp_path / "x.zip")):
        with pytest.raises(DbgextError, match="is read as a log, which gives only `diagnose`"):
            verb()


def test_py_spys_text_gives_the_stacks_that_dumps_lack(tmp_path):
    stacks = dbgext.connect(lay_out(tmp_path, dumps() | {"spy.txt": PY_SPY})).stacks().df
    assert set(stacks["rank"][stacks["function"] == "all_reduce"]) == {0, 2}


def test_a_single_dump_is_a_target(tmp_path):
    job = dbgext.connect(lay_out(tmp_path, dumps(name="_dump_{}.node0")) / "_dump_1.node0")
    assert set(job.collectives().df["rank"]) == {1}
    assert job.diagnose().culprits == []


STRAYS = {
    "README": raised(0),
    "docs/errors.md": raised(0),
    "howto.txt": f"It looks like this:\n```\n{raised(0)}```\n",
    "parse_log.py": f'EXAMPLE = """\n{raised(0)}"""\n',
    "train.py.bak": raised(0),
    "launch": f"#!/bin/sh\ncat <<END\n{raised(0)}END\n",
    "truth.txt": "2",
    "config.json": '{"error": "[rank0]: Traceback (most recent call last):"}',
    "corpus.txt": "A rank of cabs.\n" * 100,
    "wandb/run-1/files/output.log": raised(0),
    "__MACOSX/._nccl_trace_rank_0": b"\0\5\x16\7",
    "ckpt/model_rank0.pt": zipped({"model/data.pkl": b"\x80\x02"}),
    "ckpt/optimizer_1.pkl": pickle.dumps({"state": {}}),
    "loss.png": b"\x89PNG",
    "registry/jobs/a/host.jsonl": '{"exit": {"pg_status": {}}}\n{}\n',
    "registry/jobs/a/boxes/host/0-1.json.gz": gzip.compress(b'{"look": {"pg_status": {}}}'),
    "DONE": b"",
}


def test_stray_files_and_a_harmless_log_change_nothing(tmp_path):
    alone = diagnosed(tmp_path, dumps()).to_dict()
    assert diagnosed(tmp_path, STRAYS).to_dict() == alone
    assert dbgext.connect(f"{tmp_path}/**").diagnose().to_dict() == alone
    with_log = diagnosed(tmp_path, {"train.log": HARMLESS, "pip.log": "Installed.\n"}).to_dict()
    assert with_log.pop("notes")[0].startswith("Also read: the log")
    assert with_log | {"notes": []} == alone


def test_stray_files_alone_are_no_job(tmp_path):
    with pytest.raises(DbgextError, match="no files of a job"):
        diagnosed(tmp_path, STRAYS)


def test_among_other_files_a_log_is_known_by_its_end(tmp_path):
    assert gist(diagnosed(tmp_path, {"worker-3.txt": "step\n" * 50_000 + raised(2)})) == RAISED


def test_links_are_followed_once_and_never_upwards(tmp_path):
    lay_out(tmp_path, dumps(lost=[2, 3], name="job/node0/_dump_{}") | dumps(lost=[0, 1], name="far/_dump_{}"))
    lay_out(tmp_path, {"other/job.log": raised(0)})
    for name, target in {"node1": "../far", "latest": "node0", "node0/loop": "..", "up": "..", "gone": "x"}.items():
        (tmp_path / "job" / name).symlink_to(target)
    verdict = dbgext.connect(tmp_path / "job").diagnose()
    assert gist(verdict) == ABSENT
    assert [Path(file).parent.name for file in verdict.files["dumps"]] == ["node0", "node0", "node1", "node1"]


@pytest.mark.parametrize(
    "pattern",
    [
        "_dump_{rank}.node{host}",
        "node{host}_dump_{rank}",
        "gpu-a100-{host}.{rank}.pkl",
        "trace_{rank}_{pid}",
        "trace_{pid}_{rank}.json.gz",
        "fr_{rank}_2026-01-02T03:04:{host:02}",
        "20260102_0304{rank:02}_{rank}",
        "job88123_{rank}_step500",
        "dump_0_{rank}",
        "dump_{rank}.ip-10-0-{host}-7",
        "dump_{rank}.worker-x{pid}k",
        "node_rank{host}_local_rank{local}_rank{rank}",
        "rank_{rank}/dump_7",
        "rank_{host}/dump_{rank}",
        "worker{rank} (1)",
    ],
)
@pytest.mark.parametrize("ranks", [range(16), [1, 2, 9]])
def test_the_rank_among_the_numbers_of_a_name(pattern, ranks):
    names = {Path(pattern.format(rank=r, host=r // 8, local=r % 8, pid=4100 + 7 * r)): r for r in ranks}
    assert ranks_of(names) == names


def test_a_name_that_does_not_tell_its_rank_says_so():
    ranks = ranks_of(map(Path, ["x_0_1", "x_1_0", "dump"]))
    assert ranks[Path("x_0_1")].startswith("its rank may be 0 or 1")
    assert ranks[Path("dump")].startswith("its name holds no rank")


@pytest.mark.parametrize(
    ("files", "target"),
    [
        (unzipped("hang/"), "hang"),
        ({"a.ZIP": zipped(unzipped("hang/") | {"__MACOSX/hang/._manifest.json": "x"})}, "a.ZIP"),
        ({"a.TGZ": tarred(unzipped("./"))}, "a.TGZ"),
        ({"a.tar": tarred({"run/hang.zip": SNAPSHOT.read_bytes()}, "w")}, "a.tar"),
        ({"run/a.zip": zipped(unzipped("hang/")), "run/a.log": HARMLESS}, "run"),
    ],
)
def test_a_snapshot_is_itself_however_it_is_packed(files, target, tmp_path):
    job = dbgext.connect(lay_out(tmp_path, files) / target)
    verdict = job.diagnose()
    assert (gist(verdict), verdict.failures) == (MISMATCH, {})
    assert verdict.summary.startswith("HUNG for 1.0 s")
    assert "dist.all_gather(parts, metric)" in str(job.stacks())


def test_of_a_watchers_folder_the_newest_sound_snapshot_is_read(tmp_path):
    files = {
        "a.zip": zipped(unzipped(later=60)),
        "b.zip": zipped(unzipped(parts={})),
        "c.zip": zipped(unzipped(later=120))[:-300],
        "verdict.txt": f"dbgext [2026-12-25 07:48:11] HUNG: rank 0 is at fault\n{raised(0)}",
    }
    job = dbgext.connect(lay_out(tmp_path, files))
    verdict = job.diagnose()
    assert (gist(verdict), verdict.files) == (MISMATCH, {"snapshot": [str(tmp_path / "a.zip")]})
    assert "cut short" in verdict.failures[str(tmp_path / "c.zip")]
    for result in (verdict, job.ranks()):
        assert str(result).count("Of 2 snapshots, only the newest is read") == 1


def test_snapshots_of_two_jobs_are_named(tmp_path):
    with pytest.raises(DbgextError, match=r"snapshots of 2 jobs. Name one, such as .*b.zip \(other\) or .*a.zip"):
        diagnosed(tmp_path, {"a.zip": SNAPSHOT.read_bytes(), "b.zip": zipped(unzipped(later=9, job="other"))})


def test_of_two_attempts_the_last_is_read(tmp_path):
    files = dumps(1, name="attempt_9/_dump_{}") | {"attempt_9/a.log": raised(1)} | dumps(name="attempt_10/_dump_{}")
    verdict = diagnosed(tmp_path / "attempt_50", files)
    assert gist(verdict) == ABSENT
    assert "only the last is read: attempt_10" in verdict.notes[0]


@pytest.mark.parametrize(("seconds_later", "state"), [(-60, "running"), (60, "dumped")])
def test_each_verb_gets_the_files_that_serve_it_best(seconds_later, state, tmp_path):
    files = dumps(at=SAVED_AT + seconds_later) | {"s.zip": SNAPSHOT.read_bytes(), "t.json": trace(3), "a.log": HARMLESS}
    job = dbgext.connect(lay_out(tmp_path, files))
    assert repr(job).startswith("<dbgext snapshot, dumps, traces and logs in")
    assert set(job.ranks().df["state"]) == {state}
    assert "dist.all_gather(parts, metric)" in str(job.stacks())
    assert ("the dumps are later" in str(job.stacks())) == (state == "dumped")
    assert job.profile().breakdown["rank"].tolist() == [3]


def test_the_names_of_files_stay_text(tmp_path):
    hostile = "<img src=x>\x1b[2J"
    files = {
        f"{hostile}.log": raised(2),
        f"{hostile}.zip": zipped({"x": ""}),
        f"{hostile}.bin": SNAPSHOT.read_bytes()[:99],
    }
    verdict = diagnosed(tmp_path, files)
    assert str(verdict).count("<img") == 3
    assert "\x1b" not in str(verdict)
    assert "<img" not in verdict._repr_html_()
