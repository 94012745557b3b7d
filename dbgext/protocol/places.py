"""Places in code, and whose code a file is. That is judged by its path alone, since dumps come from elsewhere."""

import functools
import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias


class Frame(NamedTuple):
    function: str
    file: str
    line: int
    code: str = ""  # The source line, where the rank could read it.


Stack: TypeAlias = tuple[Frame, ...]  # Outermost first.


class Owner(IntEnum):
    USER = 0
    PACKAGE = 1  # Installed. It may be the user's own program.
    RUNTIME = 2  # Python, torch, and native or generated code.
    DBGEXT = 3


_DBGEXT = re.compile(r"/dbgext/(agent|protocol)/|^<dbgext")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/bin/[^/.]+$|^<string>$")
_TORCH = re.compile(
    r"(-packages|^)/?torch/|/torchinductor_[^/]*/"
    r"|/torch/(_\w+|amp|autograd|cuda|distributed|futures|fx|multiprocessing|nn|optim|profiler|utils|xpu)(/|\.py$)"
)
_STDLIB = re.compile(r"/lib(64)?/python3\.\d+t?/")
_POOLS = re.compile(r"-packages/(multiprocess|billiard)/")  # Copies of the standard library's multiprocessing.
_NATIVE = re.compile(r"\.(so[.\d]*|c|cc|cpp|cu|h|hpp|rs|S)$|(^|/)python[.\d]*$|^\?*$")
_GENERATED = re.compile(r"^<(?!string>|stdin>|ipython)|(^|/)c[a-z2-7]{51}\.py$")  # The second is Inductor's.


@functools.lru_cache(maxsize=16384)
def owner_of(file: str) -> Owner:
    if _DBGEXT.search(file):
        return Owner.DBGEXT
    if _TORCH.search(file) or _POOLS.search(file) or _NATIVE.search(file) or _GENERATED.search(file):
        return Owner.RUNTIME
    if _INSTALLED.search(file):
        return Owner.PACKAGE
    return Owner.RUNTIME if _STDLIB.search(file) else Owner.USER


@functools.lru_cache(maxsize=16384)
def torch_module(file: str) -> str:
    """Such as `torch.utils.data.dataloader`, or nothing for code that is not torch's, whatever its folder is called."""
    if not _TORCH.search(file) or "/torch/" not in f"/{file}":
        return ""
    inside = f"/{file}".rpartition("/torch/")[2]
    return f"torch/{inside}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def is_in_torch(file: str, *packages: str) -> bool:
    """Whether a file is one of these modules of torch, or inside one."""
    return f"{torch_module(file)}.".startswith(tuple(f"{package}." for package in packages))


def is_pythons_own(file: str) -> bool:
    """The standard library, or code that has no file, such as a named tuple's."""
    return file.startswith("<") or (bool(_STDLIB.search(file)) and not _INSTALLED.search(file))


def innermost_own(files: Sequence[str]) -> int | None:
    """In a stack, outermost first, the index of the user's innermost frame.

    A program that is installed as a package has no such frame: the innermost package frame stands in.
    """
    owners = [owner_of(file) for file in files]
    best = min(owners, default=Owner.RUNTIME)
    return len(owners) - 1 - owners[::-1].index(best) if best < Owner.RUNTIME else None


def own_frame(stack: Stack) -> Frame | None:
    index = innermost_own([frame.file for frame in stack])
    return None if index is None else stack[index]


def is_same_file(real: str, given: str) -> bool:
    """By their ends, since the given path may be relative, or lead through a link."""
    end = [part for part in given.split("/") if part not in ("", ".", "..")][-2:]
    return real.split("/")[-len(end) :] == end


def short_place(file: str, line: int) -> str:
    name = file.replace("\\", "/").rpartition("/")[2]
    return f"{name}:{line}" if line else name
