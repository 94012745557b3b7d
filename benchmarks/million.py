"""From the relays' merged replies to the printed verdict and heatmap: what the notebook's machine pays for a large job.

The job is that of `tests/mesh`. One process plays its ranks and relays, and keeps their replies as text. Another, which
is measured, gets those in place of the network.
"""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dbgext.job import Job
from tests.mesh.layout import of_about
from tests.mesh.model import MeshJob
from tests.offline import OfflineSource, replies_of

TARGETS = {100_000: (0.5, 200), 1_000_000: (3, 500)}
VERBS = ("diagnose", "heatmap", "stacks", "history")
RUNS = 3


def record(job, verb, path):
    texts = []

    def keep(query, ranks):
        texts.append(replies_of(job, query, ranks))
        return texts[-1]

    getattr(Job(OfflineSource(job.size, keep), 10), verb)()
    path.write_bytes(pickle.dumps((job.size, texts)))


def play(verb, path):
    """The imports, and what the registry would tell of each rank, come before the time and count in the memory."""
    size, texts = pickle.loads(Path(path).read_bytes())
    small = MeshJob(of_about(0)._replace(tp=2, ep=2, pp=2))
    str(getattr(Job(OfflineSource(small.size, lambda *asked: replies_of(small, *asked)), 10), verb)())
    job = Job(OfflineSource(size, lambda *_: texts.pop(0)), 10)
    began = time.perf_counter()
    shown = str(result := getattr(job, verb)())
    took = time.perf_counter() - began
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([took, int(peak.split()[1]) / 1e3, getattr(result, "culprits", None), shown]))


def main(sizes):
    for size in sizes:
        job = MeshJob(of_about(size))
        for verb in VERBS:
            with tempfile.TemporaryDirectory() as folder:
                record(job, verb, path := Path(folder, "replies"))
                command = [sys.executable, "-m", "benchmarks.million", verb, path]
                runs = [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]
                received = path.stat().st_size / 1e6
            took, memory = (statistics.median(run[column] for run in runs) for column in (0, 1))
            culprits, shown = runs[0][2:]
            assert (
                culprits == job.culprits
                if verb == "diagnose"
                else verb == "history" or f"{job.layout.absent} " in shown
            )
            what, figure = (
                f"{verb}, {job.size:,} ranks",
                f"{took:.2f} s, {memory:.0f} MB, from {received:.1f} MB of replies",
            )
            if verb == "diagnose" and (target := TARGETS.get(size)):
                report(what, figure, "{} s, {} MB".format(*target), took <= target[0] and memory <= target[1])
            else:
                print(f"{what}: {figure}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        play(*sys.argv[1:])
    else:
        from benchmarks.timing import conclude, report  # It brings pytest, whose memory is not the product's.

        main(map(int, os.environ.get("SIZES", "100000 1000000").split()))
        conclude()
