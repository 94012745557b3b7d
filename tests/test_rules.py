"""Each rule of the verdict, as its story."""

import pytest

from dbgext.analysis.hangs.assessment import Assessment
from dbgext.gathering import movement
from dbgext.gathering.plan import Plan
from dbgext.gathering.watcher import Watcher
from dbgext.protocol.handlers import LOOK
from dbgext.tables.reading import read_look
from dbgext.views.roster import roster
from tests.scenario import HEALTHY, Hung, Scenario, Slow, Unknown


def warmed_up(ranks, backend="gloo", **options):
    job = Scenario(ranks, backend, **options)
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


@pytest.mark.parametrize("is_asleep", [False, True])
def test_two_streams_that_both_send_first_are_a_deadlock_at_the_issuing_line(is_asleep):
    job = warmed_up(2, "nccl")
    job.rank(0).send(to=1, line=16).receive(1, line=17).synchronise(is_asleep=is_asleep)
    job.rank(1).send(to=0, line=16).receive(0, line=17).synchronise(is_asleep=is_asleep)
    assert job.after(seconds=30).verdict() == Hung("deadlock", culprits=[0, 1], line=16)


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
    assert job.after(seconds=30).verdict() == Unknown(1, 2)


def test_a_wait_with_a_precedent_is_healthy_then_unknown_then_hung():
    job = warmed_up(2)
    job.rank(0).has_paused_before(seconds=40, line=30).blocks_in("shutil.copy", line=30)
    job.rank(1).issue("barrier")
    assert job.after(seconds=30).verdict() == HEALTHY
    assert job.after(seconds=20).verdict() == Unknown(0)
    assert job.after(seconds=20).verdict() == Hung("absent", culprits=[0], line=30)


def test_long_pauses_elsewhere_excuse_no_hang():
    job = warmed_up(2)
    job.ranks(0, 1).has_paused_before(seconds=400, line=30).has_paused_before(seconds=400, line=30)
    job.rank(0).blocks_in("queue.get", line=19)
    job.rank(1).issue("barrier")
    assert job.after(seconds=5).verdict() == Hung("absent", culprits=[0], line=19)


def test_no_precedent_excuses_a_wait_up_to_the_timeout():
    job = warmed_up(2, timeout=60)
    job.rank(0).has_paused_before(seconds=400, line=30).blocks_in("shutil.copy", line=30)
    job.rank(1).issue("barrier")
    assert job.after(seconds=50).verdict() == HEALTHY
    assert job.after(seconds=8).verdict() == Hung("absent", culprits=[0], line=30)


@pytest.mark.parametrize(
    ("tell", "says"),
    [
        (lambda rank: rank.writes_a_checkpoint(line=30), "it gets on with step.pt (12.0 MB so far)"),
        (lambda rank: rank.compiles(line=30), "it is compiling"),
    ],
)
def test_a_first_pause_in_which_the_rank_gets_on_is_unknown_until_the_timeout_nears(tell, says):
    job = warmed_up(2)
    tell(job.rank(0))
    job.rank(1).issue("barrier")
    assert (early := job.after(seconds=400).verdict()) == Unknown(0)
    assert "rank 1 waits for rank 0" in early.summary
    assert f"{says}, and the job times out in 3 min" in early.summary
    assert job.after(seconds=60).verdict() == Hung("absent", culprits=[0], line=30)


def test_a_checkpoint_that_has_stopped_growing_is_a_hang():
    job = warmed_up(2)
    job.rank(0).writes_a_checkpoint(line=30, until=20)
    job.rank(1).issue("barrier")
    assert job.after(seconds=21).verdict() == Unknown(0)
    assert job.after(seconds=10).verdict() == Hung("absent", culprits=[0], line=30)


def test_the_watcher_pages_only_as_the_timeout_nears(tmp_path):
    job, events = warmed_up(2, timeout=100), []
    job.ranks(0, 1).has_paused_before(seconds=400, line=7).has_paused_before(seconds=400, line=7)
    job.rank(0).writes_a_checkpoint(line=30)
    job.rank(1).issue("barrier")
    watcher = Watcher(job.job, Plan(None, str(tmp_path)), events.append)
    while not events and job.clock.now < 200:
        job.after(seconds=watcher.step())
    assert events[0].kind == "hung"
    assert 75 <= job.clock.now < 85


@pytest.mark.parametrize("environment", ["/opt/conda/envs/pytorch", "/home/me/torch"])
def test_code_is_torchs_by_its_module_and_not_by_its_path(environment):
    job = warmed_up(2, environment=environment)
    job.group("stats", 0, 1)
    job.rank(1).issue("all_reduce", "stats").blocks_in("queue.get", line=19)
    job.rank(0).issue("barrier")
    assert job.after(seconds=30).verdict() == Hung("absent", culprits=[1], line=19)


