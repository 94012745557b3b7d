"""The stacks of the job's threads, read from inside: no ptrace needed."""

import dis
import inspect
import pathlib
from types import FrameType

from dbgext.agent import calls, frames, in_flight, store_calls, values, variables
from dbgext.protocol.messages.channel import Peeked, PeekParams
from dbgext.protocol.messages.looks import LookParams
from dbgext.protocol.messages.stacks import StackFrame, Threads, ThreadStack, Thrown
from dbgext.protocol.places import Owner, owner_of

MAX_DEPTH = 300
_PEEKED_FRAMES = 8


def describe_stack(stack: frames.Stack, with_locals: bool = False) -> list[StackFrame]:
    if len(stack) > MAX_DEPTH:
        stack = stack[: MAX_DEPTH // 2] + stack[-MAX_DEPTH // 2 :]
    own = frames.own_index(stack)
    described: list[StackFrame] = []
    for index, (frame, line) in enumerate(stack):
        file = frame.f_code.co_filename
        described.append({"function": frame.f_code.co_name, "file": file, "line": line})
        if with_locals and (index == own or owner_of(file) == Owner.USER):
            described[-1]["locals"] = values.glance_at_variables(variables.read_locals(frame))
    return described


def describe_threads(params: LookParams) -> Threads:
    kernel_ids = frames.kernel_ids()
    threads: list[ThreadStack] = []
    awaited_names: set[str] = set()
    training = frames.training_thread_id()
    for ident, (name, top) in sorted(frames.job_threads().items(), key=lambda item: item[0] != training):
        stack = frames.crashed_stacks.get(ident) or frames.stack_of(top)
        if not stack:
            continue
        is_main = ident == training
        if is_main:
            awaited_names = _names_on_line(stack[frames.own_index(stack)][0])
        threads.append(
            {
                "name": name,
                "id": ident,
                "tid": kernel_ids.get(ident),
                "main": is_main,
                "awaits_handle": top.f_code in calls.blocking_code,
                # A plain lock does not know its holder. Code that names it too is the best sign.
                "related": not is_main and any(awaited_names & _names_in(frame) for frame, _ in stack),
                "frames": describe_stack(stack, params.get("locals", False)),
            }
        )
        if is_main:
            _add_concerns(threads[-1], stack)
    return {"threads": threads}


def _add_concerns(thread: ThreadStack, stack: frames.Stack) -> None:
    """What a stack does not show: the exception in flight, and the keys of stores."""
    if keys := store_calls.awaited_by(thread["id"]):
        thread["awaited_keys"] = keys
    if times_set := store_calls.latest_set():
        thread["keys_set"] = times_set
    error = in_flight.handled_by(thread["id"])
    raised = frames.stack_of_traceback(error.__traceback__) if error is not None else []
    handlers = [entry for entry in stack if raised and entry[0] is raised[0][0]]
    if error is not None and handlers:
        text, handler = in_flight.describe(error), describe_stack(handlers)[0]
        thread["raising"] = {"text": text, "frames": describe_stack(raised), "handler": handler}
        if origin := describe_origin(error):
            thread["raising"]["origin"] = origin


def describe_origin(error: BaseException) -> Thrown | None:
    """The first of the exceptions that led to it."""
    if (origin := in_flight.origin_of(error)) is None:
        return None
    first_raised = describe_stack(frames.stack_of_traceback(origin.__traceback__))
    return {"text": in_flight.describe(origin), "frames": first_raised}


def peek(params: PeekParams) -> Peeked:
    """The paths and numbers that these variables hold in a thread's innermost frames. None of the job's code runs."""
    found: dict[str, str] = {}
    for frame, _ in frames.thread_stack(params["thread"])[-_PEEKED_FRAMES:]:
        code = frame.f_code
        named = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
        wanted = [dotted for dotted in params["variables"] if dotted.partition(".")[0] in named]
        scope = frame.f_globals | variables.read_locals(frame) if wanted else {}
        for dotted in wanted:
            name, *attributes = dotted.split(".")
            value = scope.get(name)
            for attribute in attributes:
                value = inspect.getattr_static(value, attribute, None)
            if type(value) in (str, int) or type(value) is pathlib.PosixPath:
                found[dotted] = values.cut(str(value), 300)
    return {"values": found}


def _names_on_line(frame: FrameType) -> set[str]:
    spans = [range(start, end) for start, end, line in frame.f_code.co_lines() if line == frame.f_lineno]
    return {
        step.argval
        for step in dis.get_instructions(frame.f_code)
        if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" and isinstance(step.argval, str)
        if any(step.offset in span for span in spans)
    } - {"self"}


def _names_in(frame: FrameType) -> set[str]:
    code = frame.f_code
    is_own = owner_of(code.co_filename) < Owner.RUNTIME
    return {*code.co_names, *code.co_varnames, *code.co_freevars} if is_own else set()
