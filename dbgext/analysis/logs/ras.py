"""What NCCL's RAS printed. It counts ranks within each communicator, and a job that moves has unequal counts too."""

import re

from dbgext.analysis.explain.absence import REMEDIES
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, verb
from dbgext.analysis.logs.identities import Identities
from dbgext.analysis.logs.words import RELAUNCH, Quoter, plain
from dbgext.protocol.log_lines import Report
from dbgext.protocol.messages.devices import Communicator, Member
from dbgext.protocol.ranksets import name_ranks

_TOTAL_PROCESSES = re.compile(r" +\d+ +[\d-]+ +[\d-]+ +(\d{1,7}) +\d+")
_ASK_AGAIN = "Ask RAS again in a minute: if the counts have not moved, the job hangs."


def lagging_members(report: Report, identities: Identities, quoter: Quoter) -> Finding:
    odd = [(each, members) for each in report.communicators if (members := _odd_members(each))]
    if not odd:
        return Finding("NCCL's RAS shows no rank that is behind or silent", remedy=_ASK_AGAIN, next_step=RELAUNCH)
    # A rank may be behind in one communicator only because it waits in another.
    ahead = {member[1:3] for each, members in odd for member in each["members"] if member not in members}
    roots = [(each, kept) for each, members in odd if (kept := [one for one in members if one[1:3] not in ahead])]
    communicator, members = (roots or odd)[0]
    ranks = sorted({rank for each, kept in roots or odd for rank in _ranks(kept, each, report, identities)})
    _, host, pid, launched, trouble = members[0]
    named = _ranks(members, communicator, report, identities)
    subject = name_ranks(named) if named else f"process {pid} on {plain(host, 60)}"
    if trouble:
        state = f"NCCL's RAS reports {subject} as {trouble}"
    else:
        has = verb(named or [pid], "has", "have")
        most = _most_launched(communicator)
        state = f"{subject} {has} launched {launched:,} collectives, and others {most:,}. If that lasts, the job hangs"
    is_proven = len(odd) == 1 and trouble != "failed"  # A communicator also fails on the ranks that lose a peer.
    return Finding(
        state,
        "unreachable" if trouble in ("dead", "unresponsive") else None if trouble else "absent",
        ranks if is_proven else [],
        _evidence(report, members, launched, quoter),
        REMEDIES["unreachable"] if trouble else _ASK_AGAIN,
        RELAUNCH,
        suspects=[] if is_proven else ranks,
    )


def _most_launched(communicator: Communicator) -> int:
    return max([communicator["others_launched"] or 0, *(member[3] or 0 for member in communicator["members"])])


def _odd_members(communicator: Communicator) -> list[Member]:
    members, most = communicator["members"], _most_launched(communicator)
    behind = [member for member in members if member[3] is not None and member[3] < most]
    least = min((member[3] or 0 for member in behind), default=0)
    return [member for member in members if member[4]] or [member for member in behind if member[3] == least]


def _ranks(members: list[Member], communicator: Communicator, report: Report, identities: Identities) -> list[int]:
    """By a communicator of the whole job, which has the ranks in order, or else by the pids in a log."""
    processes = {member[1:3] for each in report.communicators for member in each["members"]}
    totals = [int(found[1]) for line in report.lines[:20] if (found := _TOTAL_PROCESSES.fullmatch(line))]
    world_size = max([len(processes), communicator["size"], *totals])
    whole = [each for each in report.communicators if each["size"] == world_size]
    places = {member[1:3]: member[0] for each in whole for member in each["members"]}
    ranks = [places.get(member[1:3], identities.rank_with_pid(member[2])) for member in members]
    return [rank for rank in ranks if rank is not None]


def _evidence(report: Report, members: list[Member], launched: int | None, quoter: Quoter) -> list[str]:
    """In text, a member's line and the one above. In JSON, its rank, its pid, and the count that follows them."""
    pids = "|".join(str(member[2]) for member in members[:MOST_EXAMPLES])
    names_one = re.compile(rf'(process |"pid": ?)({pids})\b')
    chosen: set[int] = set()
    for index in [index for index, line in enumerate(report.lines) if names_one.search(line)][:MOST_EXAMPLES]:
        is_json = '"pid"' in report.lines[index]
        after = range(index, min(index + 20, len(report.lines))) if is_json else ()
        counts = [at for at in after if report.lines[at].rstrip(",").endswith(f": {launched}")]
        chosen |= {max(index - (2 if is_json else 1), 0), index, *counts[:1]}
    return [quoter.line(report.file, index + 1, report.lines[index]) for index in sorted(chosen)]
