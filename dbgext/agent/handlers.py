"""What the sidecar can ask of the agent."""

import os
import sys
import time
from collections.abc import Callable
from typing import cast

from dbgext.agent import (
    backward,
    calls,
    compare,
    consoles,
    custom,
    evaluate,
    fetch,
    frames,
    gpu,
    groups,
    pauses,
    profiler,
    rank,
    registered,
    stacks,
    steps,
    stillness,
    time_spent,
    timeouts,
    torch_api,
    torch_names,
    torch_profiler_api,
)
from dbgext.agent.link import Serve
from dbgext.agent.numerics import guard
from dbgext.agent.numerics.hooks import checker
from dbgext.protocol import channel, handlers
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.handlers import Asked, Handler, Reply
from dbgext.protocol.messages.channel import BACKEND, Beat, Dumped, Farewell, RankSetup
from dbgext.protocol.messages.common import Params
from dbgext.protocol.messages.history import StepNews
from dbgext.protocol.messages.looks import LookParams
from dbgext.protocol.messages.measurements import CountersReply
from dbgext.protocol.version import __version__

_FAREWELL_ENTRIES = 4


def _beat(_params: Params) -> Beat:
    """Twice a second, and all that an idle agent does: keep it to microseconds."""
    tell_steps()
    fetch.drop_abandoned()
    place, innermost, is_importing = None, None, False
    if stack := frames.stack_of(frames.top_frame(frames.training_thread_id())):
        place, innermost = frames.place_of(*stack[frames.own_index(stack)]), frames.place_of(*stack[-1])
        is_importing = any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in stack)
    has_cuda = gpu.has_started_cuda()
    return {
        "issued": groups.issued_count(),
        "place": place,
        "init": groups.init_phase(),
        "importing": is_importing,
        "held": timeouts.is_held(),
        "pause_changes": rank.current.pause_changes if rank.current else 0,  # Before the reason, which is set first.
        "paused": pauses.reason(),
        "debugged": bool(pauses.reason() or consoles.current()),
        "handlers": list(registered.handlers),
        "cuda": has_cuda,
        "innermost": innermost,
        "still": stillness.seconds() if has_cuda else None,
        "numerics": guard.is_on,
    }


def tell_steps() -> None:
    """As an event: not everyone who asks for a heartbeat keeps it."""
    if rank.current:
        with rank.current.telling_steps:
            checks = checker.take_checks()  # First, so that none comes before its step.
            ended, device_memory = steps.take_news()
            if ended or checks or device_memory:
                news: StepNews = {"steps": ended, "device_memory": device_memory, "checks": checks}
                rank.current.link.tell(channel.STEPS.encode(news))


def tell_last_steps() -> None:
    checker.send_last_step()
    tell_steps()


def _communication(params: LookParams, with_devices: bool = True) -> tuple[Dumped, bytes]:
    """The recorders' pickles go as they are: the sidecar unpacks them, on its own time."""
    issued, now = groups.issued_count(), time.time()
    if torch_api.is_available():
        torch_names.COLLECTIVES.require()
    dumps = torch_api.dump_recorders(with_devices) if groups.has_initialised() else []
    # After the dump, so that each of its entries finds its group and its root.
    dumped: Dumped = {
        **groups.describe(),
        **calls.describe(params["last"]),
        "issued": issued,
        "time": now,
        "timeouts": timeouts.usual_timeouts(),
        "hooked": list(filter(torch_api.is_hooked, ("gloo", "nccl"))),
        "barriers": calls.monitored_barriers(),
        "backward_calls": backward.describe(),
        "dump_lengths": [len(dump) for dump in dumps],
    }
    return dumped, b"".join(dumps)


def farewell() -> tuple[Farewell, bytes]:
    # Not the device's recorder: asking a broken device could keep the rank from exiting.
    dumped, blob = _communication({"last": _FAREWELL_ENTRIES}, with_devices=False)
    return {**dumped, "last": _FAREWELL_ENTRIES, "creations": dumped["creations"][-_FAREWELL_ENTRIES:]}, blob


def _counters(_params: Params) -> CountersReply:
    return {"counters": torch_profiler_api.wait_counters(), "time": time.monotonic()}


def _setup(_params: Params) -> RankSetup:
    facts = {"python": sys.version.split()[0], BACKEND: groups.backend(), **torch_api.versions()}
    facts["dbgext"] = __version__
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return {
        "environ": dict(os.environ),
        "facts": {name: value for name, value in facts.items() if value},
        "script": script,
    }


def _with_bytes(
    handler: Handler[Asked, Reply], serve: Callable[[Asked], tuple[Reply, bytes | memoryview]]
) -> tuple[str, Serve]:
    return handler.name, cast(Serve, serve)


def _plain(handler: Handler[Asked, Reply], serve: Callable[[Asked], Reply]) -> tuple[str, Serve]:
    return _with_bytes(handler, lambda params: (serve(params), b""))


_HANDLERS = dict(
    [
        _plain(channel.BEAT, _beat),
        _plain(channel.THREADS, stacks.describe_threads),
        _plain(channel.PEEK, stacks.peek),
        _with_bytes(channel.COMMUNICATION, _communication),
        _plain(channel.SETUP, _setup),
        _plain(channel.GPU_USE, gpu.describe),
        _plain(channel.OWN_HANDLERS, custom.names),
        _plain(handlers.CALL, custom.call),
        _plain(handlers.HOLD, timeouts.hold),
        _with_bytes(handlers.PROFILE, profiler.profile),
        _plain(channel.CANCEL_PROFILE, profiler.cancel),
        _plain(handlers.TIME_SPENT, time_spent.watch),
        _plain(handlers.COUNTERS, _counters),
        _plain(handlers.EVAL, evaluate.evaluate),
        _plain(handlers.FETCH_OFFER, fetch.offer),
        _plain(handlers.FETCH_COPY, fetch.copy),
        _with_bytes(handlers.FETCH_PART, fetch.part),
        _plain(handlers.FETCH_DROP, fetch.drop),
        _plain(handlers.PACE, lambda _: steps.pace()),
        _plain(handlers.COMPARE, compare.compare),
        _plain(handlers.PDB_OPEN, consoles.open_console),
        _plain(handlers.PDB_SEND, consoles.send),
        _plain(channel.POLL_CONSOLE, consoles.poll),
        _plain(handlers.PDB_COMPLETE, consoles.complete),
        _plain(handlers.PDB_INTERRUPT, consoles.interrupt),
        _plain(handlers.PDB_WALK, consoles.walk),
        _plain(handlers.PDB_CLOSE, consoles.close),
        _plain(channel.PEERS_ARE_SAFE, consoles.mark_peers_safe),
    ]
)


def find(name: str) -> Serve:
    if name not in _HANDLERS:
        raise RankError(Code.NO_HANDLER, f"its agent has no handler {name!r}")
    return _HANDLERS[name]
