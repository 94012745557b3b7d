"""Finding the frames of the job's threads."""

import functools
import itertools
import operator
import os
import sys
import threading
from types import FrameType, TracebackType

from dbgext.agent import threads
from dbgext.agent.atomic import has_gil, undisturbed
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.stacks import NATIVE_THREAD
from dbgext.protocol.places import Owner, innermost_own, owner_of

Stack = list[tuple[FrameType, int]]  # Frames and their lines, outermost first.

# What runs below one of these files is dbgext's own doing, whoever wrote it.
_INTRUDERS = {os.path.join(os.path.dirname(__file__), name) for name in ("debugger.py", "mainthread.py", "console.py")}
_PAUSE = "_pause_for_console"
_NO_GIL = "it runs without the GIL, so its threads cannot be read safely (start the job with PYTHON_GIL=1)"

crashed_stacks: dict[int, Stack] = {}  # By thread: where a rank that is held after an exception raised it.


class NoGilError(DbgextError):
    pass


def outwards_from(frame: FrameType | None) -> list[FrameType]:
    """This frame and its callers."""
    found = [frame] if frame else []
    callers = itertools.takewhile(bool, map(operator.attrgetter("f_back"), found))  # It reads what it appends.
    undisturbed(functools.partial(found.extend, callers))
    return found


def stack_of(top: FrameType | None) -> Stack:
    """The job's frames from the outermost to this one."""
    stack = []
    for frame in reversed(outwards_from(top)):
        if frame.f_code.co_filename in _INTRUDERS or frame.f_code.co_name == _PAUSE:
            break
        stack.append((frame, frame.f_lineno or 0))
    return _without_ours(stack)


def stack_of_traceback(traceback: TracebackType | None) -> Stack:
    stack = []
    while traceback:
        stack.append((traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return _without_ours(stack)


def _without_ours(stack: Stack) -> Stack:
    return [entry for entry in stack if owner_of(entry[0].f_code.co_filename) != Owner.DBGEXT]


def own_index(stack: Stack) -> int:
    """The user's innermost frame, or else the innermost."""
    index = innermost_own([frame.f_code.co_filename for frame, _ in stack])
    return len(stack) - 1 if index is None else index


def place_of(frame: FrameType, line: int) -> Place:
    return frame.f_code.co_filename, frame.f_code.co_name, line


def main_thread_id() -> int:
    return threading.main_thread().ident or 0


def kernel_ids() -> dict[int | None, int | None]:
    """By Python's id of each thread. After a fork, `threading` still has the parent's for the main one."""
    return {thread.ident: thread.native_id for thread in threading.enumerate()} | {main_thread_id(): os.getpid()}


def training_thread_id() -> int:
    """The main thread, unless only another one runs the user's code, as under Ray."""

    def runs_users_code(frame: FrameType | None) -> bool:
        return any(owner_of(each.f_code.co_filename) == Owner.USER for each, _ in stack_of(frame))

    main = main_thread_id()
    if main in crashed_stacks or runs_users_code(top_frame(main)):
        return main
    try:
        others = job_threads()
    except NoGilError:
        return main
    candidates = [ident for ident, (_, frame) in others.items() if runs_users_code(frame)]
    if main in others and others[main][1].f_code.co_name == "_shutdown":  # It waits for those that are no daemons.
        daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
        candidates.sort(key=daemons.__contains__)
    return candidates[0] if candidates else main


def _top_frames() -> dict[int, FrameType]:
    """The only way to the frames of a thread that runs."""
    if not has_gil():
        raise NoGilError(_NO_GIL)
    found: dict[int, FrameType] = undisturbed(sys._current_frames)[0]
    if threads.is_ours(threading.get_ident()):
        del found[threading.get_ident()]  # A frame that holds itself would pin the job's until the next collection.
    return found


def job_threads() -> dict[int, tuple[str, FrameType]]:
    """The name and innermost frame of each of the job's threads, the main one first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = main_thread_id()
    found = {}
    for ident, frame in sorted(_top_frames().items(), key=lambda item: item[0] != main):
        if not threads.is_ours(ident):
            found[ident] = names.get(ident) or f"{NATIVE_THREAD}{ident:x}", frame
    return found


def top_frame(ident: int) -> FrameType | None:
    """None if the thread runs no Python code, or cannot be read."""
    try:
        return _top_frames().get(ident)
    except NoGilError:
        return None


def thread_stack(ident: int) -> Stack:
    if stack := crashed_stacks.get(ident) or stack_of(_top_frames().get(ident)):
        return stack
    raise DbgextError("the thread runs no Python code at the moment")
