"""A walk: the ranks of a console pass from statement to statement of the user's code, each on the client's order.

A rank waits for its next order at a gate, which is a stop that shows nothing and takes no commands.
"""

from typing import Literal, TypeAlias, TypedDict

from dbgext.protocol.messages.code import ConsoleParams
from dbgext.protocol.messages.looks import Place

Standing: TypeAlias = Literal[
    "moving",
    "at_gate",
    "halted",  # The walk has stopped it for commands, and can go on from there.
    "off",  # It is on no walk, or has left it, as for a breakpoint.
    "held",  # It cannot be walked: it has raised, or trains on another thread than its main one.
]


class Goal(TypedDict):
    """No gate before the rank has issued this many collectives in these groups."""

    groups: list[str]
    count: int


class Entry(TypedDict):
    """Take the last statement for a branch, and tell from now on whether the rank is still inside it."""

    level: int  # How many such branches lie around it.
    depth: int  # Of the branching statement's frame, among the user's.
    width: int  # 0 is that statement. Each further one is the block, statement or function around the one before.


class Order(TypedDict, total=False):
    number: int  # An order that is sent again is carried out once.
    do: Literal["begin", "resume", "go", "enter", "explain", "halt"]
    goal: Goal
    alone_in: int  # No gate while the rank is inside this many branches.
    entry: Entry
    depth: int  # Of the frame whose last statement is to be explained.


class WalkParams(ConsoleParams):
    orders: dict[str, Order]  # By rank.
    wait: float  # For a rank that moves to come to its gate.


class _Whereabouts(TypedDict):
    standing: Standing
    stack: list[Place]  # The user's frames, each with the first line of its statement.
    kept: int  # How many frames of the gate before are still on the stack.
    level: int  # How many branches it is inside.
    lines: int  # How many of the user's it has run on walks.
    issued: dict[str, int]  # Collectives, by group.


class Whereabouts(_Whereabouts, total=False):
    version: int  # Of the console's state.
    code: str  # Of the statement that was explained.
    variables: dict[str, str]
