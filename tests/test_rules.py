"""Each rule of the verdict, as its story."""

import pytest

from tests.scenario import HEALTHY, UNKNOWN, Hung, Scenario, Slow


def warmed_up(ranks, backend="gloo"):
    job = Scenario(ranks, backend)
    job.all_reduce(times=5)
    return job


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_others_wait_for_a_rank_that_is_blocked_elsewhere(backend):
    job = Scenario(ranks=3, backend=backend)
    job.all_reduce(times=5)
    job.rank(2).blocks_in("queue.get", line=19)
    job.ranks(0, 1).issue("all_reduce").synchronise()
    assert job.after(seconds=30).verdict() == Hung("absent", culprits=[2], line=19)


def test_a_rank_that_waits_in_another_group_is_not_blamed():
    job = warmed_up(3)
    job.group("tp", 1, 2).issue("all_reduce", "tp")
    job.group("dp", 0, 1).issue("all_reduce", "dp")
    job.rank(0).issue("all_reduce", "dp")
    job.rank(1).issue("all_reduce", "tp")
    job.rank(2).computes(line=7)
    assert job.after(seconds=30).verdict() == Hung("absent", culprits=[2], line=7)


@pytest.mark.parametrize("odd", [{"op": "barrier"}, {"size": 3}, {"dtype": "Half"}], ids=str)
def test_the_smaller_side_of_a_mismatch_is_blamed_at_once(odd):
    job = warmed_up(3)
    job.rank(1).issue(**{"op": "all_reduce", "line": 14} | odd)
    job.ranks(0, 2).issue("all_reduce")
    assert job.verdict() == Hung("mismatch", culprits=[1], line=14)
    assert job.clock.now < 1


def test_a_tie_names_both_sides():
    job = warmed_up(2)
    job.rank(0).issue("barrier", line=4)
    job.rank(1).issue("all_reduce")
    assert job.after(seconds=5).verdict() == Hung("mismatch", culprits=[0, 1], line=4)


def test_two_ranks_that_both_receive_are_a_deadlock_and_the_bystander_is_not():
    job = warmed_up(3)
    job.rank(0).receive(1, line=15)
    job.rank(1).receive(0, line=15)
    job.rank(2).issue("barrier")
    assert job.after(seconds=5).verdict() == Hung("deadlock", culprits=[0, 1], line=15)


def test_culprits_that_nobody_else_waits_for_are_said_to_wait_for_each_other():
    job = warmed_up(2, "nccl")
    job.rank(0).send(to=1).receive(1).synchronise(is_asleep=True)
    job.rank(1).send(to=0).receive(0).synchronise(is_asleep=True)
    assert "ranks 0-1 wait for each other" in job.after(seconds=30).verdict().summary


def test_a_receive_that_was_served_is_no_wait():
    job = warmed_up(2)
    job.rank(0).send(to=1)
    job.rank(1).receive(0)
    assert job.after(seconds=60).verdict() == HEALTHY


@pytest.mark.parametrize(
    ("tell", "outcome"),
    [
        (lambda rank: rank.holds_gil(line=8), Hung("gil_held", [1], line=8)),
        (lambda rank: rank.is_stopped(line=8), Hung("stopped", [1], line=8)),
        (lambda rank: rank.exits(), Hung("exited", [1])),
        (lambda rank: rank.falls_silent(), Hung("unreachable", [1])),
        (lambda rank: rank.is_at_breakpoint(line=8), HEALTHY),
    ],
)
def test_the_state_of_the_awaited_process_is_the_cause(tell, outcome):
    job = warmed_up(3)
    tell(job.rank(1))
    job.ranks(0, 2).issue("all_reduce")
    assert job.after(seconds=30).verdict() == outcome


def test_of_two_silent_ranks_either_may_only_wait_for_the_other():
    job = warmed_up(4)
    job.ranks(1, 2).falls_silent()
    job.ranks(0, 3).issue("all_reduce")
    assert job.after(seconds=30).verdict() == UNKNOWN


def test_a_wait_with_a_precedent_is_healthy_then_unknown_then_hung():
    job = warmed_up(2)
    job.rank(0).has_paused_before(seconds=40, line=30).blocks_in("shutil.copy", line=30)
    job.rank(1).issue("barrier")
    assert job.after(seconds=30).verdict() == HEALTHY
    assert job.after(seconds=20).verdict() == UNKNOWN
    assert job.after(seconds=20).verdict() == Hung("absent", culprits=[0], line=30)


def test_a_long_phase_in_which_nobody_waits_is_healthy():
    job = warmed_up(2)
    job.ranks(0, 1).computes(line=22)
    assert job.after(seconds=600).verdict() == HEALTHY


def test_a_rank_that_comes_late_to_each_step_is_a_straggler():
    job = Scenario(ranks=4)
    job.keeps_stepping(every=0.2, late={2: 0.1})
    assert job.after(seconds=10).verdict() == Slow(culprits=[2])


def test_a_job_that_steps_evenly_is_healthy():
    job = Scenario(ranks=4)
    job.keeps_stepping(every=0.2)
    assert job.after(seconds=10).verdict() == HEALTHY
