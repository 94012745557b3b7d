"""The rules for jobs that move: slow stages, delays at each step or now and then, and the threads behind a delay."""

import pandas as pd
import pytest

from dbgext.analysis.speed.causes import TimeSpent, find_causes
from dbgext.protocol.places import Frame
from dbgext.tables.measurements import WatchedRow
from tests.recordings import replayed
from tests.scenario import HEALTHY, SCRIPT, Slow
from tests.timed_job import Op, TimedJob

REDUCE, BARRIER = Op("all_reduce"), Op("barrier", line=20)
BUCKETS = [Op("all_reduce", size=size, in_backward=True) for size in (4, 8, 8, 8, 8, 8)]
GRADIENTS = [Op("all_reduce", size=size) for size in (64, 8)]


def pipeline(seconds, microbatches=4, end=(), has_backward=True):
    """A step as in GPipe. `seconds` has each stage's time for a microbatch."""

    def through(rank, way):
        before, after = rank - way, rank + way
        receive, send = (
            [Op(op, peer)] * (0 <= peer < len(seconds)) for op, peer in [("recv", before), ("send", after)]
        )
        return [*receive, seconds[rank], *send] * microbatches

    return lambda rank, _: [*through(rank, 1), *through(rank, -1) * has_backward, *end]


def verdict_on(ranks, step, seconds=8):
    return TimedJob(ranks, step).after(seconds).verdict()


@pytest.mark.parametrize(
    ("seconds", "options", "slow"),
    [
        ([0.06, 0.02], {}, [0]),
        ([0.02, 0.02, 0.05], {"end": [REDUCE]}, [2]),
        ([0.02, 0.08, 0.02, 0.02], {"end": [BARRIER], "microbatches": 1}, [1]),
        ([0.02, 0.06, 0.02, 0.07, 0.02], {"has_backward": False}, [1, 3]),
        ([0.002, 0.012, 0.002], {"microbatches": 32}, [1]),  # A look holds only two steps.
        ([0.03, 0.03, 0.03, 0.03], {"end": [REDUCE], "has_backward": False}, []),
        ([0.039, 0.03], {"end": [REDUCE], "microbatches": 1}, []),
        ([0.03, 0.03, 0.039], {"end": [REDUCE]}, []),
        ([0.1, 0.0], {"has_backward": False}, []),  # The second only listens.
    ],
)
def test_a_stage_is_slow_if_it_works_far_longer_than_any_other(seconds, options, slow):
    verdict = verdict_on(len(seconds), pipeline(seconds, **options))
    assert verdict == (Slow(slow) if slow else HEALTHY)
    assert "none holds up" not in verdict.summary


def test_a_stage_that_is_slow_once_for_many_microbatches_is_slow():
    step = pipeline([0.01] * 3, microbatches=8, end=[REDUCE], has_backward=False)
    assert verdict_on(3, lambda rank, n: [0.4 * (rank == 0), *step(rank, n)]) == Slow([0])


def test_a_checkpoint_does_not_make_a_stage_slow():
    step = pipeline([0.02] * 3, microbatches=1)
    verdict = verdict_on(3, lambda rank, n: [*step(rank, n), 0.9 * (rank == 0 and n % 12 == 0), BARRIER], seconds=10)
    assert verdict == HEALTHY
    assert "Now and then" in verdict.summary


@pytest.mark.parametrize(
    "rest",
    [
        [0.05, *BUCKETS],
        [0.03, *BUCKETS] * 8,
        [0.03, REDUCE] * 16 + [BARRIER],
        [BARRIER, 0.05, *[REDUCE] * 12],
        [0.05, *GRADIENTS * 70],  # A look holds less than two steps.
    ],
    ids=["buckets", "accumulation", "barrier last", "barrier first", "each gradient"],
)
def test_a_rank_that_is_late_once_in_a_step_of_many_collectives_is_slow(rest):
    assert verdict_on(3, lambda rank, _: [0.2 * (rank == 1), *rest], seconds=5) == Slow([1])


