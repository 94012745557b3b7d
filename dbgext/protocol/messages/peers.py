"""Sidecars among themselves, and large jobs: meeting, relaying and digests."""

from typing import Literal, TypeAlias, TypedDict

from dbgext.protocol.messages.common import PackedRanks, Params, ProcessRecord
from dbgext.protocol.messages.looks import LookParams

Lag: TypeAlias = tuple[float, float, int]  # The two measures of `digests.lateness`, and the rank.
Reference: TypeAlias = tuple[str, int, float]  # A group's local id, a collective of it, and a time.
PackedAnswer: TypeAlias = tuple[int, str, int | None, object, float, float]  # The fields of `replies.Answer`.
Seat: TypeAlias = tuple[int, str, str, PackedRanks]  # Slot, name, members or shape, and the ranks that have it there.


class MeetParams(Params, total=False):
    processes: list[ProcessRecord]
    wants_all: bool
    may_ask: bool  # The sidecar may ask the master's for those that it lacks.


class MeetReply(TypedDict):
    processes: list[ProcessRecord]


class RelayParams(Params):
    """It names ranks and hosts, never addresses: the relay finds those among its own job's."""

    handler: str
    params: Params
    each_timeout: float
    ranks: PackedRanks
    hosts: list[str] | None  # None for the whole job, for which the relay needs relays of its own.


class _RelayReply(TypedDict):
    answers: list[PackedAnswer]
    merged: dict[str, PackedRanks]  # By fact.
    lags: list[Lag]
    digested: PackedRanks
    failures: dict[str, PackedRanks]  # By the words of the reason.
    refusals: int


class RelayReply(_RelayReply, total=False):
    codes: dict[str, str]  # Of each reason.
    attached: dict[str, str]  # By rank, in base64.


class _DigestParams(LookParams):
    of: Literal["stacks", "look"]


class DigestParams(_DigestParams, total=False):
    survey: str  # An id under which the rank keeps the stacks that it has summarised.
    by_shape: bool  # See `seats.py`.
    closely: bool  # A rank that has just communicated looks whether that was its training.


class _DigestReply(TypedDict):
    facts: list[str]


class DigestReply(_DigestReply, total=False):
    lateness: list[float]


class LatenessParams(Params):
    references: list[Reference]


class Kinds(TypedDict, total=False):
    """In a large job, the ranks without an answer of their own."""

    like: list[tuple[int, PackedRanks]]  # A rank that answered, and those for which it speaks.
    groups: list[Seat]
    same_calls: list[tuple[int, PackedRanks]]  # A slot, and ranks whose sizes there are their speakers'.
    moving: PackedRanks
    training: PackedRanks  # Those of the moving that are known to move in their training.
    hosts: list[str | None]  # By rank.
    pids: list[int | None]
