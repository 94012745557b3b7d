"""Runs the job on 32 emulated GPUs, and keeps how each rank stands."""

import json
import tempfile
from pathlib import Path

from tests.harness import jobs_in
from tests.mesh.layout import SMALLEST
from tests.mesh.outcome import EMULATED, outcome

with tempfile.TemporaryDirectory() as folder, jobs_in(Path(folder)) as jobs:
    running = jobs.start(Path(__file__).with_name("train.py"), SMALLEST.size, emulated=True)
    running.wait_for_log("READY", SMALLEST.size, timeout=200)
    for _ in running.verdict_when(lambda verdict: verdict.state == "hung" and len(verdict.findings) > 1):
        pass
    print(running.connect().diagnose())
    EMULATED.write_text(json.dumps(outcome(running.connect()), indent=0) + "\n")
