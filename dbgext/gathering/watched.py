"""What a watcher needs of a Job."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from dbgext.gathering.monitor import Monitor


class Watched(Protocol):
    @property
    def name(self) -> str: ...
    def monitor(self, timeout: float | None, patience: float, routine: float) -> "Monitor": ...
    def save(self, file: str, *, timeout: float | None) -> object: ...
