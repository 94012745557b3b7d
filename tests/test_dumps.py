"""Dump files after the job is dead, as users keep them."""

import codecs
import gzip
import json
import os
import pickle
import subprocess
import sys

import pytest

import dbgext
from dbgext import DbgextError
from dbgext.cli import main
from dbgext.protocol import recorder
from dbgext.sources import dump_tail
from tests.draws import some_of
from tests.harness import SHARED, TESTS
from tests.simulation import Call, Run, in_step, write

WORLD = [0, 1, 2, 3]


def programs(count=6):
    return in_step([WORLD], [(Call(0, "all_reduce"), None)] * count)


def stopped_early(rank=2, **options):
    own = programs()
    del own[rank][4:]
    return Run([WORLD], own).dumps(**options)


def answer(target, **options):
    verdict = dbgext.connect(target).diagnose(**options)
    return verdict.state, verdict.culprits, verdict.cause


def shared(name):
    if not (SHARED / "data/fr").exists():
        pytest.skip("needs the shared data folder beside the checkout")
    return SHARED / "data/fr" / name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lock_gil_1st", ("hung", [9, 14], "absent")),
        ("gpu_error_1st", ("hung", [12, 14], "device")),
        ("lock_gil_2nd", ("hung", [10, 15], "absent")),
        ("gpu_error_2nd", ("hung", [9, 14], "device")),
        ("gloo_healthy", ("healthy", [], None)),
        ("gloo_healthy_json", ("healthy", [], None)),
    ],
)
def test_real_dumps(name, expected):
    job = dbgext.connect(shared(name))
    verdict = job.diagnose()
    assert (verdict.state, verdict.culprits, verdict.cause) == expected
    assert len(verdict.findings) == bool(expected[1])
    assert (verdict.failures, verdict.suspects) == ({}, [])
    assert not job.collectives().df["mismatch"].any()
    assert str(job.heatmap()).count("◀ culprit") == len(expected[1])


def diagnosed_without(name, lost, folder):
    folder.mkdir()
    for rank in set(range(16)) - {lost}:
        (folder / f"_dump_{rank}").symlink_to(shared(name) / f"_dump_{rank}")
    return dbgext.connect(folder).diagnose()


def test_a_faulty_rank_whose_dump_is_lost_is_a_suspect(tmp_path):
    verdict = diagnosed_without("lock_gil_2nd", 15, tmp_path / "dumps")
    assert (verdict.state, verdict.culprits, verdict.to_dict()["suspects"]) == ("hung", [10], [15])
    assert "all other ranks" not in verdict.summary
    assert "rank 15 left no readable dump, and may be at fault too" in verdict.summary


@pytest.mark.parametrize(("name", "culprits"), [("lock_gil_1st", {9, 14}), ("gpu_error_1st", {12, 14})])
def test_real_dumps_less_any_one_accuse_no_innocent_rank(name, culprits, tmp_path):
    for lost in some_of(range(16)):
        verdict = diagnosed_without(name, lost, tmp_path / str(lost))
        assert set(verdict.culprits) <= culprits, lost
        assert set(verdict.failures) == {lost}


@pytest.mark.parametrize(
    "options", some_of([["--layout", "dp"], ["--layout", "tp8dp", "--json"], ["--layout", "tp8dp", "--seed", "5"]])
)
@pytest.mark.parametrize("culprit", [11, -1])
def test_generated_fsdp_jobs_whose_ring_has_wrapped(options, culprit, tmp_path):
    command = [
        sys.executable,
        TESTS / "gen_fr.py",
        tmp_path,
        "--ranks",
        "40",
        "--entries",
        "120",
        "--culprit",
        str(culprit),
    ]
    subprocess.run([*command, *options], check=True)
    assert answer(tmp_path) == (("hung", [11], "absent") if culprit > 0 else ("healthy", [], None))
    rows = str(dbgext.connect(tmp_path).heatmap()).count("\nrank ")
    assert rows < 10  # Alike ranks share a row.


def as_json(dump):
    return json.dumps(
        dump | {"entries": [{k: v for k, v in e.items() if k != "frames"} for e in dump["entries"]]}, indent=1
    )


@pytest.mark.parametrize("change", ["none", "pending in the middle", "a new call in the middle and at the end"])
def test_the_ends_of_a_pickle_give_what_the_whole_gives(change):
    dump = Run([[0]], {0: [Call(0, "all_reduce", size) for size in range(2000)]}).dumps()[0]
    if change == "pending in the middle":
        dump["entries"][1000] |= {"retired": False, "state": "scheduled"}
    elif change != "none":
        dump["entries"][1000]["profiling_name"] = dump["entries"][-1]["profiling_name"] = "nccl:rare"
    ends = dump_tail.load_ends(pickle.dumps(dump, protocol=2), 256)
    assert (ends is not None) == (change == "none")
    if ends:
        assert len(ends["entries"]) < 400
        assert recorder.compact(ends, 256) == recorder.compact(dump, 256)


