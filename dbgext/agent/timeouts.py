"""Holds: while any rank is being debugged, the others must not time out waiting for it."""

import threading
import time
from datetime import timedelta

from dbgext.agent import calls, captures, torch_api, torch_names
from dbgext.protocol.messages.code import HoldParams, HoldReply
from dbgext.protocol.recorder import TorchEntry, closes_a_batch, numbers_of

HELD_TIMEOUT_S = 12 * 3600

_lock = threading.Lock()
_leases: dict[str, float] = {}
_original: dict[tuple[str, int], float] = {}
_held_since = 0.0


def hold(params: HoldParams) -> HoldReply:
    """Extend the timeouts for `lease` seconds; a lease of 0 gives the hold up.

    Answers with the time left to the operations that were in flight before, which cannot be extended.
    """
    global _held_since
    if torch_api.is_available():
        torch_names.TIMEOUTS.require()
    with _lock:
        if params["lease"]:
            if not _leases:
                _extend()
                _held_since = time.time()
            _leases[params["holder"]] = time.monotonic() + params["lease"]
            _extend()  # Groups may have been made since.
        else:
            _leases.pop(params["holder"], None)
    return {"seconds_left": _seconds_left() if is_held() else None}


def is_held() -> bool:
    """Also restores the timeouts once the last lease has run out: each heartbeat comes by here."""
    with _lock:
        for holder in [holder for holder, end in _leases.items() if end < time.monotonic()]:
            del _leases[holder]
        if not _leases and calls.held_timeout:
            _restore()
        return bool(_leases)


def _extend() -> None:
    calls.held_timeout = timedelta(seconds=HELD_TIMEOUT_S)
    for name, group in torch_api.groups().items():
        for index, backend in enumerate(torch_api.timed_backends(group)):
            if (seconds := torch_api.get_timeout(backend)) < HELD_TIMEOUT_S:
                _original[name, index] = seconds
                torch_api.set_timeout(backend, HELD_TIMEOUT_S)


def _restore() -> None:
    calls.held_timeout = None
    for name, group in torch_api.groups().items():
        for index, backend in enumerate(torch_api.timed_backends(group)):
            # A timeout that the job itself has set since then stays.
            if (name, index) in _original and torch_api.get_timeout(backend) == HELD_TIMEOUT_S:
                torch_api.set_timeout(backend, _original[name, index])
    _original.clear()


def usual_timeouts() -> dict[str, float]:
    """Each group's timeout when no hold is on."""
    return {
        name: _original.get((name, 0), torch_api.get_timeout(backends[0]))
        for name, group in torch_api.groups().items()
        if (backends := torch_api.timed_backends(group))
    }


def operations_in_flight() -> list[TorchEntry]:
    with captures.none_beginning():
        recorders = torch_api.entries_by_recorder(with_devices=not captures.is_under_way())
    return [entry for entries in recorders for entry in _in_flight(entries)]


def _seconds_left() -> float | None:
    usual = usual_timeouts()
    deadlines = [
        entry["time_created_ns"] / 1e9 + entry["timeout_ms"] / 1e3
        for entry in operations_in_flight()
        if entry["time_created_ns"] / 1e9 < _held_since
    ]
    deadlines += [
        transfer["waited"] + usual[transfer["group"]]
        for transfer in calls.transfers(0)
        if transfer["waited"] and transfer["waited"] < _held_since and transfer["group"] in usual
    ]
    return min(deadlines) - time.time() if deadlines else None


def _in_flight(entries: list[TorchEntry]) -> list[TorchEntry]:
    """A batch counts by its closing entry."""
    closers = {numbers_of(entry): entry for entry in entries if closes_a_batch(entry["profiling_name"])}
    outer = [entry for entry in entries if closers.get(numbers_of(entry), entry) is entry]
    return [entry for entry in outer if not entry["retired"] and entry["state"] != "completed"]
