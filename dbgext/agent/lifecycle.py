"""The life of a rank's agent: becoming a rank, forks, and the end."""

import atexit
import contextlib
import os
from dataclasses import asdict, dataclass

from dbgext.agent import settings
from dbgext.agent.identity import Identity
from dbgext.agent.link import Handler, Link
from dbgext.agent.notices import warn_once
from dbgext.protocol import procfs
from dbgext.protocol.registry import Process
from dbgext.protocol.replies import Json

_READY_WAIT_S = 10.0
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


@dataclass
class Rank:
    process: Process
    link: Link


_rank: Rank | None = None
_has_failed = False
_has_process_hooks = False


def current() -> Rank | None:
    """None in a process that is no rank, such as a DataLoader worker."""
    return _rank


def become_rank(rank: int, world_size: int, rendezvous: str = "", confirmed: bool = False) -> None:
    """Start the agent, or correct its claim. Once torch has confirmed the claim, wait until the sidecar listens."""
    global _rank, _has_failed
    if _has_failed:
        return
    try:
        if _rank is None:
            _rank = _start(rank, world_size, rendezvous)
        process = _rank.process
        if confirmed and (process.rank, process.world_size, process.confirmed) != (rank, world_size, True):
            process.rank, process.world_size, process.confirmed = rank, world_size, True
            process.master = list(Identity.of_this_process(rank, world_size, rendezvous).master())
            _rank.link.tell("claim", {"rank": rank, "world_size": world_size, "master": process.master})
        if confirmed and not _rank.link.ready.wait(_READY_WAIT_S):
            _rank.link.ready.set()
    except Exception as error:
        _has_failed = True
        warn_once(error)


def _start(rank: int, world_size: int, rendezvous: str) -> Rank:
    identity = Identity.of_this_process(rank, world_size, rendezvous)
    process, setup = identity.process(settings.get(settings.NAME)), identity.sidecar_setup()

    def configuration() -> Json:
        return {**setup, "process": asdict(process), "image": procfs.image(process.pid)}

    os.environ[settings.OWNER] = settings.owner_mark()
    if not any(variable in os.environ for variable in _RECORDER_VARIABLES):
        os.environ[_RECORDER_VARIABLES[0]] = "2000"
    link = Link(configuration, _find_handler)
    _hook_process()
    return Rank(process, link)


def _find_handler(name: str) -> Handler:
    from dbgext.agent import handlers

    return handlers.find(name)


def _hook_process() -> None:
    global _has_process_hooks
    from dbgext.agent import handlers, pauses  # noqa: F401  Now, so that no request has to import in a stuck rank.

    if not _has_process_hooks:
        _has_process_hooks = True
        os.register_at_fork(after_in_child=_after_fork)
        atexit.register(_at_exit)
        pauses.watch_breakpoints_and_crashes()


def _after_fork() -> None:
    global _rank
    if _rank:
        _rank.link.abandon()
        _rank = None


def _at_exit() -> None:
    if _rank:
        from dbgext.agent import handlers, pauses

        pauses.report_last_exception()
        with contextlib.suppress(Exception):
            details, blob = handlers.farewell()
            _rank.link.tell("farewell", details, wait=1.0, blob=blob)
        _rank.link.stop_serving()
