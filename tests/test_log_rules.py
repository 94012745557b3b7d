"""Each rule of the verdict on logs, on the least text that shows it."""

import pytest

from dbgext.gathering.logs import judge_logs
from dbgext.results.verdict import Verdict
from tests import log_texts
from tests.log_texts import (
    BANNER,
    GLOO_TIMEOUT,
    IN_ALL_REDUCE,
    LOST_PEER,
    cancelled,
    dump_signal,
    failure,
    prefixed,
    spied,
    steps,
    timeout,
    torchrun,
    traceback,
)

CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
SLURM_OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.\n"
KERNEL_OOM = "[9.1] Out of memory: Killed process {} (python) total-vm:1kB\n"
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled system error"
OLD_TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:828] [Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=6, "
    "OpType=BROADCAST, Timeout(ms)=1800000) ran for {} milliseconds before timing out.\n"
)
ABORT = (
    "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: unspecified launch failure\n"
)
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
SEGFAULT = "Fatal Python error: Segmentation fault\n"
SHELL_KILLED = "job.sh: line 9:  4711 Killed                  {}\n"
EXCEPTION_GROUP = (
    '  + Exception Group Traceback (most recent call last):\n  |   File "/w/train.py", line 3, in <module>\n'
    "  | ExceptionGroup: bad (1 sub-exception)\n"
)
DEEPSPEED_DONE = "[INFO] [launch.py:347:main] Process {} exits successfully.\n"
DEEPSPEED_EXIT = "[ERROR] [launch.py:321:sigkill_handler] ['python', '--local_rank=1'] exits with return code = {}\n"
IN_CHECKPOINT = (
    "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([2])\n"
    'Traceback (most recent call last): (RANK 2)\n  File "/w/save.py", line 3, in write\nOSError: disk full'
)
IN_RAY = (
    "ray.exceptions.RayTaskError(KeyError): ray::_RayTrainWorker__execute.get_next() (pid=8, ip=10.0.0.2)\n"
    "  File \"/w/train.py\", line 3, in work\nKeyError: 'bird'"
)


def timeouts(*ranks, **call):
    return "".join(timeout(rank, **call) for rank in ranks)


def answer(state, cause=None, culprits=(), suspects=()):
    return state, cause, list(culprits), list(suspects)


def raised(*culprits):
    return answer("failed", "raised", culprits)


