"""Which function serves which handler."""

from collections.abc import Callable
from typing import cast

from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.handlers import Asked, Handler, Reply
from dbgext.protocol.messages.common import Params
from dbgext.protocol.replies import WithBytes

_DEFAULT_TIMEOUT_S = 10.0


class Routes:
    def __init__(self) -> None:
        self._by_name: dict[str, Callable[[Params], object]] = {"": lambda _: sorted(filter(None, self._by_name))}

    def add(self, handler: Handler[Asked, Reply], serve: Callable[[Asked], Reply | WithBytes]) -> None:
        self._by_name[handler.name] = cast(Callable[[Params], object], serve)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def call(self, name: str, params: Params) -> object:
        if name not in self._by_name:
            raise RankError(Code.NO_HANDLER, f"it has no handler {name!r}. Its dbgext may be older than this one")
        return self._by_name[name]({"timeout": _DEFAULT_TIMEOUT_S, **params})
