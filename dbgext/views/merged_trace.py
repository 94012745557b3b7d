"""One trace in Chrome's JSON format, with a process for each rank, as Perfetto opens it."""

import itertools
from collections.abc import Iterator

import msgspec

from dbgext.analysis.speed.recording import Original, Recording
from dbgext.protocol.errors import DbgextError
from dbgext.tables.traces import decode


class _Event(msgspec.Struct, gc=False, omit_defaults=True):
    ph: str = ""
    name: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    bp: str | None = None
    s: str | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Trace(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


def merge(recording: Recording) -> Iterator[bytes]:
    """In pieces, so that only one rank's events are in memory at a time."""
    if not recording.originals:
        raise DbgextError("No rank gave a trace, so there is nothing to open or save. `.failures` says why.")
    numbers = itertools.count(max(original.rank for original in recording.originals) + 2)
    about = msgspec.json.encode({"clock_alignment": recording.alignment})
    yield b'{"displayTimeUnit":"ms","otherData":%b,"traceEvents":[' % about
    for index, original in enumerate(recording.originals):
        yield b"," * bool(index) + msgspec.json.encode(_as_process(original, numbers))[1:-1]
    yield b"]}"


def _as_process(original: Original, numbers: Iterator[int]) -> list[_Event]:
    """Threads and flows get new numbers, since ranks on different hosts reuse them."""
    try:
        events = decode(original.read(), _Trace).events
    except DbgextError as error:
        raise DbgextError(f"The trace of rank {original.rank} has changed: {error}. Run `profile` again.") from None
    pid = original.rank + 1  # Perfetto keeps pid 0 for the kernel's idle task.
    names = {(e.pid, e.tid): _name_in(e) for e in events if e.ph == "M" and e.name == "thread_name"}
    # Kineto's own marks lie on made-up processes, which have words for ids.
    timed = [e for e in events if e.ph != "M" and e.ts is not None and e.pid not in ("Spans", "Traces", "")]
    timed.sort(key=lambda event: (event.ts, -(event.dur or 0)))
    lanes: dict[tuple[int | str, int | str], list[tuple[int, list[int]]]] = {}
    flows: dict[tuple[str, int | str], int] = {}
    for event in timed:
        start = round(((event.ts or 0) + original.shift_us) * 1000)
        length = max(round((event.dur or 0) * 1000), 0)
        event.tid = _lane(lanes.setdefault((event.pid, event.tid), []), start, start + length, numbers)
        event.pid, event.ts, event.dur = pid, start / 1000, length / 1000 if event.ph == "X" else None
        if event.id is not None:
            event.id = flows.setdefault((event.cat, event.id), next(numbers))
    title = f"rank {original.rank}" + (f" ({original.host})" if original.host else "")
    labels = [_label("process_name", pid, 0, name=title), _label("process_sort_index", pid, 0, sort_index=pid)]
    for thread, own in lanes.items():
        name = names.get(thread) or f"thread {thread[1]}"
        labels += [
            _label("thread_name", pid, tid, name=name + ", overlapping" * bool(n)) for n, (tid, _) in enumerate(own)
        ]
    return labels + timed


def _lane(lanes: list[tuple[int, list[int]]], start: int, end: int, numbers: Iterator[int]) -> int:
    """Perfetto drops a slice that overlaps another without nesting in it, as an async receive does."""
    for tid, open_ends in lanes:
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        if not open_ends or end <= open_ends[-1]:
            open_ends.append(end)
            return tid
    lanes.append((next(numbers), [end]))
    return lanes[-1][0]


def _name_in(event: _Event) -> str:
    arguments = msgspec.json.decode(bytes(event.args).decode(errors="replace"))
    return str(arguments.get("name", "")).strip() if isinstance(arguments, dict) else ""


def _label(kind: str, pid: int, tid: int, **arguments: object) -> _Event:
    return _Event("M", kind, pid=pid, tid=tid, args=msgspec.Raw(msgspec.json.encode(arguments)))
