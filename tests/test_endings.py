"""Verdicts on jobs that have ended, from recordings of what they left in the registry."""

import copy
import gzip
import json
import os
import time

import pytest

import dbgext
from dbgext import DbgextError
from dbgext.cli import main
from dbgext.frontends.evidence import Evidence
from dbgext.frontends.obituary import in_few_lines
from dbgext.launching.pruning import prune
from dbgext.protocol import black_box
from dbgext.protocol.redaction import secrets_in
from dbgext.protocol.registry import KEEP_ENDED_S, LOST, Registry
from dbgext.sidecar import host_report
from tests.answers import ENDED, answer
from tests.recordings.remains import JOB, lay_out, left_by, load


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("DBGEXT_DIR", str(tmp_path / "registry"))
    return Registry(tmp_path / "registry")


def change_end(notes, boxes, rank, later=0.0, **changes):
    """Of the status and the time, which both the registry and the box have, and of the box's other signs."""
    ending = boxes[rank][1]["ending"]
    ending |= changes | {"time": ending["time"] + later}
    for note in notes:
        if note["rank"] == rank and note["exit"]:
            note["exit"] |= {"time": ending["time"], "status": ending["status"]}


@pytest.mark.parametrize("name", ENDED)
def test_a_job_that_has_ended_gets_its_verdict(name):
    ENDED[name].check(left_by(name).diagnose())


@pytest.mark.parametrize("name", ["watchdog_timeout", "larger_tensor", "one_rank_killed", "killed_in_a_hang"])
def test_a_snapshot_of_an_ended_job_gives_the_same_answers(name, tmp_path):
    job = left_by(f"ended/{name}")
    job.save(tmp_path / "after.zip")
    saved = dbgext.connect(tmp_path / "after.zip")
    assert saved.diagnose().to_dict() == job.diagnose().to_dict()
    assert saved.stacks().df.equals(job.stacks().df)


def test_the_reading_verbs_show_how_the_ranks_last_stood():
    job = left_by("ended/timeout_after_absence")
    stacks = job.stacks()
    assert stacks.df[stacks.df["own"]].groupby("rank")["line"].last().to_dict() == {0: 14, 1: 13, 2: 14}
    assert "from its black box" in str(stacks)
    assert list(job.stacks(ranks=[1]).df["rank"].unique()) == [1]
    entries = job.collectives().df
    assert list(entries.loc[~entries["done"], "rank"]) == [0, 2]
    cells = job.heatmap().df
    assert list(cells.loc[cells["state"] == "missing", "rank"]) == [1]
    assert list(job.ranks().df["at"]) == ["train.py:14", "train.py:13", "train.py:14"]
    assert set(job.ranks().df["state"]) == {"exited"}


def test_the_call_in_which_a_rank_lost_its_peer_is_not_shown_as_done():
    entries = left_by("ended/one_rank_raises").collectives().df
    assert not entries.loc[entries["seq"] == 6, "done"].any()
    assert entries.loc[entries["seq"] == 5, "done"].all()


def test_only_diagnose_falls_back_on_the_job_that_ended_last(capsys, shell):
    early, late = load("ended/ends_well"), load("ended/one_rank_raises")
    for rank in range(3):
        change_end(*late, rank, later=3600)
    lay_out(*early, name="early"), lay_out(*late, name="late")
    assert main(["diagnose"]) == 0
    said = capsys.readouterr().out
    assert said.startswith(
        "FAILED: rank 2 raised KeyError: 'bird' (train.py:12). No job is live: this is the last one, late."
    )
    assert "Next: dbgext stacks --job late" in said
    assert "%dist_stacks --job late" in str(shell.value("%dist_diagnose"))
    assert main(["ranks"]) == 1
    assert "The last one, late, has ended" in capsys.readouterr().err
    with pytest.raises(DbgextError, match="No live job"):
        dbgext.connect()


