"""`demo`: a real 4-rank torchrun job with a fault, which ends when its owner does."""

import atexit
import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

from dbgext import launch
from dbgext.job import Job
from dbgext.options import Option
from dbgext.protocol.errors import DbgextError

NAME_PREFIX = "demo-"
# Each scenario's cause, which tells when the job has reached its fault.
SCENARIOS = {
    "mismatch": "mismatch",
    "deadlock": "deadlock",
    "dataloader": "absent",
    "straggler": "straggler",
    "startup": "startup",
    "uneven": "mismatch",
}
_SCRIPTS = Path(__file__).parent / "demos"
_START_TIMEOUT_S = 180

_running = contextlib.ExitStack()
atexit.register(_running.close)


def start(
    scenario: Annotated[str, Option("the fault to show", choices=tuple(SCENARIOS), is_positional=True)] = "mismatch",
    *,
    stop: Annotated[bool, Option("end the demo that this notebook or program started")] = False,
) -> Job | None:
    """Start a real 4-rank job with a fault, to try dbgext on."""
    if scenario not in SCENARIOS:
        raise DbgextError(f"There is no demo {scenario!r}. Choose from {', '.join(SCENARIOS)}.")
    _running.close()
    if stop:
        return None
    if not importlib.util.find_spec("torch"):
        raise DbgextError("The demo runs a real job, and torch is not installed here. Run `pip install torch`.")
    try:
        return _launch(scenario)
    except BaseException:
        _running.close()
        raise


def _launch(scenario: str) -> Job:
    name = f"{NAME_PREFIX}{scenario}-{os.urandom(2).hex()}"
    folder = Path(_running.enter_context(tempfile.TemporaryDirectory(prefix="dbgext-demo-")))
    shutil.copy(_SCRIPTS / f"{scenario}.py", folder / "train.py")
    environment = launch.job_environment(name) | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, str(_SCRIPTS / "guard.py"), *torchrun, "--nproc-per-node", "4", "train.py"]
    log = folder / "log"
    with log.open("wb") as output:
        guard = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    _running.callback(guard.communicate, b"\n")
    print(f"Starting a 4-rank job with the fault {scenario!r}…", flush=True)
    deadline = time.monotonic() + _START_TIMEOUT_S
    while guard.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
        if (
            "READY" in log.read_text(errors="replace")
            and (job := Job.connect(name)).diagnose().cause == SCENARIOS[scenario]
        ):
            return job
    raise DbgextError(f"The demo did not reach its fault. Its log ends:\n{log.read_text(errors='replace')[-1500:]}")


def tour(scenario: str, keep: bool) -> None:
    """The demo in a terminal: start it, show what dbgext finds, and end it."""
    job = start(scenario)
    assert job
    with _running:
        verdict = job.diagnose()
        verdict.for_the_terminal("")
        by = "lag" if verdict.state == "slow" else "mismatch"
        results = {
            "stacks": job.stacks(),
            "collectives": job.collectives(),
            f"heatmap --by {by}": job.heatmap(by=by),
            "diagnose": verdict,
        }
        for command, result in results.items():
            print(f"\n$ dbgext {command}\n{result}", flush=True)
        if keep:
            print(f"\nThe job {job.name} runs until Ctrl-C. Try dbgext on it from another terminal.", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(86400)
        else:
            print("\nThe demo ends now. With --keep it stays, for you to try the verbs on.")
