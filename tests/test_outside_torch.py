"""Rules for waits outside torch, and for exceptions in flight."""

import pytest

from tests.scenario import HEALTHY, Hung, Outcome, Scenario, Unknown

LOCK = "/cache/index.lock"
WRITER = {"function": "", "file": "/app/train.py", "line": 30}


def started(ranks=4, backend="gloo", host=""):
    job = Scenario(ranks, backend)
    job.host = host
    job.all_reduce(times=5)
    return job


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_holder_of_a_lock_on_another_host_is_blamed_and_not_those_who_want_it(backend):
    job = started(backend=backend)
    job.rank(2).holds_lock(LOCK).issue("barrier", line=16).synchronise()
    job.ranks(0, 1, 3).waits_for("lock", line=14, names=["/data/log.txt", LOCK])
    assert job.after(seconds=10).verdict() == Hung("deadlock", [2], line=16)


def test_a_lock_that_is_held_on_this_host_is_not_that_of_another_with_the_same_name():
    job = started()
    job.rank(2).holds_lock(LOCK)
    job.ranks(0, 2, 3).issue("barrier")
    job.rank(1).waits_for("lock", line=14, names=[LOCK], holder=(4242, "rsync"))
    verdict = job.after(seconds=10).verdict()
    assert verdict == Hung("absent", [1], line=14)
    assert "which process 4242 (rsync) holds" in verdict.summary


def test_two_ranks_that_each_hold_the_lock_that_the_other_wants_are_both_blamed():
    job = started(host="node")
    for rank, (held, wanted) in enumerate([("/a.lock", "/b.lock"), ("/b.lock", "/a.lock")]):
        job.rank(rank).holds_lock(held).waits_for("lock", line=14, names=[wanted], holder=(101 - rank, "python"))
    job.ranks(2, 3).issue("barrier")
    assert job.after(seconds=10).verdict() == Hung("deadlock", [0, 1], line=14)


def test_a_holder_that_is_blocked_is_absent():
    job = started()
    job.rank(2).holds_lock(LOCK).waits_for("call", line=20).blocks_in("socket.recv", line=20)
    job.ranks(0, 1, 3).waits_for("lock", line=14, names=[LOCK])
    assert job.after(seconds=10).verdict() == Hung("absent", [2], line=20)


def test_a_holder_that_works_is_in_a_phase_for_a_minute():
    job = started()
    job.rank(2).holds_lock(LOCK).computes(line=20)
    job.ranks(0, 1, 3).waits_for("lock", line=14, names=[LOCK])
    verdict = job.after(seconds=10).verdict()
    assert verdict == HEALTHY
    assert f"wait for the lock on {LOCK}, and rank 2 is at work (train.py:20)" in verdict.summary
    assert job.after(seconds=60).verdict() == Hung("absent", [2], line=20)


def test_a_lock_that_changes_hands_is_no_hang_though_a_peer_waits_in_a_collective():
    job = started()
    job.rank(0).issue("barrier")
    job.rank(1).holds_lock(LOCK, seconds=0.7).computes(line=20)
    job.ranks(2, 3).waits_for("lock", line=14, names=[LOCK])
    assert job.after(seconds=10).verdict() == HEALTHY


def test_ranks_that_poll_for_one_that_works_accuse_nobody():
    job = started()
    job.rank(0).computes(line=20)
    job.ranks(1, 2, 3).waits_for("file", line=14)
    assert job.after(seconds=10).verdict() == HEALTHY
    assert job.after(seconds=60).verdict() == Unknown(0)


@pytest.mark.parametrize(
    ("ranks", "details", "expected"),
    [
        (4, {"has_no_writer": True}, Hung("absent", [1], line=14)),
        (4, {"writer": WRITER}, Hung("deadlock", [], line=14, suspects=[0, 1, 2, 3])),
        (2, {"writer": WRITER}, Hung("deadlock", [0], line=16)),
        (2, {}, Hung("deadlock", [], line=14, suspects=[0, 1])),
    ],
)
def test_a_lone_poller_is_blamed_only_if_its_code_writes_no_file(ranks, details, expected):
    job = started(ranks)
    job.ranks(*(rank for rank in range(ranks) if rank != 1)).issue("barrier", line=16)
    job.rank(1).waits_for("file", line=14, **details)
    assert job.after(seconds=10).verdict() == expected


