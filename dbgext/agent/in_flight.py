"""The exception that a thread is handling, in a `finally`, an `__exit__` or an `except`. Nothing has printed it yet."""

import sys

from dbgext.agent import values
from dbgext.agent.atomic import undisturbed

_MOST_CHARACTERS = 500
_LONGEST_CHAIN = 16


def handled_by(thread: int) -> BaseException | None:
    found = undisturbed(sys._current_exceptions)[0].get(thread)
    error = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
    # That one only closes a generator.
    return error if isinstance(error, BaseException) and not isinstance(error, GeneratorExit) else None


def origin_of(error: BaseException) -> BaseException | None:
    """The first in the chain of exceptions that led to it."""
    origin = None
    for _ in range(_LONGEST_CHAIN):
        links = (vars(BaseException)[name].__get__(error) for name in ("__cause__", "__context__"))
        if (earlier := next((each for each in links if each is not None), None)) is None:
            break
        origin = error = earlier
    return origin


def describe(error: BaseException) -> str:
    """As a traceback ends, but with none of the job's code: a `__str__` could block, as a tensor's does on a GPU."""
    kind = type(error)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    arguments = vars(BaseException)["args"].__get__(error)
    if isinstance(error, OSError) and len(arguments) == 2 and type(arguments[1]) is str:
        path = vars(OSError)["filename"].__get__(error)
        arguments = (f"{arguments[1]}: {values.glance(path)}" if path else arguments[1],)
    is_message = len(arguments) == 1 and type(arguments[0]) is str and not isinstance(error, KeyError)
    text = arguments[0] if is_message else ", ".join(map(values.glance, arguments[:4]))
    return values.cut(f"{name}: {text}" if text else name, _MOST_CHARACTERS)
