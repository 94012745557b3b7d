"""What `--numerics` does at each forward pass, backward pass and step of the job."""

import contextlib
import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import ParamSpec, cast

from dbgext.agent import backward, captures, models, patching, pauses, rank, steps, tensors
from dbgext.agent import torch_names as names
from dbgext.agent.imports import after_import
from dbgext.agent.notices import warn_once
from dbgext.agent.numerics import courier, gradients, inputs, sums
from dbgext.agent.numerics.sheet import Sheet
from dbgext.agent.numerics.weights import Weights
from dbgext.agent.torch_types import Module, Tensor
from dbgext.protocol.messages.history import Check
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.numerics import LASTING_LOSSES, describe_flaw, tick_of
from dbgext.protocol.places import Owner, owner_of

_Arguments = ParamSpec("_Arguments")
_FIRST_PASSES = 4  # In these, and then seldom, the graph is searched for new weights.
_SEARCH_EVERY = 1024
_FULL_SHEET = courier.MOST_NUMBERS // 2  # So that one more pass fits.
_MOST_OUTPUTS = 4
_LAST_WAIT_S = 0.1


class _Notes:
    """What traced code may write."""

    is_reduced: bool | None = None  # Whether the latest forward pass will have its gradients reduced.


_notes = _Notes()
_checks: deque[Check] = deque(maxlen=4096)
_sheet, _weights = Sheet(), Weights()
_site: StackFrame | None = None  # Of the latest backward.
_passes = _passes_on_sheet = _reductions = _steps_since_reduction = _bad_losses = 0
_has_inputs = _has_failed = _has_held = False
_was_reduced = True
is_on = False


def watch() -> None:
    global is_on
    if not names.NUMERICS.is_on_or_warn():
        return
    is_on = True
    backward.listeners.append(_begin_pass)
    steps.on_optimizer.append(_weights.note_optimizer)
    steps.on_step.append(_end_step)
    _watch_forward_passes()
    if pauses.post_mortem_seconds():
        backward.listeners.append(lambda frame, _: _hold_if_first(frame))
        patching.surround(*names.RUN_BACKWARD.locate(), _around_backward)


def take_checks() -> list[Check]:
    courier.collect()
    return [_checks.popleft() for _ in range(len(_checks))]


