"""What the agent does with torch's groups and recorders. Nothing here imports torch."""

import contextlib
import ctypes
import functools
import inspect
import json
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from dbgext.agent import captures
from dbgext.agent import torch_names as names
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.recorder import TorchEntry

_TIMED_BACKENDS = ("ProcessGroupGloo", "ProcessGroupNCCL", "ProcessGroupXCCL")
_UNRECORDED_BACKENDS = {"nccl2", "nccl-lazy"}
_RELAXED_CAPTURE = 2
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDS_BY_DEFAULT_FROM = (2, 13)
_dump_lock = threading.Lock()


def c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def wrapped_classes() -> tuple[Any, Any]:
    return c10d().ProcessGroup, names.WORK.get()


def has_distributed() -> bool:
    return hasattr(sys.modules.get("torch.distributed"), "init_process_group")


def is_available() -> bool:
    """Whether the job has imported torch to its end. Until then a missing name means nothing."""
    return has_distributed() and not getattr(sys.modules["torch"].__spec__, "_initializing", False)


def groups() -> dict[str, Any]:
    """This rank's process groups by name."""
    try:
        group_names, group_ranks = names.GROUP_NAMES.get(), names.GROUP_RANKS.get()
    except DbgextError:
        return {}
    return (
        {name: group for group, name in list(group_names.items()) if group in group_ranks} if is_initialised() else {}
    )


def is_initialised() -> bool:
    return has_distributed() and bool(c10d().is_initialized())


def members(group: Any) -> list[int]:
    """Global ranks, in the order of their ranks in the group."""
    group_ranks = names.GROUP_RANKS.get()[group]
    return sorted(group_ranks, key=group_ranks.get)


def backend_name(group: Any) -> str:
    return str(names.GROUP_BACKENDS.get()[group][0])


def issued_counts(group: Any) -> dict[str, int]:
    """Operations issued so far, by backend. gloo counts sends and receives too; NCCL does not."""
    counts = {}
    with contextlib.suppress(AttributeError, RuntimeError, DbgextError):
        for backend in _backends(group):
            counts[str(backend.name())] = int(names.SEQUENCE_NUMBER.of(backend)())
    return counts


def splits_default_group() -> bool:
    """With `device_id`, new_group splits the default group's communicator, which takes all ranks."""
    world = c10d().group.WORLD
    return bool(world.bound_device_id and names.GET_BACKEND.of(world)(world.bound_device_id).supports_splitting)


def runs_on_device(group: Any) -> bool:
    return any("ccl" in backend.name() for backend in _backends(group))


def record_if_nothing_does(group: Any) -> None:
    """The hook ends with the job's last reference to the group, which it would otherwise keep alive."""
    in_use = {backend.name() for backend in _backends(group)}
    if in_use <= _UNRECORDED_BACKENDS and names.ATTACH_RECORDER.find() and not names.SELF_RECORDING.find():
        weakref.finalize(group, names.ATTACH_RECORDER.get()(group).remove)


def default_claim() -> tuple[int, int, str] | None:
    """The rank, the world size and the rendezvous of a job that has initialised."""
    if not is_initialised():
        return None
    world = c10d().group.WORLD
    return world.rank(), world.size(), store_url(world.get_group_store())


def store_url(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return f"tcp://[{store.host}]:{store.port}" if ":" in store.host else f"tcp://{store.host}:{store.port}"
    return f"file://{store.path}" if hasattr(store, "path") else ""


def _backends(group: Any) -> list[Any]:
    found = {}
    for device in names.DEVICE_TYPES.of(group):
        with contextlib.suppress(RuntimeError):
            backend = names.GET_BACKEND.of(group)(device)
            backend = getattr(backend, "wrapped_pg", backend)
            found[id(backend)] = backend
    return list(found.values())


def timed_backends(group: Any) -> list[Any]:
    """The backends of a group whose timeout can be changed."""
    backends = [] if names.TIMEOUTS.problem() else _backends(group)
    return [each for each in backends if type(each).__name__.startswith(_TIMED_BACKENDS) and hasattr(each, "options")]


def get_timeout(backend: Any) -> float:
    return float(names.TIMEOUT.of(backend.options).total_seconds())


def set_timeout(backend: Any, seconds: float) -> None:
    backend.set_timeout(timedelta(seconds=seconds))


def backend_being_initialised() -> str | None:
    """The rendezvous is not told the backend, but init_process_group has it. None if that is not the caller."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    return str(frame.f_locals.get("backend", "")) if frame else None


def versions() -> dict[str, str]:
    found = {}
    with contextlib.suppress(KeyError, AttributeError):
        torch = sys.modules["torch"]
        found["torch"] = str(torch.__version__)
        if torch.version.cuda or torch.version.hip:
            found["cuda"] = str(torch.version.cuda or torch.version.hip)
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def switch_recorder_on() -> None:
    """Just before the first group, for an older torch. Not in `os.environ`, where the job would see it."""
    release = tuple(map(int, re.findall(r"\d+", sys.modules["torch"].__version__)[:2]))
    if release < _RECORDS_BY_DEFAULT_FROM and not any(variable in os.environ for variable in _RECORDER_VARIABLES):
        os.putenv(_RECORDER_VARIABLES[0], "2000")


def is_hooked(backend: str) -> bool:
    return bool(names.SELF_RECORDING.find()) and backend not in names.SELF_RECORDING.get()


def dump_recorders(with_devices: bool) -> list[bytes]:
    """A pickle for each recorder, gloo's first. Not before the first group: a dump would freeze its size."""
    others = _other_dumps(names.DUMP, names.DEVICE_DUMPS) if with_devices else []
    with _dump_lock, _no_lazy_inductor(), captures.none_beginning():
        if others and captures.is_under_way():
            raise DbgextError("it is capturing a CUDA graph, which reading its recorder could abort")
        return [dump() for dump in (names.DUMP.get(), *others)]


def entries_by_recorder(with_devices: bool) -> list[list[TorchEntry]]:
    if not is_initialised():
        return []
    others = _other_dumps(names.DUMP_AS_JSON, names.DEVICE_DUMPS_AS_JSON) if with_devices else []
    return [json.loads(dump()).get("entries", []) for dump in (names.DUMP_AS_JSON.get(), *others)]


def _other_dumps(general: names.Name, by_library: dict[str, names.Name]) -> list[Any]:
    """The functions that dump the recorders beside gloo's."""
    own = {library: name.get() for library, name in by_library.items() if name.find()}
    if own:
        _spare_graph_captures()
    if not names.SELF_RECORDING.find():
        return list(own.values())
    in_use = sorted({backend.name() for group in groups().values() for backend in _backends(group)} - {"gloo"})
    return [own.get(name) or functools.partial(general.get(), backend=name) for name in in_use]


def _spare_graph_captures() -> None:
    """A dump queries CUDA events, which would abort a graph capture in the job unless this thread opts out.

    NCCL's watchdog opts out too. The setting ends with the thread, which serves one request.
    """
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


@contextlib.contextmanager
def _no_lazy_inductor() -> Iterator[None]:
    """Naming frames probes `torch._inductor`, which would import the whole compiler into the job, for seconds."""
    torch: Any = sys.modules["torch"]
    lazy = vars(torch).get("__getattr__")
    thread = threading.get_ident()

    def guarded(name: str) -> Any:
        if lazy is None or (name == names.LAZY_COMPILER and threading.get_ident() == thread):
            raise AttributeError(name)
        return lazy(name)

    if lazy:
        torch.__getattr__ = guarded
    try:
        yield
    finally:
        if lazy:
            torch.__getattr__ = lazy
