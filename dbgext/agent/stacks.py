"""The stacks of the job's threads, read from inside: no ptrace needed."""

import dis
import threading
from types import FrameType

from dbgext.agent import calls, frames, values, variables
from dbgext.protocol.messages.looks import LookParams
from dbgext.protocol.messages.stacks import StackFrame, Threads, ThreadStack
from dbgext.protocol.places import Owner, owner_of

MAX_DEPTH = 300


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
    kernel_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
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
    return {"threads": threads}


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
