"""What a thread is doing, as far as its innermost frame and the kernel show."""

import functools
import re
from enum import Enum

from dbgext.protocol.places import Frame, Owner, is_in_torch, is_pythons_own, owner_of, torch_module
from dbgext.tables.rows import ThreadRow

_C10D = "torch.distributed.distributed_c10d"
_SYNCHRONISING_MODULES = ("torch.cuda", "torch.xpu", "torch.accelerator", "torch._tensor_str", "torch.amp")
_READING_CALLS = {"item", "tolist", "cpu", "numpy"}
# These wait for the device if they are given a tensor on it, as a test of truth or a format does.
_CONVERTING_CALLS = {
    *("to", "cuda", "copy_", "tensor", "as_tensor", "array", "asarray"),
    *("float", "int", "bool", "str", "repr", "format", "print", "round", "range"),
    *("max", "min", "sorted", "any", "all", "isnan", "isinf", "isfinite", "isclose", "allclose", "equal"),
    *("nonzero", "unique", "where", "argwhere", "masked_select", "bincount", "repeat_interleave"),
}
_TESTS_OR_FORMATS = re.compile(r"\b(if|elif|while|assert|not|and|or)\b|\bf[\"']|[\"'] %")
# A wait for CUDA spins, naps or polls.
_AS_CUDA_WAITS = ("nanosleep", "poll", "unknown")


class Stance(Enum):
    AWAITING = "inside Work.wait"
    IN_DISTRIBUTED = "inside a call of torch.distributed"
    SYNCHRONISING = "in a call that needs the device's results"
    IN_TORCH = "asleep in torch, which waits from C++ in backward, in DDP and in compiled code"
    ON_LOCK = "asleep on a lock or a future"
    IN_NATIVE_CODE = "in some other call, which may compute, or may need the device"
    ELSEWHERE = "waiting for something that is neither a peer nor a device"
    UNSEEN = "no stack"


def stance_of(thread: ThreadRow | None) -> Stance:
    if thread is None:
        return Stance.UNSEEN
    if thread.awaits_handle:
        return Stance.AWAITING
    if any(frame.function == "destroy_process_group" for frame in thread.stack[-2:]):
        return Stance.IN_TORCH
    return _stance_at(thread.stack[-1], thread.kernel_wait)


@functools.lru_cache(maxsize=4096)
def _stance_at(frame: Frame, kernel_wait: str) -> Stance:
    if torch_module(frame.file) == _C10D:
        return Stance.IN_DISTRIBUTED
    if is_pythons_own(frame.file) or is_in_torch(frame.file, "torch.utils.data") or "sleep" in called_on(frame):
        return Stance.ELSEWHERE
    if synchronises(frame):
        return Stance.SYNCHRONISING
    if "futex" in kernel_wait or kernel_wait == "unknown":
        return Stance.ON_LOCK if owner_of(frame.file) < Owner.RUNTIME else Stance.IN_TORCH
    may_be_cuda = not kernel_wait or any(name in kernel_wait for name in _AS_CUDA_WAITS)
    return Stance.IN_NATIVE_CODE if may_be_cuda else Stance.ELSEWHERE


def called_on(frame: Frame) -> set[str]:
    """The names that a line calls. A native function has no frame of its own."""
    return set(re.findall(r"(\w+)\(", frame.code))


def synchronises(frame: Frame) -> bool:
    is_called = any(name in _READING_CALLS or name.lower().endswith("synchronize") for name in called_on(frame))
    return is_called or is_in_torch(frame.file, *_SYNCHRONISING_MODULES)


def may_synchronise(frame: Frame) -> bool:
    """Whether time that a host spends in this innermost frame may be its device's."""
    if is_in_torch(frame.file, "torch._tensor", "torch.distributed") or synchronises(frame):
        return True
    called = called_on(frame)
    return "sleep" not in called and bool(_CONVERTING_CALLS & called or _TESTS_OR_FORMATS.search(frame.code))