def test_a_job_that_was_killed_on_other_hosts_is_judged_by_its_boxes():
    job = left_by("ended/killed_in_a_hang", is_here=False)
    verdict = job.diagnose()
    assert answer(verdict) == {"state": "hung", "culprits": [2], "cause": "absent"}
    assert "the ranks no longer answer" in verdict.summary
    assert list(job.stacks(ranks=[2]).df["rank"].unique()) == [2]
    monitor = job.monitor(1, 2, 10)
    monitor.poll()
    assert monitor.phase == "lost"  # It may as well be the network.


def test_without_boxes_a_job_that_does_not_answer_is_not_taken_for_dead():
    with pytest.raises(DbgextError, match="No rank answered"):
        left_by("ended/killed_after_a_pause", is_here=False).diagnose()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one_rank_raises", {"state": "failed", "culprits": [2], "cause": "raised"}),
        ("one_rank_killed", {"state": "failed", "culprits": [1], "cause": "killed"}),
        ("ends_well", {"state": "finished", "culprits": [], "cause": None}),
        ("timeout_after_absence", {"state": "hung", "culprits": [1], "cause": "unreachable"}),
        ("killed_in_a_hang", {"state": "unknown", "culprits": [], "cause": None}),
    ],
)
def test_the_notes_of_a_release_without_boxes_still_tell_much(name, expected):
    notes, _ = load(f"ended/{name}")
    assert answer(lay_out([note | {"box_keeper": None} for note in notes], {}).diagnose()) == expected


@pytest.mark.parametrize("name", ["one_rank_raises", "one_rank_killed", "segfault", "exits_with_error", "ends_well"])
def test_on_a_kernel_that_does_not_tell_the_status_the_verdict_is_the_same(name):
    notes, boxes = load(f"ended/{name}")
    for rank in boxes:
        change_end(notes, boxes, rank, status=None)
    verdict = lay_out(notes, boxes).diagnose()
    assert ENDED[f"ended/{name}"].is_answered_by(verdict), verdict.summary


def test_sigkill_beside_an_oom_kill_is_out_of_memory():
    notes, boxes = load("ended/one_rank_killed")
    change_end(notes, boxes, 1, oom_kill=True)
    assert answer(lay_out(notes, boxes).diagnose()) == {"state": "failed", "culprits": [1], "cause": "out_of_memory"}


def test_sigkill_of_all_ranks_at_once_blames_none():
    notes, boxes = load("ended/launcher_terminated")
    for rank in boxes:
        change_end(notes, boxes, rank, status=-9)
    assert answer(lay_out(notes, boxes).diagnose()) == {"state": "failed", "culprits": [], "cause": "terminated"}


def test_a_rank_that_the_launcher_had_to_kill_is_no_culprit():
    notes, boxes = load("ended/nccl_rank_raises")
    change_end(notes, boxes, 0, later=30, status=-9)
    assert lay_out(notes, boxes).diagnose().culprits == [2]


def test_an_error_after_the_watchdogs_timeout_is_no_first_failure():
    notes, boxes = load("ended/watchdog_timeout")
    box = boxes[0][1]
    box["exception"] = {"text": "FileNotFoundError: x", "frames": [], "time": box["ending"]["time"] - 30}
    assert answer(lay_out(notes, boxes).diagnose()) == {"state": "hung", "culprits": [2], "cause": "absent"}


def test_an_error_after_the_schedulers_sigterm_is_no_first_failure():
    notes, boxes = load("ended/one_rank_raises")
    for rank in boxes:
        change_end(notes, boxes, rank, signalled=boxes[2][1]["exception"]["time"] - 0.2)
    assert answer(lay_out(notes, boxes).diagnose()) == {"state": "failed", "culprits": [], "cause": "terminated"}


