"""What the benchmarks share: real jobs in a scratch folder, medians, and one line for each figure."""

import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.harness import ROOT, jobs_in

# As pip does for the peers. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled anew in each timed process.
compileall.compile_dir(ROOT / "dbgext", quiet=1)
_missed = []


@contextlib.contextmanager
def scratch_jobs():
    with tempfile.TemporaryDirectory() as folder, jobs_in(Path(folder)) as jobs:
        yield jobs


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_seconds(work, times):
    return statistics.median(seconds(work) for _ in range(times))


def report(what, figure, target, is_met):
    print(f"{what}: {figure} (target: {target}; {'met' if is_met else 'MISSED'})", flush=True)
    if not is_met:
        _missed.append(what)


def conclude():
    """A benchmark's last call. A miss fails it only here, so that all its figures are still taken."""
    if _missed:
        sys.exit("Missed: " + "; ".join(_missed))


def measured(command, **options):
    """A whole process's seconds, its peak memory in MB with that of its children, and its output."""
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error, OSError):
                # psutil's own list of children reads all of /proc, which would slow what is measured.
                lists = Path(f"/proc/{process.pid}/task").glob("*/children")
                children = [psutil.Process(int(pid)) for path in lists for pid in path.read_text().split()]
                peak = max(peak, sum(each.memory_info().rss for each in [process, *children]))
            time.sleep(0.03)
        took = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    assert ended[1] == 0, text[-3000:]
    return took, max(peak / 1e6, ended[2].ru_maxrss / 1e3), text
