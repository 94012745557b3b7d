"""How a job ended, in the user's words."""

import math
from collections.abc import Sequence

from dbgext.analysis.endings.ends import End, Way
from dbgext.analysis.endings.first_failure import Outcome
from dbgext.analysis.explain.findings import MOST_EXAMPLES, MOST_PLACES, Finding, place, verb
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.places import Frame, own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration, one_line
from dbgext.tables.signals import Signal, signal_name

_CAUSE_BY_WAY = {Way.RAISED: "raised", Way.OUT_OF_MEMORY: "out_of_memory"}
_MOST_KINDS = 6
_POST_MORTEM = "Fix that error. `dbgext run --post-mortem` would hold the rank at that line for a console."
_LESS_MEMORY = "Have that rank use less memory: a smaller batch, activation checkpointing, or more sharding."
_LESS_HOST_MEMORY = "Give the job more host memory, or use less: fewer DataLoader workers, or a smaller cache."
_WHO_KILLED = "Its host's `dmesg` and the scheduler's log would show who sent the signal."
_CRASHED = "Native code crashed. That rank's stderr, just before its end, may say why."
_WHO_TERMINATED = "The scheduler's log would show why: a time limit, preemption, or a cancellation."
_WHO_LEFT = "All ranks must run the same collectives to the end. Agree on when to stop, with an all_reduce or Join."


def explain_own(first: list[End]) -> list[Finding]:
    """A finding for each kind of failure among the ranks that failed by themselves."""
    kinds = _alike(first)
    rest = [end for kind in kinds[_MOST_KINDS:] for end in kind]
    findings = [_own(kind) for kind in kinds[:_MOST_KINDS]]
    if rest:
        findings.append(Finding(f"{_names(rest)} failed too", _cause(rest[0]), _ranks(rest)))
    return findings


def _own(alike: list[End]) -> Finding:
    end = alike[0]
    finding = Finding(f"{_names(alike)} {_how(alike)}", _cause(end), _ranks(alike), next_step="%dist_stacks")
    finding.where = [place(each.rank, frame) for each in alike[:MOST_PLACES] for frame in _lines(each)]
    if frame := own_frame(end.stack):
        finding.evidence.append(f"rank {end.rank} was at {quote(frame)}")
    elif end.row.place:
        finding.evidence.append(f"rank {end.rank} was last seen at {locate(end.row.place)}, and may have gone on")
    if origin := end.row.signs.origin:
        finding.evidence.append(f"it began as {one_line(origin[0])} ({locate(own_frame(origin[1]))})")
    if end.row.signs.oom_kill:
        finding.evidence.append(f"the kernel of {end.row.host} had just killed a process for lack of memory")
    finding.remedy = _remedy(end)
    return finding


def _lines(end: End) -> list[Frame]:
    """Where it raised, and where the first exception of that chain was raised."""
    origin = end.row.signs.origin[1] if end.row.signs.origin else ()
    return list(dict.fromkeys(filter(None, (own_frame(end.stack), own_frame(origin)))))


def _cause(end: End) -> str:
    return _CAUSE_BY_WAY.get(end.way, "killed")


def _remedy(end: End) -> str:
    if end.way == Way.OUT_OF_MEMORY:
        return _LESS_HOST_MEMORY if end.row.signs.oom_kill else _LESS_MEMORY
    if end.way == Way.RAISED:
        return _POST_MORTEM if end.row.exception else "That rank's output, just before its end, should say why."
    return _WHO_KILLED if end.signal in (Signal.SIGKILL, Signal.SIGTERM, None) else _CRASHED


def explain_doubtful_abort(aborted: list[End], is_on_gloo: bool) -> Finding:
    """A library's own thread may abort a rank for what another rank did."""
    why = "gloo aborts a rank that gets more data than it expects" if is_on_gloo else "NCCL aborts when a peer is lost"
    finding = _own(aborted)
    finding.summary += f", but may not be at fault: {why}"
    finding.culprits, finding.suspects = [], finding.culprits
    finding.remedy = "Its stderr says why it aborted. If that tells of a size, compare the ranks' tensors in that call."
    return finding


def explain_other(outcome: Outcome) -> Finding:
    """Where no rank failed by itself, and the last looks show no fault."""
    first, suspects = outcome.first, _ranks(outcome.suspects)
    if outcome.kind == "terminated":
        return _terminated(outcome)
    if outcome.kind == "left_early":
        clause = f"{_names(first)} came to {verb(first, 'its', 'their')} end while the others still communicated"
        calls = {end.rank: call for end in first[:MOST_PLACES] if (call := end.row.signs.exit_call)}
        where = [place(rank, frame) for rank, call in calls.items() if (frame := own_frame(call.stack))]
        return Finding(clause, "exited", _ranks(first), remedy=_WHO_LEFT, next_step="%dist_collectives", where=where)
    unseen = _what_is_unseen(outcome)
    if outcome.kind == "unknown":
        remedy = "The job's log may tell: give it as --job. Hosts that share DBGEXT_DIR leave their black boxes there."
        return Finding(f"no rank is seen to have failed{unseen}", remedy=remedy, next_step="%dist_ranks")
    cause = "mismatch" if outcome.kind == "mismatch" else None
    finding = Finding(f"{_names(first)} {_how(first)}{unseen}", cause, suspects=suspects, next_step="%dist_collectives")
    finding.evidence += [f"rank {end.rank} raised {one_line(end.error, 300)}" for end in first[:1] if end.error]
    finding.where = [place(end.rank, frame) for end in first[:1] if (frame := own_frame(end.stack))]
    if outcome.kind == "lost":
        finding.remedy = "Check the hosts that left no record, and the network between the hosts."
    return finding


