"""What a stack means in the user's words: backward, the DDP constructor, the DataLoader."""

import re
from pathlib import PurePosixPath

from dbgext.analysis import frameworks
from dbgext.protocol.places import Frame, Stack, innermost_own, is_in_torch, short_place

BACKWARD = "backward"
DDP_CONSTRUCTOR = "the DDP constructor"
DDP_FORWARD = "DDP's forward"
DATA_LOADER = "the DataLoader"
RECOMPUTATION = "the recomputation of a checkpointed block"
JOIN = "the end of a Join"
_FSDP = "torch.distributed.fsdp"

# The first that is on the stack wins: a module of torch, a function or None for any, and its name.
_PHASES = (
    ("torch.utils.data", None, DATA_LOADER),
    ("torch.nn.parallel.distributed", "__init__", DDP_CONSTRUCTOR),
    ("torch.utils.checkpoint", "recompute_fn", RECOMPUTATION),
    ("torch.utils.checkpoint", "backward", RECOMPUTATION),
    ("torch.distributed.algorithms.join", "__exit__", JOIN),
    ("torch.distributed.checkpoint", None, "a distributed checkpoint"),
    ("torch.serialization", "save", "torch.save"),
    (_FSDP, "post_backward", "FSDP's backward"),
    (_FSDP, "_pre_backward", "FSDP's backward"),
    (_FSDP, "_post_backward_hook", "FSDP's backward"),
    ("torch.autograd", "backward", BACKWARD),
    (_FSDP, "_pre_forward", "FSDP's forward"),
    (_FSDP, None, "FSDP"),
    ("torch.nn.parallel.distributed", "_pre_forward", DDP_FORWARD),
    ("torch.distributed.pipelining", None, "the pipeline schedule"),
    ("torch.distributed.tensor", None, "a DTensor operation"),
    ("torch.distributed.device_mesh", None, "DeviceMesh set-up"),
)
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension")


def phase(stack: Stack) -> str | None:
    """A framework's own word says more than torch's, unless the rank is at one of the main places of a step."""
    in_torch = _phase_in_torch(stack)
    if in_torch in (BACKWARD, DATA_LOADER, DDP_CONSTRUCTOR, RECOMPUTATION):
        return in_torch
    called = below_own_frame(stack)
    return frameworks.activity(called) or frameworks.activity(stack) or in_torch or frameworks.main_loop(called)


def _phase_in_torch(stack: Stack) -> str | None:
    for module, function, name in _PHASES:
        if any(function in (None, frame.function) and is_in_torch(frame.file, module) for frame in stack):
            return name
    return None


def uses_fsdp(stack: Stack) -> bool:
    return any(is_in_torch(frame.file, _FSDP) for frame in stack)


def is_compiling(stack: Stack) -> bool:
    return any(is_in_torch(frame.file, *_COMPILERS) for frame in stack)


def is_importing(stack: Stack) -> bool:
    return any(frame.file.startswith("<frozen importlib") for frame in below_own_frame(stack))


def below_own_frame(stack: Stack) -> Stack:
    index = innermost_own([frame.file for frame in stack])
    return stack[0 if index is None else index + 1 :]


def callee(stack: Stack) -> str | None:
    """The library function that the user's innermost line has called, as `queue.get`."""
    inner = [frame for frame in below_own_frame(stack) if frame.function != "wrapper"]
    if not inner:
        return None
    # A generator that a public function returned has only its private name on the stack.
    inner = [frame for frame in inner if not re.match("_[a-z]", frame.function)] or inner
    path = PurePosixPath(inner[0].file)
    module = path.parent.name if path.stem == "__init__" else path.stem
    return "an import" if is_importing(stack) else f"{module.replace('distributed_c10d', 'dist')}.{inner[0].function}"


def locate(frame: Frame | None) -> str:
    return short_place(frame.file, frame.line) if frame else "an unknown line"


def quote(frame: Frame | None) -> str:
    """The place, and its source line where it is known."""
    return f"{locate(frame)}: {frame.code}" if frame and frame.code else locate(frame)
