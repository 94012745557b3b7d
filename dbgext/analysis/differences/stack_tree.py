"""Stacks merged into one prefix tree, labelled with rank sets. Each thread comes with the `ranks` that have it."""

from dataclasses import dataclass, field
from itertools import groupby

import pandas as pd

from dbgext.analysis import frameworks, phases
from dbgext.protocol.places import Frame, Owner, Stack, innermost_own, own_frame, owner_of
from dbgext.tables.rows import ThreadRow, rows


@dataclass
class Step:
    """One of the user's frames, or a run of library frames that is folded into one line."""

    frames: Stack
    is_own: bool
    is_parting: bool = False  # The one library frame at which ranks with alike lines of their own part.
    variables: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # Ranks by name and value.


@dataclass
class Branch:
    """Steps that these ranks share, and then where they part."""

    ranks: list[int]
    steps: list[Step]
    branches: list["Branch"]


@dataclass
class Tree:
    title: str  # Empty for the ranks' main threads.
    branches: list[Branch]


@dataclass
class Place:
    ranks: list[int]
    frame: Frame
    phase: str | None  # Inside a framework, where one line of the user's stands for all of training.


def places(threads: pd.DataFrame) -> list[Place]:
    """Where the main threads are in the user's code, the fewest ranks first."""
    found: dict[tuple[Frame, str | None], list[int]] = {}
    for stack, ranks in _by_stack(threads[threads["main"] & ~threads["child"]]).items():
        is_in_framework = any(frameworks.framework_of(frame.file) for frame in phases.below_own_frame(stack))
        key = own_frame(stack) or stack[-1], phases.phase(stack) if is_in_framework else None
        found.setdefault(key, []).extend(ranks)
    return sorted((Place(sorted(ranks), *key) for key, ranks in found.items()), key=lambda p: (len(p.ranks), p.ranks))


def trees(threads: pd.DataFrame) -> list[Tree]:
    """A tree for the main threads, one for the children's, and one for each other kind of thread."""
    kinds = threads["thread"].astype(str).str.replace(r"(?<=native)-\w+|[-_]\d+", "", regex=True).radd("thread ")
    titles = kinds.where(~threads["main"], "").where(
        ~threads["child"], kinds.radd("child process, ").where(~threads["main"], "child process")
    )
    found = []
    for title, alike in threads.groupby(titles, sort=True):
        tree = Tree(str(title), _branches([(_path(stack), ranks) for stack, ranks in _by_stack(alike).items()]))
        for thread in rows(alike[alike["locals"].notna()], ThreadRow):
            _add_variables(tree.branches, thread.rank, thread.stack, thread.locals or [])
        found.append(tree)
    return found


def _by_stack(threads: pd.DataFrame) -> dict[Stack, list[int]]:
    # Alike stacks are one object, and hashing each rank's anew would cost more than all the rest.
    by_identity: dict[int, tuple[Stack, list[int]]] = {}
    for ranks, stack in zip(threads["ranks"], threads["stack"], strict=True):
        by_identity.setdefault(id(stack), (stack, []))[1].extend(ranks)
    found: dict[Stack, list[int]] = {}
    for stack, ranks in by_identity.values():
        found.setdefault(stack, []).extend(ranks)
    return found


_Path = tuple[tuple[Frame, bool], ...]  # With whether each frame is the user's own.


def _path(stack: Stack) -> _Path:
    innermost = innermost_own([frame.file for frame in stack])
    own_kind = Owner.USER if innermost is None else owner_of(stack[innermost].file)
    return tuple((frame, owner_of(frame.file) == own_kind) for frame in stack)


def _branches(paths: list[tuple[_Path, list[int]]]) -> list[Branch]:
    by_first: dict[_Path, list[tuple[_Path, list[int]]]] = {}
    for path, ranks in paths:
        by_first.setdefault(path[:1], []).append((path, ranks))
    part_in_library = sum(not is_own for first in by_first for _, is_own in first) > 1
    branches = []
    for alike in by_first.values():
        shared = 0
        while all(len(path) > shared and path[shared] == alike[0][0][shared] for path, _ in alike):
            shared += 1
        rest = [(path[shared:], ranks) for path, ranks in alike]
        ranks = sorted({rank for _, some in alike for rank in some})
        steps = _steps(alike[0][0][:shared], part_in_library)
        branches.append(Branch(ranks, steps, _branches(rest) if len(rest) > 1 else []))
    return sorted(branches, key=lambda branch: (len(branch.ranks), branch.ranks))


def _steps(path: _Path, part_in_library: bool) -> list[Step]:
    steps = [Step((frame,), False, is_parting=True) for frame, is_own in path[:1] if part_in_library and not is_own]
    for is_own, run in groupby(path[len(steps) :], key=lambda each: each[1]):
        frames = tuple(frame for frame, _ in run)
        steps += [Step((frame,), True) for frame in frames] if is_own else [Step(frames, False)]
    return steps


def _add_variables(branches: list[Branch], rank: int, stack: Stack, variables: list[dict[str, str] | None]) -> None:
    depth = 0
    while branch := next((b for b in branches if b.steps and b.steps[0].frames[:1] == stack[depth : depth + 1]), None):
        for step in branch.steps:
            for name, value in (variables[depth] or {}).items() if step.is_own else ():
                step.variables.setdefault(name, {}).setdefault(value, []).append(rank)
            depth += len(step.frames)
        branches = branch.branches
