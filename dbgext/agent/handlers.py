"""What the sidecar can ask of the agent."""

import os
import sys
import time

from dbgext.agent import (
    calls,
    consoles,
    custom,
    evaluate,
    frames,
    groups,
    pauses,
    profiler,
    stacks,
    time_spent,
    timeouts,
    torch_api,
    torch_names,
    torch_profiler_api,
)
from dbgext.agent.link import Handler
from dbgext.protocol.replies import Json

_FAREWELL_ENTRIES = 4


def _beat(_params: Json) -> Json:
    """Twice a second, and all that an idle agent does: keep it to microseconds."""
    place, is_importing = None, False
    if stack := frames.stack_of(frames.top_frame(frames.training_thread_id())):
        frame, line = stack[frames.own_index(stack)]
        place = [frame.f_code.co_filename, frame.f_code.co_name, line]
        is_importing = any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in stack)
    return {
        "issued": groups.issued_count(),
        "place": place,
        "init": groups.init_phase(),
        "importing": is_importing,
        "held": timeouts.is_held(),
        "paused": pauses.reason(),
        "debugged": bool(pauses.reason() or consoles.current()),
    }


def _communication(params: Json, with_devices: bool = True) -> tuple[Json, bytes]:
    """The recorders' pickles go as they are: the sidecar unpacks them, on its own time."""
    last = params["last"]
    result: Json = {"issued": groups.issued_count(), "time": time.time()}
    if torch_api.is_available():
        torch_names.COLLECTIVES.require()
    dumps = torch_api.dump_recorders(with_devices) if groups.has_initialised() else []
    # After the dump, so that each of its entries finds its group and its root.
    result |= groups.describe() | calls.describe(last) | {"timeouts": timeouts.usual_timeouts()}
    result |= {"hooked": list(filter(torch_api.is_hooked, ("gloo", "nccl"))), "barriers": calls.monitored_barriers()}
    return {**result, "dump_lengths": [len(dump) for dump in dumps]}, b"".join(dumps)


def farewell() -> tuple[Json, bytes]:
    # Not the device's recorder: asking a broken device could keep the rank from exiting.
    details, blob = _communication({"last": _FAREWELL_ENTRIES}, with_devices=False)
    return details | {"last": _FAREWELL_ENTRIES, "creations": details["creations"][-_FAREWELL_ENTRIES:]}, blob


def _setup(_params: Json) -> Json:
    facts = {"python": sys.version.split()[0], "backend": groups.backend(), **torch_api.versions()}
    facts["dbgext"] = sys.modules["dbgext"].__version__
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return {
        "environ": dict(os.environ),
        "facts": {name: value for name, value in facts.items() if value},
        "script": script,
    }


_HANDLERS: dict[str, Handler] = {
    "beat": _beat,
    "threads": stacks.describe_threads,
    "communication": _communication,
    "setup": _setup,
    "call": custom.call,
    "hold": timeouts.hold,
    "profile": profiler.profile,
    "profile_cancel": profiler.cancel,
    "time_spent": time_spent.watch,
    "counters": lambda _: {"counters": torch_profiler_api.wait_counters(), "time": time.monotonic()},
    "eval": evaluate.evaluate,
    "pdb_open": consoles.open_console,
    "pdb_send": consoles.send,
    "pdb_poll": consoles.poll,
    "pdb_complete": consoles.complete,
    "pdb_interrupt": consoles.interrupt,
    "pdb_close": consoles.close,
    "peers_are_safe": consoles.mark_peers_safe,
}


def find(name: str) -> Handler:
    return _HANDLERS[name]
