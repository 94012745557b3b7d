"""What a stack means in the user's words: backward, the DDP constructor, the DataLoader."""

from pathlib import PurePosixPath

from dbgext.protocol.places import Frame, Stack, innermost_own, short_place

BACKWARD = "backward"
DDP_CONSTRUCTOR = "the DDP constructor"
DDP_FORWARD = "DDP's forward"
DATA_LOADER = "the DataLoader"

# The first that is on the stack wins: a part of the path, a function or None for any, and its name.
_PHASES = (
    ("torch/utils/data/", None, DATA_LOADER),
    ("torch/nn/parallel/distributed.py", "__init__", DDP_CONSTRUCTOR),
    ("torch/distributed/checkpoint/", None, "a distributed checkpoint"),
    ("torch/serialization.py", "save", "torch.save"),
    ("torch/distributed/fsdp/", "post_backward", "FSDP's backward"),
    ("torch/distributed/fsdp/", "_pre_backward", "FSDP's backward"),
    ("torch/distributed/fsdp/", "_post_backward_hook", "FSDP's backward"),
    ("torch/autograd/", "backward", BACKWARD),
    ("torch/distributed/fsdp/", "_pre_forward", "FSDP's forward"),
    ("torch/distributed/fsdp/", None, "FSDP"),
    ("torch/nn/parallel/distributed.py", "_pre_forward", DDP_FORWARD),
    ("torch/distributed/pipelining/", None, "the pipeline schedule"),
    ("torch/distributed/tensor/", None, "a DTensor operation"),
    ("torch/distributed/device_mesh.py", None, "DeviceMesh set-up"),
)


def phase(stack: Stack) -> str | None:
    for path, function, name in _PHASES:
        if any(path in frame.file and function in (None, frame.function) for frame in stack):
            return name
    return None


def uses_fsdp(stack: Stack) -> bool:
    return any("torch/distributed/fsdp/" in frame.file for frame in stack)


def below_own_frame(stack: Stack) -> Stack:
    index = innermost_own([frame.file for frame in stack])
    return stack[0 if index is None else index + 1 :]


def callee(stack: Stack) -> str | None:
    """The library function that the user's innermost line has called, as `queue.get`."""
    inner = [frame for frame in below_own_frame(stack) if frame.function != "wrapper"]
    if not inner:
        return None
    path = PurePosixPath(inner[0].file)
    module = path.parent.name if path.stem == "__init__" else path.stem
    return (
        "an import"
        if "importlib" in inner[0].file
        else f"{module.replace('distributed_c10d', 'dist')}.{inner[0].function}"
    )


def locate(frame: Frame | None) -> str:
    return short_place(frame.file, frame.line) if frame else "an unknown line"


def quote(frame: Frame | None) -> str:
    """The place, and its source line where it is known."""
    return f"{locate(frame)}: {frame.code}" if frame and frame.code else locate(frame)
