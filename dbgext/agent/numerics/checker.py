"""What `--numerics` reads at each forward pass, backward pass and step of the job."""

import contextlib
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import cast

from dbgext.agent import models, steps, tensors
from dbgext.agent import torch_names as names
from dbgext.agent.numerics import courier, gradients, inputs, sums
from dbgext.agent.numerics.guard import harmless
from dbgext.agent.numerics.sheet import Sheet
from dbgext.agent.numerics.weights import Weights
from dbgext.agent.torch_types import Module, Tensor
from dbgext.protocol.messages.history import Check
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.numerics import tick_of
from dbgext.protocol.places import Owner, owner_of

_FIRST_PASSES = 4  # In these, and then seldom, the graph is searched for new weights.
_SEARCH_EVERY = 1024
_FULL_SHEET = courier.MOST_NUMBERS // 2  # So that one more pass fits.
_OVERFULL_SHEET = courier.MOST_NUMBERS * 3 // 4
_MOST_OUTPUTS = 4
_KEPT_CHECKS = 4096  # Between two heartbeats.
_LAST_WAIT_S = 0.1


class Checker:
    def __init__(self) -> None:
        self.sheet, self.weights = Sheet(), Weights()
        self.will_reduce: bool | None = None  # By the latest forward pass. None if that was through no wrapper.
        self._checks: deque[Check] = deque(maxlen=_KEPT_CHECKS)
        self._site: StackFrame | None = None  # Of the latest backward.
        self._passes = self._reductions = self._steps_since_reduction = 0
        self._has_inputs, self._was_reduced = False, True

    @property
    def _tick(self) -> int:
        return tick_of(self._reductions, self._steps_since_reduction)

    def take_checks(self) -> list[Check]:
        courier.collect()
        return [self._checks.popleft() for _ in range(len(self._checks))]

    @harmless
    def note_inputs(self, model: Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if self._has_inputs:  # The first wrapper of a pass gets the data.
            return
        self._has_inputs = True
        steps.count_unseen_step()  # These belong to the next.
        self._make_room_for_a_pass()
        if self._passes < _FIRST_PASSES:
            models.note(model)
        inputs.note(self.sheet, self._tick, inputs.named(args, kwargs), _users_line(sys._getframe()))

    def _make_room_for_a_pass(self) -> None:
        """Until a step has ended, each pass is sent by itself: the job may update its weights without an optimizer."""
        if len(self.sheet.scalars) > _FULL_SHEET or (self.sheet.passes and not steps.count):
            self.send(steps.count)

    @harmless
    def begin_backward(self, frame: FrameType, given: Sequence[object]) -> None:
        if not self._has_inputs:
            self._make_room_for_a_pass()
        if self.will_reduce:
            self._reductions, self._steps_since_reduction = self._reductions + 1, 0
        self._was_reduced, self.will_reduce = self.will_reduce is not False, None
        self._site, self._has_inputs = _users_line(frame), False
        self.sheet.backward = None if steps.count else self._passes
        self.weights.finish_turn(self.sheet)
        outputs = [each for each in frame.f_locals.get("tensors", ()) if tensors.is_tensor(each)]
        for output, gradient in zip(outputs[:_MOST_OUTPUTS], given, strict=False):
            self._note_output(output, cast(Tensor | None, gradient))
        if self._passes < _FIRST_PASSES or self._passes % _SEARCH_EVERY == 0:
            gradients.watch_new_weights(outputs, self._note_gradient)
        gradients.reads_all = self.sheet.passes == 0
        self.sheet.passes += 1
        self._passes += 1

    def _note_output(self, output: Tensor, gradient: Tensor | None) -> None:
        if (data := tensors.local_data(output)) is None or not sums.is_float(data):
            return
        total = sums.total(data)  # Of all of it: what a sample missed would be blamed on the next stage.
        scale: Tensor | None = getattr(steps.notes.scaler, names.SCALE, None)
        self.sheet.is_scaled = scale is not None
        if output.numel() == 1:
            if scale is not None and scale.device == total.device and _is_product(output):
                total = total / scale.view(())
            self.sheet.probe("loss", "the loss", self._site, total)
            return
        self.sheet.probe("output", "the stage's output", self._site, total)
        if gradient is not None and (received := gradients.total(gradient)) is not None:
            self.sheet.probe("received", "the gradient of the stage's output", self._site, received)

    @harmless
    def _note_gradient(self, name: str, gradient: Tensor) -> None:
        """On a GPU, this is autograd's thread. Before a step's first pass, `torch.autograd.grad` has called."""
        is_wanted = self.sheet.passes and len(self.sheet.scalars) < _OVERFULL_SHEET
        if is_wanted and (total := gradients.total(gradient)) is not None:
            self.sheet.probe("gradient", name, self._site, total)

    @harmless
    def end_step(self, step: int) -> None:
        self._steps_since_reduction += 1
        self.weights.begin_turn(step, self._tick, self._was_reduced)
        self.send(step)

    @harmless
    def send_last_step(self) -> None:
        """Many jobs raise on every rank once the reduced gradients are not finite. This step shows whose were first."""
        if self.sheet.scalars:
            self.sheet.is_cut_short = True
            with contextlib.suppress(RuntimeError):  # The exception may be the device's.
                self.send(steps.count)
            courier.wait(_LAST_WAIT_S)

    def send(self, step: int, is_held: bool = False) -> None:
        sheet, self.sheet = self.sheet, Sheet()
        plan, groups, rates = self.weights.plan, self.weights.data_groups, self.weights.learning_rates()

        def deliver(numbers: list[float]) -> None:
            check = sheet.check(step, numbers)
            check |= {"is_held": is_held, "plan": plan, "data_groups": groups, "learning_rates": rates}
            self._checks.append(check)

        scalars, sheet.scalars = sheet.scalars, []  # The device's memory is free again once the copy is queued.
        if is_held:
            deliver(courier.read_now(scalars))
        else:
            courier.send(scalars, deliver)


def _users_line(frame: FrameType) -> StackFrame | None:
    """As `frames.own_index` finds it, but quickly: the frames are this thread's own."""
    best: FrameType | None = None
    caller: FrameType | None = frame
    least = Owner.RUNTIME
    while caller and least > Owner.USER:
        if (owner := owner_of(caller.f_code.co_filename)) < least:
            best, least = caller, owner
        caller = caller.f_back
    return {"function": best.f_code.co_name, "file": best.f_code.co_filename, "line": best.f_lineno} if best else None


def _is_product(loss: Tensor) -> bool:
    """As a scaler leaves it. Under torch.compile, the product is inside the compiled function."""
    return loss.grad_fn is not None and loss.grad_fn.name().startswith(("MulBackward", "CompiledFunction"))
