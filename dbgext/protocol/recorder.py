"""A FlightRecorder dump as compact columns. A job repeats a few calls, so each is described once."""

import itertools
import marshal
from collections.abc import Iterable
from typing import TypedDict

from dbgext.protocol.messages.communication import GroupConfig, Recorded, RecordedCall
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.text import encodable

CLOCK_TICK_S = 1e-6  # The recorder's times and the agent's may differ by this much in rounding.
_LARGEST = 2**62
_MOST_DIMENSIONS = 64
_CLOSERS = (":coalesced", ":ALLGATHER_coalesced", ":REDUCE_SCATTER_coalesced")


class TorchFrame(TypedDict):
    name: str
    filename: str
    line: int


class TorchEntry(TypedDict, total=False):
    record_id: int
    pg_id: int
    process_group: tuple[str, str]  # Its name and description.
    profiling_name: str
    collective_seq_id: int
    seq_id: int  # Its name before torch 2.4.
    p2p_seq_id: int
    is_p2p: bool
    input_sizes: list[list[int]]
    output_sizes: list[list[int]]
    input_dtypes: list[str]
    output_dtypes: list[str]
    time_created_ns: int
    timeout_ms: int
    thread_id: str
    thread_name: str
    time_discovered_completed_ns: int | None
    duration_ms: float
    state: str
    retired: bool
    frames: list[TorchFrame]


class TorchCounters(TypedDict):
    """JSON dumps write these as strings."""

    last_enqueued_collective: int | str
    last_completed_collective: int | str


class TorchDump(TypedDict, total=False):
    """As torch writes it. A file may hold anything, so `compact` converts each value that it keeps, or raises."""

    entries: list[TorchEntry]
    pg_config: dict[str, GroupConfig]
    pg_status: dict[str, TorchCounters]


def compact(dump: TorchDump, last: int | None = None, raw: bool = False) -> Recorded:
    """The `last` completed entries and all pending ones. `raw` adds them as torch wrote them, less the frames."""
    recorded = dump.get("entries") or []
    entries = recorded if last is None else _newest_and_pending(recorded, last)
    calls: list[RecordedCall] = []
    stacks: list[list[StackFrame]] = []
    call_ids: dict[object, int] = {}
    stack_ids: dict[object, int] = {}
    call_column = []
    for entry in entries:
        frames = entry.get("frames") or ()
        # In torch's pickles, equal frames are one object.
        if (stack := stack_ids.get(identities := tuple(map(id, frames)))) is None:
            places = tuple((str(frame["name"]), str(frame["filename"]), int(frame["line"])) for frame in frames)
            stack = stack_ids[identities] = stack_ids.setdefault(("places", places), len(stacks))
            if stack == len(stacks):
                stacks.append([{"function": name, "file": file, "line": line} for name, file, line in places[::-1]])
        if (call := call_ids.get(key := _key(entry, stack))) is None:
            call = call_ids[key] = len(calls)
            calls.append(_describe(entry, stack))
        call_column.append(call)
    result: Recorded = {
        "calls": calls,
        "stacks": stacks,
        "call": call_column,
        "record": [int(entry["record_id"]) for entry in entries],
        "seq": [
            int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"]) for entry in entries
        ],
        "p2p_seq": [int(entry.get("p2p_seq_id") or 0) for entry in entries],
        "created_ns": [int(entry.get("time_created_ns") or 0) for entry in entries],
        "done": [_is_done(entry) for entry in entries],
        "pg_config": {
            str(name): {"desc": str(config.get("desc", "")), "ranks": str(config.get("ranks"))}
            for name, config in (dump.get("pg_config") or {}).items()
        },
        "pg_status": {
            str(pg_id): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for pg_id, status in (dump.get("pg_status") or {}).items()
        },
    }
    _add_device_columns(result, entries)
    check_numbers(result)
    if raw:
        result["raw"] = [{name: value for name, value in entry.items() if name != "frames"} for entry in entries]
    return result


def closes_a_batch(name: str) -> bool:
    """The entries inside a coalesced operation never end. One that follows them has their numbers, and their state."""
    return name.endswith(_CLOSERS)


def _is_same_batch(inner: TorchEntry, later: TorchEntry) -> bool:
    return numbers_of(inner) == numbers_of(later)