@pytest.mark.parametrize(
    ("name", "state", "suspects"), [("one_rank_raises", "failed", [2]), ("ends_well", "unknown", [])]
)
def test_a_rank_of_which_nothing_is_left_is_neither_blamed_nor_cleared(name, state, suspects):
    notes, boxes = load(f"ended/{name}")
    del boxes[2]
    verdict = lay_out([note for note in notes if note["rank"] != 2], boxes).diagnose()
    assert (verdict.state, verdict.culprits, verdict.suspects) == (state, [], suspects)
    assert "nothing tells how rank 2 ended" in verdict.summary


def test_after_a_full_disk_the_lack_of_a_box_proves_nothing(registry):
    notes, _ = load("ended/killed_after_a_pause")
    job = lay_out([note | {"started": 1.0} for note in notes], {})
    assert job.diagnose().cause == "terminated"
    (registry.folder_of(JOB) / LOST).touch()
    assert job.diagnose().state == "unknown"


def test_a_box_tells_of_an_end_whose_note_was_lost():
    notes, boxes = load("ended/one_rank_raises")
    job = lay_out([note for note in notes if not note["exit"]], boxes, is_here=False)
    assert answer(job.diagnose()) == {"state": "failed", "culprits": [2], "cause": "raised"}


@pytest.mark.parametrize(("later", "state"), [(4.2, "hung"), (3.0, "failed")])
def test_a_wait_lasted_until_the_awaited_rank_wrote_its_box_though_its_own_is_older(later, state):
    notes, boxes = load("ended/killed_in_a_hang")
    status = boxes[2][1]["look"]["status"]
    status["pauses"] = [{"seconds": 3.0, "places": [status["place"]], "ended_at": 1}]  # It excuses 6 s.
    status |= {"time": status["time"] + later, "idle": status["idle"] + later}
    verdict = lay_out(notes, boxes).diagnose()
    assert (verdict.state, verdict.culprits) == (state, [2] if state == "hung" else [])


def test_a_stall_that_proves_no_hang_is_still_told():
    notes, boxes = load("ended/killed_in_a_hang")
    del boxes[2]
    verdict = lay_out(notes, boxes).diagnose()
    assert answer(verdict) == {"state": "failed", "culprits": [], "cause": "terminated"}
    assert "before that, ranks 0-1 wait" in str(verdict)


def test_a_mismatch_is_no_ones_fault_while_the_unseen_could_outvote_it():
    notes, boxes = load("ended/larger_tensor")
    for rank in (0, 3):
        del boxes[rank]
    verdict = lay_out([note for note in notes if note["rank"] in boxes], boxes).diagnose()
    assert (verdict.culprits, verdict.suspects) == ([], [1, 2])


def test_a_rank_that_could_not_be_asked_has_the_collectives_of_torchs_own_dump():
    job = left_by("ended/nccl_gil_timeout")
    assert job.collectives().df.groupby("rank")["seq"].max().to_dict() == {0: 6, 1: 5, 2: 6}
    assert "torch's own dumps are in /run/registry/jobs/job0/dumps-" in str(job.diagnose())


@pytest.mark.parametrize(
    "damage", [b"", b"not gzip", gzip.compress(b"[]", mtime=0), gzip.compress(b'{"version": 1}', mtime=0)[:-4]]
)
def test_a_damaged_box_is_a_row_and_the_rest_still_counts(damage, registry):
    notes, boxes = load("ended/one_rank_raises")
    job = lay_out(notes, boxes)
    (registry.folder_of(JOB) / boxes[0][0]).write_bytes(damage)
    verdict = job.diagnose()
    assert verdict.culprits == [2]
    assert "its black box" in verdict.failures[0]


def test_a_box_of_a_later_format_is_refused_and_one_of_another_process_passed_over():
    notes, boxes = load("ended/killed_in_a_hang")
    stale = copy.deepcopy(boxes)
    for _, box in stale.values():
        box["started"] -= 100
    assert lay_out(notes, stale, name="stale").diagnose().cause == "terminated"
    boxes[0][1]["version"] = black_box.VERSION + 1
    with pytest.raises(DbgextError, match="from a newer dbgext"):
        lay_out(notes, boxes).diagnose()


