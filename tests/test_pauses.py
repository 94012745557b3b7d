"""Ranks that stop by themselves: breakpoints in the job's code, and exceptions."""

import sys

import pytest

from tests.harness import DBGEXT, PREAMBLE, cli, line_of, wait_for

pytestmark = pytest.mark.torch

PAUSING = """
def step(secret):
    {}  # here
    dist.barrier()
    print(f"secret {{secret}}", flush=True)

dist.init_process_group("gloo")
step(10 + dist.get_rank())
"""
RAISING = PAUSING.format("assert secret != 11, 'bad batch'")


@pytest.mark.parametrize("call", ["secret == 11 and breakpoint()", "dist.breakpoint(rank=1)"])
def test_a_breakpoint_waits_for_a_console_and_is_no_fault(call, jobs):
    job = jobs.start(PAUSING.format(call)).wait_for_log("Connect with: dbgext pdb --job job0 --rank 1")
    lines_from_torch = job.log.count("Warning") * 2 + job.log.count("[Gloo]") + job.log.count("[c10d]")
    assert job.log.count("\n") - lines_from_torch <= 1
    assert list(job.connect().ranks().df["state"]) == ["running", "paused"]
    verdict = job.connect().diagnose()
    assert (verdict.state, verdict.culprits, verdict.cause) == ("healthy", [], None)
    assert f"rank 1 is paused at a breakpoint (train.py:{line_of(job.script, '# here')})" in verdict.summary
    output = cli("pdb", "--rank", 1, stdin="p secret\nnext\nsecret = 99\ncontinue\n").stdout
    assert "\n11\n" in output
    assert "-> dist.barrier()" in output
    assert job.finish() == 0
    assert "secret 99" in job.log


@pytest.mark.parametrize(("value", "printed"), [("0", "secret 11"), ("builtins.print", "mine")])
def test_the_users_own_breakpoint_hook_wins(value, printed, jobs):
    job = jobs.start(PAUSING.format("breakpoint('mine')"), env={"PYTHONBREAKPOINT": value})
    assert job.finish() == 0
    assert printed in job.log
    assert "dbgext" not in job.log


def test_post_mortem_holds_the_rank_and_explains_the_wait(jobs):
    job = jobs.start(RAISING, options=["--post-mortem"], torchrun=True).wait_for_log("is held for 10 min")
    verdict = job.verdict_when(lambda verdict: verdict.state == "hung")[-1]
    assert verdict.culprits == [1]
    assert "AssertionError: bad batch" in verdict.summary
    assert verdict.where[0]["line"] == line_of(job.script, "# here")
    assert job.connect().eval("secret", ranks=1).df["value"][0] == 11
    output = cli("pdb", "--rank", 1, stdin="p secret\nnext\nup\n").stdout
    assert "\n11\n" in output
    assert "cannot step" in output
    assert "<module>()" in output
    job.wait_for_log("AssertionError: bad batch", 2)


def test_the_hold_ends_by_itself_with_the_usual_status(jobs):
    job = jobs.start("dist.init_process_group('gloo')\n1 / 0", 1, options=["--post-mortem", "--hold", "0.5"])
    assert job.finish() == 1
    assert "held for 500 ms" in job.log


def test_without_the_flag_the_job_ends_and_its_first_exception_is_reported(jobs):
    job = jobs.start(RAISING)
    assert job.finish() == 1
    jobs.wait_until_gone()
    assert "is held" not in job.log
    verdict = job.connect().diagnose()
    assert (verdict.state, verdict.culprits) == ("failed", [1])
    assert "rank 1 raised AssertionError: bad batch" in verdict.summary
    assert job.connect().ranks().df["exception"][1] == "AssertionError: bad batch"
    assert "bad batch" in cli("diagnose").stdout


def test_a_spawned_worker_is_a_rank_and_can_be_held(jobs):
    source = """
def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    assert rank == 0, "bad worker"
    dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (os.path.abspath("store"),), nprocs=2)
"""
    job = jobs.spawn([*DBGEXT, "run", "--post-mortem", "--", sys.executable, jobs.write(PREAMBLE + source)])
    job.wait_for_log("is held")
    wait_for(lambda: job.connect().diagnose().culprits == [1], "the verdict")
    assert job.connect().name.startswith("train-")
