"""The columns of each table, as the type of its rows."""

import functools
import math
from typing import Literal, NamedTuple, TypeVar, cast

import pandas as pd

from dbgext.protocol.messages.looks import FileWork, KeptLook, Pause, PauseReason, State
from dbgext.protocol.messages.stacks import OutsideWait
from dbgext.protocol.places import Frame, Stack

Row = TypeVar("Row", bound=NamedTuple)


def rows(table: pd.DataFrame, kind: type[Row]) -> list[Row]:
    """The columns that `kind` names, with the index as `id`. It takes half the time of itertuples."""
    columns = (table.index.tolist() if name == "id" else table[name].tolist() for name in kind._fields)
    make = functools.partial(tuple.__new__, kind)
    return cast(list[Row], list(map(make, zip(*columns, strict=True))))


class ExitCall(NamedTuple):
    """Of sys.exit. The text and the stack are those of the exception that was being handled, if there was one."""

    text: str
    stack: Stack
    time: float


class CrashRow(NamedTuple):
    signal: int
    time: float
    stack: Stack  # Empty if the thread ran no Python.


class Signs(NamedTuple):
    """What a black box tells of a rank's end, beside its exception and its status."""

    has_box: bool = False  # Its sidecar would have kept one.
    origin: tuple[str, Stack] | None = None  # The first of the exceptions that led to its last.
    farewell: float = math.nan
    exit_call: ExitCall | None = None
    crash: CrashRow | None = None
    signalled: float = math.nan
    oom_kill: bool = False
    last_heard: float = math.nan


class RankRow(NamedTuple):
    """A process, or a rank that has none."""

    rank: int
    like: int  # The rank whose detail this row is of.
    state: State | Literal["missing"]
    host: str = ""
    pid: int | None = None
    issued: int | None = None
    idle: float = math.nan
    silent: float = 0.0
    still: float = math.nan  # Seconds for which its main thread has run no Python.
    cpu: float = math.nan
    time: float = math.nan  # On the rank's own clock, as all of its times are.
    clock_offset: float = 0.0
    clock_error: float = 0.0
    clock_known: bool = True
    place: Frame | None = None  # At its last heartbeat.
    recent_places: tuple[Frame, ...] = ()
    file_work: FileWork | None = None
    paused: PauseReason | None = None
    pauses: tuple[Pause, ...] = ()
    exit_status: int | None = None
    exit_time: float = math.nan
    exception: str | None = None
    exception_time: float = math.nan
    exception_stack: Stack = ()
    signs: Signs = Signs()
    kept: KeptLook | None = None  # Its stacks, entries, `issued` and `place` are then from its black box.
    path: str | None = None
    has_record: bool = False
    attached: bool = False
    has_cuda: bool = False
    last_poll: float = 0.0
    init: Literal["before", "in", "after", "unknown"] = "unknown"  # In relation to init_process_group.
    init_started: float = math.nan
    init_timeout: float = math.nan


class Error(NamedTuple):
    """An exception of a rank that still runs."""

    text: str
    stack: Stack  # Where it was raised.
    is_caught: bool  # The job means to go on. Otherwise it only cleans up, and will end of it.
    origin: tuple[str, Stack] | None = None  # The first of the exceptions that led to it.


class ThreadRow(NamedTuple):
    rank: int
    host: str
    pid: int | None
    thread: str
    thread_id: int
    main: bool
    child: bool
    source: str
    awaits_handle: bool
    related: bool
    holds_gil: bool
    kernel_wait: str
    stack: Stack
    locals: list[dict[str, str] | None] | None  # For each frame.
    error: Error | None = None
    waits_on: OutsideWait | None = None
    is_helped: bool = False
    locks: dict[str, float] | None = None
    keys_set: dict[str, int] | None = None


class GroupRow(NamedTuple):
    group: str  # A key that means the same group on every rank.
    name: str
    desc: str
    backend: str
    members: tuple[int, ...]
    members_known: bool  # False where they are only those seen in it.
    on_device: bool


class EntryRow(NamedTuple):
    """One operation of one rank."""

    id: int
    rank: int
    group: str
    on_device: bool  # The host only queues it.
    op: str  # ? if only a counter shows it.
    seq: int  # A collective's position in its group. A transfer's number among those with its peer, or 0.
    input_sizes: list[list[int]]
    output_sizes: list[list[int]]
    dtype: str
    size: int  # In elements, where the ranks must agree on it, or else -1.
    root: int  # A global rank, or -1.
    is_transfer: bool
    peer: int  # A global rank; -1 for a collective, and for a receive from any rank.
    named_peer: int  # The same. But in a folded look `peer` is a stand-in, and this is the rank's own.
    tag: int
    created: float
    timeout: float
    done: bool
    overtaken: bool  # Pending, though something later has completed: it does not hold the rank up.
    is_timed: bool  # `started` is known.
    started: bool
    thread_id: int
    waiter: int  # The thread that waits for a transfer, or 0.
    waited: float
    stack: Stack
    sends: tuple[int, ...]  # Of an all_to_all, where known: the elements for each member.
    receives: tuple[int, ...]


class CreationRow(NamedTuple):
    """A call of new_group or split_group."""

    rank: int
    name: str
    desc: str
    members: tuple[int, ...]
    needs: tuple[int, ...]  # Those who must come for it to end.
    started: float
    done: bool
    timeout: float


class TransferCountRow(NamedTuple):
    rank: int
    group: str
    op: str
    peer: int
    posted: int


class SampleRow(NamedTuple):
    rank: int
    samples: int
    stack: Stack


class ProcessRow(NamedTuple):
    """A process as the network sees it."""

    rank: int
    pid: int | None
    host: str
    world_size: int
    backend: str
    init: str
    master: str
    port: int
    master_addresses: list[str]
    store: str
    hosts_store: bool
    has_store: bool
    own_name_addresses: list[str]
    interfaces: list[tuple[str, str]]
    chosen: list[str]
    variables: dict[str, str]


class ProbeRow(NamedTuple):
    from_host: str
    to_host: str
    to: str
    address: str
    interface: str
    result: str


class StuckRow(NamedTuple):
    """A connection of the job's that does not get on."""

    rank: int
    from_host: str
    to_host: str
    address: str
    port: int
    state: str
    unsent: int
    retries: int


class ListedRank(NamedTuple):
    """A row of the verb `ranks`."""

    rank: int
    host: str
    pid: int | None
    state: str
    progress: int | None
    idle_s: float
    at: str
