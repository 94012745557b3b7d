"""Between a rank's agent and its sidecar."""

from typing import Literal, TypedDict

from dbgext.protocol.messages.common import Params, ProcessRecord
from dbgext.protocol.messages.communication import AgentAccount
from dbgext.protocol.messages.looks import PauseReason, Place
from dbgext.protocol.messages.network import Endpoint
from dbgext.protocol.messages.stacks import StackFrame

BACKEND = "backend"  # Among the `facts` of a RankSetup.


class Frame(TypedDict, total=False):
    """An event, with its details beside its name; a request to the agent; or the agent's reply."""

    event: str
    id: int
    handler: str
    params: Params
    deadline: float
    result: object
    error: str
    code: str


class SidecarOptions(TypedDict):
    folder: str
    bind: str
    one_host: bool
    local_rank: int
    read_only: bool
    py_spy: str


class Descriptors(TypedDict, total=False):
    crashes: int  # The socket to which faulthandler writes.
    stderr: int  # The rank's.


class _SidecarSetup(SidecarOptions):
    process: ProcessRecord


class SidecarSetup(_SidecarSetup, total=False):
    """The first message to a sidecar."""

    image: str | None
    attached: bool
    handed: Descriptors  # Empty unless it is to keep a black box.


class Ready(TypedDict):
    pid: int


class Problem(TypedDict):
    problem: str


class Claim(TypedDict):
    rank: int
    world_size: int
    master: Endpoint


class Scratch(TypedDict):
    folder: str


class DumpPath(TypedDict):
    path: str


class PauseChange(TypedDict):
    paused: PauseReason | None
    number: int


class _Beat(TypedDict):
    issued: int
    place: Place | None
    init: Literal["before", "in", "after", "unknown"]
    importing: bool
    held: bool
    paused: PauseReason | None
    debugged: bool


class Beat(_Beat, total=False):
    handlers: list[str]  # Those that the job has registered.
    cuda: bool  # The job has started CUDA.
    innermost: Place | None
    pause_changes: int  # The number of the last PauseChange before it.
    still: float | None  # Seconds for which the main thread has run no Python.
    numerics: bool  # Its values are being checked.


class PeekParams(Params):
    thread: int
    variables: list[str]


class Peeked(TypedDict):
    values: dict[str, str]


class BackwardCall(TypedDict):
    since: float  # From then on, until the next, backward was called from here.
    frames: list[StackFrame]


class Dumped(AgentAccount, total=False):
    """The recorders' pickles follow as bytes."""

    dump_lengths: list[int]
    backward_calls: list[BackwardCall]
    barriers: dict[str, tuple[int, list[float]]]  # By group: how many were monitored, and when the latest began.


class Farewell(Dumped):
    last: int


class RankSetup(TypedDict):
    environ: dict[str, str]
    facts: dict[str, str]
    script: str | None


class HandlerNames(TypedDict):
    names: list[str]
