"""Measurements over time: profiles, samples, wait counters, and where the time goes."""

from typing import TypedDict

from dbgext.protocol.messages.common import Params
from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.stacks import StackFrame


class _MeasureParams(Params):
    duration: float


class MeasureParams(_MeasureParams, total=False):
    id: str  # By which `cancel` names it.
    patience: float  # How long the rank may take to start or stop.


class ProfileParams(MeasureParams, total=False):
    shapes: bool
    memory: bool
    stacks: bool


class ProfileReply(TypedDict, total=False):
    trace: str  # From a rank: gzipped, in base64.
    path: str  # From a folder.
    thread: int  # The one that trains.
    window: tuple[float, float]
    notes: list[str]


class SampleParams(MeasureParams, total=False):
    rate: int
    native: bool


class SampledStack(TypedDict):
    thread: str
    main: bool
    frames: list[int]  # Indices of the reply's `frames`, outermost first.
    count: int


class SampleReply(TypedDict):
    frames: list[StackFrame]
    stacks: list[SampledStack]


class CancelParams(Params):
    id: str


class WaitCounter(TypedDict):
    """In torch's own words."""

    active_count: int
    total_calls: int
    total_time_us: int
    max_time_us: int


class CountersReply(TypedDict):
    counters: dict[str, WaitCounter]
    time: float


class TimeSpentParams(Params, total=False):
    """With both, `places` are of the past and the rest of the watch. Older ranks then do not watch."""

    duration: float  # Watch for this long.
    past: float  # Use the heartbeats of this many seconds.


class _ShareOfTime(StackFrame):
    share: float


class ShareOfTime(_ShareOfTime, total=False):
    stood_in: StackFrame | None  # The innermost frame, unless the thread was seen to run Python.


def share_of_time(place: Place, stood_in: Place | None, share: float) -> ShareOfTime:
    return {**frame_at(place), "share": share, "stood_in": frame_at(stood_in) if stood_in else None}


def frame_at(place: Place) -> StackFrame:
    file, function, line = place
    return {"file": file, "function": function, "line": line}


class _TimeSpentReply(TypedDict):
    places: list[ShareOfTime]


class WatchedStack(TypedDict):
    frames: list[int]  # Indices of the reply's `frames`, outermost first.
    share: float  # Of the watch.
    cpu: float  # The same, for the time that it ran.


class WatchedThread(TypedDict):
    name: str
    main: bool  # It trains.
    stacks: list[WatchedStack]
    wakes_main: list[int]  # Each time that it had just run when the main thread woke, the line at which that had slept.


class TimeSpentReply(_TimeSpentReply, total=False):
    gc_share: float
    frames: list[StackFrame]
    threads: list[WatchedThread]
    gil_share: float  # Of the watch, for which the watcher was due and could not run.
