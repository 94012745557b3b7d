"""Imports the whole standard library, and prints all that would show a second copy of a module."""

import sys

# These act when they are imported, or need a display.
LEFT_OUT = {"antigravity", "this", "idlelib", "turtle", "turtledemo", "__phello__", "__hello__"}
Module = type(sys)


def import_all(names):
    __import__("warnings").simplefilter("ignore")
    for name in names:
        try:
            __import__(name)
        except ImportError:
            print(name, "is missing")


def is_a_stray_copy(value):
    if isinstance(value, Module):
        return sys.modules.get(value.__name__) is not value
    if isinstance(value, type | type(import_all)):
        return getattr(sys.modules.get(str(value.__module__)), value.__qualname__, None) is not value
    return False


def describe():
    aliases = {}
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] in sys.stdlib_module_names and isinstance(module, Module):
            aliases.setdefault(module, []).append(name)
    for module, names in aliases.items():
        strays = sorted(key for key, value in vars(module).copy().items() if is_a_stray_copy(value))
        print(names, getattr(module, "__file__", None), type(module.__loader__).__name__, strays)


import_all(sorted(sys.stdlib_module_names - LEFT_OUT))
import_all(["importlib.util", "importlib.abc", "urllib.parse", "collections.abc", "ctypes.util"])
describe()
print(sys.modules["importlib.util"].spec_from_file_location("kernel", "kernel.py").name)
