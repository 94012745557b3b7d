"""A rank over time: its steps and its memory, and under `--numerics` what its values did."""

from typing import Literal, TypeAlias, TypedDict

from dbgext.protocol.messages.common import PackedRanks, Params
from dbgext.protocol.messages.stacks import StackFrame

Number: TypeAlias = float | Literal["nan", "inf", "-inf"]  # JSON has none of these three.
# In the order in which a step meets them. `output` is that of a pipeline's stage, and `received` its gradient.
Phase: TypeAlias = Literal["input", "output", "loss", "gradient", "received"]
# How alike the replicas of a weight stay. `loose` ones skip their reductions on purpose, as in local SGD.
Tie: TypeAlias = Literal["exact", "close", "loose"]

# The step, when it ended, its seconds, resident bytes, bytes allocated on the GPU, and the loss.
StepRow: TypeAlias = tuple[int, float, float, int, int | None, Number | None]
# A time, resident bytes, the least of them that no file backs, the least on the GPU, and a count of the rank's work.
MemoryRow: TypeAlias = tuple[float, int, int, int | None, int]
# A tick, the step before it, the sum and the norm, and whether the values have changed since the optimizer left them.
# Ticks are equal where replicas should be, even if one of them has made another number of steps.
Reading: TypeAlias = tuple[int, int, Number, Number, bool]


class _Flaw(TypedDict):
    step: int
    phase: Phase
    tensor: str
    value: Number
    site: StackFrame | None
    is_scaled: bool  # A GradScaler was at work.


class Flaw(_Flaw, total=False):
    """The first value of a step that was not finite."""

    backward: int  # Which pass it was, until an optimizer has stepped.


class _Episode(TypedDict):
    first: Flaw
    last_step: int
    steps: int
    bad_losses: int
    is_held: bool  # For a console, by `--post-mortem`.


class Episode(_Episode, total=False):
    """Steps in a row with a flaw."""

    had_blown_up: bool  # The loss before it was far above the first ones.


class Piece(TypedDict):
    """A weight, or a part of a large one."""

    name: str
    part: int
    replicas: PackedRanks  # Empty where nothing declares any.
    tie: Tie


class PieceHistory(Piece):
    readings: list[Reading]


class Numerics(TypedDict):
    checked_step: int
    episodes: list[Episode]
    pieces: list[PieceHistory]
    data_groups: list[PackedRanks]  # Those in which each rank should get other data.
    batches: list[tuple[int, int]]  # A tick, and a hash of its inputs.
    learning_rates: list[float]


class HistoryParams(Params, total=False):
    most_rows: int
    readings: Literal["none", "few", "all"]


class HistoryReply(TypedDict):
    steps: list[StepRow]
    memory: list[MemoryRow]
    host_room: int | None  # Bytes that the host, or the rank's cgroup, has left.
    device_size: int | None
    numerics: Numerics | None


class Check(TypedDict):
    """From the agent: the values of a step, or of a part of one."""

    step: int
    loss: Number | None
    flaw: Flaw | None
    is_held: bool
    batch: tuple[int, int] | None
    plan: int  # Changes when other weights are read.
    readings: list[tuple[Piece, Reading]]
    data_groups: list[PackedRanks]
    learning_rates: list[float]


class StepNews(TypedDict):
    """From the agent: what has happened since the last heartbeat."""

    steps: list[tuple[int, float, float]]  # The first three of a StepRow.
    device_memory: tuple[int, int] | None  # Allocated, and in all.
    checks: list[Check]
