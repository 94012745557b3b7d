"""Deciding when a process is a rank: at once if its environment says so, or else when it enters init_process_group.

Every Python process under `dbgext run` imports this, so the rest of the agent loads only when it is needed.
"""

import os
import sys

from dbgext.agent import forwarding, own_imports, settings
from dbgext.agent.imports import after_import
from dbgext.agent.notices import warn_once

_armed = False


def arm(name: str | None, bind: str | None, read_only: bool) -> None:
    global _armed
    if _armed:
        return
    _armed = True
    try:
        if sys.platform != "linux":
            raise OSError("Ranks are supported on Linux only.")
        forwarding.restore()
        settings.given.update({settings.NAME: name or "", settings.BIND: bind or ""})
        settings.given[settings.READ_ONLY] = "1" if read_only else ""
        after_import("torch.distributed", _watch_distributed)
        after_import("torch", _watch_steps)
        after_import("torch.multiprocessing.spawn", _watch_spawn)
        after_import("torch.autograd.profiler", _watch_profilers)
        after_import("torch.cuda.graphs", _watch_captures)
        if settings.looks_like_a_rank():
            _start_from_environment()
    except Exception as error:
        warn_once(error)


def _load_agent() -> None:
    """All of it at once, so that no request has to import: the rank may be stuck then, or dbgext upgraded."""
    if "dbgext.agent.torch_hooks" not in sys.modules:
        own_imports.load(lambda: __import__("dbgext.agent.torch_hooks"))


def _start_from_environment() -> None:
    _load_agent()
    from dbgext.agent import lifecycle, rank

    if rank.current is None and (claim := settings.rank_from(os.environ)):
        own_imports.load(lambda: lifecycle.become_rank(*claim))  # The standard library imports as it is used, too.


def _watch_distributed(_module: object) -> None:
    _load_agent()
    from dbgext.agent import torch_hooks

    torch_hooks.watch_distributed()


def _watch_steps(_module: object) -> None:
    _load_agent()
    from dbgext.agent import torch_hooks

    torch_hooks.watch_steps()


def _watch_profilers(module: object) -> None:
    _load_agent()
    from dbgext.agent import torch_profiler_api

    torch_profiler_api.watch_users_profilers(module)


def _watch_captures(module: object) -> None:
    _load_agent()
    from dbgext.agent import captures

    captures.watch(module)


def _watch_spawn(_module: object) -> None:
    _load_agent()
    from dbgext.agent import pauses

    pauses.watch_spawned_workers()
