"""What torch's C++ side, gloo and NCCL print."""

from dbgext.tables.logs.events import (
    DEFAULT_GROUP,
    Abort,
    Counts,
    Crash,
    Echo,
    Error,
    Event,
    Frozen,
    Introduction,
    Merge,
    Quote,
    Size,
    Standing,
    Timeout,
)
from dbgext.tables.logs.forms import Forms, Found
from dbgext.tables.logs.prefixes import number

forms = Forms()
_OF_A_FAILURE = ("Received", "detected by watchdog", "Timeout at")  # Counts with none of these are mere progress.
_GROUP = (
    r"\[(?:PG (?:ID )?(?P<id>\d{1,9}) ?)?(?:PG GUID (?P<guid>\w{1,80}) ?)?(?:\([^()]{0,80}\) )?Rank (?P<rank>\d{1,7})\]"
)


def _group(found: Found) -> str:
    return found["guid"] or (DEFAULT_GROUP if found["id"] == "0" else "")


@forms.reads(
    "before timing out",
    pattern=_GROUP
    + r"[^\[]{0,80}(?:\[Rank \d+\][^\[]{0,80})?WorkNCCL\((?:SeqNum=(?P<number>\d{1,18}), )?OpType=(?P<op>\w{1,40})"
    r"(?:, NumelIn=(?P<elements>\d{1,18}))?[^()]{0,200}\(ms\)=(?P<limit>\d{1,12})\) ran for (?P<waited>\d{1,12})",
)
def _watchdog_timeout(at: Quote, found: Found) -> Event:
    return Timeout(
        at,
        _group(found),
        int(found["rank"]),
        int(found["number"] or 0),
        found["op"],
        number(found["elements"]),
        int(found["limit"]) / 1000,
        int(found["waited"]),
    )


@forms.reads(
    "ast enqueued NCCL work",
    "last enqueued work",
    pattern=_GROUP + r"(?P<why>.{0,400}?)ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20})",
)
def _counts(at: Quote, found: Found) -> Event | list[Event]:
    if not any(word in found["why"] for word in _OF_A_FAILURE):
        return []
    is_of_own_work = "Received" not in found["why"]
    has_waited = is_of_own_work or "this local rank" in found["why"]
    return Counts(at, _group(found), int(found["enqueued"]), is_of_own_work, has_waited)


@forms.reads("Some NCCL operations have failed or timed out")
def _taken_down(at: Quote, _: Found) -> Event:
    return Abort(at)


@forms.reads("to signal dumping", "recorder dump signal", "the entire process down", "WorkNCCL::checkTimeout")
def _echo(at: Quote, _: Found) -> Event:
    """Its word that it prepares a dump is none, since a user can ask a healthy job for one."""
    return Echo(at)


@forms.reads("caught collective operation timeout", pattern=r"(Watchdog caught .{0,30}timeout)(?!.*before timing out)")
def _broken_timeout(at: Quote, found: Found) -> Event:
    """The rest of its line is cut off, or was wrapped onto the next."""
    return Error(at, at.speaker, found[1], Standing.FATAL)


@forms.reads(
    "Fatal Python error: ", pattern=r"error: (Segmentation fault|Aborted|Bus error|Illegal instruction)", is_sign=False
)
@forms.reads("access fault by GPU", pattern=r"(Memory access fault by GPU)")
def _crash(at: Quote, found: Found) -> Event:
    return Crash(at, found[1])


@forms.reads("x across cluster]", pattern=r"(?:timed out|timing out|Timed out)", is_hint=True)
def _merged_by_ray(at: Quote, _: Found) -> Event:
    return Merge(at)


@forms.reads("watchdog got stuck for", "Heartbeat monitor timed out")
def _frozen(at: Quote, _: Found) -> Event:
    return Frozen(at)


@forms.reads("  what():  ", pattern=r"what\(\):  (?!.{0,200}terminated with exception)(.*)", is_sign=False)
@forms.reads("uncaught exception of type", pattern=r"libc\+\+abi.{0,60}of type \S{1,200}: (.*)", is_sign=False)
@forms.reads("thread terminated with exception", pattern=r"terminated with exception: (.*)")
@forms.reads("the following async exception", pattern=r"async exception: (.*)")
@forms.reads("watchdog detected operation timeout", pattern=r"(timeout watchdog detected .*)")
def _last_error(at: Quote, found: Found) -> Event | list[Event]:
    is_told_apart = "WorkNCCL(" in found[1] and "before timing out" in found[1]
    return [] if is_told_apart else Error(at, at.speaker, found[1], Standing.FATAL)


@forms.reads("The client socket has timed out", pattern=r"\[E[^\]]{0,60}\] (?:\[c10d\] )?(The client socket .*)")
@forms.reads("to pass monitoredBarrier", pattern=r"\[E[^\]]{0,60}\] (.*to pass monitoredBarrier.*)")
def _complaint(at: Quote, found: Found) -> Event:
    return Error(at, at.speaker, found[1], Standing.LIKELY)


@forms.reads("Expected number of connected peer ranks", pattern=r"peer ranks is : (\d{1,7})\b", is_hint=True)
def _gloo_peers(at: Quote, found: Found) -> Event:
    return Size(at, ranks=int(found[1]) + 1)


@forms.reads(" - Init COMPLETE", " - Init START", pattern=r" n[rR]anks (\d{1,7}) ", is_hint=True)
@forms.reads("based barrier for key", pattern=r"(?:with |world_size=)(\d{1,7})\b", is_hint=True)
@forms.reads("processes registered", pattern=r"Starting with (\d{1,7}) processes", is_hint=True)
@forms.reads("GLOBAL_RANK: ", pattern=r"MEMBER: \d{1,7}/(\d{1,7})\b", is_hint=True)
@forms.reads(
    *("world_size=", "world_size:", "world size:", "World size:", "World Size:", "WORLD_SIZE=", "WORLD_SIZE:"),
    pattern=r"(?i)(?<!local_)world[ _]size[=:] ?(\d{1,7})\b",
    is_hint=True,
)
def _world_size(at: Quote, found: Found) -> Event:
    return Size(at, ranks=int(found[1]))


@forms.reads("world_rank=", pattern=r"pid=(\d{1,9})\) world_rank=(\d{1,7})\b")
def _ray_worker(at: Quote, found: Found) -> list[Event]:
    who = at.speaker._replace(rank=int(found[2]), pid=int(found[1]), origin="")
    return [Introduction(at, who), Size(at, ranks=int(found[2]) + 1)]
