"""Ranks that ended with no error to show for it: of a signal, or with a status."""

from collections.abc import Collection

from dbgext.analysis.explain.findings import Finding, place, verb
from dbgext.analysis.logs.facts import Death, Facts, ranks_of
from dbgext.analysis.logs.words import RELAUNCH, Quoter, at_line
from dbgext.protocol.places import Stack, own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.logs.events import Crash, Exit, MemoryKill, Stood
from dbgext.tables.signals import Signal, signal_name

USE_LESS_OF_THE_HOST = "Give the job more host memory, or use less: fewer DataLoader workers, or less prefetching."
_BY_SIGNAL = {
    -Signal.SIGKILL: "The log does not say who killed it. If it was the kernel, for lack of memory, dmesg there does.",
    -Signal.SIGTERM: "Find who sent the signal: it was not the launcher.",
    -Signal.SIGBUS: "A full /dev/shm is the usual cause. Give the container more shared memory.",
}
_ENDS_OF_A_WAITER = (-Signal.SIGABRT, -Signal.SIGSEGV)  # As NCCL's watchdog takes it down.
_AFTER_A_CRASH = "Native code crashed. With PYTHONFAULTHANDLER=1 the rank prints its stack as it does."
_AFTER_AN_EXIT = "Look at what that rank printed last. A filter or a redirection may have hidden its error."


def killed_of_their_own(unexplained: list[Death], facts: Facts) -> list[Death]:
    """The deaths by a signal that are nobody's doing in the job."""
    victims = set(ranks_of(facts.of_kind("lost_peer")))
    # A large process takes a while to die, so that its peers can fail first.
    only_victims_were_prompt = all(death.is_late or death.rank in victims for death in facts.deaths)
    has_nameless_error = any(each.rank is None for each in facts.troubles)
    has_timeout = bool(facts.of_kind("timeout"))

    def is_own(death: Death) -> bool:
        if death.code is None:  # Ray reports a death sooner than it passes on what the worker printed.
            return not has_timeout
        if death.code == -Signal.SIGABRT:  # C++ aborts over an error, and prints that with no tag of a rank.
            return not death.is_late and not has_nameless_error
        if death.code in (-Signal.SIGTERM, -Signal.SIGINT, -Signal.SIGHUP):  # These usually come to the whole job.
            is_alone = len(facts.deaths) == 1 < len(facts.ranks) and not facts.of_kind("outside")
            return is_alone and not facts.terminations
        return not death.is_late or (bool(victims) and only_victims_were_prompt)

    return [death for death in unexplained if death.is_by_signal and is_own(death)]


def exited_of_their_own(unexplained: list[Death], facts: Facts) -> list[Death]:
    """An error with no rank may be that of any of them, and a timeout that of a rank whose output is hidden."""
    has_nameless_victim = any(each.rank is None for each in facts.of_kind("lost_peer"))
    if has_nameless_victim or facts.of_kind("timeout", "mismatch", "outside"):
        return []
    return [death for death in unexplained if not death.is_by_signal and not death.is_late]


def launchers_word(ranks: Collection[int], facts: Facts, quoter: Quoter) -> list[str]:
    """On how the first of these ended. torchrun's first line has the local rank, and its summary the global one."""
    death = next((each for each in facts.deaths if each.rank in ranks), None)
    if not death:
        return []
    entries = [each.at for each in facts.all(Exit) if each.who.rank == death.rank]
    return [quoter.quote(at) for at in dict.fromkeys([death.at, *entries[:1]])]


