"""On which of the user's lines the training thread spends a moment. Read from inside, so it needs no ptrace."""

import gc
import time
from collections import defaultdict

from dbgext.agent import frames, gpu, patching, stillness
from dbgext.agent.thread_times import ThreadTimes
from dbgext.protocol.limits import checked_duration
from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.measurements import TimeSpentParams, TimeSpentReply, share_of_time

_INTERVAL_S = 0.007


def watch(params: TimeSpentParams) -> TimeSpentReply:
    seconds: dict[tuple[Place, Place | None], float] = defaultdict(float)
    collections: list[float] = []

    def on_collection(phase: str, _details: dict[str, int]) -> None:
        if phase == "start" or collections:
            collections.append(time.monotonic())

    training = frames.training_thread_id()
    threads = ThreadTimes(training)
    overdue = 0.0
    began = last = time.monotonic()
    end = began + checked_duration(params["duration"])
    patching.hide_from_compiler(on_collection.__code__)
    gc.callbacks.append(on_collection)
    try:
        while last < end:
            due = time.monotonic() + _INTERVAL_S
            time.sleep(_INTERVAL_S)
            now, place = time.monotonic(), _place(training)
            overdue += max(now - due, 0.0)
            threads.sample(now - last)
            if place:
                # By time, not by count: a call that holds the GIL lets one sample through, as it returns.
                seconds[place] += now - last
            last = now
    finally:
        gc.callbacks.remove(on_collection)
    return {
        "places": [share_of_time(*place, spent / (last - began)) for place, spent in seconds.items()],
        "gc_share": sum(b - a for a, b in zip(collections[::2], collections[1::2], strict=False)) / (last - began),
        "frames": threads.frames(),
        "threads": threads.describe(last - began),
        "gil_share": overdue / (last - began),
    }


def _place(thread: int) -> tuple[Place, Place | None] | None:
    """The user's line and, if the thread may be waiting for its GPU, the line of the native call that it stands in."""
    # The collector's callback above runs on the main thread, and is left out as all of dbgext's frames are.
    if not (stack := frames.stack_of(frames.top_frame(thread))):
        return None
    may_wait = gpu.has_started_cuda() and stillness.seconds() != 0
    return frames.place_of(*stack[frames.own_index(stack)]), frames.place_of(*stack[-1]) if may_wait else None
