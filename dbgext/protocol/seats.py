"""How a digest names a rank's groups, so that the members of sibling groups all state the same.

A group of evenly spaced members has a *shape*, `~count:stride:phase`, from which each member's own group follows. In
place of its name, which differs from sibling to sibling, it then has its description.
"""

from collections import Counter
from typing import NamedTuple

from dbgext.protocol.messages.communication import GroupState

SHAPE = "~"
_UNDESCRIBED = ("", "undefined")


class Shape(NamedTuple):
    size: int
    stride: int
    phase: int  # The first member is this many strides past a multiple of size × stride.

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Raises ValueError for other text."""
        size, stride, phase = map(int, text.removeprefix(SHAPE).split(":"))
        if not (stride > 0 and 0 <= phase < size):
            raise ValueError("a group has no such shape")
        return cls(size, stride, phase)


def seats_of(groups: list[GroupState], by_shape: bool) -> list[tuple[str, str]]:
    """The name and the members of each. Users know a group without a description by its name, so that keeps it."""
    found = []
    twins: Counter[tuple[str, str]] = Counter()
    for group in groups:
        members, desc = group["members"], group["desc"]
        shape = _shape(members) if by_shape and desc not in _UNDESCRIBED else None
        found.append((f"{twins[members, desc]} {desc}", shape) if shape else (group["name"], members))
        twins[members, desc] += 1
    return found


def _shape(members: str) -> str | None:
    if members.count(":") != 2:
        return None
    first, size, stride = map(int, members.split(":"))
    return f"{SHAPE}{size}:{stride}:{first // stride % size}" if stride > 0 and size > 0 else None
