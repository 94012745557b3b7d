"""What a blocked rank of a console waits for."""

import contextlib
import threading
from collections.abc import Callable

from dbgext.agent import calls, frames, groups, threads, timeouts, torch_api
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import Awaited

_FIRST_LOOK_S = 1.0  # On a broken device, reading the recorder never ends.
_LONGEST_PAUSE_S = 30.0


class Wait:
    """The oldest operation that has not ended. On a GPU that changes while the host stands in one call."""

    def __init__(self, stack: frames.Stack, on_change: Callable[[], None]) -> None:
        called = stack[frames.own_index(stack) + 1 :]
        self._in_call: Awaited = {"call": called[0][0].f_code.co_name if called else ""}
        self.awaits = self._in_call
        self.is_over, has_looked = threading.Event(), threading.Event()
        threads.start_thread(lambda: self._follow(has_looked, on_change))
        has_looked.wait(_FIRST_LOOK_S)

    def _follow(self, has_looked: threading.Event, on_change: Callable[[], None]) -> None:
        self.awaits, pause = self._look(), _FIRST_LOOK_S
        has_looked.set()
        while "op" in self.awaits and not self.is_over.wait(pause):
            before, self.awaits = self.awaits, self._look()
            pause = min(2 * pause, _LONGEST_PAUSE_S) if self.awaits == before else _FIRST_LOOK_S
            if self.awaits != before:
                on_change()

    def _look(self) -> Awaited:
        with contextlib.suppress(DbgextError, LookupError):  # The group is being made, or destroyed.
            return self._in_call | (_transfer() or _recorded() or self._in_call)
        return self._in_call


def _transfer() -> Awaited | None:
    for transfer in calls.transfers(0):
        if transfer["waiter"] == frames.main_thread_id():
            members = torch_api.members(torch_api.groups()[transfer["group"]])
            return {"op": transfer["op"], "peer": None if transfer["peer"] is None else members[transfer["peer"]]}
    return None


def _recorded() -> Awaited | None:
    entry = min(timeouts.operations_in_flight(), key=lambda each: each["time_created_ns"], default=None)
    if entry is None:
        return None
    name, description = entry["process_group"]
    found: Awaited = {"op": entry["profiling_name"].partition(":")[2], "group": name, "description": description}
    if not entry.get("is_p2p"):
        found["number"] = entry["collective_seq_id"] - groups.host_transfers_in(name)
    return found
