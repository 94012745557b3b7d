"""The one place where the client checks a message: its types, and then what types cannot say.

From here on it is trusted, so an exception in the tables or the analysis is a fault of ours.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import cast

import msgspec

from dbgext.protocol import recorder
from dbgext.protocol.client import Client
from dbgext.protocol.messages.communication import Communication, Recorded
from dbgext.protocol.messages.comparing import CompareReply
from dbgext.protocol.messages.devices import DevicesReply
from dbgext.protocol.messages.fetching import Offer
from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.messages.looks import LookReply, Status
from dbgext.protocol.messages.measurements import CountersReply, SampleReply, TimeSpentReply
from dbgext.protocol.messages.network import StoreReply
from dbgext.protocol.messages.peers import Kinds, MeetReply
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.process import Process
from dbgext.protocol.ranksets import MAX_RANK, bounds_of
from dbgext.protocol.registry import Registry
from dbgext.protocol.replies import Answer, Body
from dbgext.protocol.seats import SHAPE, Shape
from dbgext.protocol.secret import load_secret

MAX_RANKS = 1 << 20
_MOST_SLOTS = 4096
_MOST_COUNT = 1 << 53  # Counts beyond do not fit a frame's column.
_MOST_SECONDS = 4e9  # Times beyond do not fit a frame's column.


def checking_client(registry: Registry) -> Client:
    return Client(load_secret(registry.folder), checked)


def checked(parsed: object, kind: type[Body], /) -> Body:
    """Raises ValueError. Keys that this release does not know are passed over."""
    try:
        message = msgspec.convert(parsed, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    if kind is LookReply:
        _check_look(cast(LookReply, message))
    elif kind is SampleReply:
        _check_samples(cast(SampleReply, message))
    elif kind is CountersReply:
        _check_counters(cast(CountersReply, message))
    elif kind is TimeSpentReply:
        check_seconds(place["share"] for place in cast(TimeSpentReply, message)["places"])
    elif kind is DevicesReply:
        _check_devices(cast(DevicesReply, message))
    elif kind is HistoryReply:
        _check_history(cast(HistoryReply, message))
    elif kind is CompareReply:
        _check_ranks([each.get("peers", "") for each in cast(CompareReply, message).get("entries", [])], MAX_RANKS)
    elif kind is Offer:
        _check_indices(
            [cast(Offer, message).get("size", 0), *cast(Offer, message).get("largest_shape", [])], _MOST_COUNT
        )
    elif kind is StoreReply:
        _check_indices(cast(StoreReply, message)["joined"], MAX_RANK)
    elif kind is MeetReply:
        checked(cast(MeetReply, message)["processes"], list[Process])
    return message


def check_seconds(times: Iterable[float | None]) -> None:
    _require(all(abs(time or 0) < _MOST_SECONDS for time in times), "a time is out of range")


def check_kinds(kinds: Kinds, world_size: int, answers: list[Answer[Body]]) -> None:
    packed = [ranks for _, ranks in kinds.get("like", [])] + [kinds.get("moving", ""), kinds.get("training", "")]
    packed += [ranks for _, ranks in kinds.get("same_calls", [])]
    for slot, _, members, holders in kinds.get("groups", []):
        _require(0 <= slot < _MOST_SLOTS, "a rank has too many groups")
        if members.startswith(SHAPE):
            shape = Shape.parse(members)
            members = f"0:{shape.size}:{shape.stride}"
            _require(shape.stride <= world_size, "a rank is not in the job")
        packed += [members, holders]
    _check_ranks(packed, world_size)
    named = [ranks for _, ranks in kinds.get("like", [])] + [holders for *_, holders in kinds.get("groups", [])]
    _check_ranks(named, min(len(kinds.get("hosts", [])), len(kinds.get("pids", []))))
    recorder.check_range(pid or 0 for pid in kinds.get("pids", []))
    bodies = {answer.rank: answer.body for answer in answers}
    slots = {slot for slot, *_ in kinds.get("groups", [])}
    _require(slots.issuperset(slot for slot, _ in kinds.get("same_calls", [])), "the groups of alike ranks are missing")
    _require(len(kinds.get("hosts", [])) == len(kinds.get("pids", [])), "hosts and pids differ in number")
    for speaker, _ in kinds.get("like", []):
        _require(speaker in bodies, "a rank speaks for others, and has no answer")
        communication = cast(LookReply, bodies[speaker]).get("communication")
        groups = communication.get("groups", []) if communication else []
        _require(slots.issuperset(range(len(groups))), "the groups of alike ranks are missing")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check_ranks(packed: Iterable[str], limit: int) -> None:
    for lowest, highest in filter(None, map(bounds_of, set(packed))):
        _require(lowest >= 0 and highest < limit, "a rank is not in the job")


def _check_indices(indices: list[int], count: int) -> None:
    _require(not indices or (min(indices) >= 0 and max(indices) < count), "an index is out of range")


def _check_look(body: LookReply) -> None:
    _check_status(body["status"])
    if "kept" in body:
        _require("status" in body["kept"], "a kept look has no status")
        _check_status(body["kept"]["status"])
    for thread in body["stacks"]["threads"] if "stacks" in body else []:
        recorder.check_range([thread["id"]])
        _check_frames(thread["frames"])
        check_seconds(thread.get("locks", {}).values())
        if error := thread.get("raising"):
            _check_frames(
                [*error["frames"], error["handler"], *(error["origin"]["frames"] if "origin" in error else [])]
            )
        if wait := thread.get("waits_on"):
            check_seconds([wait["seconds"], wait["rested"]])
    if communication := body.get("communication"):
        _check_communication(communication)


def _check_frames(frames: list[StackFrame]) -> None:
    recorder.check_range(frame["line"] for frame in frames)


def _check_status(status: Status) -> None:
    check_seconds([status.get("time"), status.get("idle"), status.get("silent"), status.get("exit_time")])
    check_seconds(pause["seconds"] for pause in status.get("pauses", []))
    work = status.get("file_work")
    check_seconds([status.get("still"), work["ago"] if work else None])
    recorder.check_range([work["size"] if work else 0, status.get("issued", 0), status.get("exit_status") or 0])
    check_ending(status)


def check_ending(status: Status) -> None:
    ending = status.get("ending", {})
    check_seconds([status.get("time"), ending.get("time"), ending.get("last_heard")])
    check_seconds([ending.get("farewell"), ending.get("signalled")])
    recorder.check_range([ending.get("status") or 0])
    for sign in (status.get("exception"), ending.get("exit_call"), ending.get("crash")):
        _check_frames(sign["frames"] if sign else [])
    for raised in filter(None, (status.get("exception"), ending.get("exit_call"))):
        _check_frames(raised["origin"]["frames"] if "origin" in raised else [])


def _check_communication(communication: Communication) -> None:
    groups, creations = communication.get("groups", []), communication.get("creations", [])
    _check_ranks([each["members"] for each in groups] + [each["members"] for each in creations], MAX_RANKS)
    _check_ranks([each["needs"] for each in creations if "needs" in each], MAX_RANKS)
    recorder.check_range(count for group in groups for count in (group["issued"], *group.get("issued_by", {}).values()))
    recorder.check_range(count for *_, count, _ in communication.get("device_transfers", []))
    check_seconds(began for *_, began in communication.get("device_transfers", []))
    recorder.check_range(count for *_, count in communication.get("transfer_counts", []))
    check_seconds([communication.get("time"), *(start for *_, start, _ in communication.get("marks", []))])
    for transfer in communication.get("transfers", []):
        recorder.check_range([transfer["tag"], transfer["ordinal"], transfer["waiter"] or 0, *transfer["shape"]])
        _check_frames([site] if (site := transfer.get("site")) else [])
        check_seconds([transfer["created"], transfer["waited"], transfer["finished"]])
    for recorded in communication["recorders"]:
        _check_recorded(recorded)


def _check_recorded(recorded: Recorded) -> None:
    columns = recorded["record"], recorded["seq"], recorded["p2p_seq"], recorded["created_ns"], recorded["done"]
    optional = [recorded.get("completed_ns"), recorded.get("started"), recorded.get("duration_ms")]
    lengths = {len(column) for column in (*columns, *optional) if column is not None}
    _require(lengths == {len(recorded["call"])}, "a recorder's columns differ in length")
    _check_indices(recorded["call"], len(recorded["calls"]))
    _check_indices([call["stack"] for call in recorded["calls"]], len(recorded["stacks"]))
    recorder.check_numbers(recorded)


def _check_samples(body: SampleReply) -> None:
    for stack in body["stacks"]:
        _check_indices(stack["frames"], len(body["frames"]))


def _check_devices(body: DevicesReply) -> None:
    if gpu := body.get("gpu"):
        recorder.check_range([gpu.get("utilisation", 0)])
    for communicator in body.get("communicators", []):
        _check_indices([member[0] for member in communicator["members"]], communicator["size"])
        counts = [communicator["others_launched"], *(member[3] for member in communicator["members"])]
        _check_indices([count or 0 for count in counts], _MOST_COUNT)


def _check_counters(body: CountersReply) -> None:
    check_seconds([body["time"]])
    for counter in body["counters"].values():
        recorder.check_range([counter["total_calls"], counter["total_time_us"], counter["max_time_us"]])


def _check_history(body: HistoryReply) -> None:
    steps, memory, numerics = body["steps"], body["memory"], body["numerics"]
    check_seconds([*(time for row in steps for time in row[1:3]), *(row[0] for row in memory)])
    sizes = [body["host_room"], body["device_size"], *(size for row in memory for size in row[1:])]
    _check_indices(
        [size or 0 for row in steps for size in (row[0], *row[3:5])] + [size or 0 for size in sizes], _MOST_COUNT
    )
    _require(all(one[0] < other[0] for one, other in pairwise(steps)), "the steps are out of order")
    if numerics:
        _check_ranks([*numerics["data_groups"], *(piece["replicas"] for piece in numerics["pieces"])], MAX_RANKS)
        _check_frames([site for episode in numerics["episodes"] if (site := episode["first"]["site"])])
