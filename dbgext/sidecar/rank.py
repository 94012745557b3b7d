"""All that the sidecar can learn of its rank, from the agent where it answers and from outside where not."""

import contextlib
import gc
import shutil
import threading
import time
from dataclasses import dataclass, field

from dbgext.protocol import procfs
from dbgext.protocol.errors import DbgextError, RefusedError
from dbgext.protocol.registry import Process
from dbgext.protocol.replies import Json
from dbgext.protocol.text import duration
from dbgext.sidecar import process_state, setup
from dbgext.sidecar.agent_link import BEAT_S, PATIENCE_S, AgentLink, AgentSilentError
from dbgext.sidecar.history import History
from dbgext.sidecar.pyspy import PySpy
from dbgext.sidecar.recorders import with_recorders
from dbgext.sidecar.source_lines import add_source_lines

_HELPER_PROGRAMS = ("multiprocessing.resource_tracker", "compile_worker", "sidecar/__main__.py")


@dataclass
class Rank:
    process: Process
    agent: AgentLink
    py_spy: PySpy
    is_attached: bool = False  # It has no agent.
    history: History = field(default_factory=History)
    exception: Json | None = None
    farewell: Json | None = None
    scratch: str | None = None  # The agent's latest temporary folder.
    _one_dump: threading.Lock = field(default_factory=threading.Lock)  # It bounds our memory and the rank's pause.

    def ask(self, handler: str, params: Json, timeout: float, patience: float = PATIENCE_S) -> tuple[Json, bytes]:
        if self.is_attached:
            raise RefusedError("it was attached to, and has no agent. That needs a job started with `dbgext run`", 403)
        with contextlib.suppress(AgentSilentError):
            if not process_state.is_stopped(self.process.pid):
                return self.agent.ask(handler, params, timeout, patience)
        reasons = {
            "stopped": "it is stopped by a signal. `kill -CONT` resumes it",
            "exiting": "it is exiting, or has exited",
        }
        held = f"it has held the GIL for {duration(self.agent.silent_for())}, so no Python can run in it"
        raise AgentSilentError(reasons.get(self.state(), held))

    def state(self) -> str:
        if process_state.is_stopped(self.process.pid):
            return "stopped"
        if self.is_attached:
            return "running"
        if self.agent.ended.is_set():
            return "exiting"
        if self.agent.is_silent():
            return "gil_held"
        return "paused" if self.history.last_beat.get("paused") else "running"

    def note_exception(self, event: Json) -> None:
        add_source_lines(event["frames"], self.process.pid)
        self.exception = {name: event[name] for name in ("text", "frames", "time")}

    def refresh(self, timeout: float) -> None:
        """A heartbeat out of turn, so that the status is of this moment."""
        if self.is_attached:
            self._beat_from_outside()
        with contextlib.suppress(DbgextError):
            self.history.note(self.ask("beat", {}, timeout)[0])

    def watch_from_outside(self) -> None:
        """Without an agent, the sign of progress is that the main thread wakes: one that waits for peers does not."""
        while True:
            self._beat_from_outside()
            time.sleep(BEAT_S)

    def _beat_from_outside(self) -> None:
        beat = {"issued": process_state.wakings(self.process.pid), "place": None, "init": "unknown"}
        self.history.note(beat | dict.fromkeys(("paused", "held", "importing"), False))

    def setup(self, timeout: float) -> dict[str, str]:
        inside: Json = {}
        with contextlib.suppress(DbgextError):
            inside = self.ask("setup", {}, timeout)[0]
        return setup.describe(self.process.pid, inside)

    def network(self, seen: Json) -> Json:
        """With what the rank itself has asked of the network."""
        beat, variables = self.history.last_beat, self.setup(BEAT_S)
        wanted = {name: value for name, value in variables.items() if name.endswith("_IFNAME")}
        claim = {"world_size": self.process.world_size, "backend": variables.get("backend", "")}
        return seen | claim | {"init": beat.get("init", "unknown"), "variables": wanted}

    def has_failed_to_connect(self) -> bool:
        """Whether it ended while a group was being connected. Its view of the network may then be the reason."""
        text = self.exception["text"].lower() if self.exception else ""
        return self.history.last_beat.get("init") == "in" or ("gloo" in text and "connect" in text)

    def status(self) -> Json:
        beat = self.history.last_beat
        return {
            "state": self.state(),
            "time": time.time(),
            "issued": beat.get("issued", 0),
            "place": beat.get("place"),
            "paused": beat.get("paused"),
            "idle": self.history.idle_for(),
            "silent": self.agent.silent_for(),
            "cpu": process_state.cpu_seconds(self.process.pid),
            "pauses": self.history.pauses(),
            "exception": self.exception,
            "attached": self.is_attached,
        }

    def stacks(self, timeout: float, native: bool = False, with_locals: bool = False, children: bool = False) -> Json:
        """Threads, their source, and notes on what could not be had. Raises if there are none at all."""
        deadline, pid = time.monotonic() + timeout, self.process.pid
        result: Json = {"notes": []}
        if native:
            try:
                if process_state.is_stopped(pid):
                    raise DbgextError("py-spy cannot unwind a stopped process")
                result |= {"threads": self.py_spy.threads(pid, timeout, True, with_locals), "source": "py-spy"}
            except DbgextError as error:
                result["notes"].append(f"no native frames: {error}")
        if "threads" not in result:
            result |= self._python_stacks(deadline, with_locals, result["notes"])
        for thread in result["threads"]:
            thread["kernel_wait"] = process_state.kernel_wait(pid, thread["tid"]) if thread["tid"] else ""
        if children:
            result["threads"] += self._children(deadline, native, with_locals, result["notes"])
        add_source_lines((frame for thread in result["threads"] for frame in thread["frames"]), pid)
        return result

    def _python_stacks(self, deadline: float, with_locals: bool, notes: list[str]) -> Json:
        try:
            return self.ask("threads", {"locals": with_locals}, deadline - time.monotonic())[0] | {"source": "agent"}
        except DbgextError as silence:
            why = str(silence).partition(". ")[0]
            try:
                threads = self.py_spy.threads(self.process.pid, deadline - time.monotonic(), False, with_locals)
            except DbgextError as error:
                raise DbgextError(f"{why}, and {error}") from None
            notes.append(f"stacks are from py-spy, since {why}")
            return {"threads": threads, "source": "py-spy"}

    def _children(self, deadline: float, native: bool, with_locals: bool, notes: list[str]) -> list[Json]:
        threads = []
        for child in process_state.descendants(self.process.pid):
            command = procfs.read_text(f"/proc/{child}/cmdline").replace("\0", " ")
            if "python" not in procfs.read_text(f"/proc/{child}/maps") or any(p in command for p in _HELPER_PROGRAMS):
                continue
            try:
                found = self.py_spy.threads(child, deadline - time.monotonic(), native, with_locals)
                threads += [thread | {"child": child} for thread in found]
            except DbgextError as error:
                if (note := f"no stacks of a child: {error}") not in notes:
                    notes.append(note)
        return threads

    def communication(self, timeout: float, last: int | None, raw: bool) -> Json:
        # The dump holds the GIL, for seconds if the ring is large. On a broken device it never ends.
        patience = max(PATIENCE_S, timeout / 2)
        with self._one_dump:
            result = with_recorders(*self.ask("communication", {"last": last}, timeout, patience), last, raw)
        gc.collect()  # It empties Python's free lists, whose few objects would keep all of the dump's memory in use.
        stacks = (stack for recorded in result["recorders"] for stack in recorded["stacks"])
        add_source_lines((frame for stack in stacks for frame in stack), self.process.pid)
        return result

    def clean_up(self) -> None:
        self.py_spy.end_all()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def note_farewell(self, event: Json, blob: bytes) -> None:
        """How far an exiting rank got, so that it is not blamed for a collective that it took part in."""
        self.farewell = with_recorders(event, blob, event["last"], False)
        for recorded in self.farewell["recorders"]:
            recorded["stacks"] = [[] for _ in recorded["stacks"]]  # This goes into the registry: keep it small.