UNKNOWN, TERMINATED = answer("unknown"), answer("failed", "terminated")
RULES = {
    # Which errors ended the job.
    "a caught error and more steps": (BANNER + traceback() + steps(1), UNKNOWN),
    "a caught timeout and many more steps": (BANNER + traceback(GLOO_TIMEOUT) + steps(200), UNKNOWN),
    "a caught error, then a kill": (traceback() + torchrun({1: -9}), answer("failed", "killed", [1])),
    "a caught error, then the time limit": (traceback() + cancelled(), TERMINATED),
    "a caught error, then a hang": (
        traceback() + timeouts(0, 1, 2) + torchrun({0: -6}),
        answer("hung", "absent", [3]),
    ),
    "an error caught on one rank, and another's exit": (
        prefixed("[default0]:", traceback()) + torchrun({2: 3}),
        raised(2),
    ),
    "an error that Python ignored": ("Exception ignored in: <x>\n" + traceback() + cancelled(), TERMINATED),
    "an untagged error, long before the exit": (traceback() + steps(500) + torchrun({2: 1}), raised(2)),
    "an error that the program printed and exited over": (traceback(caught_in="main") + torchrun({2: 1}), raised(2)),
    "untagged errors of a culprit and a victim": (
        traceback() + traceback(LOST_PEER) + torchrun({0: 1, 2: 1}),
        answer("failed", "raised", suspects=[0, 2]),
    ),
    "untagged errors of all ranks, mixed": (
        'Traceback (most recent call last):Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n'
        "^^KeyErrorKeyError: : 1\nKeyError : 1\n" + torchrun({0: 1}, workers=2),
        raised(0, 1),
    ),
    "an exit whose reason may be hidden": (torchrun({2: 1}), answer("failed", "raised", suspects=[2])),
    "an exit, and its victims' errors": (traceback(LOST_PEER, 0) + torchrun({2: 1}), raised(2)),
    "an abort with no tag": (ABORT + torchrun({3: -6}), raised(3)),
    "an error that quotes a frame": (
        traceback('RuntimeError: overwritten. Stack trace: File "/w/model.py", line 7, in forward', 1),
        raised(1),
    ),
    "an exception group": (prefixed("[rank1]: ", EXCEPTION_GROUP) + torchrun({1: 1}), raised(1)),
    "an untagged error of most ranks": (
        traceback() * 3 + torchrun({2: 1}),
        answer("failed", "raised", suspects=[2]),
    ),
    "an untagged error, printed twice": (traceback() * 2 + torchrun({2: 1}), raised(2)),
    "NCCL out of memory": (
        traceback(f"{NCCL_ERROR}\nncclUnhandledCudaError: x\nLast error:\nCuda failure 'out of memory'")
        + torchrun({2: 1}),
        answer("failed", "out_of_memory", [2]),
    ),
    "cuBLAS out of memory": (
        traceback("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", 1),
        answer("failed", "out_of_memory", [1]),
    ),
    "gloo's abort on macOS": (
        "libc++abi: terminating due to uncaught exception of type gloo::EnforceNotMet: op.nread == op.preamble.nbytes\n"
        + torchrun({1: -6}, workers=2),
        answer("failed", "mismatch", suspects=[0, 1]),
    ),
    "a crash with no launcher's word": (BANNER + SEGFAULT, answer("failed", "killed")),
    "a helper's crash, and many more steps": (BANNER + SEGFAULT + steps(200), UNKNOWN),
    "an AMD GPU's fault": ("Memory access fault by GPU node-9 on address 0x7f.\n", answer("failed", "killed")),
    "the shell's word of the launcher": (BANNER + SHELL_KILLED.format("torchrun t.py"), answer("failed", "killed")),
    "the shell's word of another command": (BANNER + SHELL_KILLED.format("python monitor.py"), UNKNOWN),
    # Which came first.
    "an error, and Ctrl-C while the launcher stops the others": (
        traceback() + "Sending process 5 closing signal SIGTERM\nReceived 2 death signal, shutting down workers\n",
        raised(),
    ),
    "a rank that ran out of memory while it was being stopped": (
        traceback(OUT_OF_MEMORY, 0) + failure({0: 1}) + traceback(OUT_OF_MEMORY, 1, line=3),
        answer("failed", "out_of_memory", [0, 1]),
    ),
    "a timeout whose line was wrapped": (
        timeout(1).replace("timeout: ", "timeout:\n") + torchrun({1: -6}, workers=2),
        answer("hung", "absent", [0]),
    ),
    "an old Slurm's memory limit": (
        "slurmstepd: error: Step 7.0 exceeded memory limit (2 > 1), being killed\n" + cancelled(reason=""),
        answer("failed", "out_of_memory"),
    ),
    "a failed node": ("srun: error: Node failure on n3\n", TERMINATED),
    "PBS's time limit": (BANNER + "=>> PBS: job killed: walltime 61 exceeded limit 60\n", TERMINATED),
    "LSF's time limit": (BANNER + "TERM_RUNLIMIT: job killed after reaching LSF run time limit.\n", TERMINATED),
    "a victim that torchrun calls the root cause": (
        traceback(LOST_PEER, 0) + traceback(rank=2) + torchrun({0: 1}),
        raised(2),
    ),
    "a killed rank that was slow to die": (
        traceback(LOST_PEER, 0) + torchrun({0: 1}, late={1: -9, 2: -15}),
        answer("failed", "killed", [1]),
    ),
    "a rank that the launcher had to kill": (
        traceback(rank=0) + "Unable to shutdown process 101 via 15\n" + torchrun({0: 1}, late={1: -9}),
        raised(0),
    ),
    "a crash after a peer's error": (traceback(rank=0) + torchrun({1: -11}), raised(0)),
    "an error in cleaning up after a lost peer": (
        traceback(LOST_PEER, 0) + prefixed("[rank0]: ", CHAINED) + traceback(rank=0) + torchrun({0: 1, 1: -9}),
        answer("failed", "killed", [1]),
    ),
    "a lost peer in cleaning up after an error": (
        traceback(rank=0) + prefixed("[rank0]: ", CHAINED) + traceback(LOST_PEER, 0) + torchrun({0: 1}),
        raised(0),
    ),
    "an error of a rank that was being stopped": (
        traceback(rank=0) + failure({0: 1}) + traceback("OSError: closed", 1, line=3),
        raised(0),
    ),
    "an error of NCCL beside a rank's own": (traceback(NCCL_ERROR, 0) + traceback(rank=1, line=3), raised(1)),
    "an error of NCCL alone": (traceback(NCCL_ERROR, 0) + torchrun({0: 1}), answer("failed", "raised", suspects=[0])),
    "errors after the time limit": (cancelled() + traceback(rank=1) + torchrun({1: 1}), TERMINATED),
    "an error before the time limit": (traceback(rank=1) + steps(500) + cancelled(), raised(1)),
    "Ctrl-C": (traceback("KeyboardInterrupt", 0) + traceback(LOST_PEER, 1) + torchrun({0: -2}), TERMINATED),
    "SIGTERM to all ranks": (torchrun({0: -15, 1: -15}, workers=2), TERMINATED),
    "SIGTERM to one rank": (torchrun({2: -15}), answer("failed", "killed", [2])),
    "Slurm's memory limit": (torchrun({2: -9}) + SLURM_OOM, answer("failed", "out_of_memory", [2])),
    "the kernel's kill of that rank": (
        torchrun({2: -9}) + KERNEL_OOM.format(102),
        answer("failed", "out_of_memory", [2]),
    ),
    "the kernel's kill of another process": (torchrun({2: -9}) + KERNEL_OOM.format(7), answer("failed", "killed", [2])),
    "a DataLoader worker killed for memory": (
        traceback("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.", 1) + SLURM_OOM,
        answer("failed", "out_of_memory", [1]),
    ),
    "a checkpoint that failed on one rank": (
        "".join(traceback(IN_CHECKPOINT, rank) for rank in range(3)),
        raised(2),
    ),
    # Which rank a number means.
    "a local rank on the second node": (
        prefixed("[default1]:", traceback()) + torchrun({1: 1}, first_rank=4),
        raised(5),
    ),
    "a local rank that looks like a global one": (
        prefixed("[rank1]:", traceback()) + torchrun({1: 1}, first_rank=4),
        raised(5),
    ),
    "a local rank on an unknown node": ("world_size=16\n" + failure({1: -9}), answer("failed", "killed")),
    "a task that is a node": (
        prefixed("0: ", torchrun({1: -9}, first_rank=4)) + "srun: error: n4: task 0: Exited with exit code 1\n",
        answer("failed", "killed", [5]),
    ),
    "a task that is a rank": (
        prefixed("3: ", traceback()) + "srun: error: n: task 3: Exited with exit code 1",
        raised(3),
    ),
    "kubectl's prefixes": (
        prefixed("[pod/job-1/main] 2026-04-04T23:53:00.123456789Z ", traceback() + torchrun({1: 1}, first_rank=4)),
        raised(5),
    ),
    "a worker of Ray": (
        "(Trainer pid=5) - (ip=10.0.0.2, pid=8) world_rank=3\n" + traceback(IN_RAY) + steps(9),
        raised(3),
    ),
    "ranks in a group": (
        timeout(2, group="2", group_rank=0) + timeout(0, group="1") + timeout(1, group="1") + torchrun({2: -6}),
        answer("hung", "absent", [3]),
    ),
    "ranks in a group, with no tag": (
        OLD_TIMEOUT.format(0, 1800001) + OLD_TIMEOUT.format(0, 1800002) + torchrun({1: -6, 3: -6}),
        answer("hung", "absent", suspects=[0, 2]),
    ),
    "DeepSpeed's exit of a victim": (
        traceback(LOST_PEER, 1) + DEEPSPEED_EXIT.format(1),
        answer("failed", suspects=[0]),
    ),
    "DeepSpeed's kill of one whom it does not name": (
        traceback(LOST_PEER, 1) + DEEPSPEED_EXIT.format(-9),
        answer("failed", "killed", suspects=[0]),
    ),
    # Whom the others waited for.
    "one silent rank, with no tags": (
        "".join(OLD_TIMEOUT.format(rank, 1800001) for rank in (0, 1, 3)) + torchrun({0: -6}),
        answer("hung", "absent", [2]),
    ),
    "several silent ranks": (timeouts(0, 1) + torchrun({0: -6}), answer("hung", "absent", suspects=[2, 3])),
    "a job of unknown size": (timeout(1), answer("hung", "absent", suspects=[0])),
    "counts that show who was behind": (
        timeout(0) + dump_signal(1, 6) + dump_signal(2, 5) + torchrun({2: -6}),
        answer("hung", "absent", [2]),
    ),
    "only the news of a timeout": (dump_signal(1, 5) + torchrun({1: -6}), answer("hung", suspects=[1])),
    "a frozen watchdog": (
        "[rank1]:[F404 23:52:16.8 P.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n" + torchrun({1: -6}),
        answer("hung", suspects=[1]),
    ),
    "monitored_barrier's word": (
        traceback("RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 9 ms", 0) + torchrun({0: 1}),
        answer("hung", "absent", suspects=[2, 3]),
    ),
    "all ranks in one call": ("world_size=3\n" + timeouts(0, 1, 2), answer("hung", "transport")),
    "all ranks of one node in one call": (timeouts(0, 1, 2, 3) + torchrun({0: -6}), answer("hung")),
    "one rank a call ahead": (timeouts(0, 1) + timeout(2, number=7), answer("hung", suspects=[2])),
    "different sizes": (timeouts(0, 1) + timeout(2, elements=9), answer("hung", "mismatch", [2])),
    "a tie": (timeout(0) + timeout(1, op="BROADCAST"), answer("hung", "mismatch", [0, 1])),
    "a tie that unheard ranks could break": (
        timeout(0) + timeout(1, op="BROADCAST") + torchrun({0: -6}),
        answer("hung", "mismatch", suspects=[0, 1]),
    ),
    "a send and its receive": (timeout(0, op="SEND") + timeout(1, op="RECV"), answer("hung")),
    "different calls in different groups": (
        timeout(0, group="1") + timeout(1, op="BROADCAST", group="2", group_rank=0),
        answer("hung"),
    ),
    "a dump that a user asked for": ("[rank0]:[E404 P.cpp:1] ProcessGroupNCCL preparing to dump debug info\n", UNKNOWN),
    "counts of mere progress": (
        "[rank0]:[I404 P.cpp:1] [PG ID 0 Rank 0] last enqueued work: 5\n" + traceback(rank=1),
        raised(1),
    ),
    # Finishing.
    "DeepSpeed's word of every rank": (
        "dist_world_size=2\n" + DEEPSPEED_DONE.format(5) + DEEPSPEED_DONE.format(6),
        answer("finished"),
    ),
    "DeepSpeed's word of one rank": ("dist_world_size=2\n" + DEEPSPEED_DONE.format(5), UNKNOWN),
    # Runs.
    "a restart that goes on": (traceback(rank=0) + failure({0: 1}) + steps(50), UNKNOWN),
    "a restart that fails": (
        traceback(rank=0)
        + failure({0: 1})
        + traceback(rank=1)
        + torchrun({1: 1}, pids_from=200).replace(" 199 ", " 99 "),
        raised(1),
    ),
    "an appended run that goes on": (BANNER + traceback(rank=0) + torchrun({0: 1}) + BANNER + steps(3), UNKNOWN),
    "an appended run with no banner": (
        traceback(rank=0) + torchrun({0: 1}) + torchrun({1: -9}, pids_from=200),
        answer("failed", "killed", [1]),
    ),
    "a requeued job": (cancelled() + traceback(rank=1) + torchrun({1: 1}, time="0405 08:00:00"), raised(1)),
    "two nodes whose launchers have one pid": (
        traceback(rank=1) + torchrun({1: 1}) + traceback(LOST_PEER, 6) + torchrun({2: 1}, first_rank=4),
        raised(1),
    ),
    # Other tools.
    "py-spy's stacks": (log_texts.PY_SPY, answer("hung", "absent", suspects=[1])),
    "py-spy's stacks of a rank at work": (
        spied(1, *IN_ALL_REDUCE) + spied(2, *IN_ALL_REDUCE) + spied(3, "forward (model.py:3)", state="active"),
        answer("unknown", suspects=[2]),
    ),
    "the debug server's stacks": (log_texts.DEBUG_SERVER, answer("hung", "absent", suspects=[1])),
    "RAS on a group": (log_texts.RAS, answer("unknown", "absent")),
}


