"""The handlers that measure a rank over time: profiles, samples, wait counters, and where its time goes."""

import base64
import contextlib
import math
import os
import threading
from collections import Counter

from dbgext.protocol import channel, handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import checked_duration, checked_rate
from dbgext.protocol.messages.common import Empty
from dbgext.protocol.messages.measurements import (
    CancelParams,
    ProfileParams,
    ProfileReply,
    SampleParams,
    SampleReply,
    TimeSpentParams,
    TimeSpentReply,
    share_of_time,
)
from dbgext.sidecar import process_state
from dbgext.sidecar.folded_stacks import read_samples
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.routes import Routes
from dbgext.sidecar.source_lines import add_source_lines

_LONGEST_CALL_S = 2.0  # Stragglers with longer steps are judged by their heartbeats.


class Measurements:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._sampling: dict[object, threading.Event] = {}
        self._one_sampler = threading.Lock()

    def add_to(self, routes: Routes) -> None:
        routes.add(handlers.PROFILE, self._profile)
        routes.add(handlers.SAMPLE, self._sample)
        routes.add(handlers.CANCEL, self._cancel)
        routes.add(handlers.COUNTERS, lambda params: self._rank.ask(handlers.COUNTERS({}), params["timeout"])[0])
        routes.add(handlers.TIME_SPENT, self._time_spent)

    def _profile(self, params: ProfileParams) -> ProfileReply:
        # Patient: torch holds the GIL while it writes the trace.
        result, trace = self._rank.ask(handlers.PROFILE(params), params["timeout"], patience=math.inf)
        return {**result, "trace": base64.b64encode(trace).decode()}

    def _cancel(self, params: CancelParams) -> Empty:
        if stop := self._sampling.get(params["id"]):
            stop.set()
            return {}
        return self._rank.ask(channel.CANCEL_PROFILE(params), params["timeout"])[0]

    def _time_spent(self, params: TimeSpentParams) -> TimeSpentReply:
        """Over the next `duration` seconds, or from the heartbeats of the `past` ones."""
        result: TimeSpentReply = {"places": []}
        if "past" not in params:
            result = self._watch(params)
        else:
            beats = self._rank.history.places_since(params["past"])
            if "duration" in params:
                with contextlib.suppress(DbgextError):
                    result = self._watch(params)
            result["places"] = [share_of_time(*place, count / len(beats)) for place, count in Counter(beats).items()]
        inner = [frame for place in result["places"] if (frame := place.get("stood_in"))]
        add_source_lines([*result["places"], *inner, *result.get("frames", [])], self._rank.process.pid)
        return result

    def _watch(self, params: TimeSpentParams) -> TimeSpentReply:
        # Patient: what makes a straggler slow may be a call that holds the GIL.
        timeout = min(params["timeout"], params["duration"] + _LONGEST_CALL_S)
        return self._rank.ask(handlers.TIME_SPENT(params), timeout, patience=math.inf)[0]

    def _sample(self, params: SampleParams) -> SampleReply:
        seconds, rate = checked_duration(params["duration"]), checked_rate(params["rate"])
        pid, native = self._rank.process.pid, bool(params.get("native"))
        if native and process_state.is_stopped(pid):
            raise DbgextError("py-spy cannot unwind a stopped process. Leave out --native")
        if not self._one_sampler.acquire(blocking=False):
            raise DbgextError("another `sample` is still running on it. Try again when that has ended")
        stop = self._sampling[params.get("id")] = threading.Event()
        try:
            with open(os.memfd_create("samples"), errors="replace") as file:  # No kill can leave it behind.
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                options = ["--pid", str(pid), "--rate", str(rate), "--format", "raw", "--output", path]
                options += ["--idle", "--threads", "--full-filenames", "--native" if native else "--nonblocking"]
                self._rank.py_spy.record(options, seconds, params["timeout"], stop)
                if (result := read_samples(file.read(), pid))["stacks"]:
                    add_source_lines(result["frames"], pid)
                    return result
            raise DbgextError("py-spy took no sample. Try a longer --duration")
        finally:
            del self._sampling[params.get("id")]
            self._one_sampler.release()
