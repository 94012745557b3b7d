"""Which account leads, which contradicts it, and whom they leave in doubt together."""

from collections.abc import Sequence
from enum import IntEnum, auto

from dbgext.analysis.accounts.account import Account, Witness

_BY_DETAIL: tuple[Witness, ...] = ("snapshot", "dumps", "log", "traces")
_CULPRIT_WAITS_TOO = ("mismatch", "deadlock", "device")


class _Weight(IntEnum):
    """Each explains those below it, or matters more."""

    OWN_FAILURE = auto()
    HANG_WITH_CULPRIT = auto()
    HANG = auto()
    DIVERGED = auto()
    END_FROM_OUTSIDE = auto()
    WAIT_WITH_SUSPECTS = auto()
    SLOW = auto()
    NO_FAULT_IN_DUMPS = auto()  # They are written last, and hold more than a log.
    FINISHED = auto()
    HEALTHY = auto()
    NOTHING = auto()


def by_weight(accounts: Sequence[Account]) -> list[Account]:
    doubted = in_doubt(accounts)
    return sorted(accounts, key=lambda a: (_weight(a), not a.suspects & doubted, _BY_DETAIL.index(a.witness)))


def _weight(account: Account) -> _Weight:
    # A mismatch that aborts is the same fault as one that hangs, and the recorders show it better than a log.
    if account.state == "failed" and account.judgement.cause != "mismatch":
        return _Weight.OWN_FAILURE if account.culprits else _Weight.END_FROM_OUTSIDE
    if account.state in ("hung", "failed"):
        return _Weight.HANG_WITH_CULPRIT if account.culprits else _Weight.HANG
    if account.state == "diverged":
        return _Weight.DIVERGED
    if account.tells_of_fault:
        return _Weight.WAIT_WITH_SUSPECTS
    if account.state == "slow":
        return _Weight.SLOW
    if account.witness == "dumps":
        return _Weight.NO_FAULT_IN_DUMPS
    return {"finished": _Weight.FINISHED, "healthy": _Weight.HEALTHY}.get(account.state, _Weight.NOTHING)


def contradicts(other: Account, lead: Account) -> bool:
    """Whether both tell of a fault, and no rank fits both."""
    if not (lead.tells_of_fault and other.tells_of_fault and lead.culprits):
        return False
    if lead.culprits & other.named or other.culprits & lead.named:
        return False
    if lead.state == "failed" and other.state != "failed":  # Others may stop short once a rank has died.
        return bool(other.culprits) and lead.culprits <= other.waiting
    if other.culprits and other.state != "unknown":  # That is a glimpse, such as NCCL's counts of a job that moves.
        return not _is_only_silent(other, lead)
    return lead.state == "hung" and bool(other.suspects) and _shows_waiting(other, lead)


def _shows_waiting(other: Account, lead: Account) -> bool:
    """The lead's culprits. A log of timeouts suspects each silent rank, so the rest that it knows of have waited."""
    if other.witness == "log" and other.judgement.cause == "absent":
        return lead.judgement.cause == "absent" and max(lead.culprits) < other.fewest_ranks
    return lead.culprits <= other.waiting


def _is_only_silent(other: Account, lead: Account) -> bool:
    """Where the culprit waits too, it times out like the rest. A log then blames whoever was ended before its turn."""
    is_silence = other.witness == "log" and other.judgement.cause == "absent"
    return is_silence and lead.judgement.cause in _CULPRIT_WAITS_TOO and other.culprits <= lead.waiting


def in_doubt(accounts: Sequence[Account]) -> set[int]:
    """The suspects of each account that has any, less the ranks that one of them shows to wait for another."""
    faulty = [account for account in accounts if account.tells_of_fault]
    doubts = [account.suspects for account in faulty if account.suspects]
    if not doubts or any(account.judgement.cause == "mismatch" for account in faulty):  # Its sides wait, too.
        return set()
    return set.intersection(*doubts).difference(*(account.waiting for account in faulty))


def by_elimination(accounts: Sequence[Account]) -> int | None:
    """The one rank that is left, where a log shows a timeout and the recorders show who waited."""
    doubted = in_doubt(accounts)
    log = next((account for account in accounts if account.witness == "log" and account.state == "hung"), None)
    records = [account for account in accounts if account.witness != "log" and account.waiting]
    if len(doubted) != 1 or not log or not records:
        return None
    # A log that doubts nearly all ranks, as one of rank 0 alone does, agrees with anything.
    log_tells = log.suspects == doubted or all(record.suspects != doubted for record in records)
    return min(doubted) if log_tells else None
