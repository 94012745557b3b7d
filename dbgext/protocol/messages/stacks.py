"""Threads and their frames."""

from typing import Literal, TypeAlias, TypedDict

NATIVE_THREAD = "native-"  # How our name begins for a thread that Python did not start, such as autograd's.
NATIVE_THREADS = (NATIVE_THREAD, "Dummy-")  # The second is its name once it has logged.


# `reraise` is an `except` that ends by raising or exiting. `signal` is a function that handles a signal.
BlockKind: TypeAlias = Literal["if", "else", "for", "while", "except", "reraise", "finally", "signal"]
Block: TypeAlias = tuple[BlockKind, int, str]  # With the line and the text of its head. An `else` has its `if`'s.
# `helper` is a lock, a queue or a join, which the rank's own threads or children end. `call` is any other.
Via: TypeAlias = Literal["lock", "file", "key", "condition", "pipe", "exit", "helper", "call"]


class _Poll(TypedDict):
    via: Via
    probe: str  # The source of what it asks.
    lines: tuple[int, int]
    variables: list[str]  # Those that the path is made of.


class Poll(_Poll, total=False):
    """A loop that only waits."""

    writer: int  # The line of the same file that seems to write the path, or 0.


class _StackFrame(TypedDict):
    function: str
    file: str
    line: int


class StackFrame(_StackFrame, total=False):
    code: str  # The source line.
    locals: dict[str, str]
    blocks: list[Block]  # Those around the line within its function, outermost first.
    poll: Poll
    writes_files: bool  # Some line of its file does.


class _OutsideWait(TypedDict):
    via: Via
    seconds: float
    rested: float  # Seconds for which none of the rank's threads and children has worked.


class OutsideWait(_OutsideWait, total=False):
    """A wait outside torch, which only someone else can end."""

    names: list[str]  # The keys, or the files among which the lock is.
    holder: tuple[int, str]  # The pid and name of the process with the lock, if it is on this host.
    probe: str
    values: dict[str, str]  # Of the variables that a path is made of.
    writer: StackFrame
    has_no_writer: bool  # No source file on the stack writes any file.


class Thrown(TypedDict):
    text: str
    frames: list[StackFrame]  # From the frame that handles it to the raise.


class _InFlight(Thrown):
    handler: StackFrame  # That frame, at its present line.


class InFlight(_InFlight, total=False):
    """An exception that a thread is handling."""

    origin: Thrown  # The first of those that led to it.


class _ThreadStack(TypedDict):
    name: str
    id: int
    main: bool
    frames: list[StackFrame]  # Outermost first.


class ThreadStack(_ThreadStack, total=False):
    tid: int | None  # The kernel's id.
    awaits_handle: bool  # It is inside Work.wait.
    related: bool  # Its code names something on the main thread's line.
    holds_gil: bool
    kernel_wait: str
    child: int  # The pid, if it belongs to a child process.
    # Of the main thread only.
    raising: InFlight
    awaited_keys: list[str]
    keys_set: dict[str, int]  # The latest that any of the rank's threads has set, and how often.
    waits_on: OutsideWait
    is_helped: bool  # A child of the rank works, or another thread that runs the user's code.
    locks: dict[str, float]  # The files that the rank has locked, and for how many seconds.


class Threads(TypedDict):
    threads: list[ThreadStack]


class RankStacks(Threads):
    source: str  # agent, py-spy or faulthandler
    notes: list[str]
