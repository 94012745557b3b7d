"""Sending one thread's prints to a console, while the job's other threads print to its log."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dbgext.agent import patching

_lock = threading.Lock()
_sinks: dict[int, Callable[[str], object]] = {}
# print() borrows its reference to sys.stdout, so a router that another thread may be using is never freed.
_routers: dict[int, "_Router"] = {}


class _Router:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> Any:
        if sink := _sinks.get(threading.get_ident()):
            sink(text)
            return len(text)
        return self.stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


for _method in (_Router.write, _Router.writelines, _Router.__getattr__):
    patching.make_opaque(_method)


@contextlib.contextmanager
def capture(sink: Callable[[str], object]) -> Iterator[None]:
    with _lock:
        _sinks[threading.get_ident()] = sink
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None and not isinstance(stream, _Router):
                setattr(sys, name, _routers.setdefault(id(stream), _Router(stream)))
    try:
        yield
    finally:
        with _lock:
            _sinks.pop(threading.get_ident(), None)
            for name in ("stdout", "stderr"):
                if not _sinks and isinstance(router := getattr(sys, name), _Router):
                    setattr(sys, name, router.stream)
