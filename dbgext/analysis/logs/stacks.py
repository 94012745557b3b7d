"""Stacks that py-spy or torch's debug server took. One moment, and no collectives: they give only suspects."""

import sys
from dataclasses import dataclass

from dbgext.analysis.explain.absence import REMEDIES
from dbgext.analysis.explain.findings import MOST_EXAMPLES, MOST_PLACES, Finding, place, verb
from dbgext.analysis.logs.identities import Identities
from dbgext.analysis.logs.words import RELAUNCH, Quoter, grouped, plain
from dbgext.analysis.stances import synchronises
from dbgext.protocol.log_lines import Process, Report
from dbgext.protocol.places import Frame, Stack, is_in_torch, is_pythons_own, own_frame, short_place
from dbgext.protocol.ranksets import name_ranks

_WAITING_MODULES = ("torch.distributed", "torch.autograd", "torch._tensor", "torch.nn.parallel", "torch._ops")
_FRAME_WITHIN = 400  # Lines of a heading.


@dataclass(frozen=True)
class _Stand:
    report: Report
    process: Process
    stack: Stack
    rank: int
    is_rank_sure: bool

    @property
    def frame(self) -> Frame | None:
        """py-spy shortens paths, so that only their names tell the standard library's files from the user's."""
        outside = tuple(frame for frame in self.stack if not _is_standard(frame.file))
        return own_frame(outside) or (outside or self.stack or (None,))[-1]

    @property
    def waits(self) -> bool:
        """For a peer, or for its GPU, which is where a rank waits for its peers under NCCL."""
        python = [frame for frame in self.stack if frame.file.endswith(".py")]
        return any(is_in_torch(each.file, *_WAITING_MODULES) or synchronises(each) for each in python[-1:])

    @property
    def is_blocked(self) -> bool:
        """Else it may only have been caught at work. A rank that gave no stack could not even answer."""
        return self.process.is_idle or not self.stack or _is_standard(self.stack[-1].file)


def _is_standard(file: str) -> bool:
    package = file.partition("/")[0].removesuffix(".py")
    return is_pythons_own(file) or package in sys.stdlib_module_names


def odd_stacks(reports: list[Report], identities: Identities, quoter: Quoter) -> Finding | None:
    if not (stands := _stands(reports, identities)):
        return None
    groups = sorted(grouped(stands, lambda each: (each.frame, each.stack[-1:])), key=len)
    waiting = [each for each in stands if each.waits]
    odd = [each for each in stands if not each.waits and each.is_blocked]
    finding = Finding(
        f"in the stacks of {_name(stands)}, none stands out",
        evidence=[line for group in groups[:MOST_EXAMPLES] for line in _evidence(group, quoter)],
        remedy="Take the stacks again in a minute: a job that hangs has not moved.",
        next_step=RELAUNCH,
    )
    if waiting and odd:
        finding.summary = (
            f"{_name(waiting)} {verb(waiting, 'waits', 'wait')} in torch{_at(waiting[0])}, probably for "
            f"{_name(odd)}, which {_elsewhere(odd)}"
        )
        finding.cause, finding.remedy = "absent", REMEDIES["absent"]
    elif odd := groups[0] if len(groups) > 1 and len(groups[0]) < len(groups[1]) else []:
        finding.summary = f"{_name(odd)} {verb(odd, 'stands', 'stand')} apart from the others{_at(odd[0])}"
    finding.suspects = sorted(each.rank for each in odd)
    finding.where = [place(each.rank, each.frame) for each in (odd or stands)[:MOST_PLACES] if each.frame]
    if not all(each.is_rank_sure for each in stands):
        finding.evidence.append("py-spy shows no ranks. These are by the order of the pids, as torchrun starts them")
    return finding


def _stands(reports: list[Report], identities: Identities) -> list[_Stand]:
    """Of each process, the dump in the file that is last by name."""
    latest = {
        (process.rank, process.pid): (report, process, _main_stack(process))
        for report in sorted(reports, key=lambda report: report.file)
        if any(process.threads for process in report.processes)  # The debug server writes on after the ranks have died.
        for process in report.processes
    }
    stands = []
    for position, (report, process, stack) in enumerate(sorted(latest.values(), key=lambda each: each[1].pid or 0)):
        rank = identities.rank_with_pid(process.pid) if process.pid else process.rank
        stands.append(_Stand(report, process, stack, position if rank is None else rank, rank is not None))
    return stands


def _main_stack(process: Process) -> Stack:
    threads = [thread for thread in process.threads if thread["main"]] or process.threads
    return tuple(Frame(each["function"], each["file"], each["line"]) for main in threads[:1] for each in main["frames"])


def _name(stands: list[_Stand]) -> str:
    if all(each.is_rank_sure for each in stands):
        return name_ranks(each.rank for each in stands)
    pids = [each.process.pid or 0 for each in stands]
    if len(pids) > MOST_EXAMPLES:
        return f"{len(pids):,} processes"
    return f"{verb(pids, 'pid', 'pids')} {', '.join(map(str, pids))}"


def _elsewhere(odd: list[_Stand]) -> str:
    return f"{verb(odd, 'is', 'are')} blocked elsewhere{_at(odd[0])}" if odd[0].stack else "gave no stack"


def _at(stand: _Stand) -> str:
    frame = stand.frame
    return f" ({plain(short_place(frame.file, frame.line))})" if frame else ""


def _evidence(group: list[_Stand], quoter: Quoter) -> list[str]:
    said = [f"{_name(group)}{_at(group[0]) or ' gave no stack'}:"]
    for stand in group[: 1 if group[0].waits else 2]:
        report, first, frame = stand.report, stand.process.line, stand.frame
        said.append(quoter.line(report.file, first, stand.process.heading))
        following = enumerate(report.lines[first : first + _FRAME_WITHIN], first + 1)
        own = [(at, text) for at, text in following if frame and frame.file in text and str(frame.line) in text]
        said += [quoter.line(report.file, at, text) for at, text in own[:1]]
    return said
