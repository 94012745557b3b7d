"""Importing the agent's modules so that the job's own imports give what they would have given without it.

A job may have a `resource.py` or a `cmd.py` of its own. So the agent imports from the standard library alone, and then
takes what it has imported out of `sys.modules`. If the job later imports one of those names and finds the standard
library's file, it is handed the agent's module, so that no module runs twice.

This file is loaded first, and may import only what is built into the interpreter.
"""

import _imp
import _thread
import builtins
import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from types import ModuleType

_STDLIB = os.path.dirname(os.__file__)
_STDLIB_PATH = [_STDLIB, *(entry for entry in sys.path if os.path.basename(entry) == "lib-dynload")]

_lock = _thread.RLock()
_kept: "dict[str, dict[str, ModuleType]]" = {}  # By top-level name: the module and its submodules.
_needs: "dict[str, set[str]]" = {}  # By top-level name: what it imported.


def load(import_modules: "Callable[[], object]") -> None:
    """Run a function that imports, and runs none of the job's code."""
    with _lock:
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        jobs_own = _take_out({name for name in sys.stdlib_module_names if _is_the_jobs(name)})
        plain_import, builtins.__import__ = builtins.__import__, _noting_needs(builtins.__import__)
        _FINDER.agent_thread, _FINDER.found_for_agent = _thread.get_ident(), set()
        try:
            import_modules()
        finally:
            _FINDER.agent_thread, builtins.__import__ = None, plain_import
            _kept.update(_take_out(_FINDER.found_for_agent))
            for modules in jobs_own.values():
                sys.modules.update(modules)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_in_the_interpreter(name: str) -> bool:
    """No file can stand in for these, and some work only as the copy that the interpreter has set up."""
    return bool(_imp.is_builtin(name) or _imp.is_frozen(name))


def _is_loaded_from(module: "ModuleType", spec: "ModuleSpec | None") -> bool:
    file = vars(module).get("__file__")
    if not (isinstance(file, str) and spec and spec.origin):
        return False
    return file == spec.origin or os.path.realpath(file) == os.path.realpath(spec.origin)


def _is_the_jobs(name: str) -> bool:
    module = sys.modules.get(name)
    if type(module) is not type(sys) or "__file__" not in vars(module) or _is_in_the_interpreter(name):
        return False
    return not _is_loaded_from(module, PathFinder.find_spec(name, _STDLIB_PATH))


def _take_out(names: "set[str]") -> "dict[str, dict[str, ModuleType]]":
    taken: dict[str, dict[str, ModuleType]] = {}
    for name in list(sys.modules):
        if _top(name) in names:
            taken.setdefault(_top(name), {})[name] = sys.modules.pop(name)
    return taken


def _noting_needs(plain_import: "Callable[..., ModuleType]") -> "Callable[..., ModuleType]":
    def noting(
        name: str,
        globals: "Mapping[str, object] | None" = None,  # noqa: A002  Callers name it.
        *args: object,
        **kwargs: object,
    ) -> "ModuleType":
        if globals and _thread.get_ident() == _FINDER.agent_thread:
            _needs.setdefault(_top(str(globals.get("__name__"))), set()).add(_top(name))
        return plain_import(name, globals, *args, **kwargs)

    return noting


class Finder:
    def __init__(self) -> None:
        self.agent_thread: int | None = None
        self.found_for_agent: set[str] = set()
        self._searching: set[int] = set()  # Another hook may ask all finders in turn, as we do.

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        thread = _thread.get_ident()
        if path is not None or thread in self._searching:
            return None
        if thread == self.agent_thread and not _is_in_the_interpreter(name):
            self.found_for_agent.add(name)
            if spec := PathFinder.find_spec(name, _STDLIB_PATH):
                return _handed_over(spec) or spec
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name not in _kept:
            return None
        self._searching.add(thread)
        try:
            specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(thread)
        return spec and _handed_over(spec)


def _handed_over(spec: ModuleSpec) -> "ModuleSpec | None":
    """The spec with a loader that gives the kept module, if that is of the same file."""
    module = _kept.get(spec.name, {}).get(spec.name)
    if module is None or not _is_loaded_from(module, spec):
        return None
    spec.loader = _Handover(spec, module)  # type: ignore[assignment]  # The base class is not built in.
    return spec


class _Handover:
    def __init__(self, spec: ModuleSpec, module: "ModuleType") -> None:
        self._name, self._loader = spec.name, spec.loader
        self._module, self._own_spec = module, module.__spec__

    def create_module(self, _spec: ModuleSpec) -> "ModuleType":
        return self._module

    def exec_module(self, module: "ModuleType") -> None:
        module.__spec__ = self._own_spec
        sys.modules.update(_kept.pop(self._name, {}))
        # Running it would have imported these, and a later change of sys.path would then not have hidden them.
        for name in _needs.get(self._name, set()) & _kept.keys():
            if name not in sys.modules and _FINDER.find_spec(name, None):
                __import__(name)

    def __getattr__(self, name: str) -> object:
        """For runpy, which asks a loader for the code."""
        return getattr(self._loader, name)


_FINDER = Finder()
