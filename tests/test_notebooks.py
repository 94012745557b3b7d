"""The notebooks, and both forms of the demo."""

import os
import subprocess
import sys

import pytest

from dbgext.views.live_view import VIEW_TYPE
from tests.harness import DBGEXT, ROOT
from tests.lab import UNIX_SOCKETS

pytestmark = pytest.mark.browser

FINDS = {
    "01_tour": ["rank 2 calls all_gather", "The dashboard of demo-mismatch"],
    "02_mismatch": ["one on rank 0, another on ranks 1-3", "Wrote uneven.html"],
    "03_start_up": ["Not joined: rank 3", "['dataset/DONE', False]"],
    "04_pdb": ["SLOW: rank 3", "(Pdb) p rank\\n3", "<lambda>"],
    "05_slow_job": ["SLOW: rank 3"],
    "06_dump_files": ["rank 1 calls broadcast"],
    "07_your_own_handler": ["'batches': 9", "'True'"],
    "08_nan": ["DIVERGED: in step 40, the model's input args[0] was NaN on rank 2", "[5]"],
    "09_drift": ["rank 0 has drifted", "another on rank 0", "0.001"],
    "10_diverge": ["if loss > limit:\\n  rank 2 goes to line", "[0-3] 12", "{0: ", "(12, 5)"],
}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_and_its_results_are_static(path, jobs):
    import nbformat

    saved = jobs.folder / path.name
    saved.write_bytes(path.read_bytes())
    search_path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    options = ["--execute", "--inplace", UNIX_SOCKETS, f"--KernelManager.ip={jobs.socket_folder()}/kernel"]
    run = jobs.spawn([sys.executable, "-m", "nbconvert", *options, saved], env=search_path)
    assert run.process.wait(240) == 0, run.log
    jobs.wait_until_gone()
    cells = [cell for cell in nbformat.read(saved, 4).cells if cell.cell_type == "code"]
    assert not [output.text for cell in cells for output in cell.outputs if "UsageError" in output.get("text", "")]
    shown = str([output.get("data", {}).get("text/plain", output.get("text")) for c in cells for output in c.outputs])
    assert [text for text in FINDS[path.stem] if text not in shown] == []
    is_live = [any(VIEW_TYPE in output.get("data", {}) for output in cell.outputs) for cell in cells]
    after_a_widget = cells[is_live.index(True) :] if any(is_live) else []
    assert not [cell.source for cell in after_a_widget if "%dist_demo" in cell.source], "Run All leaves a dead widget"
    for cell in cells:
        if cell.source.startswith(("%dist_diagnose", "%dist_stacks", "%dist_collectives", "%dist_heatmap")):
            assert {"text/html", "text/plain"} <= cell.outputs[-1].data.keys()


def test_the_demo_through_the_magics(jobs):
    run = jobs.spawn([sys.executable, "-m", "IPython", "--quick", ROOT / "notebooks/demo.ipy"])
    assert run.finish() == 0, run.log
    assert "HUNG" in run.log
    assert "config = {'metrics': 'gather'}" in run.log
    assert (jobs.folder / "heatmap.html").stat().st_size > 1_000_000
    jobs.wait_until_gone()


def test_the_demo_command(jobs):
    run = jobs.spawn([*DBGEXT, "demo", "deadlock"])
    assert run.finish() == 0, run.log
    assert "ranks 1-2 wait for each other" in run.log
    jobs.wait_until_gone()


def test_a_demo_ends_when_its_owner_is_killed(jobs):
    run = jobs.spawn(
        [*DBGEXT, "demo", "dataloader", "--keep"], stdin=subprocess.DEVNULL, env={"TMPDIR": str(jobs.folder)}
    )
    run.wait_for_log("runs until Ctrl-C")
    assert "child process is at train.py" in run.log
    run.process.kill()
    jobs.wait_until_gone()
