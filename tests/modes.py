"""Running `slow/training_modes.py` with `--numerics` and without dbgext, side by side."""

import sys

from tests.harness import TESTS


def differences_by_mode(jobs, steps, backend):
    """For each mode, which of its losses, graph breaks, compiled frames and warnings are not as without dbgext."""
    script, preload = TESTS / "slow/training_modes.py", {"PRELOAD": "torch._dynamo"}
    runs = [
        jobs.start(script, options=["--numerics"], env=preload, arguments=["checked", steps, backend], name="modes"),
        jobs.spawn([sys.executable, TESTS / "fork_launcher.py", 2, script, "bare", steps, backend], env=preload),
    ]
    for run in runs:
        assert run.process.wait(3000) == 0, run.log[-3000:]
    assert "dbgext" not in runs[0].log, runs[0].log
    found = {}
    for rank in range(2):
        lines = ((jobs.folder / f"{run}{rank}").read_text().splitlines() for run in ("checked", "bare"))
        for checked, bare in zip(*lines, strict=True):
            mode, _, what = checked.partition(":")[0].rpartition(" ")
            # A hook that the compiler traces can save it a frame.
            is_alike = int(checked.split()[-1]) <= int(bare.split()[-1]) if what == "frames" else checked == bare
            found.setdefault(mode, set()).update([] if is_alike else [what])
    return {mode: sorted(differences) for mode, differences in found.items()}
