"""The keys that the job sets in its stores and waits for, which no recorder has."""

import sys
import threading
from typing import Any

from dbgext.agent import calls, torch_api
from dbgext.protocol.places import is_in_torch

_MOST_KEYS = 64
_MOST_CHARACTERS = 200
# Their waits are those of init_process_group and new_group.
_SET_UP = ("torch.distributed.distributed_c10d", "torch.distributed.rendezvous")

_awaited: dict[int, object] = {}  # By thread, a key or a list of them.
_times_set: dict[str, int] = {}  # The latest last. A job may use one name again, under another prefix.


def watch() -> None:
    store = torch_api.c10d().Store
    for name in ("get", "wait"):
        calls.replace(store, name, _awaiting(getattr(store, name)))
    for name in ("set", "add"):
        calls.replace(store, name, _setting(getattr(store, name)))


def _awaiting(original: calls.Method) -> calls.Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back  # There is none if atexit calls it.
        if args and not (caller and is_in_torch(caller.f_code.co_filename, *_SET_UP)):
            _awaited[threading.get_ident()] = args[0]
        try:
            return original(self, *args, **kwargs)
        finally:
            _awaited.pop(threading.get_ident(), None)

    return wrapper


def _setting(original: calls.Method) -> calls.Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if args and type(key := args[0]) is str:
            _times_set[key] = _times_set.pop(key, 0) + 1
            if len(_times_set) > 2 * _MOST_KEYS:
                for old in list(_times_set)[:_MOST_KEYS]:
                    _times_set.pop(old, None)
        return result

    return wrapper


def awaited_by(thread: int) -> list[str]:
    keys = _awaited.get(thread)
    listed = keys[:_MOST_KEYS] if isinstance(keys, list | tuple) else [keys]
    return [key[:_MOST_CHARACTERS] for key in listed if type(key) is str]


def latest_set() -> dict[str, int]:
    return {key[:_MOST_CHARACTERS]: times for key, times in _times_set.copy().items()}
