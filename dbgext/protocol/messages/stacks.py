"""Threads and their frames."""

from typing import TypedDict

NATIVE_THREAD = "native-"  # How our name begins for a thread that Python did not start, such as autograd's.
NATIVE_THREADS = (NATIVE_THREAD, "Dummy-")  # The second is its name once it has logged.


class _StackFrame(TypedDict):
    function: str
    file: str
    line: int


class StackFrame(_StackFrame, total=False):
    code: str  # The source line.
    locals: dict[str, str]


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


class Threads(TypedDict):
    threads: list[ThreadStack]


class RankStacks(Threads):
    source: str  # agent, py-spy or faulthandler
    notes: list[str]