@pytest.mark.parametrize(
    ("step", "pause"),
    [
        ([0.03, REDUCE], [0.6]),
        ([0.03, *BUCKETS], [0.6, BARRIER]),
        ([0.03, *GRADIENTS * 3], [BARRIER, 0.6, BARRIER]),
        ([0.03, *BUCKETS], [0.4, Op("broadcast", line=30), 0.4, BARRIER]),
    ],
)
@pytest.mark.parametrize("seconds", [2.2, 7])
def test_a_pause_on_one_rank_now_and_then_is_a_note_in_the_headline(step, pause, seconds):
    def with_pause(rank, number):
        return step + [item for item in pause if number % 12 == 0 and (rank == 0 or isinstance(item, Op))]

    verdict = verdict_on(3, with_pause, seconds)
    assert verdict == HEALTHY
    assert "none holds up" not in verdict.summary
    assert seconds < 7 or "Now and then the others wait" in verdict.summary


def test_checkpoints_do_not_hide_that_the_same_rank_is_late_at_each_step():
    verdict = verdict_on(3, lambda rank, n: [0.03, (0.06 + (n % 15 == 0)) * (rank == 0), REDUCE], seconds=10)
    assert verdict == Slow([0])


def test_a_rank_that_is_a_little_late_at_most_steps_and_far_later_at_some_is_slow():
    verdict = verdict_on(3, lambda rank, n: [0.12, (0.014 + 0.3 * (n % 10 == 0)) * (rank == 0), REDUCE])
    assert verdict == Slow([0])


def helper_among(*threads, line="batch = batches.get()", gil_share=0.0):
    """Rank 0 spends most of its time at `line`. Each thread is a rank, a name, a share of a core and its wakings."""
    slow, usual = Frame("train", SCRIPT, 5, line), Frame("train", SCRIPT, 6, "dist.barrier()")
    lines = [(0, *slow, 0.8, None), (0, *usual, 0.2, None), (1, *usual, 1.0, None)]
    stacks = [WatchedRow(0, "main", True, (slow,), 0.8, 0.0, (slow,) * 5, gil_share)]
    stacks.append(WatchedRow(1, "main", True, (usual,), 1.0, 0.0, (), 0.0))
    for rank, name, cpu, wakings in threads:
        stack = (Frame(name, SCRIPT, len(name), "work()"),)
        stacks.append(WatchedRow(rank, name, False, stack, 1.0, cpu, (slow,) * wakings, gil_share * (rank == 0)))
    table = pd.DataFrame(lines, columns=["rank", *Frame._fields, "share", "stood_in"])
    (cause,) = find_causes(TimeSpent(table, stacks), [0], lost=0.7)
    return cause.helper.name if cause.is_helpers else None


def test_an_awaited_thread_is_the_one_that_runs_as_the_training_thread_wakes():
    assert helper_among((0, "idle", 0, 1), (0, "prefetch", 0, 5)) == "thread prefetch"
    assert helper_among((0, "idle", 0, 1)) is None
    assert helper_among((0, "ticks", 0, 5), (0, "prefetch", 0, 5)) is None


def test_a_busy_thread_is_blamed_only_if_the_peers_have_none_and_the_line_does_not_explain_the_delay():
    busy = (0, "pickler", 0.9, 0)
    assert helper_among(busy, line="model(x)", gil_share=0.4) == "thread pickler"
    assert helper_among(busy, (1, "pickler", 0.8, 0), line="model(x)", gil_share=0.4) is None
    assert helper_among(busy, line="time.sleep(1)", gil_share=0.4) is None
    assert helper_among(busy, line="model(x)") is None


def test_a_rank_that_compiles_at_each_step_gets_the_log_that_says_why():
    (finding,) = replayed("frameworks/compile_recompile", at=3).diagnose().findings
    assert "TORCH_LOGS=recompiles" in finding["next_step"]
    assert "dynamic shapes" in finding["remedy"]
