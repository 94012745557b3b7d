"""How long the user waits, on a real hung job of 8 ranks, beside a peer that does the least that could do."""

import json
import os
import subprocess
import sys

from benchmarks.timing import conclude, median_seconds, report, scratch_jobs
from tests.harness import DBGEXT, TESTS, wait_for

JOB = """
dist.init_process_group("gloo")
for step in range(2100):  # A full ring.
    dist.all_reduce(torch.ones(1))
if dist.get_rank() == 5:
    print("READY", flush=True)
    time.sleep(3600)
dist.all_reduce(torch.ones(1))
"""
FRESH_SHELL = """
import json, time, IPython
shell, times = IPython.InteractiveShell.instance(), {}
for magic, line in [("load_ext", "dbgext"), ("dist_stacks", ""), ("dist_diagnose", "")]:
    began = time.perf_counter()
    result = shell.run_line_magic(magic, line)
    shell.display_formatter.format(result)
    times[magic] = time.perf_counter() - began
assert result.culprits == [5]
print(json.dumps(times))
"""


def main():
    with scratch_jobs() as jobs:
        running = jobs.start(JOB, 8)
        running.wait_until_hung()
        job = running.connect()
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", FRESH_SHELL])) for _ in range(5)]
        first = {magic: sorted(run[magic] for run in runs)[2] for magic in runs[0]}

        py_spy = os.path.join(os.path.dirname(sys.executable), "py-spy")
        dumps = [[py_spy, "dump", "--pid", str(pid)] for pid in job.ranks().df["pid"]]
        peer = median_seconds(lambda: [subprocess.check_output(dump) for dump in dumps], 5)
        pandas = median_seconds(lambda: subprocess.check_call([sys.executable, "-c", "import pandas"]), 5)
        for what, magic, limit, beside in [
            ("%load_ext dbgext", "load_ext", 0.2, f"{first['load_ext'] / pandas:.2f}× `python -c 'import pandas'`"),
            ("first %dist_stacks", "dist_stacks", 0.5, f"{first['dist_stacks'] / peer:.2f}× py-spy on each rank"),
            ("first %dist_diagnose", "dist_diagnose", 3, f"{first['dist_diagnose'] / peer:.1f}× py-spy on each rank"),
        ]:
            report(what, f"{first[magic]:.2f} s, {beside}", f"under {limit} s", first[magic] < limit)

        def from_the_shell(*arguments):
            return subprocess.check_output([*DBGEXT, *arguments], text=True)

        took, python = (
            median_seconds(run, 9)
            for run in (lambda: from_the_shell("--help"), lambda: subprocess.check_call([sys.executable, "-c", ""]))
        )
        report("dbgext --help", f"{took:.2f} s, {took / python:.1f}× `python -c ''`", "under 0.2 s", took < 0.2)
        wait_for(lambda: job.ranks().df["idle_s"].min() >= 10, "the job to have hung for 10 s")
        assert "wait for rank 5" in from_the_shell("diagnose")
        took = median_seconds(lambda: from_the_shell("diagnose"), 9)
        report("dbgext diagnose", f"{took:.2f} s, {took / pandas:.1f}× importing pandas", "under 1 s", took < 1)

        with job.console(5) as pdb:
            pdb.wait()
            assert pdb.run("p step").endswith("2099\n")
            trip = median_seconds(lambda: pdb.run("p step"), 200)
        report("pdb command, round trip", f"{trip * 1000:.1f} ms", "under 100 ms", trip < 0.1)

    with scratch_jobs() as jobs:
        job = (
            jobs.start(TESTS / "zoo/healthy_ddp.py", 8, env={"PRELOAD": "torch._dynamo"})
            .wait_for_log("READY")
            .connect()
        )
        took = median_seconds(job.diagnose, 5)
        report("diagnose on 8 healthy ranks", f"{took:.2f} s", "under 3 s", took < 3)


if __name__ == "__main__":
    main()
    conclude()
