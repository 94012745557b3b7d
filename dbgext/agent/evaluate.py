"""Running the user's code in a frame of the job."""

import inspect
from types import CodeType, FrameType
from typing import Any

from dbgext.agent import frames, output, values, variables
from dbgext.agent.notices import notice
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import EvalParams, ValueReply
from dbgext.protocol.text import one_line

FILE_NAME = "<dbgext console>"


def compile_input(source: str) -> CodeType:
    try:
        return compile(source.strip(), FILE_NAME, "eval")
    except SyntaxError:
        return compile(source.strip() + "\n", FILE_NAME, "exec")


def run_in_frame(code: CodeType, frame: FrameType) -> Any:
    """Evaluate or execute. Assignments stick."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return eval(code, frame.f_globals, frame.f_locals)
    old_locals = variables.read_locals(frame)
    old_globals = {**frame.f_globals, **old_locals}  # Comprehensions and lambdas see only globals.
    new_globals, new_locals = dict(old_globals), dict(old_locals)
    try:
        return eval(code, new_globals, new_locals)
    finally:
        frame.f_globals.update(_changes(old_globals, new_globals))
        variables.write_locals(frame, _changes(old_locals, new_locals))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if name not in old or old[name] is not value}


def value_of(expression: str, frame: FrameType) -> object:
    return run_in_frame(compile(expression.strip(), FILE_NAME, "eval"), frame)


def evaluate(params: EvalParams) -> ValueReply:
    notice(f"{one_line(params['user'])} evaluates an expression on rank {params['rank']}")
    frame = find_frame(params.get("frame"))
    printed: list[str] = []
    result: ValueReply
    try:
        with output.capture(printed.append):
            value = value_of(params["expression"], frame)
            result = {"value": values.to_json(value, params.get("device_values", False))}
    except BaseException as error:
        result = {"error": values.describe_error(error)}
    return {**result, "printed": values.cut("".join(printed))}


def find_frame(function: str | None) -> FrameType:
    if function is None:
        stack = frames.thread_stack(frames.training_thread_id())
        return stack[frames.own_index(stack)][0]
    for ident, (_, top) in frames.job_threads().items():
        for frame, _ in reversed(frames.crashed_stacks.get(ident) or frames.stack_of(top)):
            if function in (frame.f_code.co_name, getattr(frame.f_code, "co_qualname", None)):
                return frame
    raise DbgextError(f"it is not in a function named {function!r}. `stacks` shows where it is")
