"""What the kernel and the GPU's driver logged. They know pids, and not ranks."""

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding
from dbgext.analysis.logs.deaths import USE_LESS_OF_THE_HOST
from dbgext.analysis.logs.facts import Facts
from dbgext.analysis.logs.words import RELAUNCH, Quoter, grouped
from dbgext.tables.logs.events import MemoryKill, Xid

_OF_THE_PROGRAM = (13, 31, 43)
# The gravest first.
_XIDS = {
    79: "fell off the bus",
    **dict.fromkeys((48, 95, 94), "had an uncorrectable memory error"),
    74: "had an NVLink error",
    119: "stopped answering its driver",
    63: "marked a row of its memory for remapping",
    **dict.fromkeys(_OF_THE_PROGRAM, "reported a fault that is usually the program's"),
}
_GRAVITY = {code: position for position, code in enumerate(_XIDS)}
_RESET = "Take that GPU out of service until it has been reset and tested."
_DEBUG = "Run with CUDA_LAUNCH_BLOCKING=1 to see the line that launched the kernel."


def gpu_errors(facts: Facts, quoter: Quoter) -> Finding | None:
    if not (xids := facts.all(Xid)):
        return None
    worst = min(xids, key=lambda xid: _GRAVITY.get(xid.code, len(_XIDS)))
    pids = list(dict.fromkeys(xid.pid for xid in xids if xid.pid and xid.device == worst.device))[:MOST_EXAMPLES]
    hit = f", which hit pid {', '.join(map(str, pids))}" if pids else ""
    kinds = grouped(xids, lambda xid: (xid.device, xid.code, xid.pid))
    return Finding(
        f"the GPU at PCI {worst.device} {_XIDS.get(worst.code, 'reported an error')} (Xid {worst.code}){hit}",
        evidence=[quoter.quote(kind[0].at) for kind in kinds[: 2 * MOST_EXAMPLES]],
        remedy=_DEBUG if worst.code in _OF_THE_PROGRAM else _RESET,
        next_step=RELAUNCH,
        suspects=sorted({rank for pid in pids if (rank := facts.identities.rank_with_pid(pid)) is not None}),
    )


def memory_kills(facts: Facts, quoter: Quoter) -> Finding | None:
    if not (kills := facts.all(MemoryKill)):
        return None
    victim = f"pid {kills[-1].pid}" if kills[-1].pid else "a process of the job"
    return Finding(
        f"{victim} was killed, since the host or the job ran out of memory",
        "out_of_memory",
        evidence=quoter.alike([kill.at for kill in reversed(kills)]),
        remedy=USE_LESS_OF_THE_HOST,
        next_step=RELAUNCH,
    )