@pytest.mark.torch
def test_the_ends_of_torchs_own_pickle(jobs):
    source = """
        dist.init_process_group("gloo")
        for step in range(2100):
            dist.all_reduce(torch.ones(1 + step % 3))
        open("dump", "wb").write(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False))
    """
    assert jobs.start(source, 1).finish() == 0
    data = (jobs.folder / "dump").read_bytes()
    assert recorder.compact(dump_tail.load_ends(data, 256), 256) == recorder.compact(pickle.loads(data), 256)


def test_mixed_formats_names_and_folders_among_stray_files(tmp_path):
    dumps = stopped_early()
    files = {
        "node-07/comm_lib_trace_rank_000": pickle.dumps(dumps[0]),
        "node-07/trace_1.pkl.gz": gzip.compress(pickle.dumps(dumps[1])),
        "node-12/rank_2.json": codecs.BOM_UTF8 + as_json(dumps[2]).replace("\n", "\r\n").encode(),
        "node-12/job77.rank3.host9.json.gz": gzip.compress(as_json(dumps[3]).encode("utf-16")),
        "node-12/rank_3.log": b"loss 0.3",
        ".DS_Store": b"\0\0\1",
        ".ipynb_checkpoints/rank_2.json": as_json(dumps[2]).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for target in (tmp_path, f"{tmp_path}/node-*", f"{tmp_path}/*/*"):
        assert answer(target) == ("hung", [2], "absent")
        assert dbgext.connect(target).collectives().failures == {}


@pytest.mark.parametrize("backend", ["nccl", "gloo", "xccl"])
def test_each_backend(backend, tmp_path):
    own = programs()
    own[1][4] = Call(0, "broadcast")
    verdict = dbgext.connect(write(tmp_path, Run([WORLD], own).dumps(backend=backend))).diagnose()
    assert (verdict.culprits, verdict.cause) == ([1], "mismatch")
    assert verdict.where == [{"rank": 1, "file": "/app/train.py", "line": 10, "function": "step"}]


def test_the_one_rank_without_a_dump_is_the_one_that_all_wait_for(tmp_path):
    dumps = stopped_early(3)
    del dumps[3]
    assert answer(write(tmp_path, dumps)) == ("hung", [3], "unreachable")
    assert set(dbgext.connect(tmp_path).heatmap().df.query("rank == 3")["state"]) == {"rank silent"}


def test_of_two_ranks_without_a_dump_neither_is_accused(tmp_path):
    dumps = stopped_early(3)
    del dumps[3], dumps[1]
    verdict = dbgext.connect(write(tmp_path, dumps)).diagnose()
    assert (verdict.state, verdict.culprits) == ("unknown", [])
    assert "ranks 1,3 would settle it" in str(verdict)


def test_ranks_that_were_not_asked_are_not_accused(tmp_path):
    assert answer(write(tmp_path, stopped_early(3)), ranks="0-2") == ("unknown", [], None)


def test_counters_serve_where_there_are_no_entries(tmp_path):
    dumps = {rank: {k: v for k, v in dump.items() if k != "entries"} for rank, dump in stopped_early().items()}
    assert answer(write(tmp_path, dumps)) == ("hung", [2], "absent")


def test_a_dump_from_earlier_in_the_run_is_no_evidence_of_absence(tmp_path):
    dumps = stopped_early(2)
    dumps[0] = Run([WORLD], programs(2)).dumps()[0]
    assert answer(write(tmp_path, dumps)) == ("hung", [2], "absent")


def test_all_in_one_collective_is_transport(tmp_path):
    dumps = Run([WORLD], programs()).dumps()
    for dump in dumps.values():
        dump["entries"][-1] |= {"retired": False, "state": "started"}
    assert answer(write(tmp_path, dumps)) == ("hung", [], "transport")


def test_the_root_of_a_gather_is_not_blamed_for_a_sender_that_is_lost(tmp_path):
    dumps = Run([WORLD], in_step([WORLD], [(Call(0, "all_reduce"), None), (Call(0, "gather_single"), None)])).dumps()
    dumps[0]["entries"][-1] |= {"retired": False, "state": "scheduled"}
    del dumps[2]
    assert answer(write(tmp_path, dumps)) == ("hung", [2], "unreachable")


def test_an_all_to_all_whose_sums_differ_is_a_mismatch_without_a_culprit(tmp_path):
    dumps = Run([WORLD], in_step([WORLD], [(Call(0, "all_to_all"), None)])).dumps()
    dumps[1]["entries"][-1] |= {"output_sizes": [[10]]}
    for rank in (0, 1):
        dumps[rank]["entries"][-1] |= {"retired": False, "state": "scheduled"}
    verdict = dbgext.connect(write(tmp_path, dumps)).diagnose()
    assert (verdict.state, verdict.cause, verdict.culprits, verdict.suspects) == ("hung", "mismatch", [], [0, 1])


def test_gloo_collectives_that_timed_out_count_as_pending(tmp_path):
    dumps = stopped_early(backend="gloo")
    for dump in dumps.values():
        dump["entries"][-1]["retired"] = True
    assert answer(write(tmp_path, dumps)) == ("hung", [2], "absent")


@pytest.mark.parametrize("closing_is_kept", [True, False])
def test_the_inner_entries_of_a_completed_batch_are_not_pending(closing_is_kept, tmp_path):
    steps = [(Call(0, "send", peer=1), 0), (Call(0, "send", peer=0), 1), (Call(0, "all_reduce"), None)]
    dumps = Run([[0, 1]], in_step([[0, 1]], steps)).dumps()
    for dump in dumps.values():
        *inner, last = dump["entries"]
        inner = [entry | {"retired": False, "state": "scheduled", "p2p_seq_id": 1} for entry in inner]
        closing = inner[0] | {"profiling_name": "nccl:coalesced", "retired": True, "state": "completed", "record_id": 2}
        dump["entries"] = [*inner, closing, last | {"record_id": 3}] if closing_is_kept else inner
    assert answer(write(tmp_path, dumps)) == ("healthy", [], None)


def test_lost_entries_show_in_the_heatmap(tmp_path):
    dumps = stopped_early()
    del dumps[1]["entries"][:2]
    cells = dbgext.connect(write(tmp_path, dumps)).heatmap().df.groupby("rank")["state"].agg(list)
    assert cells[1] == ["lost from the ring"] * 2 + ["done"] * 2 + ["pending"]
    assert cells[2] == ["done"] * 4 + ["missing"]


class Exploit:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_files_are_failure_rows_and_run_nothing(tmp_path):
    folder = write(tmp_path / "dumps", stopped_early())
    (folder / "nccl_trace_rank_0").write_bytes((folder / "nccl_trace_rank_0").read_bytes()[:300])
    (folder / "nccl_trace_rank_1").write_bytes(pickle.dumps(Exploit(tmp_path / "ran")))
    (folder / "config.json").write_text('{"lr": 0.1}')
    (folder / "deep.json").write_text('{"a":' * 100_000)
    (folder / "odd_7.json").write_text('{"pg_config": {}, "entries": [3]}')
    (folder / "rank_9.json").write_text('{"dump_error": "no process group"}')
    verdict = dbgext.connect(folder).diagnose()
    assert verdict.culprits == [2]
    assert set(verdict.failures) == {0, 1, str(folder / "odd_7.json"), str(folder / "rank_9.json")}
    assert "cut short" in verdict.failures[0]
    assert not (tmp_path / "ran").exists()


def test_two_dumps_for_one_rank_are_named(tmp_path):
    write(tmp_path, stopped_early())
    write(tmp_path / "old", {1: stopped_early()[1]})
    with pytest.raises(DbgextError, match=r"two dumps for rank 1: .*nccl_trace_rank_1 and .*old/nccl_trace_rank_1"):
        answer(tmp_path)


@pytest.mark.parametrize("differ_in", ["size", "time"])
def test_two_runs_in_one_folder_are_named(differ_in, tmp_path):
    world = list(range(6)) if differ_in == "size" else WORLD
    old = Run([world], in_step([world], [(Call(0, "all_reduce"), None)] * 3)).dumps()
    for entry in old[3]["entries"] * (differ_in == "time"):
        entry["time_created_ns"] -= 86400 * 10**9
    write(tmp_path, old | {rank: dump for rank, dump in stopped_early().items() if rank != 3 or differ_in == "size"})
    with pytest.raises(DbgextError, match=r"nccl_trace_rank_\d and .*nccl_trace_rank_\d are from two runs"):
        answer(tmp_path)


def test_dumps_as_json(tmp_path, capsys):
    folder = write(tmp_path, stopped_early())
    for verb in ("ranks", "collectives", "heatmap", "diagnose"):
        assert main([verb, "--job", str(folder), "--json"]) == 0
        printed = json.loads(capsys.readouterr().out)
        assert printed["rows"]
    assert printed.keys() >= {"state", "culprits", "cause", "where", "summary", "findings"}


def test_text_in_a_dump_stays_text(tmp_path):
    hostile = "<img src=x onerror=alert(1)>\x1b[2J"
    own = programs()
    own[1][4] = Call(0, hostile)
    dumps = Run([WORLD], own).dumps()
    for dump in dumps.values():
        dump["pg_config"]["0"]["desc"] = hostile
        for entry in dump["entries"]:
            entry["frames"][0]["filename"] = f"/app/{hostile}.py"
    job = dbgext.connect(write(tmp_path, dumps))
    for result in (job.diagnose(), job.collectives(), job.collectives(raw=True), job.heatmap()):
        assert "<img" in str(result)
        assert "\x1b" not in str(result)
        assert "<img" not in result._repr_html_()
    assert "<img" not in str(job.heatmap().figure.to_dict())


def test_a_verb_that_needs_a_live_job_says_so(tmp_path):
    with pytest.raises(DbgextError, match="needs a live job"):
        dbgext.connect(write(tmp_path, stopped_early())).stacks()
