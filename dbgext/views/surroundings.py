"""What the user sits in front of."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar

_is_for_a_file = ContextVar("is_for_a_file", default=False)


def in_kernel() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def writing_a_file() -> Iterator[None]:
    """What is drawn meanwhile is for a reader who has neither the result object nor a kernel."""
    token = _is_for_a_file.set(True)
    try:
        yield
    finally:
        _is_for_a_file.reset(token)


def on_screen(words: str) -> str:
    """Words that a file leaves out, such as a pointer to `.df`."""
    return "" if _is_for_a_file.get() else words
