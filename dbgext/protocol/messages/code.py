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


class SendParams(ConsoleParams):
    number: int
    line: str


class PollParams(ConsoleParams):
    cursor: int
    version: int
    wait: float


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


class ConsoleView(TypedDict, total=False):
    """What a widget shows beside the transcript. Empty while there is no frame."""

    stack: list[ViewedFrame]
    selected: int
    source: ViewedSource
    breakpoints: list[int]
    locals: dict[str, str]


class ConsoleState(TypedDict):
    output: str
    cursor: int
    version: int
    mode: Mode
    accepted: int
    ready: bool
    expects_stop: bool
    view: ConsoleView | None  # None if it has not changed.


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
