"""NCCL, and XCCL after it: an operation joins a queue on the device, and events tell how far it has got."""

import itertools

import numpy as np

from dbgext.arrays import Bools
from dbgext.protocol.messages.communication import Recorded
from dbgext.protocol.recorder import closes_a_batch
from dbgext.tables.columns import Call, Columns

_NEVER = -1  # In pg_status.
_ONLY_IN_BATCHES = ("broadcast_oop", "reduce_oop")
_STATE = ("created", "done", "is_sure", "started", "duration", "finished")


def adapt(part: Columns, recorded: Recorded, calls: list[Call]) -> Bools:
    _read_times(part, recorded)
    _doubt_unwatched(part, recorded)
    _doubt_unqueued(part, recorded)
    return _open_batches(part, recorded, calls)


def _in_groups(recorded: Recorded, pg_ids: set[str]) -> Bools:
    return np.array([call["pg_id"] in pg_ids for call in recorded["calls"]], bool)[recorded["call"]]


def _read_times(part: Columns, recorded: Recorded) -> None:
    if completed := recorded.get("completed_ns"):
        part.finished = np.where(np.array(completed) > 0, np.array(completed, float) / 1e9, np.nan)
    if "started" not in recorded or "duration_ms" not in recorded:
        return
    milliseconds = np.array(recorded["duration_ms"], float)
    part.duration = np.where(milliseconds >= 0, milliseconds / 1000, np.nan)
    part.started = np.array(recorded["started"], bool)
    # Timing can be on for a single group.
    telling = np.array(recorded["call"], int)[part.started | (milliseconds >= 0)]
    part.is_timed = _in_groups(recorded, {recorded["calls"][call]["pg_id"] for call in np.unique(telling)})


def _doubt_unwatched(part: Columns, recorded: Recorded) -> None:
    """Under TORCH_NCCL_BLOCKING_WAIT nothing retires, and an entry shows whichever operation has its event now."""
    never_queued = {pg_id for pg_id, (queued, _) in recorded["pg_status"].items() if queued == _NEVER}
    if never_queued and "completed_ns" not in recorded:
        is_unwatched = _in_groups(recorded, never_queued)
        part.done |= is_unwatched
        part.is_sure &= ~is_unwatched
        part.is_timed &= ~is_unwatched


def _doubt_unqueued(part: Columns, recorded: Recorded) -> None:
    """While NCCL connects at a first use, the host stands in the call, and its unrecorded event reads as fired."""
    if not recorded["call"] or not part.done[-1] or not np.isnan(part.finished[-1]):
        return
    if "completed_ns" in recorded:  # The watchdog has seen others end, and not this one.
        part.is_sure[-1] = False


def _open_batches(part: Columns, recorded: Recorded, calls: list[Call]) -> Bools:
    """What stays of a batch is its transfers, with the state of its closing entry; or else that entry alone."""
    keep = np.ones(len(part.call), bool)
    closes = [closes_a_batch(call["name"]) for call in recorded["calls"]]
    if not any(closes) and not any(call.is_transfer or call.op in _ONLY_IN_BATCHES for call in calls):
        return keep
    for run in _runs(part, recorded, calls, closes):
        *inner, last = run
        if (
            not inner
            and part.done[last]
            and not closes[recorded["call"][last]]
            and calls[recorded["call"][last]].op not in _ONLY_IN_BATCHES
        ):
            continue  # As most are. There is nothing to settle.
        of_run = [calls[recorded["call"][index]] for index in run]
        if not closes[recorded["call"][last]]:
            _settle_unclosed(part, recorded, run, of_run[0], any(closes), keep)
        elif any(call.is_transfer for call in of_run):
            for name in _STATE:
                vars(part)[name][inner] = vars(part)[name][last]
            keep[last] = False
        else:
            keep[inner] = False
            if part.done[last]:  # With torch 2.14 on the emulator, its event fires before its collectives have run.
                part.is_sure[last] = part.is_timed[last] = False
                part.duration[last] = np.nan
            # With its inner entries lost, that of a batch of transfers would pass for the collective before it.
            keep[last] = bool(inner) or last > 0 or recorded["record"][last] == 0 or not part.done[last]
    return keep


def _runs(part: Columns, recorded: Recorded, calls: list[Call], closes: list[bool]) -> list[list[int]]:
    """Entries in a row that share their numbers, up to a closing one."""
    numbers = list(
        zip((calls[call].group for call in recorded["call"]), recorded["seq"], recorded["p2p_seq"], strict=True)
    )
    runs: list[list[int]] = []
    for index, call in enumerate(recorded["call"]):
        is_open = index > 0 and not closes[recorded["call"][index - 1]] and not part.finished[index - 1] > 0
        # Older releases give the closing entry of transfers the next number.
        slack = 1 if closes[call] and calls[call].is_transfer else 0
        if is_open and _follows(numbers[index - 1], numbers[index], slack):
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def _follows(earlier: tuple[str, int, int], later: tuple[str, int, int], slack: int) -> bool:
    steps = later[1] - earlier[1], later[2] - earlier[2]
    return earlier[0] == later[0] and all(0 <= step <= slack for step in steps)


def _settle_unclosed(
    part: Columns, recorded: Recorded, run: list[int], call: Call, has_batches: bool, keep: Bools
) -> None:
    """A dump of active entries leaves out a closing entry that has completed. A host that connects has none yet."""
    is_collective = call.op in _ONLY_IN_BATCHES
    if not (is_collective or (call.is_transfer and recorded["p2p_seq"][run[0]])):
        return
    records = recorded["record"][run[-1] : run[-1] + 2]
    is_gap_next = any(later - earlier > 1 for earlier, later in itertools.pairwise(records))
    queued, completed = recorded["pg_status"].get(recorded["calls"][recorded["call"][run[0]]]["pg_id"], (0, _NEVER))
    is_drained = queued == completed != _NEVER
    if is_gap_next:
        has_ended = is_collective or len(run) > 1 or has_batches or is_drained
    else:
        has_ended = len(records) == 1 and is_drained and not part.done.any()
    part.done[run] |= has_ended
    if is_collective:
        keep[run] = False
