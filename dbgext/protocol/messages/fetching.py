"""`eval --fetch`: a rank tells a value's size, copies it if the client agrees, and hands the copy out in parts.

A value travels as a flat list of nodes, each container before its items, and as one run of bytes.
"""

from typing import Literal, TypedDict

from dbgext.protocol.messages.code import EvalParams
from dbgext.protocol.messages.common import Params

NUMBER_KINDS = "biufc"  # Of numpy's types: the only ones that an array may have.


class OfferParams(EvalParams):
    ticket: str  # An id that the client has made up.


class Offer(TypedDict, total=False):
    size: int  # In bytes.
    largest_shape: list[int]
    error: str
    printed: str


class TicketParams(Params):
    ticket: str


class PartParams(TicketParams):
    offset: int
    length: int


class Sharding(TypedDict):
    """Of a DTensor."""

    placements: list[str]
    global_shape: list[int]
    mesh_shape: list[int]
    coordinate: list[int] | None


class Node(TypedDict, total=False):
    kind: Literal["plain", "complex", "list", "tuple", "dict", "text", "bytes", "array"]
    value: bool | int | float | str | None
    count: int  # Of the nodes that follow as its items. A dict's are its keys and values in turn.
    offset: int
    size: int
    dtype: str  # As numpy names it.
    shape: list[int]
    sharding: Sharding


class Layout(TypedDict):
    nodes: list[Node]
