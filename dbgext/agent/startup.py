"""Deciding when a process is a rank: at once if its environment says so, or else when it enters init_process_group.

Every Python process under `dbgext run` imports this, so the rest of the agent loads only when it is needed.
"""

from __future__ import annotations

import os
import sys

from dbgext.agent import settings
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
        settings.given.update({settings.NAME: name or "", settings.BIND: bind or ""})
        settings.given[settings.READ_ONLY] = "1" if read_only else ""
        after_import("torch.distributed", _watch_distributed)
        after_import("torch.multiprocessing.spawn", _watch_spawn)
        after_import("torch.autograd.profiler", _watch_profilers)
        if settings.looks_like_a_rank():
            _start_from_environment()
    except Exception as error:
        warn_once(error)


def _start_from_environment() -> None:
    from dbgext.agent import lifecycle

    if lifecycle.current() is None and (claim := settings.rank_from(os.environ)):
        lifecycle.become_rank(*claim)


def _watch_distributed(_module: object) -> None:
    from dbgext.agent import groups

    groups.watch()


def _watch_profilers(module: object) -> None:
    from dbgext.agent import torch_profiler_api

    torch_profiler_api.watch_users_profilers(module)


def _watch_spawn(_module: object) -> None:
    from dbgext.agent import pauses

    pauses.watch_spawned_workers()
