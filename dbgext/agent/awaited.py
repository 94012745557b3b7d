"""What a blocked rank of a console waits for."""

import contextlib

from dbgext.agent import calls, frames, groups, timeouts, torch_api
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import Awaited


def describe(stack: frames.Stack) -> Awaited:
    """The oldest operation that has not ended. On a GPU, that is seldom the call in which the host stands."""
    called = stack[frames.own_index(stack) + 1 :]
    in_call: Awaited = {"call": called[0][0].f_code.co_name if called else ""}
    with contextlib.suppress(DbgextError, LookupError):  # The group is being made, or destroyed.
        return in_call | (_transfer() or _recorded() or in_call)
    return in_call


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
