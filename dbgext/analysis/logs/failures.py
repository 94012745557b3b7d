"""A job that died of one of its ranks: which failed first, and which only followed."""

import re
import signal
from collections.abc import Sequence

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, place, verb
from dbgext.analysis.logs.facts import Death, Earliest, Facts, Trouble, ranks_of
from dbgext.analysis.logs.words import RELAUNCH, Quoter, at_line, error_words, grouped, likeness, places, who
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.logs.events import Exit, MemoryKill, Standing, Stop
from dbgext.tables.logs.launcher_messages import signal_name

# torch raises these on whichever rank notices, when a link or a peer has failed.
_OF_COMMUNICATION = re.compile(
    r"NCCL [Ee]rror|nccl\w+Error|\bgloo/|Connection re(set|fused)|Broken pipe|peer GPU memory"
)
_OF_DEVICE = re.compile(r"(CUDA|HIP) error|CUBLAS_STATUS|CUDNN_STATUS")
_FIX_IT = "Fix the exception. The other ranks' errors only follow from it."
_FIX_IT_FOR_ALL = "Fix the exception. Since all ranks raised it, the fault is in the program or its settings."
_FIND_THE_KERNEL = "The GPU reports errors late. CUDA_LAUNCH_BLOCKING=1 shows the line, and dmesg any Xid error."
_CHECK_LINKS = "NCCL_DEBUG=WARN says what failed. The rank that reports it need not be the one at fault."
_USE_LESS = "Use less memory: a smaller batch, activation checkpointing, or sharding."
USE_LESS_OF_THE_HOST = "Ask for more memory, or use less: fewer DataLoader workers, or less prefetching."
_BY_SIGNAL = {
    -signal.SIGKILL: "The log does not say who sent it. If it was the kernel, for lack of memory, dmesg there does.",
    -signal.SIGTERM: "Find who sent it: it was not the launcher.",
    -signal.SIGBUS: "A full /dev/shm is the usual cause. Give the container more shared memory.",
}
_AFTER_A_CRASH = "Native code crashed. With PYTHONFAULTHANDLER=1 the rank prints its stack as it does."
_AFTER_AN_EXIT = "Look for a sys.exit, or in that rank's own output, which a filter or a redirection may have hidden."


def first_failures(facts: Facts, quoter: Quoter) -> list[Finding]:
    """What ended ranks of their own, unless a timeout had come before it."""
    waited = Earliest(each.at for each in facts.of_kind("timeout", "mismatch"))
    troubled = set(ranks_of(each for each in facts.troubles if each.standing == Standing.FATAL or each.kind != "own"))
    unexplained = [death for death in facts.deaths if death.rank not in troubled and not waited.precedes(death.at)]
    killed = [death for death in unexplained if _is_killed(death, facts)]
    raised = [each for each in facts.of_kind("own", "out_of_memory") if not waited.precedes(each.at)]
    raised = _without_followers(_believed(raised, facts, bool(killed)), facts, bool(killed))
    if raised:
        killed = [death for death in killed if death.code == -signal.SIGKILL and not death.is_late]
    findings = [_raised(group, raised, facts, quoter) for group in grouped(raised, likeness)]
    findings += [_killed(group, facts, quoter) for group in grouped(killed, lambda death: death.code)]
    if not findings and (exited := _exits_of_their_own(unexplained, facts)):
        findings = [_exited(exited, facts, quoter)]
    if findings:
        findings[0].evidence += quoter.troubles(facts.of_kind("lost_peer"), "then lost a peer")
        findings[0].evidence += quoter.troubles(facts.of_kind("timeout"), "then timed out")
    return findings


def _is_killed(death: Death, facts: Facts) -> bool:
    """C++ aborts over an error, which has no tag of a rank. SIGTERM or a late death may be the launcher's doing."""
    if not death.is_by_signal:
        return False
    if death.code == -signal.SIGABRT:
        return not death.is_late and all(each.rank is not None for each in facts.troubles if not each.stack)
    is_only_death = all(other.is_late or other.rank in ranks_of(facts.of_kind("lost_peer")) for other in facts.deaths)
    if death.code == -signal.SIGTERM:
        is_alone = len(facts.deaths) == 1 and len(facts.ranks) > 1
        return is_alone and not facts.terminations
    return not death.is_late or is_only_death


def _believed(raised: list[Trouble], facts: Facts, is_any_killed: bool) -> list[Trouble]:
    """A traceback that may have been caught counts only where nothing else explains the end."""
    surest = max((each.standing for each in raised), default=Standing.FATAL)
    has_exit_status = any(not death.is_by_signal for death in facts.deaths)
    if surest < Standing.FATAL and (is_any_killed or (facts.terminations and not has_exit_status)):
        return []
    if surest == Standing.PRINTED and not has_exit_status:
        return []
    believed = [each for each in raised if each.standing == surest]
    return believed if surest == Standing.FATAL else believed[-max(len(facts.ranks), 1) :]


def _without_followers(raised: list[Trouble], facts: Facts, is_any_killed: bool) -> list[Trouble]:
    """Errors of communication follow any other, and those of a rank that was being stopped follow all."""
    stopping = Earliest(stop.at for stop in facts.all(Stop))
    own = [each for each in raised if not _OF_COMMUNICATION.search(each.text)]
    early = {likeness(each) for each in own if not stopping.precedes(each.at)}
    if early or is_any_killed:
        return [each for each in own if likeness(each) in early]
    return own or raised