def _what_is_unseen(outcome: Outcome) -> str:
    return f", and nothing tells how {_names(outcome.unseen)} ended" if outcome.unseen else ""


def _terminated(outcome: Outcome) -> Finding:
    finding = Finding(f"the job was {how_terminated(outcome)}", "terminated", suspects=_ranks(outcome.suspects))
    if outcome.suspects:
        finding.summary += f", or else only {_names(outcome.suspects)} was, and the launcher ended the rest"
    else:
        finding.summary += _what_is_unseen(outcome) or ", and no rank had failed before"
    finding.remedy = "" if any(map(_is_of_ctrl_c, outcome.first)) else _WHO_TERMINATED
    finding.next_step = "%dist_stacks" if outcome.first[0].row.kept else ""
    return finding


def how_terminated(outcome: Outcome) -> str:
    end = next((each for each in outcome.first if each.way != Way.ABRUPT), outcome.first[0])
    if end.way == Way.VANISHED:
        return "killed from outside, with its sidecars"
    if any(map(_is_of_ctrl_c, outcome.first)):
        return "interrupted from outside, as by Ctrl-C"
    return f"ended from outside, by {_signal(end.signal)}"


def _is_of_ctrl_c(end: End) -> bool:
    return end.error.startswith("KeyboardInterrupt") or end.signal == Signal.SIGINT


def how_all_ended(ends: list[End], but: Sequence[End]) -> list[str]:
    """A line for each way in which the other ranks ended, in the order of time."""
    told, began = {end.rank for end in but}, min((end.time for end in but), default=math.inf)
    others = sorted((end for end in ends if end.rank not in told), key=lambda end: end.time)
    lines = []
    for alike in _alike(others)[: MOST_EXAMPLES + 1]:
        after = alike[0].time - began
        lines.append(f"{_names(alike)} {_how(alike)}" + (f", {duration(after)} later" if 1 < after < math.inf else ""))
    return lines


def _alike(ends: list[End]) -> list[list[End]]:
    kinds: dict[object, list[End]] = {}
    for end in ends:
        is_own = end.way in _CAUSE_BY_WAY or end.way == Way.KILLED
        own = (end.error.partition(":")[0], own_frame(end.stack), end.row.exit_status if not end.error else 0)
        kinds.setdefault((end.way, end.signal, own if is_own else end.row.state), []).append(end)
    return list(kinds.values())


def _how(alike: list[End]) -> str:
    end, was = alike[0], verb(alike, "was", "were")
    at = f" ({locate(frame)})" if (frame := own_frame(end.stack)) else ""
    if end.way == Way.OUT_OF_MEMORY:
        return f"ran out of memory{at}: {one_line(end.error, 160) or 'the kernel killed ' + verb(alike, 'it', 'them')}"
    if end.way == Way.RAISED and end.error and not end.error.startswith("SystemExit"):
        return f"raised {one_line(end.error, 160)}{at}"
    if end.way == Way.RAISED and end.error:
        return f"called sys.exit({one_line(end.error.partition(': ')[2], 160)}){at}"
    if end.way == Way.RAISED:
        return f"exited with status {end.row.exit_status}"
    if end.way == Way.KILLED and end.signal != Signal.SIGKILL:
        return f"{'aborted' if end.signal == Signal.SIGABRT else 'crashed'} with {_signal(end.signal)}{at}"
    if end.way == Way.UNSEEN:
        by_state = {"missing": "left no record here", "not_asked": f"{was} not asked", "unreachable": "did not answer"}
        return by_state.get(end.row.state, f"still {verb(alike, 'runs', 'run')}")
    return {
        Way.KILLED: f"{was} killed by SIGKILL",
        Way.TERMINATED: f"{was} ended by {_signal(end.signal)}",
        Way.ABRUPT: "ended abruptly, of a signal or by os._exit",
        Way.FINISHED: "finished",
        Way.TIMED_OUT: f"timed out{at}",
        Way.LOST_PEER: f"lost the connection to a peer{at}",
        Way.MISMATCHED: f"found that the ranks disagree{at}",
        Way.VANISHED: f"{was} killed with {verb(alike, 'its sidecar', 'their sidecars')}",
    }[end.way]


def _signal(number: int | None) -> str:
    return "a signal" if number is None else signal_name(number)


def _ranks(ends: list[End]) -> list[int]:
    return sorted(end.rank for end in ends)


def _names(ends: list[End]) -> str:
    return name_ranks(_ranks(ends))