def test_a_box_is_bounded_and_keeps_what_matters_most():
    box = load("ended/timeout_after_absence")[1][1][1]
    threads = box["look"]["stacks"]["threads"]
    threads += [threads[0] | {"main": False}] * 20_000
    kept = json.loads(text := gzip.decompress(black_box.encode(box, [])))
    assert len(text) < black_box.MOST_BYTES
    assert kept["look"]["stacks"]["threads"] == threads[:1]
    assert kept["look"]["communication"] == box["look"]["communication"]


def test_only_values_that_look_like_keys_are_taken_out_of_a_box():
    environ = {"HF_TOKEN": "hf_abc123def", "PWD": "/work/run1", "MAX_TOKENS": "100000000", "AUTH": "basic_auth"}
    assert secrets_in(environ | {"MODEL": "llama3_70b_base"}) == ["hf_abc123def"]


def test_boxes_are_pruned_by_age_and_by_number(registry):
    for name in ("old", "reused"):
        left_by("ended/one_rank_raises", name=name)
        (registry.folder_of(name) / "dumps-1").mkdir()
    old_ones = [
        *registry.folder_of("old").rglob("*"),
        *registry.folder_of("reused").glob("*/*"),
        registry.folder_of("reused") / "dumps-1",
    ]
    for path in old_ones:
        os.utime(path, (0, time.time() - KEEP_ENDED_S - 1))
    prune(registry)
    assert registry.names() == ["reused"]
    assert sorted(path.name for path in registry.folder_of("reused").rglob("*")) == ["boxes", "node.jsonl"]

    host = registry.folder_of("reused") / "boxes/node"
    for pid in range(6):
        black_box.write(host / f"1-{pid}.json.gz", b"")
        os.utime(host / f"1-{pid}.json.gz", (0, pid))
    assert sorted(path.name for path in host.iterdir()) == [f"1-{pid}.json.gz" for pid in (3, 4, 5)]


@pytest.mark.parametrize(
    ("name", "state", "says"),
    [
        ("launcher_terminated", "failed", "ENDED. FAILED: the job was ended from outside, by SIGTERM"),
        ("one_rank_raises", "failed", "ENDED. FAILED: rank 2 raised KeyError"),
        ("timeout_after_absence", "hung", "ENDED. HUNG for 25 s"),
        ("ends_well", "finished", "ENDED. FINISHED"),
    ],
)
def test_the_live_views_and_the_watcher_are_told_how_it_ended(name, state, says):
    evidence = Evidence(left_by(f"ended/{name}"), 1, 10)
    evidence.poll()
    assert (evidence.monitor.state, evidence.monitor.outcome["state"]) == ("ended", state)
    assert evidence.monitor.summary.startswith(says)
    assert evidence.monitor.stall is None


@pytest.mark.parametrize(("name", "count"), [("larger_tensor", 5), ("interrupted", 0), ("ends_well", 0)])
def test_the_jobs_stderr_gets_a_few_lines_unless_the_user_knows(name, count):
    assert len(in_few_lines(left_by(f"ended/{name}").diagnose(), JOB)) == count


def test_the_rank_side_alone_tells_the_plain_facts(registry):
    left_by("ended/watchdog_timeout")
    lines = host_report.lines(registry, registry.processes(JOB)[0])
    assert "rank 2: ended by signal 15 (Terminated), after a stall (train.py:20)" in lines


def test_a_clean_exit_after_the_schedulers_sigterm_is_no_finish():
    notes, boxes = load("ended/ends_well")
    for rank, (_, box) in boxes.items():
        change_end(notes, boxes, rank, signalled=box["ending"]["farewell"] + 0.01)
    assert lay_out(notes, boxes, name="tidied").diagnose().state == "finished"
    for rank, (_, box) in boxes.items():
        change_end(notes, boxes, rank, signalled=box["ending"]["farewell"] - 20)
    assert lay_out(notes, boxes).diagnose().cause == "terminated"
