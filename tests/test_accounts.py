"""One verdict from logs, dumps, traces and snapshots together."""

import os

import pytest

from dbgext import DbgextError
from dbgext.analysis.accounts.account import Account
from dbgext.analysis.accounts.merging import combine
from dbgext.analysis.explain.arrows import Arrow
from dbgext.analysis.explain.findings import Finding
from dbgext.analysis.explain.judgement import Judgement
from tests.leftovers import (
    DAY,
    DUMPED_AT,
    HARMLESS,
    SAVED_AT,
    SNAPSHOT,
    TIME_LIMIT,
    diagnosed,
    dumps,
    gist,
    lay_out,
    raised,
    timed_out,
)
from tests.test_traces import trace


def account(witness, state, cause=None, culprits=(), suspects=(), waiting=(), at=None, size=None):
    finding = Finding(f"the {witness} say so", cause, list(culprits), suspects=list(suspects))
    arrows = [Arrow(tuple(waiting), (*culprits, *suspects), "all_reduce", 0)] if waiting else []
    judgement = Judgement(state, f"{state.upper()}: {finding.summary}.", [finding], arrows)
    span = None if at is None else (at, at)
    return Account(witness, judgement, (witness,), size or 0, size, span, is_of_running_job=witness == "snapshot")


WAITING_FOR_2 = account("dumps", "hung", "absent", [2], waiting=[0, 1, 3], at=100)
TWO_LOST = account("dumps", "unknown", suspects=[1, 3], waiting=[0, 2])
PAUSE_OF_0 = account("snapshot", "hung", "absent", [0], waiting=[1, 2, 3], at=50)
STORIES = {
    "a failure after a healthy snapshot": (
        [account("snapshot", "healthy", at=0), account("log", "failed", "killed", [1], at=9 * DAY)],
        ("failed", "killed", [1], []),
    ),
    "an end after a healthy snapshot": (
        [account("snapshot", "healthy"), account("log", "finished")],
        ("finished", None, [], []),
    ),
    "an end after a pause": ([PAUSE_OF_0, account("log", "finished", at=99)], ("finished", None, [], [])),
    "a hang after a pause": ([PAUSE_OF_0, WAITING_FOR_2], ("hung", "absent", [2], [])),
    "an exception after a pause": (
        [PAUSE_OF_0, account("log", "failed", "raised", [3], at=99)],
        ("failed", "raised", [3], []),
    ),
    "a waiter is killed": (
        [PAUSE_OF_0, account("log", "failed", "killed", [3], at=99)],
        ("failed", None, [], [0, 3]),
    ),
    "a hang until a time limit days later": (
        [PAUSE_OF_0, account("log", "failed", "terminated", at=3 * DAY)],
        ("hung", "absent", [0], []),
    ),
    "a log that ends well leaves dumps their hang": (
        [WAITING_FOR_2, account("log", "finished", at=200)],
        ("hung", "absent", [2], []),
    ),
    "the log's culprit is a suspect of the dumps": (
        [TWO_LOST, account("log", "hung", "absent", [3])],
        ("hung", "absent", [3], []),
    ),
    "one suspect is common": (
        [TWO_LOST, account("log", "hung", "absent", suspects=[2, 3])],
        ("hung", "absent", [3], []),
    ),
    "two suspects are common": (
        [TWO_LOST, account("log", "hung", "absent", suspects=[1, 2, 3])],
        ("hung", "absent", [], [1, 3]),
    ),
    "a log of one rank confirms nothing": (
        [account("dumps", "unknown", suspects=[3], waiting=[0, 1, 2]), account("log", "hung", suspects=[1, 2, 3])],
        ("hung", None, [], [3]),
    ),
    "the log's culprit waits for ranks with no dump": (
        [TWO_LOST, account("log", "hung", "absent", [2])],
        ("hung", None, [], [1, 2, 3]),
    ),
    "the log confirms a second culprit": (
        [account("dumps", "hung", "absent", [1], [3], [0, 2]), account("log", "hung", "absent", [1, 3])],
        ("hung", "absent", [1, 3], []),
    ),
    "a rank that stopped short beside one that raised": (
        [account("dumps", "hung", "absent", [1], [3], [0, 2]), account("log", "failed", "raised", [3])],
        ("failed", "raised", [3], [1]),
    ),
    "the dumps know nothing of the rank that raised": (
        [account("dumps", "hung", "absent", [1], waiting=[0]), account("log", "failed", "raised", [2])],
        ("failed", "raised", [2], [1]),
    ),
    "a glimpse of a rank that lags": (
        [WAITING_FOR_2, account("log", "unknown", "absent", [1])],
        ("hung", "absent", [2], []),
    ),
    "a waiter is ended before it times out": (
        [account("dumps", "hung", "device", [1], waiting=[0, 2]), account("log", "hung", "absent", [2])],
        ("hung", "device", [1], []),
    ),
    "a log names both sides of a mismatch": (
        [account("dumps", "hung", "mismatch", [1], waiting=[0, 2]), account("log", "failed", "mismatch", [0, 1])],
        ("hung", "mismatch", [1], []),
    ),
    "healthy dumps of another job": (
        [account("dumps", "healthy", size=2), account("snapshot", "slow", "straggler", [1], size=4)],
        ("slow", "straggler", [1], []),
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_the_model_in_either_order(story):
    accounts, expected = STORIES[story]
    before = repr(accounts)
    assert gist(combine(accounts).judgement) == gist(combine(accounts[::-1]).judgement) == expected
    assert repr(accounts) == before


def test_a_rank_that_left_no_dump_raised(tmp_path):
    assert gist(diagnosed(tmp_path, dumps(lost=[1, 2]))) == ("unknown", None, [], [1, 2])
    verdict = diagnosed(tmp_path, {"job.log": raised(2)})
    assert gist(verdict) == ("failed", "raised", [2], [])
    assert verdict.where == [{"rank": 2, "file": "/app/train.py", "line": 12, "function": "step"}]
    assert list(verdict.files) == ["log", "dumps"]
    assert f"rests on the log ({tmp_path}/job.log), and on the dumps (2 files in {tmp_path})" in str(verdict)


def test_a_timeout_settles_which_rank_without_a_dump_was_absent(tmp_path):
    verdict = diagnosed(tmp_path, dumps(lost=[1, 2]) | {"job.log": timed_out(1, 3)})
    assert gist(verdict) == ("hung", "absent", [2], [])


@pytest.mark.parametrize(("log", "quoted"), [(timed_out(0), "Watchdog caught"), (TIME_LIMIT, "DUE TO TIME LIMIT")])
def test_how_a_hang_ended_is_evidence(log, quoted, tmp_path):
    verdict = diagnosed(tmp_path, dumps() | {"job.log": log})
    assert gist(verdict) == ("hung", "absent", [2], [])
    assert quoted in "".join(verdict.findings[0]["evidence"])


def test_a_snapshot_foresees_nothing_once_the_log_shows_the_end(tmp_path):
    verdict = diagnosed(tmp_path, {"hang.zip": SNAPSHOT.read_bytes(), "job.log": timed_out(0, 1, at=SAVED_AT + 600)})
    assert gist(verdict) == ("hung", "mismatch", [2], [])
    assert "cannot recover" not in str(verdict)
    assert "Next: %dist_stacks --ranks 0,2" in str(verdict)


def test_a_failure_comes_before_a_straggler(tmp_path):
    traces = {f"{rank}.json": trace(rank, work=800 if rank == 1 else 100) for rank in range(4)}
    assert gist(diagnosed(tmp_path, traces | {"job.log": HARMLESS})) == ("slow", "straggler", [1], [])
    verdict = diagnosed(tmp_path, {"job.log": raised(2)})
    assert gist(verdict) == ("failed", "raised", [2], [])
    assert verdict.findings[1]["summary"].startswith("Also, by the traces, rank 1")


def test_files_that_contradict_each_other_accuse_nobody(tmp_path):
    verdict = diagnosed(tmp_path, dumps() | {"job.log": timed_out(0, 2, 3)})
    assert gist(verdict) == ("hung", None, [], [1, 2])
    assert (
        "contradict each other: the fault lies with rank 2 by the dumps, but with rank 1 by the log" in verdict.summary
    )


@pytest.mark.parametrize("days", [5, 300])
def test_dumps_that_an_earlier_run_left_do_not_count(days, tmp_path):
    ended = DUMPED_AT + days * DAY
    os.utime(lay_out(tmp_path, {"job.log": raised(1, at=ended)}) / "job.log", (ended, ended))
    verdict = diagnosed(tmp_path, dumps())
    assert (gist(verdict), list(verdict.files)) == (("failed", "raised", [1], []), ["log"])
    assert "leaves out an earlier fault, in the dumps" in verdict.summary
    assert f"{days}.0 days older than the log" in verdict.notes[0]


def test_the_faults_of_jobs_of_two_sizes_are_refused(tmp_path):
    with pytest.raises(DbgextError, match=r"two jobs: the dumps .* of 4 ranks, and the log .* of at least 8\. Name"):
        diagnosed(tmp_path, dumps() | {"job.log": raised(7)})


def test_a_kind_of_file_that_is_all_damaged_is_a_row(tmp_path):
    verdict = diagnosed(tmp_path, {name: dump[:200] for name, dump in dumps().items()} | {"job.log": raised(2)})
    assert gist(verdict) == ("failed", "raised", [2], [])
    assert "cut short" in verdict.failures["dumps"]
