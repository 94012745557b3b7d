"""One pdb session: commands come in by number, output goes out by cursor, and a lease ends it if the client goes.

A stopped main thread runs commands itself, so they see its grad mode and device. Otherwise each command gets a thread
that can be given up.

A rank of a group may block on a peer that the same console has stopped. So it is also inspected whenever it blocks
while it runs, and then runs on when the call returns.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from types import FrameType

from dbgext.agent import (
    awaited,
    frames,
    groups,
    interrupts,
    mainthread,
    output,
    rank,
    settings,
    stillness,
    tensor_numbers,
    values,
    variables,
)
from dbgext.agent.debugger import Debugger
from dbgext.agent.pdb_commands import CommandInterrupted
from dbgext.agent.threads import start_thread
from dbgext.agent.transcript import Transcript
from dbgext.protocol.consoles import LEASE_S, Mode
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import CompleteReply, ConsoleState, ConsoleView
from dbgext.protocol.messages.walking import Order, Whereabouts

_STOP_WAIT_S = 1.5  # For a blocked call to return, before it is inspected instead.
_PEER_WAIT_S = 1.0  # For the operations that began before the hold to end.
_ABANDON_S = 1.0
_TICK_S = 0.02
_WATCH_S = 0.1
_BLOCKED_S = 0.3  # In a group: without a line of Python.
_HANDOVER_S = 0.2
_BLOCKED = (
    "The rank is blocked in a call, so it is inspected where it is. "
    "Breakpoints and steps take effect when the call returns.\n"
)
_ON_ANOTHER_THREAD = "The rank trains on a thread that is not its main one, which can be inspected but not stopped.\n"
_CONTINUES = ("c", "cont", "continue")


class Console:
    def __init__(self, console_id: str, user: str, is_in_group: bool) -> None:
        self.id, self.user, self.opened = console_id, user, time.monotonic()
        self.mode = Mode.BREAKING
        self.peers_are_safe = False
        self._changed = threading.Condition()
        self._transcript = Transcript()
        self._debugger = Debugger(self._write, self._serve_stop)
        self._inbox: deque[str] = deque()
        self._accepted = 0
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
        self._is_in_group = is_in_group
        self._walk = self._debugger.walk
        self._last_order = 0
        self._runs_on = False  # When the call returns in which it is inspected.
        self._moved_at = time.monotonic()
        self._wait: awaited.Wait | None = None

    @property
    def pauses_the_rank(self) -> bool:
        return self.mode == Mode.STOPPED or self._walk.holds_the_rank_up

    def start(self, break_in: bool) -> None:
        # Only the main thread can be broken into.
        self._needs_main_thread = break_in and frames.training_thread_id() == frames.main_thread_id()
        if self._is_in_group and self._needs_main_thread:
            with self._changed:
                self._begin_walk()  # The client brings the ranks to one line before they stop.
        start_thread(self._keep)

    def take_over(self, is_in_group: bool) -> None:
        with self._changed:
            self._is_in_group, self._last_order = is_in_group, 0
            if self._walk.is_on or self._runs_on:
                self.break_in()

    def submit(self, number: int, line: str) -> None:
        with self._changed:
            if number <= self._accepted:  # A command that is sent again runs once.
                return
            self._accepted = number
            if not self._is_in_group or self.mode != Mode.RUNNING:
                self._inbox.append(line)
            elif line.strip() not in _CONTINUES:  # At its next stop, it would be out of step with the others.
                self._transcript.begin_command()
                self._write("*** Not run, since the rank is running. An interrupt stops it.\n")
            self._notify()
            if self._is_in_group and self.mode == Mode.INSPECTING:
                # A step must be in place before the peers get theirs, which end this rank's call.
                self._changed.wait_for(lambda: not self._inbox and not self._runner, _HANDOVER_S)

    def follow(self, order: Order | None, wait: float) -> Whereabouts:
        """Carry out an order of a walk, and tell where the rank then is."""
        main = frames.main_thread_id()
        with self._changed:
            is_elsewhere = self._stopped_thread != main if self.mode == Mode.STOPPED else not self._trains_on_main()
            if is_elsewhere or frames.crashed_stacks:
                return {**self._walk.report(0), "standing": "held"}
            if order and order["number"] > self._last_order and self.mode != Mode.CLOSED:
                self._last_order = order["number"]
                self._obey(order)
        found = self._walk.explain(order["depth"]) if order and order["do"] == "explain" else self._walk.report(wait)
        return {**found, "version": self._version}

    def _trains_on_main(self) -> bool:
        return self._walk.is_on or frames.training_thread_id() == frames.main_thread_id()

    def _obey(self, order: Order) -> None:
        if order["do"] == "begin":
            return self._begin_walk()
        leaves_a_stop = order["do"] == "go" and self._walk.standing == "halted"
        self._moved_at = time.monotonic() if order["do"] == "go" else self._moved_at
        self._walk.obey(order)
        return self._run_for_the_walk() if leaves_a_stop else None

    def _begin_walk(self) -> None:
        self._walk.begin(frames.thread_stack(frames.main_thread_id()), self.mode == Mode.STOPPED)
        if self.mode != Mode.STOPPED:
            self._needs_main_thread = True
            self._run_for_the_walk()

    def _run_for_the_walk(self) -> None:
        self._debugger.set_continue()
        self._debugger.cancel_break_in()
        self._transcript.begin_command()
        self.mode, self._runs_on, self._moved_at = Mode.RUNNING, False, time.monotonic()
        self._notify()

    def poll(self, cursor: int, version: int, wait: float) -> ConsoleState:
        with self._changed:
            self._lease_ends = time.monotonic() + LEASE_S
            self._changed.wait_for(lambda: self._version != version or self._transcript.end > cursor, wait)
            is_idle = not self._inbox and self._runner is None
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
            else:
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
                if self.mode != Mode.INSPECTING and not self._runner:
                    self._end_wait()
                if self._runner:
                    self._follow_up_interrupt(self._runner, now)
                elif self.mode == Mode.BREAKING and now > self._breaking_since + _STOP_WAIT_S:
                    self._runner = start_thread(self._inspect)
                elif self._inbox and self.mode in (Mode.STOPPED, Mode.INSPECTING) and not self._runs_inline():
                    self._runner = start_thread(self._run_next)
                elif self._is_in_group:
                    self._notice_blocking(now)
                self._changed.wait(_TICK_S if self._needs_main_thread or self._runner else _WATCH_S)
            self._view = {}
            self._end_wait()
            self._debugger.release()

    def _notice_blocking(self, now: float) -> None:
        is_on_its_way = self.mode in (Mode.RUNNING, Mode.BREAKING)
        if not is_on_its_way and not self._runs_on:
            return
        still_for = min(stillness.seconds() or 0.0, now - self._moved_at)
        is_blocked = still_for > _BLOCKED_S and self._walk.standing not in ("at_gate", "halted")
        if is_blocked and is_on_its_way:
            self._runner = start_thread(self._inspect)
        elif self._runs_on and not is_blocked:
            self.mode, self._runs_on = Mode.RUNNING, False
            self._debugger.forget_frames()
            self._notify()

    def _show_wait(self) -> None:
        with self._changed:
            if self._wait and self.mode == Mode.INSPECTING:
                self._view = {**self._view, "awaits": self._wait.awaits}
                self._notify()

    def _end_wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait.is_over.set()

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
            self._end_wait()
            self._wait = awaited.Wait(stack, self._show_wait) if self._is_in_group else None
            if main != frames.main_thread_id():
                self._write(_ON_ANOTHER_THREAD)
            elif not self._is_in_group:
                self._write(_BLOCKED)
            # The client of a group tells of a wait, once it matters.
            self._debugger.look_at(stack, main, frames.own_index(stack), is_silent=self._is_in_group)
            with self._changed:
                if self.mode in (Mode.BREAKING, Mode.RUNNING):
                    self.mode, self._runs_on = Mode.INSPECTING, self.mode == Mode.RUNNING
        with self._changed:
            if self.mode == Mode.BREAKING and not self._view:
                self.mode = Mode.CLOSED
            elif self.mode == Mode.BREAKING:
                self.mode = Mode.INSPECTING
            self._moved_at = self._moved_at if self.mode == Mode.INSPECTING else time.monotonic()
            self._notify()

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
                self.mode, self._runs_on, self._moved_at = Mode.RUNNING, False, time.monotonic()
                self._debugger.cancel_break_in()
                self._walk.end()

    @contextlib.contextmanager
    def _command(self) -> Iterator[None]:
        self._transcript.begin_command()
        view = None
        try:
            with output.capture(self._write):
                yield
                if self.mode not in (Mode.RUNNING, Mode.CLOSED):
                    view = self._view_in_group() if self._is_in_group else self._debugger.view()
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

    def _view_in_group(self) -> ConsoleView:
        view, own = self._debugger.view(), variables.read_locals(self._debugger.curframe)
        # Only a stopped rank cannot give its device more work, behind which a copy might wait for ever.
        numbers = tensor_numbers.in_variables(own, may_read_devices=self._runs_inline())
        return {
            **view,
            "locals": {name: numbers.get(name, glance) for name, glance in view["locals"].items()},
            "issued": groups.collective_counts(),
            "awaits": self._wait.awaits if self._wait and self.mode != Mode.STOPPED else {},
            "local_rank": settings.local_rank(os.environ),
        }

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
