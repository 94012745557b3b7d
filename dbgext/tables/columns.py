"""An operation's columns while its table is being built."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dbgext.arrays import Bools, Floats, Ints
from dbgext.protocol.places import Stack


class Call(NamedTuple):
    """The columns of `rows.EntryRow` that depend on the call alone."""

    group: str = ""
    backend: str = ""
    op: str = "?"
    input_sizes: list[list[int]] = []  # noqa: RUF012  Nothing changes it.
    output_sizes: list[list[int]] = []  # noqa: RUF012
    dtype: str = ""
    size: int = -1
    is_transfer: bool = False
    peer: int = -1
    tag: int = 0
    timeout: float = math.nan
    thread_id: int = 0
    stack: Stack = ()
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()


class Issued(NamedTuple):
    """The other columns."""

    rank: int = 0
    call: int = 0
    seq: int = 0
    created: float = math.nan
    done: bool = False
    is_sure: bool = True  # False where `done` only says that nothing shows it to be pending.
    overtaken: bool = False
    is_timed: bool = False
    started: bool = False
    duration: float = math.nan  # Seconds on the device, waiting for peers included.
    root: int = -1
    waited: float = math.nan
    waiter: int = 0
    finished: float = math.nan
    votes: int = 1  # More where it stands for the entries of alike ranks too.


@dataclass
class Columns:
    """What one recorder tells of `Issued`, for all its entries."""

    rank: Ints
    call: Ints
    seq: Ints
    created: Floats
    done: Bools
    is_sure: Bools
    overtaken: Bools
    is_timed: Bools
    started: Bools
    duration: Floats
    root: Ints
    finished: Floats

    def only(self, keep: Bools) -> "Columns":
        return Columns(**{name: column[keep] for name, column in vars(self).items()})
