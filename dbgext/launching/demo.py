"""The job of a demo: a real 4-rank torchrun job with a fault, which ends when its owner does."""

import atexit
import contextlib
import glob
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dbgext.launching.run import job_environment
from dbgext.protocol.errors import DbgextError

NAME_PREFIX = "demo-"
RANKS = 4
# Each scenario's cause, which tells when the job has reached its fault.
SCENARIOS = {
    "mismatch": "mismatch",
    "deadlock": "deadlock",
    "dataloader": "absent",
    "straggler": "straggler",
    "startup": "startup",
    "uneven": "mismatch",
    "nan": "nonfinite",
    "drift": "drift",
    "branch": "breakpoint",
}
_NEED_NUMERICS = ("nan", "drift")
_SCRIPTS = Path(__file__).parent / "demos"
_START_TIMEOUT_S = 180

_running = contextlib.ExitStack()
atexit.register(_running.close)


def stop() -> None:
    _running.close()


def is_demo(name: str) -> bool:
    """By its folder, since a user's own job may have any name."""
    return bool(_folders(name))


def end(name: str) -> None:
    """End a demo, whichever notebook or terminal started it."""
    for folder in _folders(name):
        with contextlib.suppress(OSError):  # Its owner has just ended it.
            (folder / "stop").touch()


def _folders(name: str) -> list[Path]:
    return (
        list(Path(tempfile.gettempdir()).glob(f"dbgext-{glob.escape(name)}-*")) if name.startswith(NAME_PREFIX) else []
    )


def start(scenario: str, find_cause: Callable[[str], str | None]) -> str:
    """Returns the job's name, once `find_cause(name)` shows that it has reached its fault."""
    if not importlib.util.find_spec("torch"):
        raise DbgextError("The demo runs a real job, and torch is not installed here. Run `pip install torch`.")
    try:
        return _launch(scenario, find_cause)
    except BaseException:
        stop()
        raise


def _launch(scenario: str, find_cause: Callable[[str], str | None]) -> str:
    name = f"{NAME_PREFIX}{scenario}-{os.urandom(2).hex()}"
    folder = Path(_running.enter_context(tempfile.TemporaryDirectory(prefix=f"dbgext-{name}-")))
    shutil.copy(_SCRIPTS / f"{scenario}.py", folder / "train.py")
    environment = job_environment(name, numerics=scenario in _NEED_NUMERICS, post_mortem=scenario == "nan")
    environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, str(_SCRIPTS / "guard.py"), *torchrun, "--nproc-per-node", str(RANKS), "train.py"]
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
        if "READY" in log.read_text(errors="replace") and find_cause(name) == SCENARIOS[scenario]:
            return name
    raise DbgextError(f"The demo did not reach its fault. Its log ends:\n{log.read_text(errors='replace')[-1500:]}")
