"""What a log can tell. An event is what one message says, and draws no conclusion."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from dbgext.protocol.places import Stack

# A group goes by its name on every rank. That is empty where torch prints only a number of the process's own.
DEFAULT_GROUP = "0"


class Who(NamedTuple):
    """A process, by whichever names a line has for it. Only `rank` is a global rank."""

    rank: int | None = None
    local: int | None = None  # On its node.
    task: int | None = None  # Of srun or MPI. A task that runs torchrun is a whole node.
    pid: int | None = None
    origin: str = ""  # The pod, service or host that a collector of logs has named.


class Quote(NamedTuple):
    file: str
    line: int
    order: int  # Within the file, where a line can hold several messages.
    text: str
    speaker: Who
    time: str  # `MM-DD HH:MM:SS`, or nothing. torch writes local time, and no year.

    def precedes(self, other: "Quote") -> bool:
        """False also where the logs do not show it."""
        if self.file == other.file:
            return self.order < other.order
        return "" < self.time < other.time


def minutes_of(time: str) -> int:
    """Since the year began, roughly: every month has 31 days."""
    month, day, hour, minute = (int(time[start : start + 2]) for start in (0, 3, 6, 9))
    return ((month * 31 + day) * 24 + hour) * 60 + minute


class Standing(IntEnum):
    """How sure it is that an error ended its process."""

    SURVIVED = 0  # In a warning, or ignored by Python.
    PRINTED = 1  # Caught and printed. The program may have given up over it.
    LIKELY = 2  # It came up to the top of the program, where it may have been caught.
    FATAL = 3


@dataclass(slots=True)
class Event:
    at: Quote


@dataclass(slots=True)
class Error(Event):
    """An exception, or what C++ says as it fails."""

    who: Who
    text: str
    standing: Standing
    stack: Stack = ()
    origin: "Error | None" = None  # The first of the exceptions that led to it.


@dataclass(slots=True)
class Timeout(Event):
    """Of NCCL's watchdog, on a rank that waited."""

    group: str
    group_rank: int
    number: int
    op: str
    elements: int | None
    limit: float  # Seconds.
    waited: int  # Milliseconds, which tell two ranks apart that have the same place in two groups.


@dataclass(slots=True)
class Frozen(Event):
    """NCCL's watchdog itself has stopped moving. Its rank may be the cause or a victim."""


@dataclass(slots=True)
class Abort(Event):
    """NCCL's watchdog takes its process down, over a collective that the rank had issued."""


@dataclass(slots=True)
class Echo(Event):
    """What NCCL's watchdog prints on any rank, once a collective has timed out or failed somewhere."""


@dataclass(slots=True)
class Crash(Event):
    """A process says that it dies of a signal. It may be a rank's helper."""

    how: str  # A noun.


@dataclass(slots=True)
class Merge(Event):
    """Ray has shown one rank's line for the alike lines of several."""


@dataclass(slots=True)
class Counts(Event):
    """How far a rank had come in an NCCL group."""

    group: str
    enqueued: int
    is_of_own_work: bool  # Else the signal that some rank had timed out made it tell.
    has_waited: bool


@dataclass(slots=True)
class Stood(Event):
    """Where a rank crashed, or issued the collective that failed."""

    stack: Stack


@dataclass(slots=True)
class StoodBy(Stood):
    """Where a thread stood while another of its process crashed."""


@dataclass(slots=True)
class Exit(Event):
    """A launcher's word that a process has ended."""

    who: Who
    code: int | None  # Negative for a signal.
    launcher: int | None = None  # The pid of a torchrun, in the line with which it ends an attempt.
    host: str = ""
    ends_a_summary: bool = False


@dataclass(slots=True)
class Stop(Event):
    """A launcher ends a worker, or all that are still alive, since another has failed."""

    pid: int | None
    is_forced: bool = False  # With SIGKILL.
    launcher: int | None = None  # The pid of a torchrun.


@dataclass(slots=True)
class GiveUp(Event):
    """A launcher will not try again."""


@dataclass(slots=True)
class Termination(Event):
    """The job is ended from outside."""

    how: str  # A clause.
    is_of_the_job: bool = False  # Else it may be srun's end of a step, over a task that failed.
    may_requeue: bool = False  # The job may then start again, and write on in the same file.


@dataclass(slots=True)
class MemoryKill(Event):
    pid: int | None


@dataclass(slots=True)
class Xid(Event):
    device: str
    code: int
    pid: int | None


@dataclass(slots=True)
class LastOutput(Event):
    """The program's own lines, by their numbers, before a message that may begin its end."""

    lines: list[tuple[int, str]]


@dataclass(slots=True)
class Start(Event):
    """A launcher begins."""


@dataclass(slots=True)
class Finish(Event):
    """A launcher's or a framework's word that the work is done."""

    is_of_one_rank: bool = False


@dataclass(slots=True)
class Size(Event):
    """The job has at least so many."""

    ranks: int = 0
    per_node: int = 0
    nodes: int = 0


@dataclass(slots=True)
class Introduction(Event):
    """Several names of one process."""

    who: Who


@dataclass(slots=True)
class SlurmJob(Event):
    number: int


@dataclass
class Log:
    """One file."""

    name: str
    events: list[Event] = field(default_factory=list)
    last_lines: list[Quote] = field(default_factory=list)
    cut_line: int | None = None  # The last, if no line feed ends it.
    is_distributed: bool = False
    begins_late: bool = False  # Its first line is already of the job's end, as after `tail`.
    is_thinned: bool = False  # A message came so often that some of its repeats were skipped.
    attempt: int | None = None  # For a file of one rank, from the folders that torchrun put it in.
    folder: str = ""  # That which holds those attempts.
    modified: float = 0.0
