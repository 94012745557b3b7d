"""Forgetting the jobs that ended long ago."""

import contextlib
import math
import shutil
import time

from dbgext.protocol.client import Client
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.process import Process
from dbgext.protocol.registry import BOXES, DUMPS, KEEP_ENDED_S, Registry
from dbgext.protocol.secret import load_secret, token_copies
from dbgext.protocol.survivors import ping_launches

_KEEP_UNKNOWN_S = 90 * 86400
_PING_TIMEOUT_S = 1.0  # The job's start waits for it, once.
_MOST_PINGED = 8


def prune(registry: Registry) -> None:
    for copy in token_copies(registry.folder):
        with contextlib.suppress(OSError):
            if time.time() - copy.stat().st_mtime > KEEP_ENDED_S:
                copy.unlink()
    doubtful: dict[str, list[Process]] = {}
    for job in registry.names():
        with contextlib.suppress(OSError, DbgextError):
            if (age := registry.untouched_for(job)) <= KEEP_ENDED_S:
                _prune_earlier_runs(registry, job)
            else:
                alive = [process for process in registry.processes(job) if process.may_be_alive()]
                if not alive:
                    registry.forget(job)
                elif not any(_must_be_kept(process, age) for process in alive):
                    doubtful[job] = alive[:: len(alive) // _MOST_PINGED + 1]
    if not doubtful:
        return
    # On other hosts. A scheduler kills the sidecars too, and then nobody notes the exits.
    with contextlib.suppress(OSError, DbgextError):
        sample = [process for some in doubtful.values() for process in some]
        launches = ping_launches(Client(load_secret(registry.folder)), sample, _PING_TIMEOUT_S)
        # A locked one that still ran would have renewed its note, if its release does that.
        would_have_renewed = {process.launch for process in sample if process.renews_note}
        may_run = launches.answering | (launches.locked - would_have_renewed)
        for job, some in doubtful.items():
            if may_run.isdisjoint(process.launch for process in some):
                registry.forget(job)


def _prune_earlier_runs(registry: Registry, job: str) -> None:
    """A name that is used again is never forgotten, but what its earlier runs left is."""
    folder = registry.folder_of(job)
    left = [*folder.glob(f"{BOXES}/*"), *folder.glob(f"{DUMPS}-*")]
    old = [each for each in left if time.time() - each.stat().st_mtime > KEEP_ENDED_S]
    # A job that has run for a week still needs the folder of its dumps.
    began = (
        min((each.started for each in registry.processes(job) if each.may_be_alive()), default=math.inf) if old else 0
    )
    for each in old:
        if each.stat().st_mtime < began:
            shutil.rmtree(each)


def _must_be_kept(process: Process, age: float) -> bool:
    """It runs here; or it could neither answer from where it is, nor has a release that renews its note."""
    return process.is_local or (process.is_out_of_reach() and not process.renews_note and age < _KEEP_UNKNOWN_S)
