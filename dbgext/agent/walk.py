"""This rank's part in a walk. The main thread waits at each gate, and the client's orders arrive on other threads."""

import linecache
import threading
from types import FrameType

from dbgext.agent import branch_variables, frames, groups, statements
from dbgext.protocol.messages.walking import Entry, Goal, Order, Standing, Whereabouts
from dbgext.protocol.places import Owner, owner_of

_EVERY_LINE = range(1 << 31)


class _Branch:
    """Lines of one frame, and all that they call. The widest holds everything."""

    def __init__(self, stack: frames.Stack, width: int) -> None:
        self.stack = stack  # As it was at the branching statement.
        widening = [
            (frame, span)
            for frame, line in reversed(stack)
            for span in (*statements.at(frame.f_code.co_filename, line).spans, _EVERY_LINE)
        ]
        self._extent = widening[width] if width < len(widening) else None

    def holds(self, stack: frames.Stack) -> bool:
        if self._extent is None:
            return True
        own_frame, lines = self._extent
        return any(frame is own_frame and line in lines for frame, line in stack)


class Walk:
    def __init__(self) -> None:
        self.standing: Standing = "off"
        self._changed = threading.Condition()
        self._owner = Owner.USER
        self._stack: frames.Stack = []  # At the gate where it stands, or which it has left last.
        self._before: frames.Stack = []  # At the gate before that.
        self._branches: list[_Branch] = []
        self._goal: Goal | None = None
        self._alone_in = 0
        self._halts = False
        self._lines = 0

    @property
    def is_on(self) -> bool:
        return self.standing in ("moving", "at_gate")

    @property
    def holds_the_rank_up(self) -> bool:
        return self.is_on and not self._halts

    def begin(self, stack: frames.Stack, is_stopped: bool) -> None:
        with self._changed:
            self.end()
            # A program that is installed as a package has no frame of the user's.
            owners = [owner_of(frame.f_code.co_filename) for frame, _ in stack]
            self._owner = Owner.PACKAGE if min(owners, default=Owner.USER) == Owner.PACKAGE else Owner.USER
            self._stack = self._own_frames(stack) if is_stopped else []
            self.standing = "halted" if is_stopped else "moving"

    def end(self) -> None:
        """It drops the frames, and with them the job's tensors."""
        with self._changed:
            self._stack, self._before, self._branches = [], [], []
            self._goal, self._alone_in, self._halts = None, 0, False
            self.standing = "off"
            self._changed.notify_all()

    def obey(self, order: Order) -> None:
        with self._changed:
            if order["do"] in ("halt", "resume"):
                self._halts = order["do"] == "halt"
            elif order["do"] == "enter":
                self._enter(order["entry"])
            elif order["do"] == "go" and self.standing in ("at_gate", "halted"):
                self._goal, self._alone_in = order.get("goal"), order.get("alone_in", 0)
                self._before, self.standing = [], "moving"
            self._changed.notify_all()

    def report(self, wait: float) -> Whereabouts:
        with self._changed:
            self._changed.wait_for(lambda: self.standing != "moving", wait)
            pairs = zip(self._before, self._stack, strict=False)
            return {
                "standing": self.standing,
                "stack": [frames.place_of(*entry) for entry in self._stack],
                "kept": sum(before is now for (before, _), (now, _) in pairs),
                "level": self._level(self._stack),
                "lines": self._lines,
                "issued": groups.collective_counts(),
            }

    def explain(self, depth: int) -> Whereabouts:
        if depth >= len(before := self._before):  # The console has just closed.
            return self.report(0)
        frame, line = before[depth]
        file = frame.f_code.co_filename
        found = branch_variables.describe(frame, statements.at(file, line))
        return {**self.report(0), "code": linecache.getline(file, line).strip()[:200], "variables": found}

    def passes_through(self, frame: FrameType) -> bool:
        """Comprehensions and lambdas count as part of their statement."""
        code = frame.f_code
        is_part_of_a_statement = code.co_name.startswith("<") and code.co_name != "<module>"
        return owner_of(code.co_filename) <= self._owner and not is_part_of_a_statement

    def arrive(self, frame: FrameType) -> bool:
        """Before each line. If it has a gate, wait there for an order. True if that is to stop for commands."""
        self._lines += 1
        if threading.get_ident() != frames.main_thread_id() or not (self._halts or self._has_met_its_goal()):
            return False
        stack = self._own_frames(frames.stack_of(frame))
        with self._changed:
            is_alone = 0 < self._alone_in <= self._level(stack) and not self._halts
            is_same_statement = stack[-1:] == self._stack[-1:] and not self._goal
            if self.standing != "moving" or is_alone or is_same_statement:
                return False
            self._before, self._stack, self.standing = self._stack, stack, "at_gate"
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.standing != "at_gate" or self._halts)
            if self.standing == "at_gate":
                self.standing = "halted"
            return self.standing == "halted"

    def _has_met_its_goal(self) -> bool:
        if not (goal := self._goal):
            return True
        counts = groups.collective_counts()
        return sum(counts.get(name, 0) for name in goal["groups"]) >= goal["count"]

    def _own_frames(self, stack: frames.Stack) -> frames.Stack:
        own = [entry for entry in stack if self.passes_through(entry[0])]
        return [(frame, statements.at(frame.f_code.co_filename, line).first) for frame, line in own]

    def _enter(self, entry: Entry) -> None:
        level, width = entry["level"], entry["width"]
        stack = self._branches[level].stack if width else self._before[: entry["depth"] + 1]
        self._branches[level:] = [_Branch(stack, width)]

    def _level(self, stack: frames.Stack) -> int:
        inside = [branch.holds(stack) for branch in self._branches]
        return [*inside, False].index(False)
