"""What a rank's console adds when the client has further ranks in it: walks, and noticing that the rank blocks.

Such a rank may block on a peer that the same client has stopped. So it is inspected whenever it blocks while it runs,
and runs on when the call returns.
"""

import os
import time

from dbgext.agent import awaited, frames, groups, settings, stillness, tensor_numbers, variables
from dbgext.agent.console import Console
from dbgext.agent.threads import start_thread
from dbgext.protocol.consoles import Mode
from dbgext.protocol.messages.code import ConsoleView
from dbgext.protocol.messages.walking import Order, Whereabouts

_BLOCKED_S = 0.3  # Without a line of Python.
_HANDOVER_S = 0.2
_CONTINUES = ("c", "cont", "continue")


class GroupConsole(Console):
    """Every console is one, since a group may take over from a single rank's client, and the other way round."""

    def __init__(self, console_id: str, user: str, is_in_group: bool) -> None:
        super().__init__(console_id, user)
        self._is_in_group = is_in_group
        self._last_order = 0
        self._wait: awaited.Wait | None = None

    def start(self, break_in: bool) -> None:
        with self._changed:
            super().start(break_in)
            if self._is_in_group and self._needs_main_thread:
                self._begin_walk()  # The client brings the ranks to one line before they stop.

    def take_over(self, is_in_group: bool) -> None:
        with self._changed:
            self._is_in_group, self._last_order = is_in_group, 0
            if self._walk.is_on or self._runs_on:
                self.break_in()

    def follow(self, order: Order | None, wait: float) -> Whereabouts:
        """Carry out an order of a walk, and tell where the rank then is."""
        with self._changed:
            if not self._can_walk():
                return {**self._walk.report(0), "standing": "held"}
            if order and order["number"] > self._last_order and self.mode != Mode.CLOSED:
                self._last_order = order["number"]
                self._obey(order)
        found = self._walk.explain(order["depth"]) if order and order["do"] == "explain" else self._walk.report(wait)
        return {**found, "version": self._version}

    def _can_walk(self) -> bool:
        if frames.crashed_stacks:
            return False
        if self.mode == Mode.STOPPED:
            return self._runs_inline()
        return self._walk.is_on or frames.training_thread_id() == frames.main_thread_id()

    def _obey(self, order: Order) -> None:
        if order["do"] == "begin":
            self._begin_walk()
            return
        was_halted = self._walk.standing == "halted"
        self._walk.obey(order)
        if order["do"] == "go":
            self._moved_at = time.monotonic()
            if was_halted:
                self._run_for_the_walk()

    def _begin_walk(self) -> None:
        self._walk.begin(frames.thread_stack(frames.main_thread_id()), self.mode == Mode.STOPPED)
        if self.mode != Mode.STOPPED:
            self._needs_main_thread = True
            self._run_for_the_walk()

    def _run_for_the_walk(self) -> None:
        self._debugger.set_continue()
        self._transcript.begin_command()
        self._set_running()
        self._notify()

    def _take(self, line: str) -> None:
        if self._runs_on and not self._runner:
            self._when_idle(time.monotonic())  # Its call may just have returned.
        if self._is_in_group and self.mode == Mode.RUNNING and line.strip() not in _CONTINUES:
            self._changed.wait_for(lambda: self.mode != Mode.RUNNING, 2 * _BLOCKED_S)  # It may be about to block.
        if not self._is_in_group or self.mode != Mode.RUNNING:
            super()._take(line)
        elif line.strip() not in _CONTINUES:  # At its next stop, it would be out of step with the others.
            self._transcript.begin_command()
            self._write("*** Not run, since the rank is running. An interrupt stops it.\n")
        if self._is_in_group and self.mode == Mode.INSPECTING:
            # A step must be in place before the peers get theirs, which end this rank's call.
            self._changed.wait_for(lambda: not self._inbox and not self._runner, _HANDOVER_S)

    def _when_idle(self, now: float) -> None:
        if self.mode != Mode.INSPECTING:
            self._end_wait()
        is_on_its_way = self._is_in_group and self.mode in (Mode.RUNNING, Mode.BREAKING)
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

    def _look_at_blocked(self, stack: frames.Stack, thread: int) -> None:
        if not self._is_in_group:
            return super()._look_at_blocked(stack, thread)
        self._end_wait()
        self._wait = awaited.Wait(stack, self._show_wait)
        # Amid a step, commands apply to the frame that is stepped, as they do on the peers that have yet to take it.
        stepped = None if self._debugger.is_continuing else self._debugger.stopframe
        index = next((index for index, (frame, _) in enumerate(stack) if frame is stepped), frames.own_index(stack))
        return self._debugger.look_at(stack, thread, index, is_silent=True)  # The client tells, once it matters.

    def _show_wait(self) -> None:
        with self._changed:
            if self._wait and self.mode == Mode.INSPECTING:
                self._view = {**self._view, "awaits": self._wait.awaits}
                self._notify()

    def _end_wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait.is_over.set()

    def _make_view(self) -> ConsoleView:
        view = super()._make_view()
        if not self._is_in_group:
            return view
        # Only a stopped rank cannot give its device more work, behind which a copy might wait for ever.
        own = variables.read_locals(self._debugger.curframe)
        numbers = tensor_numbers.in_variables(own, may_read_devices=self._runs_inline())
        wait = self._wait
        return {
            **view,
            "locals": {name: numbers.get(name, glance) for name, glance in view["locals"].items()},
            "issued": groups.collective_counts(),
            "awaits": wait.awaits if wait and self.mode != Mode.STOPPED else {},
            "local_rank": settings.local_rank(os.environ),
        }
