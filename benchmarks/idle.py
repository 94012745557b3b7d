"""What dbgext costs a job that nobody looks at, and one whose console has been closed.

Step times drift by several percent within a run and between processes, which hides 1%. So three jobs (without dbgext,
with it, and with it after a console) stay alive side by side and take short turns in shuffled order. A round gives the
median ratio of neighbouring turns, and each round has fresh processes. Heartbeats go on during all turns alike, and so
are missing from those ratios: their CPU time is read from the kernel.
"""

import contextlib
import multiprocessing
import os
import random
import statistics
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import dbgext
from benchmarks.timing import conclude, report, scratch_jobs
from dbgext.protocol.consoles import Mode
from tests.harness import wait_for

ROUNDS = int(os.environ.get("ROUNDS", "16"))
TURNS = 80
STEPS = 5
KINDS = ("bare", "idle", "after")


def train(name, rank, store, pipe, variables):
    import torch
    import torch.distributed as dist

    os.environ.update(variables, RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    before = set(os.listdir("/proc/self/task"))
    if name:
        dbgext.start(name)
    agent_threads = set(os.listdir("/proc/self/task")) - before
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    model, batch, token = torch.nn.parallel.DistributedDataParallel(layers), torch.randn(64, 256), torch.ones(256)
    pipe.send(agent_threads)
    while steps := pipe.recv():
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            model(batch).sum().backward()
            dist.broadcast(token, 0)
            (dist.recv if rank else dist.send)(token, 1 - rank)
        pipe.send((time.perf_counter() - began) / steps)


class Pair:
    """A job of two ranks, each on a core of its own."""

    def __init__(self, context, jobs, name):
        variables = {"TEST_OWNER": str(jobs.folder), "DBGEXT_DIR": str(jobs.registry), "GLOO_SOCKET_IFNAME": "lo"}
        self.name, self.pipes, self.ranks = name, [], []
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = name, rank, jobs.folder / f"store-{name}", theirs, variables
            self.pipes.append(ours)
            self.ranks.append(context.Process(target=train, args=arguments))
            self.ranks[-1].start()
        self.agent_threads = [thread for pipe in self.pipes for thread in pipe.recv()]

    def begin(self, steps=STEPS):
        for pipe in self.pipes:
            pipe.send(steps)
        return self

    def step_time(self):
        return max([pipe.recv() for pipe in self.pipes])

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


def use_a_console(pair):
    lines = Path(__file__).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith(".backward()"))
    with dbgext.connect(pair.name).console(1) as pdb:
        pdb.run(f"break {__file__}:{line}"), pdb.send("continue")
        wait_for(lambda: pdb.mode == Mode.RUNNING, "the rank to go on")
        pair.begin()
        assert "model(batch)" in (stack := pdb.run("where")), stack
        pdb.run("next")
    pair.step_time()


def cpu_seconds(threads):
    return sum(int(Path(f"/proc/{thread}/schedstat").read_text().split()[0]) for thread in threads) / 1e9


def one_round(context, order):
    with scratch_jobs() as jobs, contextlib.ExitStack() as stack:
        pairs = {
            kind: stack.enter_context(contextlib.closing(Pair(context, jobs, "" if kind == "bare" else kind)))
            for kind in order.sample(KINDS, 3)
        }
        use_a_console(pairs["after"])
        for pair in pairs.values():
            pair.begin(20).step_time()
        pids = {rank.pid for rank in pairs["idle"].ranks}
        sidecars = [each for each in jobs.sidecars() if watched_pid(each) in pids]
        threads = {"agent": pairs["idle"].agent_threads, "sidecar": [t.id for s in sidecars for t in s.threads()]}
        assert all(threads.values()), threads
        before, began = {part: cpu_seconds(ids) for part, ids in threads.items()}, time.monotonic()
        turns = [{kind: pairs[kind].begin().step_time() for kind in order.sample(KINDS, 3)} for _ in range(TURNS)]
        elapsed = time.monotonic() - began
        return {part: (cpu_seconds(ids) - before[part]) / elapsed / 2 for part, ids in threads.items()} | {
            "step": statistics.median(turn["bare"] for turn in turns),
            "idle": statistics.median(turn["idle"] / turn["bare"] for turn in turns),
            "after": statistics.median(turn["after"] / turn["idle"] for turn in turns),
        }


def watched_pid(sidecar):
    return int(sidecar.environ().get("DBGEXT_OWNER", "0").split()[0])


def wrapper_seconds():
    """What the wrappers add to one step: a broadcast and a send, each awaited, around methods that do nothing."""
    import torch

    from dbgext.agent import calls

    group, tensors, options = SimpleNamespace(group_name="0"), [torch.ones(256)], SimpleNamespace(rootRank=0)
    handle = type("Work", (), {})

    def step(broadcast, send, wait):
        return min(
            timeit.repeat(
                lambda: (wait(broadcast(group, tensors, options)), wait(send(group, tensors, 1, 0))), number=5000
            )
        )

    issue, wait = (lambda *_: handle()), (lambda _: True)
    wrapped = calls._marking(issue, "broadcast"), calls._transferring(issue, "send"), calls._waiting(wait)
    return (step(*wrapped) - step(issue, issue, wait)) / 5000


def sidecar_sizes(context):
    with scratch_jobs() as jobs, contextlib.closing(Pair(context, jobs, "sized")) as pair:

        def size(when):
            megabytes = max(sidecar.memory_info().rss for sidecar in jobs.sidecars()) / 1e6
            report(f"sidecar's resident memory, {when}", f"{megabytes:.1f} MB", "at most 30 MB", megabytes <= 30)

        pair.begin(1100).step_time()
        size("idle")
        job = dbgext.connect()
        for _ in range(20):
            job.collectives(), job.stacks(), job.env(), job.net()
        size("after 20 looks at full rings")


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    context, order = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    rounds = [one_round(context, order) for _ in range(ROUNDS)]
    mean = {name: statistics.mean(each[name] for each in rounds) for name in rounds[0]}
    for name, what in (("idle", "idle dbgext ÷ none"), ("after", "after a console ÷ idle")):
        error = 2.13 * statistics.stdev(each[name] for each in rounds) / ROUNDS**0.5  # 95%, for 16 rounds.
        report(f"step time, {what}", f"{mean[name]:.4f} ± {error:.4f}", "at most 1.01", mean[name] <= 1.01)

    wrappers = wrapper_seconds()
    shares = {"agent": mean["agent"], "sidecar": mean["sidecar"], "wrappers": wrappers / mean["step"]}
    parts = ", ".join(f"{name} {share:.3%}" for name, share in shares.items())
    total = sum(shares.values())
    print(f"a step takes {mean['step'] * 1e3:.1f} ms, and the wrappers add {wrappers * 1e6:.1f} µs to it")
    report("CPU time for each rank, of one core", f"{total:.2%} ({parts})", "at most 1%", total <= 0.01)
    sidecar_sizes(context)


if __name__ == "__main__":
    main()
    conclude()
