"""A rank's state as a few short facts. Alike ranks state the same facts, so digests merge by rank set.

kind PROGRESS/PLACE                 Equal for ranks that differ only in which groups they are in.
group SLOT CALLS MEMBERS NAME       The rank's n-th group, and the sizes, dtypes and roots of its calls there.
                                    MEMBERS and NAME may be a shape and a description: see `seats.py`.
idle N                              It has not communicated for 2**N seconds.
moving                              It has just communicated, so its state is not worth comparing.
training                            And it has done so in no side group.
flaw STEP PHASE                     Under `--numerics`: where its latest values that were not finite began.
weights TICKS/REPLICAS HASH         Under `--numerics`: its weights that those ranks should hold too.
grows N                             Its memory has grown by about 2**N bytes.
"""

import hashlib
import heapq
import math
import re
from collections.abc import Callable
from operator import itemgetter

from dbgext.protocol.messages.communication import Communication, RecordedCall
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.peers import Lag, Reference
from dbgext.protocol.messages.stacks import NATIVE_THREADS, StackFrame, ThreadStack
from dbgext.protocol.ranksets import member_at
from dbgext.protocol.seats import seats_of
from dbgext.protocol.side_groups import MOVING_S, side_groups

MOVING, TRAINING = "moving", "training"
_TRANSFER = re.compile(r" \d+(?:->|<-)(\d+)")
_POLL_S = 5.0
_LATEST_KEPT = 12


def of_stacks(body: LookReply) -> list[str]:
    part = body.get("stacks")
    threads = [
        (
            re.sub(r"(?<=native-)\w+", "", t["name"]),
            t["main"],
            bool(t.get("child")),
            t.get("holds_gil"),
            _places(t["frames"]),
        )
        for t in (part["threads"] if part else [])
    ]
    return [f"kind {_hash(threads, part and part['source'], part and part['notes'], body['problems'])}"]


def of_look(rank: int, body: LookReply, by_shape: bool = False) -> list[str]:
    status, communication = body["status"], body.get("communication") or Communication(recorders=[])
    groups = communication.get("groups", [])
    slots = {group["name"]: slot for slot, group in enumerate(groups)}
    threads = body["stacks"]["threads"] if "stacks" in body else []
    main = next((thread["id"] for thread in threads if thread["main"]), None)
    beside = side_groups(body)

    def distance(name: str, peer: int | None) -> int | None:
        """Neighbours in a pipeline are alike in how far their peers are, not in who they are."""
        member = None if peer is None or name not in slots else member_at(groups[slots[name]]["members"], peer)
        return None if member is None else member - rank

    order, contents = _recorded(communication, slots, main, distance, beside)
    transfers = [
        (slots.get(t["group"]), t["op"], distance(t["group"], t["peer"]), t["tag"], t["ordinal"], t["waiter"] == main)
        for t in communication.get("transfers", [])
        if not t["finished"] and t["group"] not in beside
    ]
    counts = [
        (slots.get(name), op, distance(name, peer), n)
        for name, op, peer, n in communication.get("transfer_counts", [])
        if name not in beside
    ]
    counts += [
        (slots.get(name), f"device {op}", distance(name, peer), n)
        for name, op, peer, n, _ in communication.get("device_transfers", [])
        if name not in beside
    ]
    # Groups with a number for a name are made by every rank, and those with a hash only by their members.
    creations = [
        (made["name"], made["members"], bool(made["finished"]))
        for made in communication.get("creations", [])
        if made["name"].isdecimal() or not made["finished"]
    ]
    init = communication.get("init", {})
    described = [(group["desc"], group["backend"], group["name"] in beside or group["issued"]) for group in groups]
    progress = _hash(described, order, transfers, counts, creations, bool(init), bool(init.get("finished")))
    place = _hash(
        [(t["main"], t.get("awaits_handle"), _sleep(t), _places(t["frames"])) for t in threads if _matters(t, beside)],
        [_concerns(thread) for thread in threads if thread["main"]],
        (
            status["state"],
            status["paused"],
            status["exception"] and status["exception"]["text"],
            sorted(body["problems"]),
        ),
        communication.get("time", 0) - communication.get("last_poll", 0) < _POLL_S,
    )
    return [
        f"kind {progress}/{place}",
        f"idle {int(math.log2(max(status['idle'], 1)))}",
        *(
            f"group {slot} {_hash(contents[group['name']])} {members} {name}"
            for slot, (group, (name, members)) in enumerate(zip(groups, seats_of(groups, by_shape), strict=True))
        ),
    ]


