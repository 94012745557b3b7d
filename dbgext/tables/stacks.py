"""Threads and their stacks."""

import numpy as np
import pandas as pd

from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.stacks import Block, StackFrame, ThreadStack
from dbgext.protocol.places import Frame, Owner, Stack, owner_of
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import encodable
from dbgext.tables.likeness import alike_ranks
from dbgext.tables.rows import Error, ThreadRow

FRAME_COLUMNS = ["rank", "host", "pid", "thread", "depth", "function", "file", "line", "code", "own", "child", "source"]


class StackPool:
    """Stores alike stacks once."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, Stack] = {}
        self._by_identity: dict[int, tuple[list[StackFrame], Stack]] = {}  # Holding the frames keeps their id theirs.

    def add(self, frames: list[StackFrame]) -> Stack:
        if id(frames) not in self._by_identity:
            stack = tuple(map(_frame, visible(frames)))
            self._by_identity[id(frames)] = frames, self._stacks.setdefault(stack, stack)
        return self._by_identity[id(frames)][1]


def _frame(frame: StackFrame) -> Frame:
    return Frame(frame["function"], encodable(frame["file"]), frame["line"], frame.get("code", ""))


def visible(frames: list[StackFrame]) -> list[StackFrame]:
    return [frame for frame in frames if owner_of(frame["file"]) != Owner.DBGEXT]


def thread_table(replies: Replies[LookReply]) -> pd.DataFrame:
    """A row for each thread of each rank and child, with its whole stack in one cell."""
    pool = StackPool()
    rows = []
    for answer in replies.answers:
        if not (part := answer.body.get("stacks")):
            continue
        for thread in part["threads"]:
            is_child = thread.get("child") is not None
            frames = visible(_after_fork(thread["frames"]) if is_child else thread["frames"])
            variables = [frame.get("locals") for frame in frames]
            rows.append(
                ThreadRow(
                    answer.rank,
                    answer.host,
                    thread.get("child", answer.pid),
                    thread["name"],
                    thread["id"],
                    main=thread["main"],
                    child=is_child,
                    source="py-spy" if is_child else part["source"],
                    awaits_handle=thread.get("awaits_handle", False),
                    related=thread.get("related", False),
                    holds_gil=thread.get("holds_gil", False),
                    kernel_wait=thread.get("kernel_wait", "unknown"),
                    stack=pool.add(frames),
                    locals=variables if any(variables) else None,
                    error=_error(thread, pool),
                    waits_on=thread.get("waits_on"),
                    is_helped=thread.get("is_helped", False),
                    locks=thread.get("locks"),
                    keys_set=thread.get("keys_set"),
                )
            )
    table = pd.DataFrame(rows, columns=ThreadRow._fields).astype({"rank": int, "main": bool, "child": bool})
    return table[table["stack"].map(len) > 0]


def _error(thread: ThreadStack, pool: StackPool) -> Error | None:
    if not (raising := thread.get("raising")):
        return None
    blocks = raising["handler"].get("blocks")  # Without the source it is not known.
    handlers = [kind for kind, _, _ in blocks or [] if kind in ("except", "reraise", "finally")]
    is_clean_exit = raising["text"] in ("SystemExit", "SystemExit: 0", "SystemExit: None")
    is_caught = blocks is None or handlers[-1:] == ["except"] or is_clean_exit
    origin = (first["text"], pool.add(first["frames"])) if (first := raising.get("origin")) else None
    return Error(raising["text"], pool.add(raising["frames"]), is_caught, origin)


def block_table(replies: Replies[LookReply]) -> dict[tuple[str, int], list[Block]]:
    """By file and line, the blocks around the lines of all stacks, where a rank could read its source."""
    stacks: list[list[StackFrame]] = []
    for answer in replies.answers:
        threads = answer.body["stacks"]["threads"] if "stacks" in answer.body else []
        recorders = communication["recorders"] if (communication := answer.body.get("communication")) else []
        stacks += [thread["frames"] for thread in threads]
        stacks += [call["frames"]] if (call := answer.body["status"].get("ending", {}).get("exit_call")) else []
        stacks += [stack for recorded in recorders for stack in recorded["stacks"]] if threads else []
    return {(f["file"], f["line"]): f["blocks"] for stack in stacks for f in stack if "blocks" in f}


def _after_fork(frames: list[StackFrame]) -> list[StackFrame]:
    """A forked worker still has the frames that its parent had at the fork."""
    starts = [i for i, f in enumerate(frames) if f["function"] == "_bootstrap" and f["file"].endswith("process.py")]
    return frames[starts[-1] :] if starts else frames


def frame_table(threads: pd.DataFrame) -> pd.DataFrame:
    """A row for each frame. Depth 0 is the outermost."""
    # Alike stacks are one object, whose frames are described once and then repeated.
    kinds = pd.factorize(threads["stack"].map(id))[0]
    distinct = threads["stack"].iloc[np.unique(kinds, return_index=True)[1]].tolist()
    described = [(depth, *f, owner_of(f.file) == Owner.USER) for stack in distinct for depth, f in enumerate(stack)]
    frames = pd.DataFrame(described, columns=["depth", *Frame._fields, "own"])
    depths = np.array(list(map(len, distinct)), int)
    counts, starts = depths[kinds], (depths.cumsum() - depths)[kinds]
    thread_rows = np.repeat(np.arange(len(threads)), counts)
    frame_rows = np.arange(len(thread_rows)) + np.repeat(starts - (counts.cumsum() - counts), counts)
    table = pd.DataFrame(
        {
            name: frames[name].array.take(frame_rows) if name in frames else threads[name].array.take(thread_rows)
            for name in FRAME_COLUMNS
        },
        copy=False,
    )
    if threads["locals"].notna().any():
        pairs = zip(threads["locals"], threads["stack"], strict=True)
        table["locals"] = [each for variables, stack in pairs for each in variables or [None] * len(stack)]
    return table


def notes(replies: Replies[LookReply]) -> dict[str, list[int]]:
    """What the ranks said of their own stacks, such as where they came from."""
    found: dict[str, list[int]] = {}
    alike = alike_ranks(replies.likeness)
    for answer in replies.answers:
        for note in answer.body["stacks"]["notes"] if "stacks" in answer.body else []:
            found.setdefault(note, []).extend([answer.rank, *alike.get(answer.rank, ())])
    return found
