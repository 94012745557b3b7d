"""Verdicts on recordings of the zoo's jobs, through the real gathering and analysis."""

import pytest

from dbgext.sources import census
from tests.answers import ZOO
from tests.draws import some_of
from tests.recordings import replayed

SETTLED_S = 3.0  # By then each fault has lasted long enough to be one.
BASIC_JOBS = [name for name in ZOO if name.startswith("zoo/")]


@pytest.mark.parametrize("name", [*BASIC_JOBS, *some_of([name for name in ZOO if name not in BASIC_JOBS])])
def test_a_recorded_job_gets_its_verdict(name):
    job = ZOO[name]
    job.check_on_the_way(replayed(name, at=0).diagnose())
    job.check(replayed(name, at=SETTLED_S).diagnose())


@pytest.mark.parametrize("name", some_of([name for name in ZOO if not name.startswith("silent")]))
def test_digests_give_the_same_verdict(name, monkeypatch):
    monkeypatch.setattr(census, "_RARE", 0)
    verdict = replayed(name, at=SETTLED_S, as_large=True).diagnose()
    assert ZOO[name].is_answered_as_large_by(verdict), verdict.summary


def test_a_replay_waits_on_the_made_up_clock():
    job = replayed("zoo/transitive_tp_dp", at=0)
    assert job.diagnose().state == "hung"
    assert job._clock.now > 1.5  # A rank is absent only after 2 s.


@pytest.mark.parametrize(
    ("name", "lines"),
    [("nccl/op_mismatch", [15, 19]), ("nccl/uneven_batches", [18, 20]), ("nccl/stuck_in_backward_hook", [20])],
)
def test_where_has_the_issuing_line_first_and_a_stuck_hook_rather_than_backward(name, lines):
    assert [place["line"] for place in replayed(name, at=SETTLED_S).diagnose().where] == lines


@pytest.mark.parametrize(
    ("name", "pending"),
    [
        ("nccl/pipeline_batches_of_one", [(0, "send"), (2, "recv")]),
        ("nccl/blocking_wait", [(0, "all_reduce"), (1, "all_reduce")]),
        ("nccl_faults/uneven_gather_then_stuck", [(0, "all_gather"), (2, "all_gather")]),
    ],
)
def test_entries_that_never_retire_are_not_pending(name, pending):
    table = replayed(name, at=SETTLED_S).collectives().df
    firsts = table[~table["done"]].groupby("rank").head(1)
    assert list(zip(firsts["rank"], firsts["op"], strict=True)) == pending
    assert not table["mismatch"].any()


def test_without_timing_no_lag_is_denied_and_the_option_is_named():
    untimed = replayed("nccl_faults/untimed_slow_device", at=SETTLED_S).diagnose()
    assert "holds up" not in untimed.summary
    assert "a device or the network lags is not measured: `dbgext run --gpu-timing`" in untimed.summary
    assert "none holds up the others" in replayed("nccl_faults/mesh_slow_device_twin", at=SETTLED_S).diagnose().summary


def test_hosts_that_stand_while_their_devices_move_get_a_quick_verdict():
    job = replayed("nccl/healthy_host_ahead", at=SETTLED_S)
    assert job.diagnose().state == "healthy"
    assert job._clock.now < SETTLED_S + 2