def test_a_rank_whose_thread_works_may_yet_write_the_file():
    job = started()
    job.rank(0).has_a_busy_thread().issue("barrier", line=16)
    job.ranks(1, 2, 3).waits_for("file", line=14)
    assert job.after(seconds=10).verdict() == Unknown(0)
    assert job.after(seconds=60).verdict() == Hung("deadlock", [0], line=16)


@pytest.mark.parametrize(
    ("pollers", "expected"),
    [([1], Hung("absent", [1], line=14)), ([1, 2, 3], Hung("deadlock", [], line=14, suspects=[0, 1, 2, 3]))],
)
def test_a_majority_that_polls_for_something_unknown_is_not_blamed(pollers, expected):
    job = started()
    job.ranks(*(rank for rank in range(4) if rank not in pollers)).issue("barrier", line=16)
    job.ranks(*pollers).waits_for("condition", line=14, probe="not ready()")
    assert job.after(seconds=10).verdict() == expected


def test_a_key_that_two_ranks_may_owe_accuses_neither():
    job = started(ranks=3)
    job.rank(1).has_set("done/1")
    job.ranks(1, 2).issue("barrier", line=16)
    job.rank(0).waits_for("key", line=14, names=["done/2"])
    assert job.after(seconds=10).verdict() == Hung("deadlock", [], line=14, suspects=[0, 1, 2])


def test_the_rank_that_set_the_earlier_keys_owes_the_next():
    job = started()
    job.rank(3).has_set("batch/7", "batch/8")
    job.ranks(0, 2, 3).issue("barrier", line=16)
    job.rank(1).waits_for("key", line=14, names=["batch/9"])
    assert job.after(seconds=10).verdict() == Hung("deadlock", [3], line=16)


@pytest.mark.parametrize(
    ("via", "at_last"), [("pipe", "hung"), ("exit", "hung"), ("file", "unknown"), ("call", "unknown")]
)
def test_a_job_in_which_all_are_blocked_is_not_healthy(via, at_last):
    job = started()
    job.ranks(0, 1, 2, 3).waits_for(via, line=14)
    assert job.after(seconds=1).verdict() == Outcome("unknown", line=14)
    assert job.after(seconds=30).verdict() == Outcome(at_last, line=14)


def test_it_is_healthy_if_one_rank_works_or_its_helpers_do_or_it_has_paused_as_long_before():
    for excuse in (
        lambda job: job.rank(3).waits_for("helper", line=14, works=True),
        lambda job: job.rank(3)._set(outside=None),
        lambda job: job.rank(3).writes_a_checkpoint(line=14),
        lambda job: job.ranks(0, 1, 2, 3).has_paused_before(seconds=20, line=14),
    ):
        job = started()
        job.ranks(0, 1, 2, 3).waits_for("helper", line=14)
        excuse(job)
        assert job.after(seconds=10).verdict() == HEALTHY


def test_a_thread_that_still_works_at_exit_is_neither_healthy_nor_hung():
    job = started()
    job.ranks(0, 1, 2).exits()
    job.rank(3).waits_for("exit", line=14, works=True)
    assert job.after(seconds=60).verdict() == Outcome("unknown", line=14)


def test_a_rank_that_cleans_up_is_blamed_and_not_those_that_it_waits_for():
    job = started()
    job.rank(2).handles("KeyError: 'x'", line=9).issue("barrier", line=13)
    job.ranks(0, 1, 3).computes(line=20)
    assert job.after(seconds=10).verdict() == Hung("absent", [2], line=9)


@pytest.mark.parametrize(
    "handling",
    [
        lambda job: job.rank(2).handles("StopIteration", line=9, block="except"),
        lambda job: job.rank(2).handles("SystemExit: 0", line=9),
        lambda job: job.rank(2).handles("torch.distributed.DistBackendError: timed out", line=9),
        lambda job: job.ranks(0, 1, 2, 3).handles("KeyboardInterrupt", line=9),
    ],
)
def test_an_exception_that_is_caught_or_a_peers_or_everyones_blames_nobody(handling):
    job = started()
    job.ranks(0, 1, 2).issue("barrier")
    job.rank(3).blocks_in("queue.get", line=19)
    handling(job)
    verdict = job.after(seconds=10).job.diagnose()
    assert (verdict.cause, verdict.culprits) == ("absent", [3])
    assert "handling" in str(verdict)


def test_a_caught_exception_breaks_a_tie():
    job = started(ranks=2)
    job.rank(0).issue("all_reduce")
    job.rank(1).handles("MemoryError", line=9, block="except").issue("barrier", line=13)
    assert job.after(seconds=10).verdict() == Hung("mismatch", [1], line=13)
