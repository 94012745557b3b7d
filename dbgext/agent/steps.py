"""Counting the job's steps, with no device sync. Nothing here imports torch.

A step ends when an optimizer has stepped, or a GradScaler has skipped it. Optimizers that take turns make one step.

torch.compile traces into the hooks. Under it they only store attributes, which needs no graph break and no guard, and
the step is counted when the next backward begins.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import cast

from dbgext.agent import appointments, backward, gpu, patching, torch_names
from dbgext.agent.notices import warn_once
from dbgext.agent.torch_types import Optimizer, Tensor
from dbgext.protocol.messages.comparing import Pace, Unit

_KEPT_STEPS = 512  # Between two heartbeats.
_ALLOCATOR_EVERY_S = 1.0
_MOST_OPTIMIZERS = 4096


class _Notes:
    """What the hooks write, also where they are traced."""

    is_stepping = False
    is_due = False  # A step has ended that is not counted yet.
    compiled: Optimizer | None = None  # The optimizer of that step, if it was compiled.
    scaler: object = None


notes = _Notes()
count = 0
on_optimizer: list[Callable[[Optimizer], None]] = []  # For each that steps, unless another one drives it.
on_step: list[Callable[[int], None]] = []

_ended: deque[tuple[int, float, float]] = deque(maxlen=_KEPT_STEPS)
_step_times: deque[float] = deque(maxlen=16)
_pass_times: deque[float] = deque(maxlen=16)
_passes = _rounds = 0
_last_rounds: dict[int, int] = {}  # By the id of each optimizer.
_began: float | None = None
_has_stepped = _is_compiled = False
_device_memory: tuple[int, int] | None = None
_allocator_due = 0.0


def watch() -> None:
    if not torch_names.STEPS.is_on_or_warn():
        return
    is_traced = torch_names.IS_TRACED.get()

    def before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if is_traced():  # The compiler may give up on the rest of the call.
            notes.is_due, notes.compiled = True, optimizer
        elif not notes.is_stepping:
            notes.is_stepping = True
            if appointments.booked or on_optimizer or _began is None:
                _guarded(_begin_step, optimizer)

    def after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if is_traced():
            notes.is_due, notes.compiled = True, optimizer
        elif notes.is_stepping:  # Otherwise it is the outer one of two nested calls.
            notes.is_stepping = notes.is_due = False
            _guarded(_end_step, optimizer)

    def in_scaler(scaler: object, method: object = "", *_args: object, **_kwargs: object) -> None:
        notes.scaler = scaler
        if method == "step":
            notes.is_due = True
        if not is_traced() and method in ("step", "update"):
            _guarded(_meet_at_step if method == "step" else count_unseen_step)

    for hook in (before_step, after_step):
        patching.hide_from_compiler(hook.__code__)
    torch_names.BEFORE_STEP.get()(before_step)
    torch_names.AFTER_STEP.get()(after_step)
    for name in torch_names.SCALER_HELPERS:
        patching.precede(name, in_scaler)
    backward.listeners.append(_begin_pass)
    backward.watch()


def _guarded(action: Callable[..., None], *arguments: object) -> None:
    try:
        action(*arguments)
    except Exception as error:
        warn_once(repr(error))


def _begin_step(optimizer: Optimizer) -> None:
    global _began
    _began = _began or time.monotonic()
    _meet_at_step()
    for listener in on_optimizer:
        listener(optimizer)


def _meet_at_step() -> None:
    appointments.keep("step", count)


def _end_step(optimizer: Optimizer) -> None:
    global _has_stepped, _rounds
    _has_stepped = True
    # A new optimizer joins those of the first step. Later, it replaces one.
    if _last_rounds.get(id(optimizer), _rounds if _rounds > 1 else 0) == _rounds:
        _rounds += 1
        _count_step(optimizer)
    if len(_last_rounds) > _MOST_OPTIMIZERS:
        _last_rounds.clear()
    _last_rounds[id(optimizer)] = _rounds


def count_unseen_step() -> None:
    """One that was compiled or skipped."""
    global _is_compiled
    is_due, optimizer = notes.is_due, notes.compiled
    notes.is_due, notes.compiled = False, None
    if optimizer is not None:
        _is_compiled = True
        for listener in on_optimizer:
            listener(optimizer)
    if is_due and not _has_stepped:
        _count_step(optimizer)


def _count_step(optimizer: Optimizer | None) -> None:
    global count, _began
    now = time.monotonic()
    _ended.append((count, now, now - (_began or now)))
    _step_times.append(now)
    count, _began = count + 1, now
    if now > _allocator_due:
        _read_allocator(optimizer, now)
    for listener in on_step:
        listener(count - 1)


def _begin_pass(_frame: FrameType, _gradients: Sequence[object]) -> None:
    global _passes, _has_stepped, _began
    if notes.is_due:
        count_unseen_step()
    _has_stepped, now = False, time.monotonic()
    _began = _began or now
    if appointments.booked:
        appointments.keep(*(("step", count) if _is_compiled else ("backward pass", _passes)))
    _passes += 1
    _pass_times.append(now)
    if not count and now > _allocator_due:
        _read_allocator(None, now)


def _read_allocator(optimizer: Optimizer | None, now: float) -> None:
    """Only on the job's own thread: it waits for the allocator's lock with the GIL held."""
    global _allocator_due, _device_memory
    _allocator_due = now + _ALLOCATOR_EVERY_S
    if gpu.has_started_cuda():
        with contextlib.suppress(LookupError, AttributeError, RuntimeError):  # The job may bring its own allocator.
            weights = parameters_of(optimizer)[:1] if optimizer else []
            _device_memory = gpu.memory(weights[0].device if weights else None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in cast(list[Tensor], group["params"])]


def take_news() -> tuple[list[tuple[int, float, float]], tuple[int, int] | None]:
    """The steps since it was last called, and the GPU's memory."""
    offset, ended = time.time() - time.monotonic(), [_ended.popleft() for _ in range(len(_ended))]
    return [(step, moment + offset, seconds) for step, moment, seconds in ended], _device_memory


def pace() -> Pace:
    unit: Unit = "step" if count else "backward pass"
    times = list(_step_times if count else _pass_times)
    if not times:
        return {"unit": None, "count": 0, "period": 0.0, "since": 0.0}
    period = (times[-1] - times[0]) / max(len(times) - 1, 1)
    return {"unit": unit, "count": count or _passes, "period": period, "since": time.monotonic() - times[-1]}
