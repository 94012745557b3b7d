"""What the recorder misses: sends and receives, monitored barriers, roots, and which handle is awaited.

The methods of ProcessGroup and Work are wrapped. Wrapping `dist.all_reduce` and its kin instead would break
`torch.compile(fullgraph=True)`, which knows them by identity.
"""

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any

from dbgext.agent import patching, splits, torch_api
from dbgext.protocol.messages.communication import AgentAccount, Transfer
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.places import Owner, owner_of

Method = Callable[..., Any]
_RING = 2000


class _Transfer:
    """A send or receive on gloo. It holds neither the tensor nor the handle, so it keeps nothing alive."""

    __slots__ = ("created", "dtype", "finished", "handle", "key", "ordinal", "shape", "site", "tag", "waited", "waiter")
    key: tuple[str, str, int | None]  # Group, op, and the peer's rank in the group.
    tag: int
    ordinal: int
    shape: Any
    dtype: Any
    created: float
    waited: float | None
    waiter: int | None
    finished: float | None
    handle: object
    site: StackFrame | None


@dataclass(slots=True)
class _Mark:
    op: str
    start: float
    group: str = ""
    root: int | None = None
    end: float | None = None


blocking_code: set[CodeType] = set()  # A thread whose innermost frame runs one of these waits for its peers.
held_timeout: timedelta | None = None  # Set while a peer is being debugged.
_last_poll = 0.0
_transfer_count = 0
_counts: dict[tuple[str, str, int | None], int] = {}
_device_counts: dict[tuple[str, str, int | None], tuple[int, float]] = {}  # With the time of the latest.
_barrier_counts: dict[str, int] = {}
_pending: dict[int, _Transfer] = {}
_finished: deque[_Transfer] = deque(maxlen=_RING)
_marks: deque[_Mark] = deque(maxlen=_RING)


def watch() -> None:
    group, work = torch_api.wrapped_classes()
    blocking_code.add(replace(work, "wait", _waiting(work.wait)))
    replace(work, "is_completed", _polling(work.is_completed))
    for name in ("send", "recv", "recv_anysource"):
        wrap(name, functools.partial(_transferring, name=name))
    for name in ("broadcast", "reduce", "gather", "gather_single", "scatter"):
        wrap(name, functools.partial(_marking, op=name.removesuffix("_single")))
    for name in ("all_to_all_single", "alltoall_base"):
        wrap(name, splits.noting)
    blocking_code.add(replace(group, "monitored_barrier", _marking(group.monitored_barrier, "monitored_barrier")))


def wrap(name: str, wrapping: Callable[[Method], Method]) -> None:
    """A method of ProcessGroup, if this torch has it."""
    group, _ = torch_api.wrapped_classes()
    if original := getattr(group, name, None):
        replace(group, name, wrapping(original))


def replace(owner: type, name: str, wrapper: Method) -> CodeType:
    # pybind11 takes a Python method for an override, and would call it again unless its frame has the method's name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__name__, wrapper.__qualname__ = name, f"{owner.__name__}.{name}"
    wrapper.__doc__ = getattr(owner, name).__doc__
    patching.make_opaque(wrapper)
    setattr(owner, name, wrapper)
    return wrapper.__code__


def _transferring(original: Method, name: str) -> Method:
    op, has_peer = name[:4], name != "recv_anysource"

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _transfer_count
        try:
            tensors, *numbers = (*args, *kwargs.values())
            key = self.group_name, op, numbers[0] if has_peer else None
            is_on_host = tensors[0].is_cpu
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            key = None  # A custom backend with other conventions.
        if key and not is_on_host:
            # Beforehand, since the first use of a link blocks in the call, with nothing on record.
            _device_counts[key] = _device_counts.get(key, (0,))[0] + 1, time.time()
            _transfer_count += 1
        work = original(self, *args, **kwargs)
        if key and is_on_host:
            try:
                transfer = _Transfer()
                transfer.key = key
                transfer.ordinal = _counts[key] = _counts.get(key, 0) + 1
                transfer.tag, transfer.shape, transfer.dtype = numbers[-1], tensors[0].shape, tensors[0].dtype
                transfer.created, transfer.site = time.time(), _users_line() if op == "send" else None
                transfer.waited = transfer.waiter = transfer.finished = None
                handle_id, forget = id(work), _pending.pop
                transfer.handle = weakref.ref(work, lambda _: forget(handle_id, None))
                _pending[handle_id] = transfer
            except (AttributeError, LookupError, RuntimeError, TypeError):
                pass
        return work

    return wrapper


