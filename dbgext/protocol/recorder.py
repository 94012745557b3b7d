"""A FlightRecorder dump as compact columns. A job repeats a few calls, so each is described once."""

import marshal

from dbgext.protocol.replies import Json

_LARGEST = 2**62
_MOST_DIMENSIONS = 64
_CALL_FIELDS = (
    "input_sizes",
    "output_sizes",
    "input_dtypes",
    "output_dtypes",
    "pg_id",
    "timeout_ms",
    "thread_id",
    "is_p2p",
)


def compact(dump: Json, last: int | None = None, raw: bool = False) -> Json:
    """The `last` newest entries and all pending ones. `raw` adds them as the recorder wrote them, less the frames."""
    recorded = dump.get("entries") or []
    cut = 0 if last is None else max(len(recorded) - last, 0)
    entries = [entry for entry in recorded[:cut] if not _is_done(entry)] + recorded[cut:]
    calls: list[Json] = []
    stacks: list[list[Json]] = []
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
        group = entry["process_group"]
        # The quickest way to something hashable. Version 2 writes equal values alike.
        key = marshal.dumps((group[0], entry["profiling_name"], stack, *map(entry.get, _CALL_FIELDS)), 2)
        if (call := call_ids.get(key)) is None:
            call = call_ids[key] = len(calls)
            described = {"group": str(group[0]), "desc": str(group[1]), "name": str(entry["profiling_name"])}
            calls.append(described | _call_details(entry) | {"stack": stack})
        call_column.append(call)
    result: Json = {
        "calls": calls,
        "stacks": stacks,
        "call": call_column,
        "record": [int(entry["record_id"]) for entry in entries],
        "seq": [int(entry.get("collective_seq_id", entry.get("seq_id"))) for entry in entries],
        "p2p_seq": [int(entry.get("p2p_seq_id") or 0) for entry in entries],
        "created_ns": [int(entry.get("time_created_ns") or 0) for entry in entries],
        "done": [_is_done(entry) for entry in entries],
        "pg_config": {str(name): dict(config) for name, config in (dump.get("pg_config") or {}).items()},
        # JSON dumps write these counters as strings.
        "pg_status": {
            str(pg_id): [int(status["last_enqueued_collective"]), int(status["last_completed_collective"])]
            for pg_id, status in (dump.get("pg_status") or {}).items()
        },
    }
    numbers = [*result["record"], *result["seq"], *result["p2p_seq"], *result["created_ns"]]
    numbers += (frame["line"] for stack in stacks for frame in stack)
    _check_range([*numbers, *(count for counts in result["pg_status"].values() for count in counts)])
    if raw:
        result["raw"] = [{name: value for name, value in entry.items() if name != "frames"} for entry in entries]
    return result


def _check_range(numbers: list[int]) -> None:
    if numbers and not -_LARGEST < min(numbers) <= max(numbers) < _LARGEST:
        raise ValueError("a number is out of range")


def _is_done(entry: Json) -> bool:
    # gloo leaves the state at "scheduled"; NCCL retires an entry some time after it completes.
    return bool(entry.get("retired") or entry.get("state") == "completed")


def _call_details(entry: Json) -> Json:
    sizes = {name: [[int(n) for n in shape] for shape in entry.get(name) or []] for name in _CALL_FIELDS[:2]}
    for shape in (*sizes["input_sizes"], *sizes["output_sizes"]):
        _check_range(shape if len(shape) <= _MOST_DIMENSIONS else [_LARGEST])
    dtypes = {name: [str(dtype) for dtype in entry.get(name) or []] for name in _CALL_FIELDS[2:4]}
    thread = str(entry.get("thread_id") or "")
    return {
        **sizes,
        **dtypes,
        "pg_id": str(entry.get("pg_id")),
        "timeout": float(entry.get("timeout_ms") or 0) / 1000,
        "thread": int(thread) if thread.isdecimal() and len(thread) < 19 else 0,
        "is_p2p": bool(entry.get("is_p2p")),
    }
