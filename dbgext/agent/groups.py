"""The rank's process groups, and the history of their creation, which the recorder lacks."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Literal

from dbgext.agent import calls, torch_api
from dbgext.protocol.messages.communication import SPLIT, AgentAccount, GroupCreation, GroupState, Initialisation
from dbgext.protocol.ranksets import pack_members

_creations: deque[GroupCreation] = deque(maxlen=256)
_splits: Counter[str] = Counter()
_init: Initialisation = {}
_members: dict[str, str] = {}  # Packed once: a group can have 100,000 members.
_created: dict[str, float] = {}
_described: dict[str, GroupState] = {}  # Destroyed groups too: the recorder still has their entries.


def begin_init(timeout: timedelta | None, backend: str) -> None:
    _init.update({"started": time.time(), "timeout": _seconds(timeout), "finished": None, "backend": backend})


def begin_default(timeout: timedelta | None, backend: str) -> Callable[[], None]:
    """A job may destroy its default group and start again. Returns what to call at the end."""
    for memory in (_creations, _splits, _members, _created, _described):
        memory.clear()
    if _init.get("finished", 0) is not None:  # It was given a store, and had no rendezvous.
        begin_init(timeout, backend)
    _init["backend"] = backend
    return lambda: _init.update({"finished": time.time()})


def begin_creation(
    name: str, desc: str, members: Iterable[int], timeout: timedelta | None, needs: Iterable[int] | None = None
) -> Callable[[], None]:
    """Of a group that this rank need not be in. `needs` all who must come. Returns what to call at the end."""
    creation: GroupCreation = {
        "name": name,
        "desc": desc,
        "members": pack_members(members),
        "timeout": _seconds(timeout),
        "started": time.time(),
        "finished": None,
    }
    if needs is not None:
        creation["needs"] = pack_members(needs)
    _creations.append(creation)
    return lambda: creation.update({"finished": time.time()})


def begin_split(parent: str, members: Iterable[int], timeout: timedelta | None) -> Callable[[], None]:
    """The parts of a split have names of their own, so it is known by its number among the parent's splits."""
    _splits[parent] += 1
    return begin_creation(f"{SPLIT} {_splits[parent]} of {parent}", "", members, timeout)


def join(name: str, desc: str, members: Iterable[int], backend: str) -> None:
    _members.pop(name, None)
    _created[name] = time.time()
    _described[name] = {
        "name": name,
        "desc": desc,
        "members": pack_members(members),
        "backend": backend,
        "issued": 0,
        "created": _created[name],
    }


def _seconds(timeout: timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout else None


def init_phase() -> Literal["before", "in", "after"]:
    """In relation to init_process_group."""
    return "after" if has_initialised() and _init.get("finished", 1) else "in" if _init else "before"


def backend() -> str:
    return _init.get("backend", "")


def has_initialised() -> bool:
    return bool(_init.get("finished") or torch_api.is_initialised())


def issued_count() -> int:
    """A number that changes whenever this rank communicates."""
    counts = sum(sum(torch_api.issued_counts(group).values()) for group in torch_api.groups().values())
    return counts + len(_created) + calls.transfer_count()


def collective_counts() -> dict[str, int]:
    """By group. All its members come to the same count, which sends and receives would spoil."""
    return {
        name: sum(torch_api.issued_counts(group).values()) - host_transfers_in(name)
        for name, group in torch_api.groups().items()
    }


def host_transfers_in(group: str) -> int:
    return sum(count for (name, _, _), count in calls.host_transfer_counts().items() if name == group)


def describe() -> AgentAccount:
    for name, group in torch_api.groups().items():
        with contextlib.suppress(KeyError):  # Destroyed meanwhile.
            if name not in _members:
                _members[name] = pack_members(torch_api.members(group))
            counts = torch_api.issued_counts(group)
            _described[name] = {
                "name": name,
                "desc": getattr(group, "group_desc", ""),
                "members": _members[name],
                "backend": torch_api.backend_name(group),
                "issued": sum(counts.values()),
                "issued_by": counts,
                "created": _created.get(name, 0.0),
            }
    return {
        "groups": list(_described.copy().values()),
        "creations": [record.copy() for record in list(_creations)],
        "init": _init.copy(),
    }
