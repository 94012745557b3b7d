"""The leading account's verdict, with what the others add to it."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dbgext.analysis.accounts.account import Account
from dbgext.analysis.accounts.runs import doubts_of_age, set_apart
from dbgext.analysis.accounts.weighing import by_elimination, by_weight, contradicts, in_doubt
from dbgext.analysis.explain.findings import MOST_LINES, Finding, Where, sentence, verb
from dbgext.analysis.explain.judgement import Judgement
from dbgext.protocol.ranksets import name_ranks


@dataclass(frozen=True)
class Combined:
    judgement: Judgement
    rests_on: list[Account]
    notes: list[str]


def combine(accounts: Sequence[Account]) -> Combined:
    """Raises SeveralRunsError for the faults of two jobs. The accounts stay as they are."""
    apart = set_apart(accounts)
    lead, *rest = by_weight([account for account in accounts if account not in apart])
    others = [account for account in rest if account.tells_of_fault or account.state == "slow"]
    if rivals := [account for account in others if contradicts(account, lead)]:
        judgement = _undecided([lead, *rivals])
    else:
        judgement = _starting_from(lead, others)
    for other in others:
        if other.state == "slow":
            _add_pace(judgement, other)
        elif not rivals:
            _add_fault(judgement, other)
    if lead.is_of_running_job and any(other.state in ("hung", "failed") for other in others):
        _put_in_the_past(judgement)
    if faulty := [account for account in apart if account.tells_of_fault]:
        judgement.summary += f" This leaves out an earlier fault, in the {faulty[0].witness}."
    silent = [
        f"Also read: {account.label}. By that alone, {account.clause}." for account in rest if account not in others
    ]
    # A log's outlook says what it cannot show, and which other jobs' logs were beside it.
    of_logs = [account.judgement.outlook for account in rest if account.witness == "log"]
    notes = [*apart.values(), *doubts_of_age([lead, *rest]), *silent, *filter(None, of_logs)]
    return Combined(judgement, [lead, *others], notes)


def _starting_from(lead: Account, others: list[Account]) -> Judgement:
    judgement, accounts = copy.deepcopy(lead.judgement), [lead, *others]
    faulty = [account for account in accounts if account.tells_of_fault]
    if lead.culprits or len(faulty) < 2:
        return judgement
    if (rank := by_elimination(accounts)) is not None:
        return _absent(rank, lead, faulty)
    if (doubted := in_doubt(accounts)) and doubted != lead.suspects:
        for finding in judgement.findings:
            finding.suspects = []
        judgement.findings[0].suspects = sorted(doubted)
        telling = [account for account in faulty if account.suspects or account.waiting]
        judgement.summary += f" By {_names(telling)}, {name_ranks(doubted)} may be at fault."
    return judgement


def _absent(rank: int, lead: Account, faulty: list[Account]) -> Judgement:
    clause = f"the others waited for rank {rank}, the only rank that {_names(faulty)} leave unaccounted for"
    finding = Finding(clause, "startup" if lead.judgement.cause == "startup" else "absent", [rank], _quoted(lead))
    finding.remedy = "Read that rank's own output. Under `dbgext run`, its stack would show what it did instead."
    finding.where = _lines(lead, [rank])
    return Judgement("hung", f"HUNG: {clause}.", [finding])


def _undecided(sides: list[Account]) -> Judgement:
    points = [f"{name_ranks(side.culprits or side.suspects)} by the {side.witness}" for side in sides]
    clause = f"the files contradict each other: the fault lies with {', but with '.join(points)}"
    finding = Finding(
        clause,
        evidence=[line for side in sides for line in _quoted(side)],
        remedy="They may be of different runs. Name the files of one kind to get their own verdict.",
        suspects=sorted({rank for side in sides for rank in side.culprits or side.suspects}),
    )
    return Judgement(sides[0].state, f"{sides[0].state.upper()}: {clause}.", [finding])


def _add_fault(judgement: Judgement, other: Account) -> None:
    first = judgement.findings[0]
    first.evidence += _quoted(other)
    if confirmed := sorted(other.culprits.intersection(judgement.suspects)):
        clause = f"by the {other.witness}, {name_ranks(confirmed)} {verb(confirmed, 'is', 'are')} at fault"
        judgement.findings.append(Finding(clause, other.judgement.cause, confirmed))
        judgement.summary += f" {sentence(clause)}"
    # Once a rank has died, another that stopped short may only have been ended for it.
    if judgement.state == "failed" and other.culprits:
        first.suspects = sorted(other.culprits.union(first.suspects).difference(judgement.culprits))
    for finding in judgement.findings:
        finding.where = _at_most(finding.where + _lines(other, finding.culprits))
    awaited = {rank for arrow in other.judgement.arrows if arrow.depth == 0 for rank in arrow.awaited}
    if not judgement.arrows and awaited and awaited <= set(judgement.culprits):
        judgement.arrows = list(other.judgement.arrows)


def _put_in_the_past(judgement: Judgement) -> None:
    """A snapshot speaks of a job that still runs."""
    judgement.outlook = ""
    for finding in judgement.findings:
        finding.next_step = re.sub(r"%dist_pdb --ranks?", "%dist_stacks --ranks", finding.next_step)


def _add_pace(judgement: Judgement, other: Account) -> None:
    """A straggler is worth knowing of, but is not why the job stopped."""
    for finding in other.judgement.findings[:1]:
        clause = f"also, by the {other.witness}, {finding.summary}"
        judgement.findings.append(replace(finding, summary=clause, cause=None, culprits=[], where=[]))


def _quoted(account: Account) -> list[str]:
    evidence = [line for finding in account.judgement.findings[:1] for line in finding.evidence]
    return [f"by the {account.witness} alone, {account.clause}", *evidence]


def _lines(account: Account, ranks: Sequence[int]) -> list[Where]:
    wanted = set(ranks)
    return [line for finding in account.judgement.findings for line in finding.where if line["rank"] in wanted]


def _at_most(lines: list[Where]) -> list[Where]:
    by_rank: dict[int, dict[tuple[str, int], Where]] = {}
    for line in lines:
        by_rank.setdefault(line["rank"], {}).setdefault((line["file"], line["line"]), line)
    return [line for distinct in by_rank.values() for line in list(distinct.values())[:MOST_LINES]]


def _names(accounts: list[Account]) -> str:
    return " and ".join(f"the {account.witness}" for account in accounts)
