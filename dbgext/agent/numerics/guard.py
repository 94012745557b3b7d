"""A fault of the checks ends the checks, and not the job."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

from dbgext.agent import captures, rank
from dbgext.agent import torch_names as names
from dbgext.agent.notices import warn_once

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

is_on = False


def harmless(work: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """It is skipped outside a rank, and while a CUDA graph is captured, which would keep its operators."""

    @functools.wraps(work)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        global is_on
        if not is_on or rank.current is None or captures.is_under_way():
            return None
        try:
            no_function_modes, no_dispatch_modes = _mode_guards()
            with no_function_modes(), no_dispatch_modes():
                return work(*args, **kwargs)
        except Exception as error:
            is_on = False
            warn_once(f"--numerics has stopped checking: {error!r}")
            return None

    return guarded


@functools.cache
def _mode_guards() -> list[Callable[[], AbstractContextManager[object]]]:
    """Our operators stay out of the job's modes, which count, trace or redirect them."""
    return [names.NO_TORCH_FUNCTION.get(), names.NO_TORCH_DISPATCH.get()]
