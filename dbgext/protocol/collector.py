"""Keeping the garbage collector out of work that makes many objects and no garbage."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def without_collector(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Each full collection walks all that has been made so far, which can take most of the time.

    Not a context manager: Ctrl-C can land in its `__exit__`, before the collector is back on.
    """

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        # Whoever switches it off switches it on. Another thread may do so between these two lines.
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return run