def _users_line() -> StackFrame | None:
    """A send ends before its receiver finds that it is too large. By then no stack shows its line."""
    frame: FrameType | None = sys._getframe(2)
    while frame and owner_of(frame.f_code.co_filename) >= Owner.RUNTIME:
        frame = frame.f_back
    return (
        {"function": frame.f_code.co_name, "file": frame.f_code.co_filename, "line": frame.f_lineno} if frame else None
    )


def _waiting(original: Method) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        transfer = _pending.get(id(self))
        if transfer is None:
            return original(self, *args, **kwargs)
        global _transfer_count
        transfer.waited, transfer.waiter = time.time(), threading.get_ident()
        try:
            # gloo's transfers ignore a changed group timeout, but take one of their own.
            if held_timeout and not args and not kwargs:
                return original(self, held_timeout)
            return original(self, *args, **kwargs)
        finally:
            transfer.finished, transfer.handle = time.time(), None
            _pending.pop(id(self), None)
            _finished.append(transfer)
            _transfer_count += 1

    return wrapper


def _polling(original: Method) -> Method:
    def wrapper(self: Any) -> Any:
        global _last_poll
        if not (done := original(self)):
            _last_poll = time.time()
        return done

    return wrapper


def _marking(original: Method, op: str) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        mark = _Mark(op, time.time())
        try:
            last = kwargs.get("root", kwargs.get("opts", args[-1] if args else None))
            mark.group = self.group_name
            mark.root = last if type(last) is int else getattr(last, "rootRank", None)
            _marks.append(mark)
            if op == "monitored_barrier":
                _barrier_counts[self.group_name] = _barrier_counts.get(self.group_name, 0) + 1
        except (AttributeError, RuntimeError):
            pass
        try:
            return original(self, *args, **kwargs)
        finally:
            mark.end = time.time()

    return wrapper


def has_transfer_pending_since(moment: float) -> bool:
    return any(transfer.created >= moment for transfer in _pending.copy().values())


def monitored_barriers() -> dict[str, tuple[int, list[float]]]:
    """By group, how many there have been, and when the latest began."""
    marks = [mark for mark in list(_marks) if mark.op == "monitored_barrier"]
    return {
        name: (count, [m.start for m in marks if m.group == name]) for name, count in _barrier_counts.copy().items()
    }


def forget_groups() -> None:
    _barrier_counts.clear()
    _device_counts.clear()


def host_transfer_counts() -> dict[tuple[str, str, int | None], int]:
    return _counts.copy()


def transfer_count() -> int:
    return _transfer_count


def transfers(last: int) -> list[Transfer]:
    """The pending ones, after the `last` that have finished."""
    described = []
    for transfer in (list(_finished)[-last:] if last else []) + list(_pending.copy().values()):
        with contextlib.suppress(TypeError, RuntimeError):
            described.append(_describe(transfer))
    return described


def _describe(transfer: _Transfer) -> Transfer:
    group, op, peer = transfer.key
    return {
        "group": group,
        "op": op,
        "peer": peer,
        "tag": int(transfer.tag),
        "ordinal": transfer.ordinal,
        "shape": [int(size) for size in transfer.shape],
        "dtype": str(transfer.dtype),
        "created": transfer.created,
        "waited": transfer.waited,
        "waiter": transfer.waiter,
        "finished": transfer.finished,
        "site": transfer.site if transfer.finished else None,
    }


def describe(last: int | None) -> AgentAccount:
    last = _RING if last is None else last
    return {
        "transfers": transfers(last),
        "transfer_counts": [(*key, count) for key, count in _counts.copy().items()],
        "device_transfers": [(*key, *latest) for key, latest in _device_counts.copy().items()],
        "splits": splits.describe(),
        "marks": [(m.group, m.op, m.root, m.start, m.end) for m in list(_marks)[-max(last, 16) :]],
        "last_poll": _last_poll,
    }