@pytest.fixture
def verdict_on(tmp_path):
    def judge(*texts, **named):
        files = {f"node{number}.log": text for number, text in enumerate(texts)} | named
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Verdict(judge_logs([tmp_path / name for name in files]).judgement, {})

    return judge


@pytest.mark.parametrize("name", RULES)
def test_rule(name, verdict_on):
    text, expected = RULES[name]
    verdict = verdict_on(text)
    assert (verdict.state, verdict.cause, verdict.culprits, verdict.suspects) == expected, verdict


def test_the_error_of_a_dataloader_worker_is_at_its_own_line(verdict_on):
    nested = "KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal " + traceback(line=3, caught_in="get")
    assert verdict_on(traceback(nested, rank=1)).summary == "FAILED: rank 1 raised KeyError: 'bird' (train.py:3)."


def test_a_crash_has_faulthandlers_line(verdict_on):
    dump = 'Current thread 0x7f (most recent call first):\n  File "/w/train.py", line 8 in step\n\n'
    assert verdict_on(dump + torchrun({1: -11})).summary == "FAILED: rank 1 was killed by SIGSEGV (train.py:8)."


def test_an_exit_with_no_traceback_has_the_last_lines(verdict_on):
    verdict = verdict_on("train.py: error: unrecognized arguments\n" + torchrun({0: 2}))
    assert "line 1: train.py: error: unrecognized arguments" in verdict.findings[0]["evidence"]


