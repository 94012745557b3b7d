"""Recorder dumps from gen_fr, read by a whole process, beside torchfrtrace."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import conclude, measured, report, scratch_jobs, seconds
from tests.harness import DBGEXT, TESTS

CULPRIT = 3  # As gen_fr has it by default.


def generated(jobs, ranks, entries, layout):
    folder = jobs.folder / f"{layout}-{ranks}-{entries}"
    options = ["--ranks", ranks, "--entries", entries, "--layout", layout, "--culprit", CULPRIT]
    measured([sys.executable, TESTS / "gen_fr.py", folder, *options])
    (folder / "truth.txt").unlink()
    return folder


def diagnose(folder):
    return [*DBGEXT, "diagnose", "--job", folder, "--json"]


def diagnosed(folder):
    took, memory, text = measured(diagnose(folder))
    assert json.loads(text)["culprits"] == [CULPRIT]
    return took, memory


def timed(command):
    """Without sampling its memory, which takes a share of the cores."""
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def against_torchfrtrace(jobs):
    folder = generated(jobs, 256, 2000, "tp8dp")
    peer = [Path(sys.executable).with_name("torchfrtrace"), folder, "--prefix", "nccl_trace_rank_"]
    memory, their_memory = diagnosed(folder)[1], measured(peer)[1]
    turns = [(statistics.median(timed(diagnose(folder)) for _ in range(3)), timed(peer)) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    figure = f"{ours:.2f} s and {memory:.0f} MB against {theirs:.1f} s and {their_memory:.0f} MB, {theirs / ours:.1f}×"
    report("diagnose on 256 dumps, against torchfrtrace", figure, "25×", theirs >= 25 * ours)


def many(jobs):
    took, memory = diagnosed(generated(jobs, 1024, 2000, "dp"))
    report("diagnose on 1,024 dumps", f"{memory:.0f} MB, {took:.1f} s", "500 MB", memory <= 500)


def growth(jobs):
    small = generated(jobs, 32, 200, "tp8dp")
    for what, large in {
        "ranks": generated(jobs, 320, 200, "tp8dp"),
        "entries": generated(jobs, 32, 2000, "tp8dp"),
    }.items():
        for verb in ("diagnose", "heatmap", "collectives", "ranks"):
            before, after = (measured([*DBGEXT, verb, "--job", folder]) for folder in (small, large))
            ratios = after[0] / before[0], after[1] / before[1]
            figure = "{:.1f}× the time, {:.1f}× the memory".format(*ratios)
            report(f"{verb} on dumps, ten times the {what}", figure, "12×", max(ratios) <= 12)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["against_torchfrtrace", "many", "growth"]:
        with scratch_jobs() as scratch:
            globals()[part](scratch)
    conclude()
