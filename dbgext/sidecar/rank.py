"""All that the sidecar can learn of its rank, from the agent where it answers and from outside where not."""

import contextlib
import gc
import shutil
import threading
import time
from dataclasses import dataclass, field

from dbgext.protocol import channel, procfs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.channel import BACKEND, Farewell
from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import LookParams, Raised, State, Status
from dbgext.protocol.messages.network import HostView, NetworkView
from dbgext.protocol.messages.stacks import RankStacks, ThreadStack
from dbgext.protocol.process import Process
from dbgext.protocol.redaction import REDACTED, redact
from dbgext.protocol.text import duration
from dbgext.sidecar import process_state, setup
from dbgext.sidecar.agent_link import BEAT_S, PATIENCE_S, AgentLink, AgentSilentError
from dbgext.sidecar.effort import Effort
from dbgext.sidecar.files import FileWatch
from dbgext.sidecar.history import History, bare_beat
from dbgext.sidecar.locks import HeldLocks
from dbgext.sidecar.outside import OutsideWaits
from dbgext.sidecar.pyspy import PySpy
from dbgext.sidecar.recorders import with_recorders
from dbgext.sidecar.source_lines import add_source_lines
from dbgext.sidecar.timeline import Timeline

_PAUSE_S = BEAT_S * 1.2  # A rank that has not communicated for this long is watched more closely.


