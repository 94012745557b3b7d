"""One pdb session: commands come in by number, output goes out by cursor, and a lease ends it if the client goes.

A stopped main thread runs commands itself, so they see its grad mode and device. Otherwise each command gets a thread
that can be given up.
"""

import contextlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from types import FrameType

from dbgext.agent import frames, interrupts, mainthread, output, rank, values
from dbgext.agent.debugger import Debugger
from dbgext.agent.pdb_commands import CommandInterrupted
from dbgext.agent.threads import start_thread
from dbgext.agent.transcript import Transcript
from dbgext.protocol.consoles import LEASE_S, Mode
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import CompleteReply, ConsoleState, ConsoleView

_STOP_WAIT_S = 1.5  # For a blocked call to return, before it is inspected instead.
_PEER_WAIT_S = 1.0  # For the operations that began before the hold to end.
_ABANDON_S = 1.0
_TICK_S = 0.02
_WATCH_S = 0.1
_REST_S = 0.25
_BLOCKED = (
    "The rank is blocked in a call, so it is inspected where it is. "
    "Breakpoints and steps take effect when the call returns.\n"
)
_ON_ANOTHER_THREAD = "The rank trains on a thread that is not its main one, which can be inspected but not stopped.\n"


class Console:
    def __init__(self, console_id: str, user: str) -> None:
        self.id, self.user, self.opened = console_id, user, time.monotonic()
        self.mode = Mode.BREAKING
        self.peers_are_safe = False
        self._changed = threading.Condition()
        self._transcript = Transcript()
        self._debugger = Debugger(self._write, self._serve_stop)
        self._inbox: deque[str] = deque()
        self._accepted = 0
        self._is_taking = False  # A command is accepted, and not yet in the inbox or refused.
        self._runner: int | None = None  # The thread, while a command runs.
        self._abandoned: set[int] = set()
        self._interrupted_at: float | None = None
        self._stopped_thread: int | None = None
        self._one_stop = threading.RLock()
        self._breaking_since = time.monotonic()
        self._ran_since: float | None = None
        self._needs_main_thread = False
        self._lease_ends = time.monotonic() + LEASE_S
        self._version = 0
        self._view: ConsoleView = {}
        self._is_in_group = False
        self._walk = self._debugger.walk
        self._runs_on = False  # When the call returns in which it is inspected.
        self._moved_at = time.monotonic()

    @property
    def pauses_the_rank(self) -> bool:
        return self.mode == Mode.STOPPED or self._walk.holds_the_rank_up

    def start(self, break_in: bool) -> None:
        # Only the main thread can be broken into.
        self._needs_main_thread = break_in and frames.training_thread_id() == frames.main_thread_id()
        start_thread(self._keep)

    def submit(self, number: int, line: str) -> None:
        with self._changed:
            if number > self._accepted:  # A command that is sent again runs once.
                self._accepted = number
                self._is_taking = True
                self._take(line)
                self._is_taking = False
                self._notify()

    def poll(self, cursor: int, version: int, wait: float) -> ConsoleState:
        with self._changed:
            self._lease_ends = time.monotonic() + LEASE_S
            self._changed.wait_for(lambda: self._version != version or self._transcript.end > cursor, wait)
            is_idle = not self._inbox and self._runner is None and not self._is_taking
            return {
                "output": self._transcript.since(cursor),
                "cursor": self._transcript.end,
                "version": self._version,
                "mode": self.mode,
                "accepted": self._accepted,
                "ready": is_idle and self.mode in (Mode.STOPPED, Mode.INSPECTING),
                "expects_stop": bool(self._debugger.breaks) or not self._debugger.is_continuing,
                "view": self._view if is_idle and self._version != version else None,
                "group_stops": self._debugger.group_stops,
            }

    def complete(self, text: str) -> CompleteReply:
        has_frame = self.mode in (Mode.STOPPED, Mode.INSPECTING)
        return self._debugger.completions(text) if has_frame else {"start": len(text), "matches": []}

    def interrupt(self) -> None:
        """End the command that runs, or else break into a running rank."""
        with self._changed:
            while self._inbox:
                self._write(f"*** Dropped: {self._inbox.popleft()}\n")
            if self._runner:
                self._interrupted_at = self._interrupted_at or time.monotonic()
            self.break_in()
            self._notify()

    def break_in(self) -> None:
        with self._changed:
            if self.mode != Mode.RUNNING and not self._runs_on:
                return None
            if self._walk.standing == "at_gate":
                return self._walk.obey({"do": "halt"})
            self._walk.end()
            self._needs_main_thread, self._runs_on = True, False
            if self.mode == Mode.RUNNING:
                self.mode, self._breaking_since = Mode.BREAKING, time.monotonic()
            return self._notify()

    def close(self, why: str = "") -> None:
        with self._changed:
            if self.mode != Mode.CLOSED:
                self._write(why and why + "\n")
                self.mode, self._runs_on = Mode.CLOSED, False
                self._debugger.end()
                mainthread.cancel(self._on_main_thread)
                self.interrupt()

    def stop_here(self, stack: frames.Stack, own_rank: int, clause: str) -> None:
        """Stop the calling thread, which has come to a breakpoint() or has raised."""
        self._write(f"It {clause}.\n" if self._is_in_group else f"Rank {own_rank} {clause}.\n")
        # Breakpoints that are already set must not fire in the console's own commands.
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            self._serve_stop(stack, frames.own_index(stack))
        finally:
            sys.settrace(tracer)
        if threading.get_ident() not in frames.crashed_stacks:
            self._debugger.follow(stack[-1][0])

    def _take(self, line: str) -> None:
        self._inbox.append(line)
        self._notify()

    def _write(self, text: str) -> None:
        with self._changed:
            if threading.get_ident() not in self._abandoned:
                self._transcript.write(text)
                self._changed.notify_all()

    def _notify(self) -> None:
        self._version += 1
        self._changed.notify_all()

    def _keep(self) -> None:
        """The console's own thread: it watches the lease and the clock, and starts commands."""
        now = time.monotonic()
        with self._changed:
            while self.mode != Mode.CLOSED or self._runner:
                before, now = now, time.monotonic()
                if now - before > _ABANDON_S:  # Something held the GIL, so no poll could get through.
                    self._lease_ends += now - before
                if now > self._lease_ends:
                    self.close(f"The console was closed: its client was silent for {LEASE_S:g} s.")
                if self._needs_main_thread and self.mode != Mode.CLOSED:
                    mainthread.call_soon(self._on_main_thread)
                if self._runner:
                    self._follow_up_interrupt(self._runner, now)
                elif self.mode == Mode.BREAKING and now > self._breaking_since + _STOP_WAIT_S:
                    self._runner = start_thread(self._inspect)
                elif self._inbox and self.mode in (Mode.STOPPED, Mode.INSPECTING) and not self._runs_inline():
                    self._runner = start_thread(self._run_next)
                else:
                    self._when_idle(now)
                is_urgent = self._needs_main_thread or self._runner
                self._changed.wait(_TICK_S if is_urgent else _REST_S if self.mode == Mode.STOPPED else _WATCH_S)
            self._view = {}
            self._when_idle(now)
            self._debugger.release()

    def _when_idle(self, now: float) -> None:
        """On the console's own thread, while no command runs or can start."""

    def _runs_inline(self) -> bool:
        return self.mode == Mode.STOPPED and self._stopped_thread == frames.main_thread_id()

    def _on_main_thread(self, frame: FrameType | None) -> None:
        if self.mode in (Mode.CLOSED, Mode.STOPPED) or not self._needs_main_thread:
            return
        if self.mode == Mode.RUNNING or self._runs_on:
            self._needs_main_thread = False
            self._debugger.follow(frame)
            return
        # A peer may already wait for this rank, with a timeout that cannot be extended: let it be served first.
        if self._ran_since is None:
            self._ran_since = self._breaking_since = time.monotonic()
        if self.peers_are_safe or time.monotonic() > self._ran_since + _PEER_WAIT_S:
            self._needs_main_thread = False
            self._debugger.break_in(frame)

    def _inspect(self) -> None:
        with self._command():
            self._debugger.live_thread_id, main = frames.main_thread_id(), frames.training_thread_id()
            stack = frames.thread_stack(main)
            self._debugger.is_stopped = False
            if main != frames.main_thread_id():
                self._write(_ON_ANOTHER_THREAD)
            self._look_at_blocked(stack, main)
            with self._changed:
                if self.mode in (Mode.BREAKING, Mode.RUNNING):
                    self.mode, self._runs_on = Mode.INSPECTING, self.mode == Mode.RUNNING
        with self._changed:
            if self.mode == Mode.BREAKING:  # The stack could not be read.
                self.mode = Mode.INSPECTING if self._view else Mode.CLOSED
            self._moved_at = self._moved_at if self.mode == Mode.INSPECTING else time.monotonic()
            self._notify()

    def _look_at_blocked(self, stack: frames.Stack, thread: int) -> None:
        self._write(_BLOCKED if thread == frames.main_thread_id() else "")
        self._debugger.look_at(stack, thread, frames.own_index(stack))

    def _serve_stop(self, stack: frames.Stack, index: int = -1) -> None:
        """Hold the calling thread until a command moves it on."""
        with self._one_stop, interrupts.interruptible():
            try:
                with self._changed:
                    self._changed.wait_for(lambda: self._runner is None or self.mode == Mode.CLOSED)
                    if self.mode == Mode.CLOSED:
                        return
                    if self.mode == Mode.INSPECTING and not self._is_in_group:
                        self._write("The call has returned, and the rank is stopped.\n")
                    if self._walk.standing != "halted":
                        self._walk.end()
                    self.mode, self._needs_main_thread, self._runs_on = Mode.STOPPED, False, False
                    self._runner = self._stopped_thread = threading.get_ident()
                rank.tell_pause("console")
                with self._command():
                    self._debugger.is_stopped, self._debugger.live_thread_id = True, threading.get_ident()
                    self._debugger.look_at(stack, threading.get_ident(), index % len(stack))
                while self._wait_for_inline_command():
                    self._run_next()
            except BaseException:
                self.close("The console was closed: a signal to the job raised an exception.")
                raise
            finally:
                rank.tell_pause(None)

    def _wait_for_inline_command(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.mode != Mode.STOPPED or (self._inbox and self._runs_inline()))
            if self.mode == Mode.STOPPED:
                self._runner = threading.get_ident()
            return self.mode == Mode.STOPPED

    def _run_next(self) -> None:
        with self._command():
            with self._changed:
                line = self._inbox.popleft() if self._inbox else "pass"
            if self._debugger.run_line(line):
                self._move_on()
            elif self._runs_on:
                self._needs_main_thread = True  # To be traced, if it has a breakpoint now.

    def _move_on(self) -> None:
        with self._changed:
            if self._debugger.wants_to_quit or self._debugger.live_thread_id in frames.crashed_stacks:
                self._runner = None
                self.close()
            elif self.mode != Mode.CLOSED:
                self._needs_main_thread = self.mode == Mode.INSPECTING
                self._inbox.extendleft(reversed(self._debugger.cmdqueue))  # What follows `;;`.
                self._set_running()
                self._walk.end()

    def _set_running(self) -> None:
        self.mode, self._runs_on, self._moved_at = Mode.RUNNING, False, time.monotonic()
        self._debugger.cancel_break_in()

    @contextlib.contextmanager
    def _command(self) -> Iterator[None]:
        self._transcript.begin_command()
        view = None
        try:
            with output.capture(self._write):
                yield
                if self.mode not in (Mode.RUNNING, Mode.CLOSED):
                    view = self._make_view()
        except CommandInterrupted:
            self._write("*** Interrupted.\n")
        except Exception as error:
            self._write(f"*** {error if isinstance(error, DbgextError) else values.describe_error(error)}\n")
        finally:
            with self._changed:
                self._abandoned.discard(threading.get_ident())
                if self._runner == threading.get_ident():
                    self._runner = self._interrupted_at = None
                    self._view = view or self._view
                    self._notify()

    def _make_view(self) -> ConsoleView:
        return self._debugger.view()

    def _follow_up_interrupt(self, runner: int, now: float) -> None:
        if self._interrupted_at is None:
            return
        if now < self._interrupted_at + _ABANDON_S:
            if runner == frames.main_thread_id() or runner != self._stopped_thread:
                interrupts.raise_in(runner)  # Again: the last try may have met it outside the command's own code.
        elif runner in (frames.main_thread_id(), self._stopped_thread):
            self._write("*** The command is in a native call, and ends when that returns.\n")
            self._interrupted_at = math.inf
        else:
            self._write("*** Interrupted. The call cannot be ended, so it is left behind on its own thread.\n")
            self._abandoned.add(runner)
            self._runner = self._interrupted_at = None
            self._notify()
