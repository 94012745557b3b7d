"""Verdicts on real jobs, and the other verbs through a real IPython shell. `test_replays.py` has all of the zoo."""

import pytest

from tests.answers import ZOO, answer
from tests.live_zoo import judge_live

pytestmark = pytest.mark.torch

# One for each thing that a rank or its sidecar must notice.
MECHANISMS = {
    "zoo/uneven_data_ddp": "collectives from backward",
    "zoo/broadcast_src_mismatch": "roots",
    "zoo/transitive_tp_dp": "sub-groups",
    "zoo/p2p_recv_recv": "sends and receives",
    "zoo/new_group_skipped": "the making of groups",
    "zoo/dataloader_worker_stuck": "children",
    "zoo/gil_held": "a held GIL",
    "zoo/sigstop_rank": "a stopped process",
    "zoo/early_exit_zero": "an exit",
    "zoo/never_reaches_init": "start-up",
    "zoo/straggler": "where the time goes",
    "zoo/healthy_ddp": "progress",
    "faults/fsdp2_stuck_in_forward": "FSDP and DeviceMesh",
    "faults/pipeline_stage_stuck": "batched transfers",
    "faults/async_then_blocked": "which handle is awaited",
    "faults/polled_handle": "polling",
    "faults/lock_held_by_thread": "a thread that holds a lock",
    "faults/heartbeat_thread": "collectives from a second thread",
    "faults/ring_wrapped": "a ring that has wrapped",
    "faults/wrong_tag": "tags",
    "faults/monitored_barrier_guard": "monitored barriers",
    "faults/filelock_around_collective": "file locks, and the variables that name them",
    "faults/key_never_set": "a store's keys",
    "faults/full_pipe": "a thread that does not wake",
    "faults/error_in_exit": "an exception in flight",
    "faults/recurring_checkpoint": "the history of pauses",
}
# Where the launcher matters.
UNDER_TORCHRUN = ("zoo/early_exit_zero", "zoo/never_reaches_init", "zoo/healthy_ddp")


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_live_job_gets_its_verdict(name, jobs, shell):
    job = ZOO[name]
    truth = job.truth
    judge_live(job, job.start(jobs, is_forked=name not in UNDER_TORCHRUN))
    verdict = shell.value("%dist_diagnose")
    assert answer(verdict) == job.expected
    assert "<p" in verdict._repr_html_()
    heatmap, stacks, collectives = (shell.value(f"%dist_{verb}") for verb in ("heatmap", "stacks", "collectives"))
    print(verdict, heatmap, stacks, collectives, shell.value("%dist_ranks"), sep="\n")
    assert str(heatmap).count("◀ culprit") == len(truth["culprits"]) * bool(len(heatmap.df))
    silent = set(truth["culprits"]) if truth["cause"] in ("gil_held", "stopped", "exited") else set()
    exited = silent if truth["cause"] == "exited" else set()
    assert set(stacks.df["rank"]) == set(range(truth["nproc"])) - exited
    assert set(stacks.failures) == exited
    assert set(collectives.failures) == silent
    assert set(stacks.df.loc[stacks.df["source"] == "py-spy", "rank"]) == silent - exited
    assert ("from py-spy" in str(stacks)) == bool(silent - exited)


def test_ranks_that_wait_in_ddps_constructor_without_a_recorder_are_not_healthy(jobs):
    source = """
        dist.init_process_group("gloo")
        if dist.get_rank() == 2:
            print("READY", flush=True)
            time.sleep(3600)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    """
    verdict = jobs.start(source, 3, env={"TORCH_FR_BUFFER_SIZE": "0"}).wait_until_hung()
    assert (verdict.culprits, verdict.cause) == ([2], "absent")
