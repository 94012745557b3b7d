"""Step 2: stages that disagree on how many transfers there are. One has gone on to a collective, and its peer has not."""

from dataclasses import dataclass

from dbgext.analysis.hangs.facts import Facts, Strength
from dbgext.analysis.hangs.operations import Operation
from dbgext.tables.calls import OTHER_END
from dbgext.tables.rows import EntryRow, TransferCountRow, rows


@dataclass(frozen=True, eq=False)
class Shortfall:
    transfer: Operation  # It waits for the peer,
    collective: Operation  # which is here instead.
    posted: int
    matched: int  # By the peer.

    @property
    def entry(self) -> EntryRow:
        return self.transfer.entry


def find_shortfalls(facts: Facts, operations: list[Operation]) -> list[Shortfall]:
    """On links that have worked before. On a new one it may as well be the order of the two calls that is wrong."""
    needed = [operation for operation in operations if operation.strength > Strength.LOOSE]
    transfers = [each for each in needed if each.kind == "transfer" and each.missing == {each.entry.peer}]
    if not transfers:
        return []
    standing_in = {
        wait.rank: operation
        for operation in needed
        if operation.kind == "collective"
        for wait in operation.waits
        if wait.strength > Strength.LOOSE
    }
    counts = {row[:4]: row.posted for row in rows(facts.look.transfer_counts, TransferCountRow)}
    found = []
    for transfer in transfers:
        entry, collective = transfer.entry, standing_in.get(transfer.entry.peer)
        posted = counts.get((entry.rank, entry.group, entry.op, entry.peer), 0)
        matched = counts.get((entry.peer, entry.group, OTHER_END[entry.op], entry.rank), 0)
        if collective and entry.rank in collective.awaited and 0 < matched < posted:
            found.append(Shortfall(transfer, collective, posted, matched))
    return found


def out_of_line(facts: Facts, shortfalls: list[Shortfall]) -> set[int]:
    """A stage that disagrees with several neighbours; or the smaller part of a pipeline that one link divides."""
    import networkx as nx  # It takes a tenth of a second.

    disputed: nx.Graph[int] = nx.Graph([(each.entry.rank, each.entry.peer) for each in shortfalls])
    counts = facts.look.transfer_counts
    agreeing: nx.Graph[int] = nx.Graph()
    agreeing.add_nodes_from(disputed)
    links = zip(counts["rank"].tolist(), counts["peer"].tolist(), strict=True)
    agreeing.add_edges_from((rank, peer) for rank, peer in links if peer >= 0 and not disputed.has_edge(rank, peer))
    size = {rank: len(part) for part in nx.connected_components(agreeing) for rank in part}

    def weight(rank: int) -> tuple[int, int]:
        return len(disputed[rank]), -size[rank]

    return {rank for link in disputed.edges for rank in link if weight(rank) == max(map(weight, link))}
