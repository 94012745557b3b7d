"""Lines as torch and the launchers print them, from which a test puts a log together."""

TORCH = "/venv/lib/python3.11/site-packages/torch"
BANNER = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.1]:5"
GLOO_TIMEOUT = "RuntimeError: Timed out waiting 1000ms for recv operation to complete"
XID = "[81.2] NVRM: Xid (PCI:0000:19:00): 79, pid=101, name=python, GPU has fallen off the bus.\n"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def traceback(error="KeyError: 'bird'", rank=None, line=12, caught_in="<module>"):
    text = (
        f'Traceback (most recent call last):\n  File "/w/train.py", line {line}, in {caught_in}\n    step()\n{error}\n'
    )
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def steps(count):
    return "".join(f"step {number}: loss 0.5\n" for number in range(count))


def timeout(rank, number=6, op="ALLREDUCE", elements=64, group="0", group_rank=None):
    place = rank if group_rank is None else group_rank
    head = f"[rank{rank}]:[E404 23:52:16.8 ProcessGroupNCCL.cpp:607]"
    return (
        f"{head} [Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, "
        f"NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000) ran for {600_000 + rank} milliseconds before "
        f"timing out.\n{head} [PG ID 1 PG GUID {group} Rank {place}]  failure detected by watchdog at work "
        f"sequence id: {number} PG status: last enqueued work: {number}, last completed work: {number - 1}\n"
    )


def dump_signal(rank, enqueued):
    return (
        f"[rank{rank}]:[E404 23:52:17.8 ProcessGroupNCCL.cpp:1982] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        f"Received a dump signal due to a collective timeout from  rank 0. Last enqueued NCCL work: {enqueued},\n"
    )


def failure(codes, workers=4, pids_from=100, time="0404 23:53:00"):
    """torchrun's end of an attempt. `codes` has the status of each local rank that ended by itself."""
    head = f"{time}.000000 {pids_from - 1} {TORCH}/distributed/elastic/multiprocessing/api.py:897]"
    alive = [local for local in range(workers) if local not in codes]
    stops = "".join(f"W{head} Sending process {pids_from + local} closing signal SIGTERM\n" for local in alive)
    local, code = next(iter(codes.items()))
    return (
        f"{stops}E{head} failed (exitcode: {code}) local_rank: {local} (pid: {pids_from + local}) of binary: python\n"
    )


def torchrun(codes, workers=4, first_rank=0, pids_from=100, time="0404 23:53:00", late=None):
    """With its summary. `late` has the status of ranks that it had begun to stop."""
    root, *others = (
        f"[{local}]:\n  host      : n{first_rank}\n  rank      : {first_rank + local} (local_rank: {local})\n"
        f"  exitcode  : {code} (pid: {pids_from + local})\n"
        for local, code in (codes | (late or {})).items()
    )
    return (
        failure(codes, workers, pids_from, time)
        + f'Traceback (most recent call last):\n  File "{TORCH}/distributed/run.py", line 9, in <module>\n'
        + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \ntrain.py FAILED\nFailures:\n"
        + f"{''.join(others)}Root Cause (first observed failure):\n{root}"
    )


def cancelled(job=7, reason=" DUE TO TIME LIMIT", time="2026-04-04T23:59:00"):
    return f"slurmstepd: error: *** JOB {job} ON n0 CANCELLED AT {time}{reason} ***\n"


def spied(pid, *frames, state="idle"):
    head = f'Process {pid}: python train.py\nPython v3.11.2 (/bin/python)\n\nThread {pid} ({state}): "MainThread"\n'
    return head + "".join(f"    {frame}\n" for frame in frames)


IN_ALL_REDUCE = ("all_reduce (torch/distributed/distributed_c10d.py:2806)", "<module> (train.py:14)")
PY_SPY = (
    spied(99, "launch_agent (torch/distributed/launcher/api.py:260)")
    + spied(100, *IN_ALL_REDUCE)
    + spied(101, "get (queue.py:171)", "<module> (train.py:13)")
    + spied(102, *IN_ALL_REDUCE)
)
DEBUG_SERVER = (
    "=== Rank 0: http://n0:1 ===\nThread 0x7f (most recent call first):\n"
    f'  File "{TORCH}/distributed/distributed_c10d.py", line 9 in barrier\n'
    '  File "/w/train.py", line 14 in <module>\n=== Rank 1: http://n0:2 ===\nError: 408\n'
)
RAS = """NCCL version 2.28.9

      2          4            1          8        8

Communicators... (0.001s)
    0         2         1         4         4         8   RUNNING  MISMATCH

#0-1 (f31e5874c3f25459) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 101
  Rank 1 has launched up to operation 100 -- GPU 0 managed by process 201 on node 10.0.0.2
"""
OF_EVERY_KIND = (
    BANNER
    + prefixed("0: [default1]:", traceback(rank=1))
    + timeout(0)
    + dump_signal(2, 5)
    + torchrun({1: 1}, workers=3)
    + "srun: error: n0: tasks 0-1: Killed\n"
    + cancelled()
    + XID
)