@dataclass
class Rank:
    process: Process
    agent: AgentLink
    py_spy: PySpy
    is_attached: bool = False  # It has no agent.
    secrets: list[str] = field(default_factory=list)
    history: History = field(default_factory=History)
    files: FileWatch = field(default_factory=FileWatch)
    locks: HeldLocks = field(default_factory=HeldLocks)
    effort: Effort | None = None  # In a pause.
    exception: Raised | None = None
    farewell: Communication | None = None
    scratch: str | None = None  # The agent's latest temporary folder.
    _one_dump: threading.Lock = field(default_factory=threading.Lock)  # It bounds our memory and the rank's pause.

    def __post_init__(self) -> None:
        self.timeline = Timeline(self.process.pid)

    def ask(self, query: Query[Reply], timeout: float, patience: float = PATIENCE_S) -> tuple[Reply, bytes]:
        if self.is_attached:
            raise RankError(
                Code.FORBIDDEN, "it was attached to, and has no agent. That needs a job started with `dbgext run`"
            )
        with contextlib.suppress(AgentSilentError):
            if not process_state.is_stopped(self.process.pid):
                return self.agent.ask(query, timeout, patience)
        state = self.state()
        if state == "stopped":
            raise RankError(Code.STOPPED, "it is stopped by a signal. `kill -CONT` resumes it")
        if state == "exiting":
            raise RankError(Code.EXITING, "it is exiting, or has exited")
        held = duration(self.agent.silent_for())
        raise RankError(Code.GIL_HELD, f"it has held the GIL for {held}, so no Python can run in it")

    def state(self) -> State:
        if process_state.is_stopped(self.process.pid):
            return "stopped"
        if self.is_attached:
            return "running"
        if self.agent.ended.is_set():
            return "exiting"
        if self.agent.is_silent():
            return "gil_held"
        return "paused" if self.history.last_beat["paused"] else "running"

    def has_fallen_silent(self) -> bool:
        """Since it began to initialise. Its last heartbeat may then be from before that, and tells nothing of now."""
        return self.process.confirmed and self.agent.is_silent()

    def note_exception(self, raised: Raised) -> None:
        self.exception = self.for_the_record(raised)

    def for_the_record(self, raised: Raised) -> Raised:
        """With its source lines, and without secrets: it will be written to files."""
        add_source_lines(raised["frames"], self.process.pid)
        kept: Raised = {"text": self._redacted(raised["text"]), "frames": raised["frames"], "time": raised["time"]}
        if origin := raised.get("origin"):
            add_source_lines(origin["frames"], self.process.pid)
            kept["origin"] = {"text": self._redacted(origin["text"]), "frames": origin["frames"]}
        return kept

    def _redacted(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, REDACTED)
        return redact("", text)

    def refresh(self, timeout: float) -> None:
        """A heartbeat out of turn, so that the status is of this moment."""
        if self.is_attached:
            self._beat_from_outside()
        with contextlib.suppress(DbgextError):
            self.history.note(self.ask(channel.BEAT({}), timeout)[0])

    def watch_pauses(self) -> None:
        """On a thread of its own: a call that writes a checkpoint may hold the GIL, and the heartbeat with it."""
        pid = self.process.pid
        while True:
            # Closely at first, so that a checkpoint is seen to grow before its pause could count as a hang.
            time.sleep(BEAT_S * (0.6 if self.history.idle_for() < 4 * BEAT_S else 2))
            self.sample_memory()
            if self.history.idle_for() > _PAUSE_S:
                self.files.sample(pid, self.history.last_beat["issued"])
                self.locks.sample(pid)
                self.effort = self.effort or Effort(pid)
                self.effort.sample()
            else:
                self.files.forget()
                self.locks.forget()
                self.effort = None

    def sample_memory(self) -> None:
        self.timeline.sample_memory(self.history.last_beat["issued"])

    def watch_from_outside(self) -> None:
        """Without an agent, the sign of progress is that the main thread wakes: one that waits for peers does not."""
        while True:
            self._beat_from_outside()
            time.sleep(BEAT_S)

    def _beat_from_outside(self) -> None:
        self.history.note(bare_beat(process_state.wakings(self.process.pid)))

    def setup(self, timeout: float) -> dict[str, str]:
        inside = None
        with contextlib.suppress(DbgextError):
            inside = self.ask(channel.SETUP({}), timeout)[0]
        return setup.describe(self.process.pid, inside)

    def network(self, seen: HostView) -> NetworkView:
        """With what the rank itself has asked of the network."""
        beat, variables = self.history.last_beat, self.setup(BEAT_S)
        wanted = {name: value for name, value in variables.items() if name.endswith("_IFNAME")}
        return {
            **seen,
            "world_size": self.process.world_size,
            "backend": variables.get(BACKEND, ""),
            "init": beat["init"],
            "variables": wanted,
        }

    def has_failed_to_connect(self) -> bool:
        """Whether it ended while a group was being connected. Its view of the network may then be the reason."""
        text = self.exception["text"].lower() if self.exception else ""
        return self.history.last_beat["init"] == "in" or ("gloo" in text and "connect" in text)

    def status(self) -> Status:
        beat = self.history.last_beat
        return {
            "state": self.state(),
            "time": time.time(),
            "issued": beat["issued"],
            "numerics": beat.get("numerics", False),
            "place": beat["place"],
            "paused": beat["paused"],
            "idle": self.history.idle_for(),
            "silent": self.agent.silent_for(),
            "still": beat.get("still"),
            "file_work": self.files.work(),
            "recent_places": self.history.recent_places(),
            "cpu": process_state.cpu_seconds(self.process.pid),
            "pauses": self.history.pauses(),
            "exception": self.exception,
            "attached": self.is_attached,
            "cuda": beat.get("cuda", False) or (self.is_attached and process_state.uses_gpu(self.process.pid)),
        }

    def stacks(self, timeout: float, params: LookParams) -> RankStacks:
        """Raises if there are no threads at all. Its notes say what else could not be had."""
        deadline, pid = time.monotonic() + timeout, self.process.pid
        native, with_locals = bool(params.get("native")), bool(params.get("locals"))
        notes: list[str] = []
        result = self._native_stacks(timeout, with_locals, notes) if native else None
        result = result or self._python_stacks(deadline, with_locals, notes)
        for thread in result["threads"]:
            thread["kernel_wait"] = process_state.kernel_wait(pid, thread["tid"]) if thread["tid"] else "unknown"
        if params.get("children"):
            result["threads"] += self._children(deadline, native, with_locals, notes)
        errors = [thread["raising"] for thread in result["threads"] if "raising" in thread]
        for thrown in (*errors, *(error["origin"] for error in errors if "origin" in error)):
            thrown["text"] = self._redacted(thrown["text"])
        frames = [frame for thread in result["threads"] for frame in thread["frames"]]
        frames += [frame for error in errors for frame in (*error["frames"], error["handler"])]
        frames += [frame for error in errors if "origin" in error for frame in error["origin"]["frames"]]
        add_source_lines(frames, pid, outlined=(error["handler"]["file"] for error in errors))
        self._add_outside_wait([thread for thread in result["threads"] if "child" not in thread], deadline)
        return result

    def _add_outside_wait(self, threads: list[ThreadStack], deadline: float) -> None:
        def peek(thread: int, variables: list[str]) -> dict[str, str]:
            with contextlib.suppress(DbgextError):
                asked = channel.PEEK({"thread": thread, "variables": variables})
                values = self.ask(asked, deadline - time.monotonic())[0]["values"]
                return {name: redact(name, value) for name, value in values.items()}
            return {}

        pid, main = self.process.pid, next((thread for thread in threads if thread["main"]), None)
        if main is None or self.history.idle_for() <= _PAUSE_S:
            return
        if held := self.locks.sample(pid):
            main["locks"] = held
        waits = OutsideWaits(pid, self.history, self.effort or Effort(pid), peek)
        main["is_helped"] = waits.is_helped(main, threads)
        if wait := waits.find(main, threads):
            main["waits_on"] = wait

    def _native_stacks(self, timeout: float, with_locals: bool, notes: list[str]) -> RankStacks | None:
        try:
            if process_state.is_stopped(self.process.pid):
                raise DbgextError("py-spy cannot unwind a stopped process")
            threads = self.py_spy.threads(self.process.pid, timeout, True, with_locals)
        except DbgextError as error:
            notes.append(f"no native frames: {error}")
            return None
        return {"threads": threads, "source": "py-spy", "notes": notes}

    def _python_stacks(self, deadline: float, with_locals: bool, notes: list[str]) -> RankStacks:
        try:
            told = self.ask(channel.THREADS({"locals": with_locals}), deadline - time.monotonic())[0]
            return {**told, "source": "agent", "notes": notes}
        except DbgextError as silence:
            why = str(silence).partition(". ")[0]
            try:
                threads = self.py_spy.threads(self.process.pid, deadline - time.monotonic(), False, with_locals)
            except DbgextError as error:
                raise DbgextError(f"{why}, and {error}") from None
            notes.append(f"stacks are from py-spy, since {why}")
            return {"threads": threads, "source": "py-spy", "notes": notes}

    def _children(self, deadline: float, native: bool, with_locals: bool, notes: list[str]) -> list[ThreadStack]:
        threads: list[ThreadStack] = []
        for child in process_state.own_children(self.process.pid):
            if "python" not in procfs.read_text(f"/proc/{child}/maps"):
                continue
            try:
                found = self.py_spy.threads(child, deadline - time.monotonic(), native, with_locals)
                threads += [{**thread, "child": child} for thread in found]
            except DbgextError as error:
                if (note := f"no stacks of a child: {error}") not in notes:
                    notes.append(note)
        return threads

    def communication(self, timeout: float, params: LookParams) -> Communication:
        # The dump holds the GIL, for seconds if the ring is large. On a broken device it never ends.
        patience = max(PATIENCE_S, timeout / 2)
        last, raw = params.get("last"), bool(params.get("raw"))
        with self._one_dump:
            result = with_recorders(*self.ask(channel.COMMUNICATION({"last": last}), timeout, patience), last, raw)
        gc.collect()  # It empties Python's free lists, whose few objects would keep all of the dump's memory in use.
        return self.with_source_lines(result)

    def with_source_lines(self, result: Communication) -> Communication:
        stacks = (stack for recorded in result["recorders"] for stack in recorded["stacks"])
        sites = filter(None, (transfer.get("site") for transfer in result.get("transfers", [])))
        add_source_lines([*sites, *(frame for stack in stacks for frame in stack)], self.process.pid)
        return result

    def clean_up(self) -> None:
        self.py_spy.end_all()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def note_farewell(self, farewell: Farewell, blob: bytes) -> None:
        """How far an exiting rank got, so that it is not blamed for a collective that it took part in."""
        self.farewell = with_recorders(farewell.copy(), blob, farewell["last"], False)
        for recorded in self.farewell["recorders"]:
            recorded["stacks"] = [[] for _ in recorded["stacks"]]  # This goes into the registry: keep it small.
