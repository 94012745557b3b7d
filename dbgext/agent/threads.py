"""The agent's threads. `threading` does not list them, so a job that joins or counts its threads never meets one."""

import signal
import threading
from _thread import get_ident, start_new_thread
from collections.abc import Callable

from dbgext.agent.notices import warn_once

_idents: set[int] = set()


def start_thread(work: Callable[[], object]) -> int:
    return start_new_thread(_run, (work,))


def is_ours(ident: int) -> bool:
    return ident in _idents


def unlist() -> None:
    """The job's code can run on our threads, as an `eval` or a finaliser. If it logs, `threading` lists them."""
    for ident in _idents.copy():
        threading._active.pop(ident, None)  # type: ignore[attr-defined]


def forget_in_child() -> None:
    """After a fork, which leaves their ids free for the child's own threads."""
    _idents.clear()


def _run(work: Callable[[], object]) -> None:
    _idents.add(get_ident())
    try:
        # The job's signals belong to the job's threads, one that waits in sigwait too.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()
    except Exception as error:
        warn_once(repr(error))
    finally:
        unlist()
        _idents.discard(get_ident())