def explain_killed(deaths: list[Death], facts: Facts, quoter: Quoter) -> Finding:
    ranks, code = ranks_of(deaths), deaths[0].code
    stacks = _stacks_of(ranks, facts)
    was = verb(ranks or [None], "was", "were")
    how = "died, and the log does not say of what" if code is None else f"{was} killed by {signal_name(-code)}"
    evidence = [*quoter.alike([death.at for death in deaths]), *launchers_word(ranks, facts, quoter)]
    crashes = [quoter.quote(each.at) for each in facts.all(Crash)[-1:] if code != -Signal.SIGKILL]
    finding = Finding(
        f"{_subject(deaths)} {how}{at_line(next(iter(stacks.values()), ()))}",
        "killed",
        ranks,
        [*dict.fromkeys(evidence), *crashes, *quoter.last_output(facts, deaths[0].at)],
        _BY_SIGNAL.get(code or -Signal.SIGKILL, _AFTER_A_CRASH),
        RELAUNCH,
        [place(rank, frame) for rank, stack in stacks.items() if (frame := own_frame(stack))],
    )
    if not ranks and (victims := ranks_of(facts.of_kind("lost_peer"))):
        finding.suspects = sorted(facts.ranks.difference(victims))
    if code in _ENDS_OF_A_WAITER and facts.lacks_a_beginning:
        finding.summary += ", perhaps after a timeout that the log does not reach back to"
        finding.culprits, finding.suspects = [], finding.suspects or ranks
    pids = {None, *(death.who.pid for death in deaths)}
    kills = [each for each in facts.all(MemoryKill) if each.pid in pids]
    if kills and code in (-Signal.SIGKILL, None):
        finding.summary = f"{_subject(deaths)} {was} killed, since the host or the job ran out of memory"
        finding.cause, finding.remedy = "out_of_memory", USE_LESS_OF_THE_HOST
        finding.evidence.append(quoter.quote(kills[0].at))
    return finding


def explain_exited(deaths: list[Death], facts: Facts, quoter: Quoter) -> Finding:
    """Status 1 is also that of a victim whose error is hidden. That is ruled out if the other victims' are shown."""
    ranks = ranks_of(deaths)
    would_be_shown = bool(facts.of_kind("lost_peer")) and facts.identities.shown.issuperset(ranks)
    would_be_shown &= not facts.lacks_a_beginning
    is_alone = len(facts.ranks) == 1 and not facts.lacks_a_beginning
    is_no_victim = deaths[0].code != 1 or would_be_shown or is_alone
    is_first = len(deaths) == 1 and facts.identities.has_one_node and is_no_victim
    return Finding(
        f"{_subject(deaths)} exited with status {deaths[0].code}, and the log does not show why",
        "raised",
        ranks if is_first else [],
        quoter.alike([death.at for death in deaths]) + quoter.last_output(facts, deaths[0].at),
        _AFTER_AN_EXIT,
        RELAUNCH,
        suspects=[] if is_first else ranks,
    )


def crash(facts: Facts, quoter: Quoter) -> Finding | None:
    """With no launcher's word, only the end of the log shows that the job did not go on."""
    if not (crashes := [each for each in facts.all(Crash) if facts.is_near_the_end(each.at)]):
        return None
    stack = next((each.stack for each in reversed(facts.all(Stood))), ())
    return Finding(
        f"a process crashed: {crashes[0].how}{at_line(stack)}",
        "killed",
        evidence=quoter.alike([each.at for each in crashes]),
        remedy=_AFTER_A_CRASH,
        next_step=RELAUNCH,
        suspects=sorted({rank for each in crashes if (rank := facts.identities.rank(each.at)) is not None}),
    )


def _stacks_of(ranks: list[int], facts: Facts) -> dict[int, Stack]:
    """faulthandler's stack has no tag, so it is a rank's only if no other crashed."""
    dumps = facts.all(Stood)
    if len(ranks) == len(dumps) == 1 and not facts.stacks:
        return {ranks[0]: dumps[0].stack}
    return {rank: facts.stacks[rank] for rank in ranks if rank in facts.stacks}


def _subject(deaths: list[Death]) -> str:
    if ranks := ranks_of(deaths):
        return name_ranks(ranks)
    local = deaths[0].who.local
    return "a process" if local is None else f"local rank {local} of one node"