def test_alike_tracebacks_are_told_once(verdict_on):
    verdict = verdict_on("".join(traceback(f"KeyError: {rank}", rank) for rank in range(12)))
    assert verdict.summary == "FAILED: all 12 ranks raised KeyError: 0 (train.py:12)."
    assert verdict.findings[0]["evidence"][1] == "also at lines 8, 12, 16, 20, 24, 28, 32, 36 and 3 more"


def test_it_says_which_ranks_it_cannot_show(verdict_on):
    assert "No line is known to be from ranks 0-3." in str(
        verdict_on(traceback(rank=5) + torchrun({1: 1}, first_rank=4))
    )


def test_stacks_show_where_the_absent_rank_stood(verdict_on):
    verdict = verdict_on(timeouts(0, 2) + torchrun({0: -6}, workers=3, late={1: -15, 2: -15}), log_texts.PY_SPY)
    assert (verdict.culprits, verdict.where[0]["rank"], verdict.where[0]["line"]) == ([1], 1, 13)


def test_a_log_gives_ras_its_global_ranks(verdict_on):
    verdict = verdict_on(timeouts(0, 1) + torchrun({0: -6}, first_rank=4, pids_from=200, late={1: -15}), log_texts.RAS)
    assert verdict.findings[1]["summary"].startswith("Rank 5 has launched 100 collectives")