def _harmless(work: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """A fault ends the checks, and not the job."""

    @functools.wraps(work)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        global _has_failed
        if _has_failed or rank.current is None or captures.is_under_way():
            return
        try:
            with sums.Aside():
                work(*args, **kwargs)
        except Exception as error:
            _has_failed = True
            warn_once(f"--numerics has stopped checking: {error!r}")

    return guarded


def is_checking() -> bool:
    return is_on and not _has_failed


def _watch_forward_passes() -> None:
    """Through the wrappers' own methods. A hook on a module would be pickled, copied and scripted along with it."""
    torch = sys.modules["torch"]
    is_traced, is_training = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled

    def before_ddp(wrapper: object, /, *args: object, **kwargs: object) -> None:
        if is_training():
            _notes.is_reduced = getattr(wrapper, "require_backward_grad_sync", True)
            if not is_traced():
                _note_inputs(wrapper, args, kwargs)

    def before_fsdp(_state: object, module: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if is_training() and not is_traced() and names.GRAPH_TASK.get()() == -1:  # Not a checkpoint's second pass.
            _notes.is_reduced = True
            _note_inputs(module, args, kwargs)

    patching.precede(names.DDP_FORWARD, before_ddp)
    for name in names.FSDP_FORWARDS:
        after_import(name.module, lambda _, name=name: patching.precede(name, before_fsdp))  # type: ignore[misc]


@_harmless
def _note_inputs(model: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    global _has_inputs
    if not _has_inputs:  # The first wrapper of a pass gets the data.
        _has_inputs = True
        steps.count_unseen_step()  # These belong to the next.
        _make_room_for_a_pass()
        if _passes < _FIRST_PASSES:
            models.note(cast(Module, model))
        tick = tick_of(_reductions, _steps_since_reduction)
        inputs.note(_sheet, tick, inputs.named(args, kwargs), _users_line(sys._getframe()))


def _make_room_for_a_pass() -> None:
    """Until a step has ended, each pass is sent by itself: the job may update its weights without an optimizer."""
    if len(_sheet.scalars) > _FULL_SHEET or (_passes_on_sheet and not steps.count):
        _send(steps.count)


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


@_harmless
def _begin_pass(frame: FrameType, given: Sequence[object]) -> None:
    global _site, _has_inputs, _passes, _passes_on_sheet, _reductions, _steps_since_reduction, _was_reduced
    if not _has_inputs:
        _make_room_for_a_pass()
    if not steps.count:
        _sheet.backward = _passes
    if _notes.is_reduced:
        _reductions, _steps_since_reduction = _reductions + 1, 0
    _was_reduced, _notes.is_reduced = _notes.is_reduced is not False, None
    _site, _has_inputs = _users_line(frame), False
    _weights.finish_turn(_sheet)
    outputs = [each for each in frame.f_locals.get("tensors", ()) if tensors.is_tensor(each)]
    for output, gradient in list(zip(outputs, given, strict=False))[:_MOST_OUTPUTS]:
        _note_output(output, cast(Tensor | None, gradient))
    if _passes < _FIRST_PASSES or _passes % _SEARCH_EVERY == 0:
        gradients.watch_new_weights(outputs, _note_gradient)
    gradients.reads_all = _passes_on_sheet == 0
    _passes, _passes_on_sheet = _passes + 1, _passes_on_sheet + 1


def _note_output(output: Tensor, gradient: Tensor | None) -> None:
    if (data := tensors.local_data(output)) is None or not sums.is_float(data):
        return
    total = sums.total(data)  # Of all of it: what a sample missed would be blamed on the next stage.
    scale: Tensor | None = getattr(steps.notes.scaler, names.SCALE, None)
    _sheet.is_scaled = scale is not None
    if output.numel() == 1:
        is_scaled = scale is not None and scale.device == total.device and _is_product(output)
        _sheet.probe("loss", "the loss", _site, total / scale.view(()) if scale is not None and is_scaled else total)
        return
    _sheet.probe("output", "the stage's output", _site, total)
    if gradient is not None and (received := gradients.total(gradient)) is not None:
        _sheet.probe("received", "the gradient of the stage's output", _site, received)


def _is_product(loss: Tensor) -> bool:
    """As a scaler leaves it. Under torch.compile, the product is inside the compiled function."""
    return loss.grad_fn is not None and loss.grad_fn.name().startswith(("MulBackward", "CompiledFunction"))


@_harmless
def _note_gradient(name: str, gradient: Tensor) -> None:
    """On a GPU, this is autograd's thread. Between two passes, it is `torch.autograd.grad` that has called."""
    has_room = len(_sheet.scalars) < courier.MOST_NUMBERS * 3 // 4
    if _passes_on_sheet and has_room and (total := gradients.total(gradient)) is not None:
        _sheet.probe("gradient", name, _site, total)


@_harmless
def _end_step(step: int) -> None:
    global _steps_since_reduction
    _steps_since_reduction += 1
    _weights.begin_turn(step, tick_of(_reductions, _steps_since_reduction), _was_reduced)
    _send(step)


def _send(step: int, is_held: bool = False) -> None:
    global _sheet, _passes_on_sheet
    sheet, _sheet, _passes_on_sheet = _sheet, Sheet(), 0
    plan, groups, rates = _weights.plan, _weights.data_groups, _weights.learning_rates()

    def deliver(numbers: list[float]) -> None:
        check = sheet.check(step, numbers)
        _checks.append({**check, "is_held": is_held, "plan": plan, "data_groups": groups, "learning_rates": rates})

    scalars, sheet.scalars = sheet.scalars, []  # The device's memory is free again once the copy is queued.
    if is_held:
        deliver(courier.read_now(scalars))
    else:
        courier.send(scalars, deliver)


@_harmless
def send_last_step() -> None:
    """Many jobs raise on every rank once the reduced gradients are not finite. This step shows whose were first."""
    if _sheet.scalars:
        _sheet.is_cut_short = True
        with contextlib.suppress(RuntimeError):  # The exception may be the device's.
            _send(steps.count)
        courier.wait(_LAST_WAIT_S)


def _around_backward(run: Callable[[], object], _arguments: patching.Arguments) -> object:
    result = run()
    if names.GRAPH_TASK.get()() == -1 and not _sheet.is_scaled:
        _hold_if_first(sys._getframe())
    return result


def _hold_if_first(frame: FrameType) -> None:
    """Only here does the host wait for the device. A rank whose weights are spoiled has the flaw from another."""
    reasons: list[str] = []
    _find_reason_to_hold(reasons)
    for reason in reasons:
        with contextlib.suppress(Exception):
            pauses.hold_for_console(frame, reason)


@_harmless
def _find_reason_to_hold(reasons: list[str]) -> None:
    global _has_held, _bad_losses
    if _has_held or not _sheet.scalars:
        return
    flaw = _sheet.first_flaw(steps.count, courier.read_now(_sheet.scalars))
    is_passed_on = flaw is None or flaw["phase"] == "received" or (_sheet.is_scaled and flaw["phase"] == "gradient")
    _bad_losses = 0 if is_passed_on else _bad_losses + 1
    if flaw is None or is_passed_on or (_sheet.is_scaled and _bad_losses < LASTING_LOSSES):
        return
    _has_held = True
    if all(map(math.isfinite, courier.read_now([sums.total(data) for data in _weights.all_data()]))):
        _send(steps.count, is_held=True)
        reasons.append(f"{describe_flaw(flaw)} in step {flaw['step']}")