def _raised(group: list[Trouble], all_raised: list[Trouble], facts: Facts, quoter: Quoter) -> Finding:
    first = group[0]
    culprits, suspects = ranks_of(group), []
    if not culprits:
        culprits, suspects = _who_raised_unnamed(group, all_raised, facts)
    is_everyone = len(culprits) == len(facts.ranks) > 1
    subject = f"all {len(culprits):,} ranks" if is_everyone else name_ranks(culprits) if culprits else who(group)
    is_memory = first.kind == "out_of_memory"
    did = "ran out of memory:" if is_memory else "raised" if re.match(r"[\w.<>()]+(:|\s*$)", first.text) else "died of"
    finding = Finding(
        f"{subject} {did} {error_words(first)}{at_line(first.stack)}",
        "out_of_memory" if is_memory else "raised",
        culprits,
        quoter.alike([each.at for each in group]),
        _remedy(first, is_everyone),
        RELAUNCH,
        places(group),
        suspects=suspects,
    )
    if not finding.where and (frame := own_frame(first.stack)):
        finding.where = [place(rank, frame) for rank in (culprits or suspects)[:MOST_EXAMPLES]]
    if _OF_COMMUNICATION.search(first.text) and not is_everyone:
        finding.culprits, finding.suspects = [], sorted({*culprits, *suspects})
    own_deaths = [death.at for death in facts.deaths if death.rank in {*culprits, *suspects}]
    finding.evidence += [quoter.quote(at) for at in own_deaths[:1]]
    return finding


def _who_raised_unnamed(group: list[Trouble], all_raised: list[Trouble], facts: Facts) -> tuple[list[int], list[int]]:
    """Culprits and suspects. A rank that ended with no error to its name raised it, if no other error lacks a name."""
    named = set(ranks_of(facts.troubles))
    ended = ranks_of(death for death in facts.deaths if death.rank not in named and not death.is_late)
    nameless = [each for each in facts.troubles if each.rank is None and (each in all_raised or each.kind != "own")]
    if len(nameless) > len(group):
        return [], ended
    if len(group) >= len(facts.ranks) > 1 and ended:
        return sorted(facts.ranks - named), []
    return (ended, []) if len(ended) <= len(group) else ([], ended)


def _remedy(trouble: Trouble, is_everyone: bool) -> str:
    if trouble.kind == "out_of_memory":
        return _USE_LESS
    if _OF_COMMUNICATION.search(trouble.text):
        return _CHECK_LINKS
    if _OF_DEVICE.search(trouble.text):
        return _FIND_THE_KERNEL
    return _FIX_IT_FOR_ALL if is_everyone else _FIX_IT


def _subject(deaths: Sequence[Death]) -> str:
    if ranks := ranks_of(deaths):
        return name_ranks(ranks)
    local = deaths[0].who.local
    return "a process" if local is None else f"local rank {local} of a node"


def _killed(deaths: list[Death], facts: Facts, quoter: Quoter) -> Finding:
    ranks, code = ranks_of(deaths), deaths[0].code
    pids = {None, *(death.who.pid for death in deaths)}
    for_memory = [each for each in facts.all(MemoryKill) if each.pid in pids and code in (-signal.SIGKILL, None)]
    stacks = {rank: facts.stacks[rank].stack for rank in ranks if rank in facts.stacks}
    was = verb(ranks or [None], "was", "were")
    how = "died, and the log does not say of what" if code is None else f"{was} killed by {signal_name(code)}"
    finding = Finding(
        f"{_subject(deaths)} {how}{at_line(next(iter(stacks.values()), ()))}",
        "killed",
        ranks,
        quoter.alike([death.at for death in deaths]) + _summary_lines(deaths, facts, quoter),
        _BY_SIGNAL.get(code or -signal.SIGKILL, _AFTER_A_CRASH),
        RELAUNCH,
        [place(rank, frame) for rank, stack in stacks.items() if (frame := own_frame(stack))],
    )
    if for_memory:
        finding.summary = f"{_subject(deaths)} {was} killed, since the host or the job ran out of memory"
        finding.cause, finding.remedy = "out_of_memory", USE_LESS_OF_THE_HOST
        finding.evidence.append(quoter.quote(for_memory[0].at))
    return finding


def _summary_lines(deaths: list[Death], facts: Facts, quoter: Quoter) -> list[str]:
    """torchrun's first word has only the local rank. Its summary has the global one."""
    first = deaths[0]
    entries = [each.at for each in facts.all(Exit) if first.who.pid == each.who.pid and each.who.rank is not None]
    return [quoter.quote(at) for at in entries[:1] if at != first.at]


def _exits_of_their_own(unexplained: list[Death], facts: Facts) -> list[Death]:
    """An error with no rank may be that of any of them."""
    if any(each.rank is None for each in facts.troubles if each.kind != "own") or facts.of_kind("timeout", "outside"):
        return []
    return [death for death in unexplained if not death.is_by_signal and not death.is_late]


def _exited(deaths: list[Death], facts: Facts, quoter: Quoter) -> Finding:
    """Its error is not shown, so it may have been a peer's doing, unless no other rank had ended."""
    ranks = ranks_of(deaths)
    is_first = len(deaths) == 1 and facts.identities.has_one_node
    return Finding(
        f"{_subject(deaths)} exited with status {deaths[0].code}, and the log does not show why",
        "raised" if deaths[0].code == 1 else None,
        ranks if is_first else [],
        quoter.alike([death.at for death in deaths]),
        _AFTER_AN_EXIT,
        RELAUNCH,
        suspects=[] if is_first else ranks,
    )
