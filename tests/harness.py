"""Starting real jobs, waiting for their signals, and leaving no process behind."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import dbgext
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder
from tests.ports import reserve_port

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SHARED = ROOT.parent / "shared"
DBGEXT = [sys.executable, "-m", "dbgext"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
EMULATOR_VENV = ROOT / ".venv-nccl"
EMULATE = [ROOT / "emulator/emulate", EMULATOR_VENV]
ONE_GPU = bool(os.environ.get("ONE_GPU"))  # Jobs that would be emulated share the machine's real GPU instead.
JOB_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
PREAMBLE = "import os, sys, time\nimport torch\nimport torch.distributed as dist\n"


def wait_for(condition, what, timeout=90):
    """The first true value of `condition()`. `what` says, if need be by being called, what did not happen."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return value


def need(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), f"the program {name}")
    return shutil.which(name)


def cli(*arguments, stdin="", env=None, timeout=90):
    environment = os.environ | (env or {})
    command = [*DBGEXT, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=timeout)


def line_of(script, mark):
    return next(number for number, line in enumerate(Path(script).read_text().splitlines(), 1) if mark in line)


class RunningJob:
    def __init__(self, name, process, log, script):
        self.name, self.process, self.log_path, self.script = name, process, log, script

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def kill_ranks(self):
        """Of a job from the fork launcher. Their sidecars live to note it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for rank in psutil.Process(self.process.pid).children():
                rank.kill()
        self.finish()

    def wait_for_log(self, text, count=1, timeout=90):
        def is_there():
            has_ended = self.process.poll() is not None
            assert self.log.count(text) >= count or not has_ended, f"the job ended without {text!r}:\n{self.log}"
            return self.log.count(text) >= count

        wait_for(is_there, lambda: f"{text!r} in the log:\n{self.log}", timeout)
        return self

    def wait_for_ranks(self, text, count, timeout=90):
        """Until that many have printed this, and have registered, which may come later."""
        self.wait_for_log(text, count, timeout)
        wait_for(lambda: len(Registry(state_folder()).processes(self.name)) >= count, "the ranks to register")
        return self

    def connect(self, **options):
        return dbgext.connect(self.name, **options)

    def verdict_when(self, is_final):
        """Diagnose until the verdict is final. Returns the verdicts on the way too, which must not be wrong either."""
        verdicts, registry = [], Registry(state_folder())
        # A rank may print before its sidecar has registered it.
        wait_for(lambda: any(map(registry.processes, [self.name] if self.name else registry.names())), "the job")

        def look():
            verdicts.append(self.connect().diagnose())
            return is_final(verdicts[-1])

        wait_for(look, lambda: f"a final verdict. The last:\n{verdicts[-1]}\n{self.log}", timeout=40)
        return verdicts

    def wait_until_hung(self):
        self.wait_for_log("READY")
        return self.verdict_when(lambda verdict: verdict.state == "hung")[-1]

    def finish(self):
        return self.process.wait(90)


class Jobs:
    """Jobs with a registry of their own. Its path in their environment marks every process that they start."""

    def __init__(self, folder):
        self.folder, self.registry = folder, folder / "registry"
        self.dbgext = DBGEXT  # The command that `start` uses.
        self._started = []
        self._held = contextlib.ExitStack()

    def port(self):
        """Kept for these jobs until they are closed."""
        return self._held.enter_context(reserve_port()).getsockname()[1]

    def socket_folder(self):
        """For Unix sockets, whose paths are limited to 107 bytes."""
        return self._held.enter_context(tempfile.TemporaryDirectory())

    def write(self, source, name="train.py"):
        path = self.folder / name
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, script, nproc=2, *, torchrun=False, options=(), env=None, name=None, arguments=(), emulated=False):
        """`script` is a path, or source that follows the usual imports. `emulated` gives it GPUs."""
        if isinstance(script, str):
            script = self.write(PREAMBLE + textwrap.dedent(script), f"train{len(self._started) or ''}.py")
        if emulated and ONE_GPU:
            emulated, torchrun = False, True
            env = {"PYTHON_EXEC": str(TESTS / "one_gpu"), "NCCL_RAS_ADDR": f"127.0.0.1:{self.port()}"} | (env or {})
        python = "python" if emulated else sys.executable
        launcher = [python, *TORCHRUN[1:], "--nproc-per-node"] if torchrun else [python, TESTS / "fork_launcher.py"]
        name = name or f"job{len(self._started)}"
        command = [*self.dbgext, "run", "--name", name, *options, "--", *launcher, nproc, script, *arguments]
        if emulated:
            command, env = [*EMULATE, python, *command[1:]], self.for_emulator() | (env or {})
        return self.spawn(command, env=env, name=name, script=script)

    def for_emulator(self):
        """Variables for a job on emulated GPUs. Its sidecars ask no RAS port but one of ours, where nothing listens."""
        need((EMULATOR_VENV / "installed").exists(), "the emulator: run `make emulator`")
        (folder := self.folder / f"emulator{len(self._started)}").mkdir()
        return {"EMULATOR_DIR": str(folder), "NCCL_RAS_ADDR": f"127.0.0.1:{self.port()}"}

    def spawn(self, command, *, env=None, name=None, script=None, **popen):
        log = self.folder / f"log{len(self._started)}"
        environment = os.environ | JOB_ENVIRONMENT | {"DBGEXT_DIR": str(self.registry)} | (env or {})
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "cwd": self.folder} | popen,
                env=environment | {"TEST_OWNER": str(self.folder)},
            )
        self._started.append(RunningJob(name, process, log, script))
        return self._started[-1]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_OWNER") == str(self.folder):
                    found.append(process)
        return found

    def sidecars(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * any(word.endswith("sidecar/__main__.py") for word in process.cmdline())
        return found

    def wait_until_gone(self):
        wait_for(lambda: not self.processes(), lambda: f"{self.processes()} to end", timeout=20)

    def kill(self, with_sidecars=False):
        sidecars = [] if with_sidecars else self.sidecars()
        doomed = [process for process in self.processes() if process not in sidecars]
        for action in (psutil.Process.suspend, psutil.Process.kill):  # So that none sees another go.
            for process in doomed:
                with contextlib.suppress(psutil.Error):
                    action(process)

    def close(self):
        try:
            # Sidecars must end by themselves. Killing goes on meanwhile, for a process that was just being started.
            wait_for(lambda: self.kill() or not self.processes(), lambda: f"{self.processes()} to end", timeout=20)
        finally:
            self.kill(with_sidecars=True)
            self._held.close()
            for job in self._started:
                job.process.__exit__(None, None, None)


@contextlib.contextmanager
def jobs_in(folder):
    jobs = Jobs(folder)
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(jobs):
        patch.setenv("DBGEXT_DIR", str(jobs.registry))
        yield jobs