@pytest.mark.parametrize(
    ("exception", "outcome"),
    [
        ("DistillationError: the teacher is missing", Hung("exited", [1], line=8)),
        ("my.DistBackendError: of the user's own", Hung("exited", [1], line=8)),
        ("torch.distributed.DistBackendError: NCCL error", Unknown(1)),
    ],
)
def test_only_an_exception_of_torchs_types_is_taken_for_a_peers_fault(exception, outcome):
    job = warmed_up(3)
    job.rank(1).dies_of(exception, line=8)
    job.ranks(0, 2).issue("all_reduce")
    assert job.after(seconds=30).verdict() == outcome


def test_the_place_of_an_old_heartbeat_is_not_shown_as_the_present_one():
    job = warmed_up(3)
    job.rank(1).holds_gil(line=8).hides_its_stack()
    job.ranks(0, 2).issue("all_reduce")
    assert (verdict := job.after(seconds=30).verdict()) == Hung("gil_held", [1], line=None)
    assert "train.py" not in verdict.summary
    assert "its last heartbeat, 30 s ago, was at train.py:2" in str(job.job.diagnose())


def test_a_waiter_that_falls_silent_has_not_moved():
    job = warmed_up(4)
    job.rank(3).blocks_in("queue.get", line=19)
    job.ranks(0, 1, 2).issue("all_reduce")
    assessment = Assessment(read_look(job.ask(LOOK({}), None, 1), is_live=True))
    job.rank(0).falls_silent()
    assert not movement.wait_or_see(job.job._asker(None), assessment, assessment.open_questions(within=3))


def test_a_silent_rank_beside_a_culprit_is_a_suspect():
    job = warmed_up(4)
    job.rank(3).blocks_in("queue.get", line=19)
    job.rank(2).falls_silent()
    job.ranks(0, 1).issue("all_reduce")
    assert (verdict := job.after(seconds=30).verdict()) == Hung("absent", [3], line=19, suspects=[2])
    assert "rank 2 does not answer, and may be at fault too" in verdict.summary


@pytest.mark.parametrize(
    ("code", "outcome"), [("torch.cuda.synchronize()", Hung("absent", [2], line=19)), ("step(batch)", Unknown(2))]
)
def test_where_all_waiters_hold_the_gil_the_rank_that_is_blocked_elsewhere_is_named(code, outcome):
    job = warmed_up(3, "nccl")
    job.rank(2).blocks_in("queue.get", line=19)
    job.ranks(0, 1).issue("all_reduce").holds_gil(line=11, code=code)
    assert job.after(seconds=30).verdict() == outcome


def test_a_host_that_waits_for_its_device_with_nothing_pending_holds_up_the_others():
    job = warmed_up(3, "nccl")
    job.rank(1).synchronise(line=9)
    job.ranks(0, 2).issue("all_reduce").synchronise()
    assert job.after(seconds=30).verdict() == Hung("device", [1], line=9)


def test_hosts_that_all_wait_for_their_devices_with_nothing_on_record_are_not_healthy():
    job = warmed_up(3, "nccl")
    job.ranks(0, 1, 2).synchronise()
    assert job.after(seconds=30).verdict() == Unknown()


def test_a_host_that_is_blocked_elsewhere_is_no_part_of_a_cycle_with_its_stream():
    job = warmed_up(2, "nccl")
    job.group("stats", 0, 1)
    job.rank(1).issue("all_reduce", "stats").blocks_in("queue.get", line=19)
    job.rank(0).issue("all_reduce").synchronise()
    assert job.after(seconds=30).verdict() == Hung("absent", culprits=[1], line=19)


def test_a_long_phase_in_which_nobody_waits_is_healthy():
    job = warmed_up(2)
    job.ranks(0, 1).computes(line=22)
    assert job.after(seconds=600).verdict() == HEALTHY


def test_a_rank_that_comes_late_to_each_step_is_a_straggler():
    job = Scenario(ranks=4)
    job.keeps_stepping(every=0.2, late={2: 0.1})
    assert job.after(seconds=10).verdict() == Slow(culprits=[2])


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_job_that_steps_evenly_is_healthy_and_only_a_measured_lag_is_denied(backend):
    job = Scenario(ranks=4, backend=backend)
    job.keeps_stepping(every=0.2)
    assert (verdict := job.after(seconds=10).verdict()) == HEALTHY
    assert ("none holds up the others" in verdict.summary) == (backend == "gloo")


def test_a_suspect_is_marked_as_one_and_not_as_a_culprit():
    job = Scenario(ranks=3)
    job.all_reduce(times=5)
    job.rank(2).writes_a_checkpoint(line=25)
    job.ranks(0, 1).issue("all_reduce")
    asked = job.after(seconds=20).job
    verdict = asked.diagnose()
    assert (verdict.culprits, verdict.suspects) == ([], [2])
    tiles = [tile for host in roster(asked.ranks().df, verdict.judgement, most=8) for tile in host.tiles]
    assert [tile.role for tile in tiles] == ["waiting", "waiting", "suspect"]
    assert "◀ suspect" in str(asked.heatmap())
