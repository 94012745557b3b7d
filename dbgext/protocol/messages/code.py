"""Running code in a rank: expressions, handlers and pdb, and the holds that keep its peers from timing out."""

from typing import TypedDict

from dbgext.protocol.consoles import Mode
from dbgext.protocol.messages.common import Params


class _EvalParams(Params):
    expression: str
    user: str


class EvalParams(_EvalParams, total=False):
    frame: str | None
    device_values: bool


class _CallParams(Params):
    name: str
    arguments: dict[str, object]


class CallParams(_CallParams, total=False):
    unsafe: bool


class ValueReply(TypedDict, total=False):
    value: object
    error: str
    printed: str


class ConsoleParams(Params):
    console: str  # An id that the client has made up.


class _OpenParams(ConsoleParams):
    user: str


class OpenParams(_OpenParams, total=False):
    take_over: bool
    peers_are_safe: bool  # The sidecar adds it: no operation in flight keeps its old timeout.
    is_in_group: bool  # The console has further ranks.
    leaves_hold: bool  # To the sidecar of another of them. If each asked every rank, the work would grow as the square.


class SendParams(ConsoleParams):
    number: int
    line: str


class _PollParams(ConsoleParams):
    cursor: int
    version: int
    wait: float


class PollParams(_PollParams, total=False):
    leaves_hold: bool


class InterruptParams(ConsoleParams, total=False):
    only_stops: bool  # A command goes on.


class ViewedFrame(TypedDict):
    function: str
    file: str
    line: int
    own: bool


class ViewedSource(TypedDict):
    file: str
    first: int
    current: int
    lines: list[str]


class Awaited(TypedDict, total=False):
    """What a blocked rank waits for."""

    call: str  # The function that the user's line has called, if that is written in Python.
    op: str
    group: str
    description: str  # Of the group.
    number: int  # Of a collective, in its group.
    peer: int | None  # Of a send or a receive.


class ConsoleView(TypedDict, total=False):
    """What a widget shows beside the transcript. Empty while there is no frame."""

    stack: list[ViewedFrame]
    selected: int
    source: ViewedSource
    breakpoints: list[int]
    locals: dict[str, str]
    # In a group.
    issued: dict[str, int]  # Collectives, by group.
    awaits: Awaited
    local_rank: int | None


class _ConsoleState(TypedDict):
    output: str
    cursor: int
    version: int
    mode: Mode
    accepted: int
    ready: bool
    expects_stop: bool
    view: ConsoleView | None  # None if it has not changed.


class ConsoleState(_ConsoleState, total=False):
    group_stops: int  # How often it has hit a breakpoint that stops the group. The first release does not tell.


class HoldReply(TypedDict):
    seconds_left: float | None  # To the first operation in flight that could not be extended.


class HoldState(HoldReply):
    not_held: list[int]


class PollReply(ConsoleState, HoldState):
    pass


class CompleteParams(ConsoleParams):
    text: str


class CompleteReply(TypedDict):
    start: int
    matches: list[str]


class HoldParams(Params):
    holder: str
    lease: float  # Seconds. 0 gives the hold up.
