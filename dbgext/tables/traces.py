"""A Kineto trace as a frame of events. What differs between vendors and versions of torch ends here."""

import json
import re
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
import pandas as pd

from dbgext.arrays import Floats, Ints
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line

Document = TypeVar("Document")

# Before torch 1.13, categories had other names.
_OLD_CATEGORIES = {"operator": "cpu_op", "runtime": "cuda_runtime", "memcpy": "gpu_memcpy", "memset": "gpu_memset"}
_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "cuda_sync")
_DEVICE_COLLECTIVE = re.compile(r"(void )?([nrx]ccl|msccl).*[Kk]ernel|.*\boneccl_")
_DEVICE_MEMORY = re.compile(r"Memcpy|Memset|dma")
_COLLECTIVE_IN_FLIGHT = re.compile(r"(gloo|nccl|xccl|mpi|ucc):")
_COLLECTIVE_CALL = re.compile(r"c10d::|_?c10d_functional(_autograd)?::|record_param_comms")
_DATA = re.compile(r"enumerate\(DataLoader\)")
_STEP = re.compile(r"ProfilerStep ?#(\d{1,15})$")
_NOT_JSON = re.compile(r"(?<=[:\[,])(\s*)-?(?:inf|nan)(?=\s*[,}\]])")


class _Arguments(msgspec.Struct, gc=False):
    correlation: object = None
    stream: object = None
    name: object = None
    shapes: object = msgspec.field(name="Input Dims", default=None)
    allocated: object = msgspec.field(name="Bytes", default=None)


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _Arguments | None = None


class _Trace(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")
    base_ns: int = msgspec.field(name="baseTimeNanoseconds", default=0)
    host: str = msgspec.field(name="host_name", default="")


class ParsedTrace(NamedTuple):
    events: pd.DataFrame  # `start_us` counts from the first event.
    first_us: float  # The first event's time stamp, as the file has it.
    base_us: int  # What the file's time stamps count from, since 1970.
    host: str


def decode(data: bytes | bytearray, kind: type[Document]) -> Document:
    try:
        try:
            return msgspec.json.decode(data, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            if not data[-64:].rstrip().endswith(b"}"):
                raise
            # Kineto copies names as they are, valid JSON or not, and prints a division by zero as C does.
            text = _NOT_JSON.sub(r"\1null", data.decode("utf-8-sig", errors="replace"))
            mended = msgspec.json.encode(json.loads(text, strict=False))
            return msgspec.json.decode(mended, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise DbgextError(f"it is not a profiler trace ({one_line(str(error), 90)})") from None
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise DbgextError("it is cut short or damaged") from None


def parse_trace(data: bytes | bytearray) -> ParsedTrace:
    trace = decode(data, _Trace)
    del data
    titles = [str(e.args.name) for e in trace.events if e.ph == "M" and e.name == "process_name" and e.args]
    if sum(title.startswith("rank ") for title in titles) > 1:
        raise DbgextError("it is the merged trace of several ranks, which is for Perfetto. Give each rank's own")
    events = [e for e in trace.events if (e.ph == "X" and e.cat != "Trace") or e.name == "[memory]"]
    if not events:
        raise DbgextError("its trace holds no events: the rank ran no torch operator meanwhile. Try `sample`")
    none = _Arguments()
    arguments = [event.args or none for event in events]
    calls: dict[tuple[str, str], int] = {}
    call = np.array([calls.setdefault((event.cat, event.name), len(calls)) for event in events])
    categories = [_OLD_CATEGORIES.get(category.lower(), category.lower()) for category, _ in calls]
    names = [name for _, name in calls]
    threads: dict[tuple[int | str, int | str], int] = {}
    thread = np.array([threads.setdefault((event.pid, event.tid), len(threads)) for event in events])
    start = np.array([event.ts for event in events])
    table = pd.DataFrame(
        {
            "name": _spread(names, call),
            "category": _spread(categories, call),
            "kind": _spread(list(map(_kind, categories, names)), call),
            "on_device": np.array([c in (*_DEVICE_CATEGORIES, "gpu_user_annotation") for c in categories])[call],
            "process": _spread([str(pid) for pid, _ in threads], thread),
            "thread": _spread([str(tid) for _, tid in threads], thread),
            "start_us": start - start.min(),
            "duration_us": np.array([event.dur for event in events]).clip(min=0),
        }
    )
    if not np.isfinite(table[["start_us", "duration_us"]].to_numpy()).all():
        raise DbgextError("it is damaged: its times are not numbers")
    # A wait for the whole device is on no stream, and takes none of its time.
    syncs = np.flatnonzero(table["category"] == "cuda_sync")
    table.loc[[row for row in syncs if arguments[row].stream in (None, -1)], "kind"] = "annotation"
    step_of_call = np.array([float(match[1]) if (match := _STEP.match(name)) else np.nan for name in names])
    table["step"] = _steps(table, step_of_call[call], _numbers([each.correlation for each in arguments]))
    if any(each.shapes for each in arguments):
        table["shapes"] = pd.Series([each.shapes for each in arguments], dtype=object)
    if "[memory]" in names:
        table["bytes"] = _numbers([each.allocated for each in arguments])
    return ParsedTrace(table, float(start.min()), trace.base_ns // 1000, trace.host)


def _spread(values: list[str], index: Ints) -> "pd.Categorical[str]":
    numbers = {value: number for number, value in enumerate(dict.fromkeys([*values, "annotation"]))}
    return pd.Categorical.from_codes(np.array([numbers[value] for value in values])[index], pd.Index(list(numbers)))


def _numbers(values: list[object]) -> Floats:
    return np.array([value if type(value) is int and abs(value) < 1 << 63 else np.nan for value in values], float)


def _kind(category: str, name: str) -> str:
    if category in _DEVICE_CATEGORIES:
        if category == "cuda_sync":
            return "sync"
        if category != "kernel" or _DEVICE_MEMORY.match(name):
            return "memory"
        return "collective" if _DEVICE_COLLECTIVE.match(name) else "compute"
    if category in ("cpu_op", "user_annotation"):
        patterns = {"step": _STEP, "in_flight": _COLLECTIVE_IN_FLIGHT, "collective": _COLLECTIVE_CALL, "data": _DATA}
        usual = "compute" if category == "cpu_op" else "annotation"
        return next((kind for kind, pattern in patterns.items() if pattern.match(name)), usual)
    if category.endswith(("_runtime", "_driver")):
        return "launch"
    return "memory" if name == "[memory]" else "python" if category == "python_function" else "annotation"


def _steps(table: pd.DataFrame, numbers: Floats, correlation: Floats) -> pd.arrays.IntegerArray:
    """The last ProfilerStep to begin before each event. A device's event goes by its launch, far earlier."""
    start, on_device = table["start_us"].to_numpy(), table["on_device"].to_numpy()
    is_step, is_launch = (table["kind"] == "step").to_numpy(), (table["kind"] == "launch").to_numpy()
    launches = pd.Series(start[is_launch]).groupby(correlation[is_launch]).min()
    launched = launches.reindex(correlation).to_numpy()
    order = np.argsort(start[is_step])
    at = np.searchsorted(start[is_step][order], np.where(on_device & ~np.isnan(launched), launched, start), "right")
    return pd.array(np.append(np.nan, numbers[is_step][order])[at], dtype="Int64")
