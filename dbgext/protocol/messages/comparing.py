"""Digests of a value, made in each rank at the same step."""

from typing import Literal, TypeAlias, TypedDict

from dbgext.protocol.messages.common import PackedRanks, Params
from dbgext.protocol.messages.history import Number

Unit: TypeAlias = Literal["step", "backward pass"]  # The second is for a job that has no optimizer.


class Pace(TypedDict):
    unit: Unit | None  # None before the first backward pass.
    count: int
    period: float  # Seconds for each, of late.
    since: float  # Seconds since the last.


class Appointment(TypedDict):
    unit: Unit
    count: int
    wait: float  # Seconds for the rank to get there.


class CompareParams(Params):
    expression: str
    user: str
    frame: str | None
    at: Appointment | None  # Without one, the rank is read where it is.


class _Entry(TypedDict):
    name: str
    form: str  # A tensor's dtype and shape, or another value's type.


class Entry(_Entry, total=False):
    """One tensor or plain value."""

    peers: PackedRanks  # The ranks that should hold the same. All, by default.
    is_buffer: bool
    unread: str  # Why it has no digest.
    digest: str
    shown: str  # A short value itself.
    norm: Number
    sketch: list[Number]  # Random projections. The distance of two sketches estimates that of their tensors.


class CompareReply(TypedDict, total=False):
    missed: bool  # It had passed its appointment, or did not get there. Nothing else is told then.
    error: str
    entries: list[Entry]
    unit: Unit | None
    count: int
    has_moved: bool  # While it was read.
    issued: dict[str, int]  # Collectives by group. Empty if transfers spoil the counts.
    paused: float  # Seconds.
