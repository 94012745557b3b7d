"""Tying the checks to the job's calls."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from dbgext.agent import backward, patching, pauses, steps
from dbgext.agent import torch_names as names
from dbgext.agent.imports import after_import
from dbgext.agent.numerics import guard
from dbgext.agent.numerics.checker import Checker
from dbgext.agent.numerics.hold import Holder
from dbgext.agent.torch_types import Module

checker = Checker()


def watch() -> None:
    if not names.NUMERICS.is_on_or_warn():
        return
    guard.is_on = True
    backward.listeners.append(checker.begin_backward)
    steps.on_optimizer.append(checker.weights.note_optimizer)
    steps.on_step.append(checker.end_step)
    _watch_forward_passes()
    if pauses.post_mortem_seconds():
        holder = Holder(checker)
        backward.listeners.append(holder.before_backward)
        patching.surround(*names.RUN_BACKWARD.locate(), holder.around_backward)


def _watch_forward_passes() -> None:
    """Through the wrappers' own methods. A hook on a module would be pickled, copied and scripted along with it."""
    is_traced, is_training = names.IS_TRACED.get(), sys.modules["torch"].is_grad_enabled

    def before_ddp(wrapper: Module, /, *args: object, **kwargs: object) -> None:
        if is_training():
            checker.will_reduce = getattr(wrapper, "require_backward_grad_sync", True)
            if not is_traced():
                checker.note_inputs(wrapper, args, kwargs)

    def before_fsdp(*call: object, **_others: object) -> None:
        # Within backward, it is a checkpoint's second pass.
        if is_training() and not is_traced() and len(call) == 4 and names.GRAPH_TASK.get()() == -1:
            checker.will_reduce = True
            checker.note_inputs(*cast(tuple[Module, Sequence[object], Mapping[str, object]], call[1:]))

    patching.precede(names.DDP_FORWARD, before_ddp)
    for name in names.FSDP_FORWARDS:
        after_import(name.module, functools.partial(_precede, name, before_fsdp))


def _precede(name: names.Name, note: Callable[..., None], _module: object) -> None:
    patching.precede(name, note)
