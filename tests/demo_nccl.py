"""`make demo-nccl`: a job of the zoo on emulated GPUs, and what dbgext finds in it."""

import sys
import tempfile
from pathlib import Path

from dbgext.frontends.demo import show_findings
from tests.answers import ZOO
from tests.harness import jobs_in

if __name__ == "__main__":
    if not (job := ZOO.get(sys.argv[1])):
        sys.exit(
            f"The zoo has no {sys.argv[1]}. Set JOB to one of {', '.join(name for name in ZOO if 'nccl' in name)}."
        )
    print(f"Starting tests/{job.name}.py on {job.truth['nproc']} emulated GPUs…", flush=True)
    with tempfile.TemporaryDirectory() as folder, jobs_in(Path(folder)) as jobs:
        running = job.start(jobs)
        running.verdict_when(lambda verdict: verdict.state == job.truth["state"])
        show_findings(running.connect())
