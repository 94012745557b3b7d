"""A rank's state at one moment: that of its process always, and its stacks and communication on request."""

from typing import Literal, TypeAlias, TypedDict

from dbgext.protocol.messages.common import Params
from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.network import NetworkView
from dbgext.protocol.messages.stacks import RankStacks, StackFrame, Thrown

Place: TypeAlias = tuple[str, str, int]  # File, function and line.
Part: TypeAlias = Literal["stacks", "communication"]
PauseReason: TypeAlias = Literal["breakpoint", "exception", "console"]
# A sidecar tells the first five. The client's sources tell the rest.
State: TypeAlias = Literal[
    "running", "paused", "gil_held", "stopped", "exiting", "exited", "unreachable", "dumped", "not_asked", "moving"
]
# Why a sidecar took the look that it kept: a long pause; a failure on its host; its rank's exit; or it has none.
Occasion: TypeAlias = Literal["stall", "failure", "exit", "heartbeat"]


class _Raised(TypedDict):
    text: str
    frames: list[StackFrame]
    time: float


class Raised(_Raised, total=False):
    origin: Thrown  # The first of the exceptions that led to it.


class Crash(TypedDict):
    signal: int
    time: float
    frames: list[StackFrame]  # Of the thread that crashed. There are none if it runs no Python.


class Ending(TypedDict, total=False):
    """What a sidecar saw of its rank's end, beside an exception."""

    farewell: float  # When Python began to shut down in order.
    exit_call: Raised  # Its last call of sys.exit, or the exception that it was handling then.
    crash: Crash
    signalled: float  # When the sidecar itself got SIGTERM, which only someone who ends the whole job sends it.
    oom_kill: bool  # The kernel has just killed a process of this host for lack of memory.
    time: float
    status: int | None
    last_heard: float  # When the sidecar last wrote.


class Pause(TypedDict):
    """A time without communication that has ended."""

    seconds: float
    places: list[Place]
    ended_at: int  # The rank's `issued` after it.


class FileWork(TypedDict):
    """What a rank has read and written in its present pause."""

    path: str  # The file in which it last got further. Empty if that was closed before it could be seen.
    size: int  # In bytes, of all files.
    ago: float  # Seconds since it last got further.


class _Status(TypedDict):
    state: State


class Status(_Status, total=False):
    time: float
    clock_known: bool
    issued: int  # It changes whenever the rank communicates.
    idle: float  # Seconds since it did.
    numerics: bool  # Its values are being checked.
    silent: float  # Seconds for which the agent has left a heartbeat unanswered.
    still: float | None  # Seconds for which the main thread has run no Python. Known once the job uses a GPU.
    file_work: FileWork | None
    cpu: float
    place: Place | None
    recent_places: list[Place]  # Those of the last seconds of the present pause.
    paused: PauseReason | None
    pauses: list[Pause]
    exception: Raised | None
    attached: bool
    cuda: bool  # The job has started CUDA, so `devices` may know something.
    exit_status: int | None
    exit_time: float | None
    ending: Ending  # From a black box.
    path: str  # Of a dump.


class Problems(TypedDict, total=False):
    """Why a part is missing."""

    stacks: str
    communication: str


class LookParams(Params, total=False):
    last: int | None  # How many completed entries of each recorder. All, by default.
    raw: bool
    native: bool
    children: bool
    locals: bool
    names: bool  # Of all groups, in a large job.


class _KeptLook(TypedDict):
    occasion: Occasion
    has_moved: bool  # The rank communicated afterwards.
    was_overdue: bool  # It had waited for about as long as its timeout.


class KeptLook(_KeptLook, total=False):
    """Of stacks and communication that come from a black box."""

    status: Status  # At the last moment of which they were true.
    dump: str  # The file that torch wrote at its timeout.
    snapshot: str  # The watcher's, of the same stall.


class _LookReply(TypedDict):
    status: Status


class LookReply(_LookReply, total=False):
    problems: Problems
    stacks: RankStacks
    communication: Communication | None
    network: NetworkView | None  # What a rank that does not answer has left in the registry.
    kept: KeptLook
    own_facts: list[str]  # The digest of this very reply.


class _ExitNote(TypedDict):
    time: float
    status: int | None
    exception: Raised | None


class ExitNote(_ExitNote, total=False):
    """What a sidecar leaves in the registry when its rank has ended."""

    communication: Communication | None
    network: NetworkView