def test_an_xid_is_told_beside_the_failure(verdict_on):
    verdict = verdict_on(ABORT + torchrun({1: -6}), log_texts.XID)
    assert verdict.culprits == [1]
    assert "fell off the bus (Xid 79)" in verdict.findings[1]["summary"]


@pytest.mark.parametrize(
    "files",
    [
        {"slurm-7.out": traceback(rank=0), "slurm-8.out": traceback(rank=1), "slurm-7.err": steps(1)},
        {
            "a.log": torchrun({0: -9}),
            "b.log": traceback(rank=1) + torchrun({1: 1}, pids_from=200, time="0404 23:59:00"),
        },
        {"a.log": cancelled(time="2026-04-01T10:00:00"), "b.log": traceback(rank=1) + torchrun({1: 1})},
    ],
)
def test_of_two_jobs_the_last_is_judged(files, verdict_on):
    verdict = verdict_on(**files)
    assert verdict.culprits == [1]
    assert "several jobs" in verdict.summary
    assert f"Left out: {next(iter(files))}" in str(verdict)


def test_of_torchruns_attempts_the_last_is_judged(verdict_on):
    verdict = verdict_on(**{"attempt_0/0/stderr.log": traceback(rank=0), "attempt_1/1/stderr.log": traceback(rank=1)})
    assert verdict.culprits == [1]
    assert "last of several attempts" in verdict.summary


def test_a_syntax_error_is_at_its_own_line(verdict_on):
    verdict = verdict_on(traceback('  File "/w/model.py", line 7\nSyntaxError: invalid syntax') + torchrun({0: 1}))
    assert verdict.summary == "FAILED: rank 0 raised SyntaxError: invalid syntax (model.py:7)."


def test_ctrl_c_shows_where_the_ranks_stood(verdict_on):
    stacks = "".join(traceback("KeyboardInterrupt", rank, line=13 if rank == 1 else 14) for rank in range(3))
    verdict = verdict_on("Received Signals.SIGINT death signal, shutting down workers\n" + stacks)
    assert (verdict.cause, verdict.culprits) == ("terminated", [])
    assert [(each["rank"], each["line"]) for each in verdict.where] == [(1, 13), (0, 14)]


def test_a_failure_with_no_summary_may_have_been_restarted(verdict_on):
    assert "or torchrun restarted the job" in str(verdict_on(traceback(rank=0) + failure({0: 1}) + steps(3)))
