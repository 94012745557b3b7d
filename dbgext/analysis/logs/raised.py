"""Ranks that ended of an error of their own."""

import re

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, place
from dbgext.analysis.logs.deaths import USE_LESS_OF_THE_HOST, launchers_word
from dbgext.analysis.logs.facts import Death, Earliest, Facts, Trouble, ranks_of
from dbgext.analysis.logs.words import RELAUNCH, Quoter, at_line, error_words, likeness, places, who
from dbgext.protocol.places import is_in_torch
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.logs.events import MemoryKill, Standing, Stop

# torch raises these on whichever rank notices, when a link or a peer has failed.
_OF_COMMUNICATION = re.compile(
    r"NCCL [Ee]rror|nccl\w+Error|\bgloo/|^RuntimeError: (Connection re|Broken pipe)|peer GPU"
)
_OF_DEVICE = re.compile(r"(CUDA|HIP|XPU|Cuda) (error|out of|failure)|CUBLAS_STATUS|CUDNN_STATUS")
_OF_A_KILLED_WORKER = re.compile(r"DataLoader worker .{0,80}(killed by signal: Killed|exited unexpectedly)")
_IS_PYTHONS = re.compile(r"[\w.<>()]+ ?(:|\s*$)")
_FIX_IT = "Fix that error. Whatever the other ranks printed afterwards only follows from it."
_FIX_IT_FOR_ALL = "Fix that error. Since all ranks had it, the fault is in the program or its settings."
_FIND_THE_KERNEL = "The GPU reports errors late. CUDA_LAUNCH_BLOCKING=1 shows the line, and dmesg any Xid error."
_CHECK_LINKS = "NCCL_DEBUG=WARN says what failed. The rank that reports it need not be the one at fault."
_USE_LESS = "Use less memory: a smaller batch, activation checkpointing, or more sharding."


def fatal_errors(errors: list[Trouble], unexplained: list[Death], is_any_killed: bool, facts: Facts) -> list[Trouble]:
    """Of the ranks' own errors, those that ended the job."""
    if certain := [each for each in errors if each.standing == Standing.FATAL]:
        # C++ repeats an error, with no tag, as it aborts over it.
        told = [each for each in certain if each.stack or each.rank is not None]
        return _without_followers(told or certain, facts, is_any_killed)
    if is_any_killed:
        return []
    exited = [death for death in unexplained if not death.is_by_signal]
    doubtful = _without_followers(_may_explain(errors, exited, facts), facts, is_any_killed)
    # Each process dies of one error, so the earlier ones of a long series were survived.
    last = {likeness(each) for each in doubtful[-max(len(exited), 1) :]}
    return [each for each in doubtful if likeness(each) in last][-len(facts.ranks) :]


def _may_explain(errors: list[Trouble], exited: list[Death], facts: Facts) -> list[Trouble]:
    """A traceback that may have been caught needs a failed exit to explain, or a log with no other end."""
    if exited:
        ranks = {death.rank for death in exited}
        fitting = [each for each in errors if each.rank is None or not ranks.isdisjoint((each.rank, None))]
        surest = max((each.standing for each in fitting), default=None)
        return [each for each in fitting if each.standing == surest]
    if _was_ended_from_outside(facts) or facts.of_kind("timeout", "mismatch"):
        return []
    has_peers_died = bool(facts.of_kind("lost_peer"))
    return [each for each in errors if each.standing == Standing.LIKELY or (has_peers_died and each.rank is not None)]


def _was_ended_from_outside(facts: Facts) -> bool:
    """Not if torchrun had begun to stop its workers before, which it does only when one has failed."""
    stopping = Earliest(stop.at for stop in facts.all(Stop) if stop.launcher is not None)
    told = [*(each.at for each in facts.terminations), *(each.at for each in facts.of_kind("outside"))]
    return not all(map(stopping.precedes, told))


def _without_followers(raised: list[Trouble], facts: Facts, is_any_killed: bool) -> list[Trouble]:
    """Errors of communication follow any other, and those of a rank that was being stopped, but for memory, all."""
    stopping = Earliest(stop.at for stop in facts.all(Stop))
    own = [each for each in raised if not _may_be_a_peers_doing(each, facts)]
    early = {likeness(each) for each in own if not stopping.precedes(each.at)}
    if early or is_any_killed:
        return [each for each in own if likeness(each) in early or (early and each.kind == "out_of_memory")]
    return own or raised


