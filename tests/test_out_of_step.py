"""Rules for ranks that have made different numbers of calls or transfers, and what is advised for them."""

import json

import pytest

from tests.recordings import replayed
from tests.scenario import Hung, Scenario


def pipeline(steps, backend="gloo"):
    """Each stage runs its number of steps, and then comes to a barrier."""
    job = Scenario(len(steps), backend)
    job.all_reduce(times=5)
    for rank, count in enumerate(steps):
        for _ in range(count):
            if rank > 0:
                job.rank(rank).receive(rank - 1, line=12)
            if rank < len(steps) - 1:
                job.rank(rank).send(rank + 1, line=14)
        job.rank(rank).issue("barrier", line=20).synchronise(line=20)
    return job.after(seconds=10).verdict()


@pytest.mark.parametrize(
    ("steps", "culprits", "line"),
    [
        ([5, 6, 6, 6], [0], 20),
        ([6, 5, 6, 6], [1], 20),
        ([6, 6, 5, 6], [2], 20),
        ([6, 6, 6, 5], [3], 20),
        ([7, 6, 6, 6], [0], 14),
        ([6, 6, 6, 7], [3], 12),
        ([6, 5], [0, 1], 14),
    ],
)
def test_the_stage_whose_count_differs_from_the_others_is_blamed(steps, culprits, line):
    assert pipeline(steps) == Hung("mismatch", culprits, line)


def test_the_verdict_says_which_side_is_short():
    assert "6 sends to rank 3, which has posted 5 receives from it. Rank 3 is short" in pipeline([6, 6, 6, 5]).summary


def test_on_a_link_that_never_worked_the_order_may_be_what_is_wrong():
    assert pipeline([1, 0]) == Hung("deadlock", [0, 1], line=14)


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [
        (4, 3, Hung("mismatch", [0], line=12)),
        (4, 5, Hung("mismatch", [0], line=14)),
        (1, 0, Hung("deadlock", [0, 1], 12)),
    ],
)
def test_of_two_stages_that_wait_for_each_other_the_one_with_other_microbatches_is_blamed(usual, last, expected):
    job = Scenario(ranks=2)
    for count in (usual, usual, usual, usual, last):
        for _ in range(count):
            job.rank(0).send(1, line=14)
        for _ in range(usual):
            job.rank(1).receive(0, line=12)
        for _ in range(usual):
            job.rank(0).receive(1, line=12)
            job.rank(1).send(0, line=14)
    assert job.after(seconds=10).verdict() == expected


def calls(job, ranks, *lines):
    for line in lines:
        job.ranks(*ranks).issue("barrier", line=line)


def test_an_extra_call_is_found_though_the_lines_agreed_again_after_it():
    job = Scenario(ranks=3)
    calls(job, [0], 10, 10, 15, 10, 10, 10)
    calls(job, [1, 2], 10, 10, 10, 10, 10)
    job.ranks(0, 1, 2).issue("all_reduce", line=30)
    assert job.after(seconds=10).verdict() == Hung("mismatch", [0], line=15)


def test_a_difference_that_was_made_up_for_is_not_where_it_began():
    job = Scenario(ranks=3)
    calls(job, [0], 5, 10, 11, 12, 15, 13, 14)
    calls(job, [1, 2], 10, 11, 6, 12, 13, 14)
    job.ranks(0, 1, 2).issue("all_reduce", line=30)
    assert job.after(seconds=10).verdict() == Hung("mismatch", [0], line=15)


def test_that_rank_0_goes_first_is_no_extra_call():
    job = Scenario(ranks=3)
    calls(job, [0], 10, 12)
    calls(job, [1, 2], 10, 11, 10)
    job.rank(0).blocks_in("queue.get", line=19)
    assert job.after(seconds=10).verdict() == Hung("absent", [0], line=19)


def test_of_ranks_that_are_split_between_two_groups_the_fewer_are_blamed():
    job = Scenario(ranks=4)
    job.group("experts", 0, 1, 2, 3)
    job.ranks(0, 1, 2).issue("all_to_all", "experts", line=24)
    job.rank(3).issue("all_reduce", line=25)
    assert job.after(seconds=10).verdict() == Hung("deadlock", [3], line=25)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("frameworks/acc_gather_main", "`if step == 20 and accelerator.is_main_process` (train.py:14), a rank guard"),
        ("reports/resume_only_rank0", "`if step % 10 == 9` (train.py:21). If what that tests differs"),
        ("reports/metric_list_empty", "`for entry in entries` (train.py:7)"),
        ("reports/signal_handler_checkpoint", "a signal handler"),
        ("reports/recompute_collective", "Checkpoint the same blocks"),
        ("reports/async_save_shared_group", "a group of its own"),
        ("reports/join_extra_collective", "Join stands in only for DDP's own"),
        ("public/datasets_uneven_shards", "algorithms.Join"),
        ("public/ds_zero3_unused_expert", "Nothing shows why"),
    ],
)
def test_a_remedy_rests_on_what_was_seen(name, remedy):
    assert remedy in replayed(name, at=3).diagnose().findings[0]["remedy"]


def test_without_the_source_no_guard_is_claimed():
    job = Scenario(ranks=3)
    job.all_reduce(times=5)
    job.rank(0).issue("barrier", line=12)
    job.ranks(1, 2).issue("all_reduce")
    assert "guard" not in json.dumps(job.after(seconds=10).job.diagnose().to_dict())


def test_stacks_show_the_frames_at_which_ranks_part_inside_a_framework():
    stacks = replayed("frameworks/pl_stop_one", at=3).stacks()
    for shown in (str(stacks), stacks._repr_html_()):
        assert "rank 1 is at train.py:23, in Lightning, saving a checkpoint" in shown
        assert all(code in shown for code in ("self.advance()", "self.on_advance_end()", "loops/fit_loop.py:"))
