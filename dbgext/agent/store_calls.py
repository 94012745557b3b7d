"""The keys that the job sets in its stores and waits for, which no recorder has."""

import sys
import threading
from collections import deque
from typing import Any

from dbgext.agent import calls, torch_api
from dbgext.protocol.places import is_in_torch

_MOST_KEYS = 64
_MOST_CHARACTERS = 200
# Their waits are those of init_process_group and new_group.
_SET_UP = ("torch.distributed.distributed_c10d", "torch.distributed.rendezvous")

_awaited: dict[int, object] = {}  # By thread, a key or a list of them.
_set: deque[object] = deque(maxlen=_MOST_KEYS)


def watch() -> None:
    store = torch_api.c10d().Store
    for name in ("get", "wait"):
        calls.replace(store, name, _awaiting(getattr(store, name)))
    for name in ("set", "add"):
        calls.replace(store, name, _setting(getattr(store, name)))


def _awaiting(original: calls.Method) -> calls.Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and not is_in_torch(sys._getframe(1).f_code.co_filename, *_SET_UP):
            _awaited[threading.get_ident()] = args[0]
        try:
            return original(self, *args, **kwargs)
        finally:
            _awaited.pop(threading.get_ident(), None)

    return wrapper


def _setting(original: calls.Method) -> calls.Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _set.extend(args[:1])
        return result

    return wrapper


def awaited_by(thread: int) -> list[str]:
    keys = _awaited.get(thread)
    return _as_text(list(keys[:_MOST_KEYS]) if isinstance(keys, list | tuple) else [keys])


def latest_set() -> list[str]:
    return list(dict.fromkeys(_as_text(list(_set))))


def _as_text(keys: list[object]) -> list[str]:
    return [key[:_MOST_CHARACTERS] for key in keys if type(key) is str]
