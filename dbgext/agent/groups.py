"""The rank's process groups, and the history of their creation, which the recorder lacks."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlsplit

from dbgext.agent import calls, lifecycle, pauses, settings, torch_api, torch_names
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.replies import Json

_creations: deque[Json] = deque(maxlen=256)
_init: Json = {}
_members: dict[str, str] = {}  # Packed once: a group can have 100,000 members.
_created: dict[str, float] = {}
_described: dict[str, Json] = {}  # Destroyed groups too: the recorder still has their entries.


def watch() -> None:
    if not torch_api.has_distributed():
        return
    torch_api.around_rendezvous(_around_rendezvous)
    if torch_names.CREATIONS.is_on_or_warn():
        torch_api.around_group_creation(_around_creation)
    pauses.watch_distributed_breakpoints()
    if claim := torch_api.default_claim():
        lifecycle.become_rank(*claim, confirmed=True)
        calls.watch()


def _around_rendezvous(call: Callable[[], Any], arguments: Json) -> Any:
    with contextlib.suppress(Exception):
        url = arguments["url"]
        query = {
            name: int(values[0]) for name, values in parse_qs(urlsplit(url).query).items() if values[0].isdecimal()
        }
        rank, world_size = (
            arguments[name]
            if arguments.get(name, -1) >= 0
            else query.get(name, settings.number(os.environ, name.upper()))
            for name in ("rank", "world_size")
        )
        if torch_names.CREATE_GROUP.find():  # Only that hook sees the end.
            _begin_init(arguments.get("timeout"))
            _init["backend"] = torch_api.backend_being_initialised()
        else:
            calls.watch()
        if rank is not None and world_size is not None:
            lifecycle.become_rank(rank, world_size, "" if url.startswith("env:") else url.partition("?")[0], True)
    return call()


def _begin_init(timeout: Any) -> None:
    _init.update(started=time.time(), timeout=timeout.total_seconds() if timeout else None, finished=None)


def _around_creation(call: Callable[[], Any], arguments: Json) -> Any:
    record: Json = {}
    with contextlib.suppress(Exception):
        record = _begin_creation(arguments)
    try:
        return call()
    finally:
        record["finished"] = time.time()


def _begin_creation(arguments: Json) -> Json:
    name, timeout = str(arguments["group_name"]), arguments.get("timeout")
    if not arguments["global_ranks_in_group"]:  # The default group. A job may destroy it and start again.
        for memory in (_creations, _members, _created, _described):
            memory.clear()
        calls.forget_groups()
        if _init.get("finished", 0) is not None:
            _begin_init(timeout)
        if arguments["group_rank"] >= 0 and str(arguments["backend"]) != "fake":
            url = torch_api.store_url(arguments["store"])
            lifecycle.become_rank(arguments["group_rank"], arguments["group_size"], url, confirmed=True)
            calls.watch()
        record = _init
        record["backend"] = str(arguments["backend"])
    else:
        record = {
            "name": name,
            "desc": arguments.get("group_desc") or "",
            "members": pack_members(arguments["global_ranks_in_group"]),
            "timeout": timeout.total_seconds() if timeout else None,
            "started": time.time(),
            "finished": None,
        }
        _creations.append(record)
    if arguments["group_rank"] is not None:
        _members.pop(name, None)
        _created[name] = time.time()
        members = record.get("members") or f"0:{arguments['group_size']}:1"
        described = {"name": name, "desc": arguments.get("group_desc") or "", "members": members, "issued": 0}
        _described[name] = described | {"backend": str(arguments["backend"]), "created": _created[name]}
    return record


def init_phase() -> str:
    """Before, in or after init_process_group."""
    return "after" if has_initialised() and _init.get("finished", 1) else "in" if _init else "before"


def backend() -> str:
    return str(_init.get("backend", ""))


def has_initialised() -> bool:
    return bool(_init.get("finished") or torch_api.is_initialised())


def issued_count() -> int:
    """A number that changes whenever this rank communicates."""
    counts = sum(torch_api.issued_count(group) for group in torch_api.groups().values())
    return counts + len(_created) + calls.transfer_count()


def describe() -> Json:
    for name, group in torch_api.groups().items():
        with contextlib.suppress(KeyError):  # Destroyed meanwhile.
            if name not in _members:
                _members[name] = pack_members(torch_api.members(group))
            _described[name] = {
                "name": name,
                "desc": getattr(group, "group_desc", ""),
                "members": _members[name],
                "backend": torch_api.backend_name(group),
                "issued": torch_api.issued_count(group),
                "created": _created.get(name, 0.0),
            }
    return {
        "groups": list(_described.copy().values()),
        "creations": [dict(record) for record in list(_creations)],
        "init": dict(_init),
    }
