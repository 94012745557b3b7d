"""Step 2: stages that differ on the number of transfers. One has gone on to something else, and its peer has not."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from dbgext.analysis.hangs.facts import Facts, Strength
from dbgext.analysis.hangs.operations import Operation
from dbgext.tables.calls import OTHER_END
from dbgext.tables.rows import EntryRow, TransferCountRow, rows

_BLOCKS_COMPARED = 3


@dataclass(frozen=True, eq=False)
class Shortfall:
    transfer: Operation  # It waits for the peer,
    instead: Operation  # which is in this collective, or in another transfer.
    posted: int
    matched: int  # By the peer.

    @property
    def entry(self) -> EntryRow:
        return self.transfer.entry

    @property
    def ends(self) -> tuple[int, int]:
        return self.entry.rank, self.entry.peer


def find_shortfalls(facts: Facts, operations: list[Operation]) -> list[Shortfall]:
    """On links that have worked before. On a new one it may as well be the order of the two calls that is wrong."""
    needed = [operation for operation in operations if operation.strength > Strength.LOOSE]
    transfers = [each for each in needed if each.kind == "transfer" and each.missing == {each.entry.peer}]
    if not transfers:
        return []
    standing_in: dict[int, list[Operation]] = {}
    for operation in (each for each in needed if each.kind in ("collective", "transfer")):
        for wait in (wait for wait in operation.waits if wait.strength > Strength.LOOSE):
            standing_in.setdefault(wait.rank, []).append(operation)
    counts = {row[:4]: row.posted for row in rows(facts.look.transfer_counts, TransferCountRow)}
    found = []
    for transfer in transfers:
        entry = transfer.entry
        instead = next((each for each in standing_in.get(entry.peer, []) if entry.rank in each.awaited), None)
        posted = counts.get((entry.rank, entry.group, entry.op, entry.peer), 0)
        matched = counts.get((entry.peer, entry.group, OTHER_END[entry.op], entry.rank), 0)
        if instead and 0 < matched < posted:
            found.append(Shortfall(transfer, instead, posted, matched))
    return found


def broke_its_pattern(facts: Facts, shortfall: Shortfall) -> bool:
    """Of two stages that wait for each other, whether the short one alone has changed its number of microbatches.

    Only where they go in equal blocks. Where they interleave, one that is left out looks like two in the wrong order.
    """
    waiting, short = (_blocks(facts, *ends) for ends in (shortfall.ends, shortfall.ends[::-1]))
    usual = set(waiting[-_BLOCKS_COMPARED - 1 : -1])
    if len(waiting) <= _BLOCKS_COMPARED or len(usual) > 1 or usual == {1} or len(short) < 2:
        return False
    return waiting[-1] <= min(usual) and (short[-2] != min(usual) or short[-1] > min(usual))


def _blocks(facts: Facts, rank: int, peer: int) -> list[int]:
    """The lengths of its runs of sends and of receives, with what is pending."""
    entries = facts.look.entries
    own = entries[(entries["rank"] == rank) & (entries["peer"] == peer)].sort_values("created", kind="stable")
    return [len(list(run)) for _, run in groupby(own["op"])]


def out_of_line(facts: Facts, operations: list[Operation], shortfalls: list[Shortfall]) -> set[int]:
    """The short side may have skipped a step, or the other may have begun one too many. The other stages decide."""
    disputes = Counter(rank for pair in {frozenset(each.ends) for each in shortfalls} for rank in pair)
    in_transfers = {op.entry.rank for op in operations if op.kind == "transfer" and op.strength > Strength.LOOSE}
    links: dict[int, list[TransferCountRow]] = {}
    for row in rows(facts.look.transfer_counts, TransferCountRow):
        links.setdefault(row.rank, []).append(row)

    def weights(shortfall: Shortfall) -> dict[int, tuple[int, int]]:
        """A stage at odds with both its neighbours weighs most, and then the one that fewer agree with."""
        ahead, short = shortfall.ends
        counts = {rank: {row.posted for row in links[rank]} for rank in _pipeline_of(ahead, links)}
        stopped = {rank for rank in counts.keys() - in_transfers if shortfall.matched in counts[rank]}
        went_on = {
            rank
            for rank in counts.keys() - stopped
            if rank in in_transfers or any(shortfall.posted <= count <= 2 * shortfall.matched for count in counts[rank])
        }
        return {ahead: (disputes[ahead], len(stopped)), short: (disputes[short], len(went_on))}

    weighed = map(weights, shortfalls)
    return {rank for ends in weighed for rank, weight in ends.items() if weight == max(ends.values())}


def _pipeline_of(rank: int, links: dict[int, list[TransferCountRow]]) -> set[int]:
    found = frontier = {rank}
    while frontier:
        frontier = {row.peer for each in frontier for row in links[each] if row.peer in links} - found
        found = found | frontier
    return found
