"""The files in folders, each once."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from dbgext.protocol.errors import DbgextError

_MAX_FILES = 1_000_000
# wandb keeps copies of the job's output and code. Hidden names are mostly copies and stubs too.
_STRAY_FOLDERS = ("__MACOSX", "__pycache__", "wandb", "site-packages", "node_modules")


def is_passed_over(name: str) -> bool:
    return name.startswith(".") or name in _STRAY_FOLDERS


def files_in(roots: Sequence[Path]) -> Iterator[Path]:
    """Links are followed last, so that a file goes by its own name where it has one here."""
    seen: set[str] = set()
    todo, links = deque[tuple[Path, str]](), deque[Path]()
    for root in roots:
        if root.is_symlink():
            links.append(root)
        else:
            todo.append((root, os.path.realpath(root)))
    above = {str(parent) for root in roots for parent in Path(os.path.realpath(root)).parents}
    while todo or links:
        path, real = todo.popleft() if todo else (links[0], os.path.realpath(links.popleft()))
        # A link back up would bring in the neighbours of what was asked for.
        if real in seen or (real in above and path not in roots):
            continue
        seen.add(real)
        if len(seen) + len(todo) > _MAX_FILES:
            raise DbgextError(f"{roots[0]} holds over {_MAX_FILES:,} files. Give the folder of the job's own files.")
        if os.path.isfile(real):
            yield path
        for entry in _entries(path):
            if entry.is_symlink():
                links.append(path / entry.name)
            else:
                todo.append((path / entry.name, os.path.join(real, entry.name)))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not is_passed_over(entry.name)), key=lambda entry: entry.name)
    except OSError:  # It is a file, or someone else's.
        return []
