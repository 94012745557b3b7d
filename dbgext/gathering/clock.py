"""Time as gathering sees it. A replay supplies its own."""

from typing import Protocol


class Clock(Protocol):
    """The module `time` is one."""

    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...
