"""Sends and receives, each with its number among those with the same peer. A send meets the receive of its number."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from dbgext.arrays import Bools
from dbgext.protocol.messages.communication import Communication, Recorded, Transfer
from dbgext.protocol.places import Frame
from dbgext.protocol.recorder import CLOCK_TICK_S
from dbgext.protocol.text import encodable
from dbgext.tables.backends import HOST_BACKEND
from dbgext.tables.calls import elements
from dbgext.tables.columns import Call, Columns, Issued
from dbgext.tables.groups import Group

OwnGroups = dict[tuple[str, str], Group]
Link = tuple[str, str, int]  # The group's key, the op and the peer.


def on_host(
    rank: int, communication: Communication, groups: OwnGroups, add_call: Callable[[Call], int]
) -> list[Issued]:
    """gloo's, which only the agent has."""
    calls: dict[tuple[object, ...], int] = {}
    rows = []
    for transfer in communication.get("transfers", []):
        site = transfer.get("site")
        stack = (Frame(site["function"], encodable(site["file"]), site["line"], site.get("code", "")),) if site else ()
        key = (
            stack,
            transfer["group"],
            transfer["op"],
            transfer["peer"],
            transfer["tag"],
            transfer["dtype"],
            *transfer["shape"],
        )
        if key not in calls:
            timeout = communication.get("timeouts", {}).get(transfer["group"], math.nan)
            calls[key] = add_call(
                _host_call(transfer, groups[transfer["group"], HOST_BACKEND], timeout)._replace(stack=stack)
            )
        rows.append(
            Issued(
                rank,
                calls[key],
                transfer["ordinal"],
                created=transfer["created"] or math.nan,
                done=bool(transfer["finished"]),
                waited=transfer["waited"] or math.nan,
                waiter=transfer["waiter"] or 0,
                finished=transfer["finished"] or math.nan,
            )
        )
    return rows


def _host_call(transfer: Transfer, group: Group, timeout: float) -> Call:
    is_send = transfer["op"] == "send"
    return Call(
        group.key,
        group.backend,
        transfer["op"],
        input_sizes=[transfer["shape"]] if is_send else [],
        output_sizes=[] if is_send else [transfer["shape"]],
        dtype=transfer["dtype"].removeprefix("torch."),
        size=elements([transfer["shape"]]),
        is_transfer=True,
        peer=group.member(transfer["peer"]),
        tag=transfer["tag"],
        timeout=timeout,
    )


def number_from_start(part: Columns, recorded: Recorded, calls: list[Call], keep: Bools) -> None:
    """The recorder's own numbers mean nothing on another rank. Ours do if no entry has been lost, and are else 0."""
    if not any(calls[call].is_transfer for call in np.unique(part.call)):
        return
    is_whole = recorded["record"] == list(range(len(recorded["record"])))
    counts: Counter[Link] = Counter()
    for index in np.flatnonzero(keep):
        if (call := calls[part.call[index]]).is_transfer:
            counts[_link(call)] += 1
            part.seq[index] = counts[_link(call)] if is_whole else 0


def latest_on_device(communication: Communication, groups: OwnGroups) -> list[tuple[Call, int, float]]:
    """From the agent: the last call on each link, its number, and when it began."""
    by_name = {name: group for (name, backend), group in groups.items() if backend != HOST_BACKEND}
    timeouts = communication.get("timeouts", {})
    return [
        (
            Call(
                group.key,
                group.backend,
                op,
                is_transfer=True,
                peer=group.member(peer),
                timeout=timeouts.get(name, math.nan),
            ),
            count,
            began,
        )
        for name, op, peer, count, began in communication.get("device_transfers", [])
        if (group := by_name.get(name))
    ]


def number(
    rank: int, parts: list[Columns], calls: list[Call], latest: list[tuple[Call, int, float]]
) -> Iterator[tuple[Call, Issued]]:
    """Count back from the agent's numbers, which outlast the ring. Yields the latest calls that no recorder has."""
    recorded: dict[Link, list[tuple[Columns, int]]] = {}
    for part in parts if latest else ():
        for index, call in enumerate(part.call):
            if calls[call].is_transfer:
                recorded.setdefault(_link(calls[call]), []).append((part, index))
    for last, count, began in latest:
        own = recorded.get(_link(last), [])
        if not any(part.created[index] >= began - CLOCK_TICK_S for part, index in own[-1:]):
            yield last, Issued(rank, seq=count, created=began, done=True, is_sure=False)
            count -= 1
        # More entries than calls: compiled code has made some, and the numbers are unknown.
        for back, (part, index) in enumerate(reversed(own)):
            part.seq[index] = count - back if len(own) <= count else 0


def _link(call: Call) -> Link:
    return call.group, call.op, call.peer
