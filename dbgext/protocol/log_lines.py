"""What passes from a log's bytes to whoever reads their meaning."""

from typing import NamedTuple, Protocol

from dbgext.protocol.messages.devices import Communicator
from dbgext.protocol.messages.stacks import ThreadStack

SHORTEST_CUE = 11  # Bytes. The sieve's index needs that many.


class Line(NamedTuple):
    """A carriage return ends one too, so the states of a progress bar are lines with one number."""

    number: int  # Line feeds, counted from 1.
    text: str
    cues: tuple[str, ...]  # Those that it holds, if it was picked for them.
    opening: str = ""  # After a carriage return: how the first line of that number began, which is where prefixes are.
    before: str = ""  # The end of the text that was skipped to come here.


class LineReader(Protocol):
    @property
    def wants_next(self) -> bool:
        """Whether to be given the next line even if it holds no cue."""

    def read(self, line: Line) -> None: ...


class Process(NamedTuple):
    """In py-spy's text, which has pids, or in a file of torch's debug server, which has ranks."""

    line: int
    heading: str
    rank: int | None
    pid: int | None
    threads: list[ThreadStack]
    is_idle: bool = False  # Its main thread, by py-spy.


class Report(NamedTuple):
    """What a tool printed of a job that was running."""

    file: str
    lines: list[str]
    processes: list[Process]
    communicators: list[Communicator]
