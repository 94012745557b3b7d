"""What the watcher costs a job that keeps both cores busy, and how soon it reports a hang.

Step times drift by more than 1%, so the cost is taken in two ways: as the ratio of neighbouring turns with the watcher
running and stopped, and as all the CPU time that is not the training's.
"""

import signal
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.timing import conclude, report, scratch_jobs
from tests.harness import DBGEXT, PREAMBLE, TESTS, wait_for

SPAN_S = 62  # With one routine diagnosis in it.
HANGS = 2
JOB = """
from torch.nn.parallel import DistributedDataParallel
dist.init_process_group("gloo")
rank = dist.get_rank()
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank % 2]])
model = DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))))
batch, token = torch.randn(64, 256), torch.ones(256)
while True:
    if rank == 0:
        sys.stdin.readline()
    dist.barrier()
    began = time.perf_counter()
    for step in range(60):
        model(batch).sum().backward()
        dist.broadcast(token, 0)
        (dist.recv if rank else dist.send)(token, 1 - rank)
    if rank == 0:
        print("took", time.perf_counter() - began, flush=True)
"""


def turn(job):
    job.process.stdin.write(b"\n")
    job.process.stdin.flush()
    # No polling meanwhile: it would compete with the job.
    return float(job.process.stdout.readline().split()[1])


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def cost():
    with scratch_jobs() as jobs:
        launch = [*DBGEXT, "run", "--", sys.executable, TESTS / "fork_launcher.py", 2]
        job = jobs.spawn([*launch, jobs.write(PREAMBLE + JOB)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        turn(job)
        watcher = jobs.spawn([*DBGEXT, "watch"]).wait_for_log("Watching").process
        ours = [psutil.Process(watcher.pid), *jobs.sidecars()]
        ranks = psutil.Process(job.process.pid).children()
        before, began = (cpu_seconds(ours), cpu_seconds(ranks)), time.monotonic()
        while time.monotonic() - began < SPAN_S:
            turn(job)
        share = (cpu_seconds(ours) - before[0]) / (cpu_seconds(ranks) - before[1])
        report("CPU time, watcher and sidecars ÷ ranks", f"{share:.4f}", "under 0.01", share < 0.01)

        ratios, began = [], time.monotonic()
        while time.monotonic() - began < SPAN_S:
            times = {}
            for number in (signal.SIGCONT, signal.SIGSTOP)[:: 1 if len(ratios) % 2 else -1]:
                watcher.send_signal(number)
                times[number] = turn(job)
            ratios.append(times[signal.SIGCONT] / times[signal.SIGSTOP])
        # Not the median: most turns have no poll in them.
        ratio, error = statistics.geometric_mean(ratios), 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        report("step time, watched ÷ not", f"{ratio:.3f} ± {error:.3f}", "under 1.01", ratio < 1.01)


def delay():
    with scratch_jobs() as jobs:
        job = jobs.start(TESTS / "stalling.py", 4, options=["--watch", "--on-hang", "date +FIRED\\ %s.%N"])
        job.wait_for_log("READY")
        (jobs.folder / "stall").touch()
        log = wait_for(lambda: "FIRED" in job.log and job.log, "the watcher").split()
        return float(log[log.index("FIRED") + 1]) - float(log[log.index("STALLED") + 1])


if __name__ == "__main__":
    cost()
    slowest = max(delay() for _ in range(HANGS))
    report("from the stall to --on-hang, snapshot saved", f"{slowest:.1f} s", "within 10 s", slowest <= 10)
    conclude()
