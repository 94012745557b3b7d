"""Find the rank and line at fault in a hung or slow distributed PyTorch job.

Every rank imports this module, so it loads nothing until a function is called: not even `__future__`, since the job may
have a module of any name.
"""

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.version import __version__ as __version__

TYPE_CHECKING = False  # Spares each Python process under `dbgext run` the import of typing.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from os import PathLike
    from typing import TypeVar

    from IPython.core.interactiveshell import InteractiveShell

    from dbgext.job import Job
    from dbgext.results.base import Table

    Function = TypeVar("Function", bound=Callable[..., object])

__all__ = ["DbgextError", "connect", "demo", "handler", "jobs", "start"]


def connect(
    target: "str | PathLike[str] | Sequence[str] | None" = None, timeout: float = 10.0, *, via: str | None = None
) -> "Job":
    """Connect to this user's only live job, or to a target.

    That is a job's name; `host:port` of a rank or of the store; a host list; the URL of torch's debug front end, or
    a list of its ranks' URLs; a log (`-` for standard input), recorder dump, profiler trace or snapshot; or a folder,
    glob, zip, tar or tar.gz that mixes those.

    `timeout` is how long each rank has to answer, in seconds, unless a verb is given its own. `via` is the
    `host:port` of one rank, through which all others are reached.
    """
    from dbgext.job import Job

    return Job.connect(target, timeout, via=via)


def jobs(ended: bool = False) -> "Table":
    """List this user's live jobs, and with `ended` the others too."""
    from dbgext.job import Job

    return Job.jobs(ended)


def demo(scenario: str = "mismatch", *, stop: bool = False) -> "Job | None":
    """Start a real 4-rank job with a fault and connect to it. It ends with `stop`, or with this process."""
    from dbgext.frontends.demo import Demo
    from dbgext.job import Job

    return Demo(Job.connect).start(scenario, stop=stop)


def start(name: str | None = None, *, bind: str | None = None, read_only: bool = False) -> None:
    """Make this rank debuggable, as `dbgext run` does. Call it before or after `init_process_group`.

    Further calls do nothing. A failure is one warning on stderr, never an exception.
    """
    from dbgext.agent import own_imports

    own_imports.load(lambda: __import__("dbgext.agent.startup"))
    from dbgext.agent import startup

    startup.arm(name=name, bind=bind, read_only=read_only)


def handler(function: "Function") -> "Function":
    """Let `call NAME key=value` run this function in the rank. It runs on a thread of the agent, beside the job."""
    from dbgext.agent import registered

    registered.handlers[function.__name__] = function
    return function


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from dbgext.frontends import magics
    from dbgext.job import Job

    magics.register(shell, Job)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """`%reload_ext` calls this first."""
    from dbgext.frontends import magics

    magics.forget_chosen_job(shell)
