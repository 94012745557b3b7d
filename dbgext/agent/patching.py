"""Putting our functions in place of torch's, so that neither pickle nor torch.compile can tell."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeAlias

from dbgext.agent import torch_names as names
from dbgext.protocol.errors import DbgextError

Arguments: TypeAlias = dict[str, Any]  # Of a call of torch's, by name.
Around: TypeAlias = Callable[[Callable[[], object], Arguments], object]

_to_hide: set[CodeType] = set()


def surround(module: object, name: str, around: Around) -> None:
    """Have `around(call, arguments)` run in place of a call of a function or class, if this torch has it."""
    if (original := getattr(module, name, None)) is None:
        return
    if isinstance(original, type):
        _surround_construction(original, around)
        return
    parameters = list(inspect.signature(original).parameters)

    @functools.wraps(original, updated=())
    def surrounded(*args: object, **kwargs: object) -> object:
        arguments = dict(zip(parameters, args, strict=False), **kwargs)
        return around(functools.partial(original, *args, **kwargs), arguments)

    make_opaque(surrounded)
    # Under each of its names: pickle checks that a function is the one in the module that defines it.
    for holder in (module, sys.modules.get(original.__module__), sys.modules.get("torch.distributed")):
        if getattr(holder, name, None) is original:
            setattr(holder, name, surrounded)


def precede(name: names.Name, note: Callable[..., None]) -> None:
    """Have `note` see the arguments of each call first, if this torch has the function.

    torch.compile traces through it as before, so `note` must be fit to be traced.
    """
    if not name.find():
        return
    original = name.get()

    def preceded(*args: object, **kwargs: object) -> object:
        note(*args, **kwargs)
        return original(*args, **kwargs)

    hide_from_compiler(note.__code__)
    with contextlib.suppress(DbgextError):  # Our frame is not compiled by itself, and the original's still is.
        strategy = names.STRATEGY.get()(names.SKIP_FRAME.get(), names.KEEP_FRAME.get())
        names.SET_STRATEGY.get()(preceded.__code__, strategy)
    name.set(functools.update_wrapper(preceded, original))


def _surround_construction(kind: Any, around: Around) -> None:
    """It stays the same class, which the job may subclass. The arguments are left to its `__init__`."""

    def construct(wanted: type, *_args: object, **_kwargs: object) -> object:
        make: Callable[[], object] = functools.partial(object.__new__, wanted)
        return around(make, {}) if wanted is kind else make()

    make_opaque(construct)
    kind.__new__ = staticmethod(construct)


def make_opaque(function: Callable[..., object]) -> None:
    """Have torch.compile break its graph at a call, as it does at torch's native methods, and not trace into it."""
    setattr(function, names.NEVER_INLINED, True)
    hide_from_compiler(function.__code__)


def hide_from_compiler(code: CodeType) -> None:
    """Inside a compiled function, torch.compile would otherwise compile our wrappers and hooks, and all they call.

    Before torch is imported, it is left to the next call, which hooking torch makes.
    """
    _to_hide.add(code)
    with contextlib.suppress(DbgextError, TypeError, KeyError):
        skip, set_strategy = names.SKIP_FRAME.get(), names.SET_STRATEGY.get()
        strategy = names.STRATEGY.get()(skip, skip)
        while _to_hide:
            set_strategy(_to_hide.pop(), strategy)
