"""`--post-mortem`: holding the rank on which a flaw begins. Only for this does the host wait for the device."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType

from dbgext.agent import patching, pauses, steps
from dbgext.agent import torch_names as names
from dbgext.agent.numerics import courier, sums
from dbgext.agent.numerics.checker import Checker
from dbgext.agent.numerics.guard import harmless
from dbgext.protocol.numerics import LASTING_LOSSES, describe_flaw, is_of_the_forward_pass


class Holder:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._bad_losses = 0  # In a row.
        self._is_spent = False

    def before_backward(self, frame: FrameType, _gradients: Sequence[object]) -> None:
        self._hold_if_first(frame)

    def around_backward(self, run: Callable[[], object], _arguments: patching.Arguments) -> object:
        result = run()
        if names.GRAPH_TASK.get()() == -1 and not self._checker.sheet.is_scaled:
            self._hold_if_first(sys._getframe())
        return result

    def _hold_if_first(self, frame: FrameType) -> None:
        if not self._is_spent and (reason := self._find_reason()):
            with contextlib.suppress(Exception):
                pauses.hold_for_console(frame, reason)

    @harmless
    def _find_reason(self) -> str | None:
        sheet = self._checker.sheet
        flaw = sheet.first_flaw(steps.count, courier.read_now(sheet.scalars))
        self._bad_losses = self._bad_losses + 1 if flaw and is_of_the_forward_pass(flaw) else 0
        if flaw is None or flaw["phase"] == "received" or (sheet.is_scaled and self._bad_losses < LASTING_LOSSES):
            return None
        self._is_spent = True
        totals = courier.read_now([sums.total(data) for data in self._checker.weights.all_data()])
        if not all(map(math.isfinite, totals)):  # It has the flaw from another rank, through its weights.
            return None
        self._checker.send(steps.count, is_held=True)
        return f"{describe_flaw(flaw)} in step {flaw['step']}"
