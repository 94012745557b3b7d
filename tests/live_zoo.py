"""Verdicts on the zoo's jobs as they run. `make zoo` runs all, and prints a table of right and wrong."""

import os
import sys
import tempfile
import time
from pathlib import Path

import pytest
from rich.console import Console

from dbgext.sources import census
from dbgext.views import terminal
from tests.answers import ENDED, chosen
from tests.harness import jobs_in

WATCH_S = 4.5  # Over twice the shortest standstill that counts as a hang.


def judge_live(job, running):
    """The verdict comes to the truth, accuses nobody else on its way, and stays there."""
    until = time.monotonic() + WATCH_S
    is_healthy = job.truth["state"] == "healthy"
    for verdict in running.verdict_when(lambda v: time.monotonic() > until if is_healthy else job.is_answered_by(v)):
        job.check_on_the_way(verdict)
    job.check(verdict := running.connect().diagnose())
    with pytest.MonkeyPatch.context() as patch:  # As a large job is asked: through relays, for digests.
        patch.setenv("DBGEXT_DIRECT_RANKS", "0")
        patch.setattr(census, "_RARE", 0)
        large = running.connect().diagnose()
        assert job.is_answered_as_large_by(large), f"as a large job: {large.summary}"
    return verdict


def judge_ended(job, running):
    """The job's stderr has been told too. The emulator's environment has only the rank side, which tells less."""
    job.check(verdict := running.connect().diagnose())
    is_told = verdict.state != "finished" and "Ctrl-C" not in verdict.summary and "killed_after" not in job.truth
    told = "FAILED. On this host" if '"nccl"' in job.script.read_text() else verdict.summary
    assert running.log.count(f"dbgext: {told}") == is_told, running.log[-400:]
    return verdict


def main(words):
    rows = []
    for job in chosen(words):
        expected = " ".join(str(value) for value in job.expected.values() if value)
        with tempfile.TemporaryDirectory() as folder, jobs_in(Path(folder)) as jobs:
            try:
                if job.name in ENDED:
                    verdict = judge_ended(job, job.run_to_its_end(jobs))
                else:
                    verdict = judge_live(job, job.start(jobs))
                rows.append((job.name, expected, "right", verdict.summary))
            except AssertionError as error:
                rows.append((job.name, expected, "WRONG", str(error)[:400]))
        print(job.name, rows[-1][2], file=sys.stderr, flush=True)
    wrong = [row[2] == "WRONG" for row in rows]
    Console(width=None if os.isatty(1) else 200).print(terminal.table(("job", "answer", "", "verdict"), rows, wrong))
    print(f"{wrong.count(False)} of {len(rows)} are right.")
    return any(wrong) or not rows


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