def lateness(communication: Communication, references: list[Reference]) -> list[float]:
    """How long after the given times this rank came to the given collectives, on average.

    First by its own clock; then beyond its least lag, which needs no clock but misses a rank that is always as late.
    """
    wanted = {(pg_id, seq): time for pg_id, seq, time in references}
    lags = [
        created / 1e9 - wanted[key]
        for recorded in communication["recorders"]
        for call, seq, created in zip(recorded["call"], recorded["seq"], recorded["created_ns"], strict=True)
        if not recorded["calls"][call]["is_p2p"] and (key := (recorded["calls"][call]["pg_id"], seq)) in wanted
    ]
    return [mean := sum(lags) / len(lags), mean - min(lags)] if lags else []


def latest(lags: list[Lag]) -> list[Lag]:
    """The few that are worst by either measure. Doing this at each relay loses none of the job's worst."""
    return list({lag: None for measure in (0, 1) for lag in heapq.nlargest(_LATEST_KEPT, lags, itemgetter(measure))})


def _recorded(
    communication: Communication,
    slots: dict[str, int],
    main: int | None,
    distance: Callable[[str, int | None], int | None],
    beside: set[str],
) -> tuple[list[object], dict[str, list[object]]]:
    """The order of the calls, and apart from it each group's sizes, which need agree only within that group.

    A side group pushes the others' completed entries out of the ring, so beside one only the pending count.
    """
    order: list[object] = []
    contents: dict[str, list[object]] = {name: [] for name in slots}
    for recorded in communication["recorders"]:
        shapes = []
        for call in recorded["calls"]:
            peer = _TRANSFER.search(call["name"])
            op = _TRANSFER.sub("", call["name"]), distance(call["group"], int(peer[1]) if peer else None)
            site = _places(recorded["stacks"][call["stack"]])
            shapes.append(_hash(slots.get(call["group"]), op, call["thread"] == main, site))
        sizes = [_sizes(call) for call in recorded["calls"]]
        starts = recorded.get("started") or [False] * len(recorded["call"])
        for index, seq, done, started in zip(recorded["call"], recorded["seq"], recorded["done"], starts, strict=True):
            call = recorded["calls"][index]
            if beside and (done or call["group"] in beside):
                continue
            order.append((shapes[index], seq, done, started))
            if not call["is_p2p"]:
                contents.setdefault(call["group"], []).append((sizes[index], seq, done))
    for name, marked, root, _, end in communication.get("marks", []):
        if name not in beside:
            order.append((slots.get(name), marked, bool(end)))
            contents.setdefault(name, []).append(root)
    return order, contents


def is_exchange(call: RecordedCall) -> bool:
    return "to_all" in call["name"] or "alltoall" in call["name"]


def _sizes(call: RecordedCall) -> object:
    """Without the differences that are legal."""
    counts = [sum(map(math.prod, side)) for side in (call["input_sizes"], call["output_sizes"])]
    op = call["name"].rpartition(":")[2]
    if op in ("gather", "gather_single", "scatter"):
        return op, min(filter(None, counts), default=0), (call["input_dtypes"] or call["output_dtypes"])[:1]
    return op, None if is_exchange(call) else counts, call["input_dtypes"][:1]


def _matters(thread: ThreadStack, beside: set[str]) -> bool:
    return bool(
        thread["main"] or (thread.get("awaits_handle") and not beside) or thread["name"].startswith(NATIVE_THREADS)
    )


def _concerns(thread: ThreadStack) -> object:
    """Without numbers: each rank may have a lock or a key of its own, and still be alike."""
    wait, error = thread.get("waits_on"), thread.get("raising")
    names = [*thread.get("locks", {}), *(wait.get("names", [])[:1] if wait else [])]
    outside = wait and (wait["via"], wait["rested"] < MOVING_S)
    return outside, error and _places(error["frames"]), [re.sub(r"\d+", "", name) for name in names]


def _sleep(thread: ThreadStack) -> str:
    wait = thread.get("kernel_wait", "unknown")
    return "futex" if "futex" in wait else wait if wait in ("", "unknown") else "other"


def _places(frames: list[StackFrame]) -> list[tuple[str, str, int]]:
    return [(frame["function"], frame["file"], frame["line"]) for frame in frames]


def _hash(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