def _may_be_a_peers_doing(trouble: Trouble, facts: Facts) -> bool:
    """Where the file breaks off in an error of torch.distributed, the words that would tell may be missing."""
    is_cut = (trouble.at.file, trouble.at.line) in facts.cut_lines
    is_in_a_call = any(is_in_torch(frame.file, "torch.distributed") for frame in trouble.stack[-1:])
    return (is_cut and is_in_a_call) or bool(_OF_COMMUNICATION.search(trouble.text))


def explain_raised(group: list[Trouble], is_only_kind: bool, facts: Facts, quoter: Quoter) -> Finding:
    first = group[0]
    culprits, suspects = (ranks_of(group), []) if ranks_of(group) else _by_their_exits(group, is_only_kind, facts)
    is_everyone = len(culprits) == len(facts.ranks) > 1
    subject = name_ranks(culprits) if culprits else who(group)
    if is_everyone and len(culprits) > 2:
        subject = f"all {len(culprits):,} ranks"
    did = "raised" if _IS_PYTHONS.match(first.text) else "died of"
    finding = Finding(
        f"{subject} {did} {error_words(first)}{at_line(first.stack)}",
        "raised",
        culprits,
        quoter.alike([each.at for each in group]) + launchers_word({*culprits, *suspects}, facts, quoter),
        _FIND_THE_KERNEL if _OF_DEVICE.search(first.text) else _FIX_IT_FOR_ALL if is_everyone else _FIX_IT,
        RELAUNCH,
        places(group),
        suspects=suspects,
    )
    if not finding.where and (frame := first.frame):
        finding.where = [place(rank, frame) for rank in (culprits or suspects)[:MOST_EXAMPLES]]
    if first.kind == "out_of_memory":
        finding.summary = (
            f"{subject} ran out of {'GPU ' * bool(_OF_DEVICE.search(first.text))}memory{at_line(first.stack)}"
        )
        finding.cause, finding.remedy = "out_of_memory", _USE_LESS
    elif _OF_A_KILLED_WORKER.search(first.text) and (kills := facts.all(MemoryKill)):
        finding.summary += ", since the host or the job ran out of memory"
        finding.cause, finding.remedy = "out_of_memory", USE_LESS_OF_THE_HOST
        finding.evidence.append(quoter.quote(kills[0].at))
    elif _may_be_a_peers_doing(first, facts):
        finding.remedy = _CHECK_LINKS
        if not is_everyone:
            finding.culprits, finding.suspects = [], sorted({*culprits, *suspects})
    elif not is_everyone and _may_have_waited(facts):
        finding.culprits, finding.suspects = [], sorted({*culprits, *suspects})
    return finding


def _may_have_waited(facts: Facts) -> bool:
    """After NCCL's timeout a waiter can run on into any error. Peers that lost it show a job that had not hung."""
    return facts.lacks_a_beginning and len(facts.ranks) > 1 and not facts.of_kind("lost_peer")


def _by_their_exits(group: list[Trouble], is_only_kind: bool, facts: Facts) -> tuple[list[int], list[int]]:
    """Culprits and suspects. A rank that ended with no error to its name raised it, if no other error lacks a name."""
    named = set(ranks_of(facts.troubles))
    ended = ranks_of(death for death in facts.deaths if death.rank not in named and not death.is_late)
    has_victims = any(each.rank is None for each in facts.of_kind("lost_peer", "timeout"))
    if has_victims or not is_only_kind:
        return [], ended
    if len(group) >= len(facts.ranks) > 1 and group[0].stack and facts.identities.is_size_known:
        return sorted(facts.ranks - named), []
    # Of an error that most ranks had, the launcher names only the quickest. One rank may print its own twice.
    is_widespread = len(group) > max(2 * len(ended), len(facts.ranks) / 2)
    return ([], ended) if is_widespread or len(ended) > len(group) else (ended, [])
