"""Which accounts are of the same run, and still hold at its end."""

from collections.abc import Sequence
from itertools import permutations

from dbgext.analysis.accounts.account import Account
from dbgext.analysis.accounts.weighing import by_weight
from dbgext.protocol.errors import SeveralRunsError

_DAY_S = 24 * 3600.0
_LONGEST_GAP_S = _DAY_S  # A log's times have no zone.
LONGEST_JOB_S = 14 * _DAY_S  # A job can hang in silence until its time limit.
_BY_ITS_OWN_CODE = ("raised", "out_of_memory")


def set_apart(accounts: Sequence[Account]) -> dict[Account, str]:
    """Those that must not count, each with a sentence that says why. Of two that differ, one always stays."""
    apart: dict[Account, str] = {}
    for account, other in permutations(reversed(by_weight(accounts)), 2):
        if account in apart or other in apart:
            continue
        if why := _of_another_job(account, other) or _of_an_earlier_run(account, other) or _outdated(account, other):
            apart[account] = f"Left out: {account.label}, {why}. To judge that alone, name its files."
    return apart


def _of_another_job(account: Account, other: Account) -> str:
    """The lighter account is asked first, and gives way. If both jobs went wrong, nothing says which is meant."""
    if not (_is_smaller(account, other) or _is_smaller(other, account)):
        return ""
    if account.tells_of_fault and other.tells_of_fault:
        raise SeveralRunsError(
            f"These are of two jobs: {account.label} of {_size(account)} ranks, and {other.label} of {_size(other)}. "
            "Name the files of one, or a folder or glob that holds only those."
        )
    return f"of another job, with {_size(account)} ranks and not {_size(other)}"


def _is_smaller(account: Account, other: Account) -> bool:
    return account.world_size is not None and account.world_size < (other.world_size or other.fewest_ranks)


def _size(account: Account) -> str:
    return f"{account.world_size:,}" if account.world_size else f"at least {account.fewest_ranks:,}"


def _of_an_earlier_run(account: Account, other: Account) -> str:
    """Dumps stay in their folder from run to run. They count if the log blames the same rank, or shows no fault."""
    if account.culprits & other.named or (other.witness == "log" and not other.tells_of_fault):
        return ""
    return _far_older(account, other)


def _far_older(account: Account, other: Account) -> str:
    gap = other.span[0] - account.span[1] if account.span and other.span else 0.0
    longest = LONGEST_JOB_S if other.judgement.cause == "terminated" else _LONGEST_GAP_S
    return f"{gap / _DAY_S:,.1f} days older than the {other.witness}" if gap > longest else ""


def doubts_of_age(accounts: Sequence[Account]) -> list[str]:
    """Of those that count."""
    return [
        f"Perhaps of an earlier run: {account.label}, {older}. To judge either alone, name its files."
        for account, other in permutations(accounts, 2)
        if account.tells_of_fault and (older := _far_older(account, other))
    ]


def _outdated(account: Account, other: Account) -> str:
    """A snapshot shows a moment, and what looked like a hang may have been a long pause."""
    if not account.is_of_running_job or not account.tells_of_fault or account.named & other.named:
        return ""
    is_later = account.span and other.span and other.span[1] > account.span[1]
    return f"since the job went on after it ({account.clause})" if is_later and _shows_progress(other) else ""


def _shows_progress(account: Account) -> bool:
    """A timeout, a signal and a time limit come to a job that stands still, too."""
    if account.witness == "dumps":
        return account.state == "healthy" or bool(account.culprits)
    return account.state == "finished" or (account.state == "failed" and account.judgement.cause in _BY_ITS_OWN_CODE)
