"""`dbgext run`: become the job's command, with the start-up hook on its path. Standard library only."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from dbgext.agent import forwarding, settings
from dbgext.gathering.plan import Assignment, Plan
from dbgext.launching.pruning import prune
from dbgext.protocol import procfs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.registry import Registry, check_name
from dbgext.protocol.secret import keep_copy, state_folder, token_from_environment

_BOOT = Path(__file__).parent.parent / "agent" / "boot"
_OF_A_RANK = (settings.OWNER, settings.IN_GROUP)  # A job that a rank starts with `dbgext run` is a job of its own.
_WATCHER_NEEDS = ("msgspec", "networkx", "pandas", "rich")


class CommandError(DbgextError):
    """The job's command cannot be started. The status is the one that a shell would give."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.exit_status = status


def job_environment(
    name: str | None = None,
    bind: str | None = None,
    read_only: bool = False,
    post_mortem: bool = False,
    hold: float = settings.DEFAULT_HOLD_S,
    gpu_timing: bool = False,
    numerics: bool = False,
) -> dict[str, str]:
    token = token_from_environment()  # Refuse a short one now, and not on every rank.
    if post_mortem and read_only:
        raise DbgextError("--post-mortem holds a rank for a console, which --read-only refuses. Drop one of them.")
    is_folder_chosen = os.environ.get(settings.FOLDER) or os.environ.get("XDG_STATE_HOME")
    chosen = {
        settings.LAUNCH: os.urandom(8).hex(),
        settings.NAME: None if name is None else check_name(name),
        settings.BIND: bind,
        settings.READ_ONLY: "1" if read_only else None,
        settings.POST_MORTEM: str(hold) if post_mortem else None,
        settings.NUMERICS: "1" if numerics else None,
        settings.HOLD: str(hold),
        settings.BLACK_BOX: None,
        settings.PY_SPY: os.environ.get(settings.PY_SPY)
        or shutil.which("py-spy", path=os.path.dirname(sys.executable)),
        settings.FOLDER: str(state_folder()) if is_folder_chosen else None,  # Ranks may change their working folder.
        settings.TOKEN_COPY: str(keep_copy(token, state_folder())) if token else None,
    }
    # An option that is not given may be inherited, as from an outer `dbgext run`.
    options = {variable: value or os.environ.get(variable) for variable, value in chosen.items()}
    variables = {variable: value for variable, value in options.items() if value}
    if gpu_timing:
        variables[settings.GPU_TIMING] = "1"
    path = [str(_BOOT), forwarding.path_entry(variables), os.environ.get("PYTHONPATH")]
    inherited = {variable: value for variable, value in os.environ.items() if variable not in _OF_A_RANK}
    return inherited | variables | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def leave_watcher(plan: Plan, environment: dict[str, str]) -> None:
    """Start the process that watches this launch's job, and ends when this process does."""
    if missing := [name for name in _WATCHER_NEEDS if not importlib.util.find_spec(name)]:
        raise DbgextError(f"--watch needs {', '.join(missing)}. Install dbgext without --no-deps, or drop --watch.")
    # By stdin: the command may hold a secret, such as a webhook's address.
    launch, name = environment[settings.LAUNCH], environment.get(settings.NAME)
    setup = Assignment(launch, name, plan, os.getpid(), procfs.start_ticks(os.getpid()), os.getcwd())
    command = [sys.executable, "-m", "dbgext.companion"]
    # Started elsewhere, since `-m` would let the job's own files shadow modules.
    stdin, folder = json.dumps(asdict(setup)).encode(), _BOOT.parents[2]
    if subprocess.run(command, input=stdin, stdout=2, cwd=folder, start_new_session=True).returncode:
        print("dbgext: the watcher did not start. The job runs without it.", file=sys.stderr)


def run(command: list[str], environment: dict[str, str]) -> NoReturn:
    """By exec, so that signals, stdio and the exit status are the command's own."""
    prune(Registry(state_folder()))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would pass that on.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        hint = "Put `python` before a script." if command[0].endswith(".py") else "Check its name and PATH."
        status = 127 if isinstance(error, FileNotFoundError) else 126
        raise CommandError(f"Cannot run {command[0]!r}: {error.strerror}. {hint}", status) from None