def numbers_of(entry: TorchEntry) -> tuple[object, ...]:
    return entry["process_group"][0], entry.get("collective_seq_id"), entry.get("p2p_seq_id")


def _newest_and_pending(recorded: list[TorchEntry], last: int) -> list[TorchEntry]:
    """A host may be far ahead of its device, so only completed entries count. A batch stays or goes as a whole."""
    completed = (index for index in reversed(range(len(recorded))) if _is_done(recorded[index]))
    cut = next(itertools.islice(completed, last - 1, None), 0) if last > 0 else len(recorded)
    while 0 < cut < len(recorded) and not _is_done(recorded[cut - 1]) and _is_same_batch(*recorded[cut - 1 : cut + 1]):
        cut -= 1
    pending: list[TorchEntry] = []
    for entry in recorded[:cut]:
        if not _is_done(entry):
            pending.append(entry)
        elif pending and closes_a_batch(entry["profiling_name"]):
            while pending and _is_same_batch(pending[-1], entry):
                pending.pop()
    return pending + recorded[cut:]


def _add_device_columns(result: Recorded, entries: list[TorchEntry]) -> None:
    # Until an entry is retired, its time of completion is that of each dump.
    completed = [
        int(entry.get("time_discovered_completed_ns") or 0) if entry.get("retired") else 0 for entry in entries
    ]
    if any(completed):
        result["completed_ns"] = completed
    started = [entry.get("state") == "started" for entry in entries]
    if any(started) or any(entry.get("duration_ms") is not None for entry in entries):
        result["started"] = started
        result["duration_ms"] = [_milliseconds(entry.get("duration_ms")) for entry in entries]


def _milliseconds(duration: float | None) -> float:
    return round(float(duration), 1) if duration is not None and 0 <= duration < _LARGEST else -1.0


def check_numbers(recorded: Recorded) -> None:
    """Raises ValueError for one that no column of a frame can hold."""
    for column in (recorded["record"], recorded["seq"], recorded["p2p_seq"], recorded["created_ns"]):
        check_range(column)
    check_range(recorded.get("completed_ns", []))
    check_range(frame["line"] for stack in recorded["stacks"] for frame in stack)
    check_range(count for counts in recorded["pg_status"].values() for count in counts)
    for call in recorded["calls"]:
        for shape in (*call["input_sizes"], *call["output_sizes"], [call["thread"]]):
            check_range(shape if len(shape) <= _MOST_DIMENSIONS else [_LARGEST])


def check_range(numbers: Iterable[int]) -> None:
    if max(map(abs, numbers), default=0) >= _LARGEST:
        raise ValueError("a number is out of range")


def _is_done(entry: TorchEntry) -> bool:
    # gloo leaves the state at "scheduled"; NCCL retires an entry some time after it completes.
    return bool(entry.get("retired") or entry.get("state") == "completed")


def _key(entry: TorchEntry, stack: int) -> bytes:
    """The quickest way to something hashable. Version 2 writes equal values alike."""
    call = entry["process_group"][0], entry["profiling_name"], stack, entry.get("pg_id"), entry.get("is_p2p")
    sizes = entry.get("input_sizes"), entry.get("output_sizes")
    dtypes = entry.get("input_dtypes"), entry.get("output_dtypes")
    return marshal.dumps((call, sizes, dtypes, entry.get("timeout_ms"), entry.get("thread_id")), 2)


def _describe(entry: TorchEntry, stack: int) -> RecordedCall:
    thread = str(entry.get("thread_id") or "")
    return {
        "group": encodable(str(entry["process_group"][0])),
        "desc": encodable(str(entry["process_group"][1])),
        "name": encodable(str(entry["profiling_name"])),
        "input_sizes": [[int(n) for n in shape] for shape in entry.get("input_sizes") or []],
        "output_sizes": [[int(n) for n in shape] for shape in entry.get("output_sizes") or []],
        "input_dtypes": [encodable(str(dtype)) for dtype in entry.get("input_dtypes") or []],
        "output_dtypes": [encodable(str(dtype)) for dtype in entry.get("output_dtypes") or []],
        "pg_id": str(entry.get("pg_id")),
        "timeout": float(entry.get("timeout_ms") or 0) / 1000,
        "thread": int(thread) if thread.isdecimal() and len(thread) < 19 else 0,
        "is_p2p": bool(entry.get("is_p2p")),
        "stack": stack,
    }
