"""Which global rank a line is about, and how many ranks the job has.

Logs name a process by its global rank, its rank on its node, its task or its pid. Lines that give two names at once
join them. A process that cannot be told for certain has no rank.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from dbgext.tables.logs.events import Error, Event, Exit, GiveUp, Introduction, Log, Quote, Size, Start, Stop, Who

_Node: TypeAlias = tuple[str, int | None, str]  # Several, if they write to one file with no label.
_USUAL_PER_NODE = 8
_MOST_RANKS = 1 << 20


class Identities:
    def __init__(self, logs: list[Log]) -> None:
        self._place_of = {log.name: log.folder or log.name for log in logs}
        events = [event for log in logs for event in log.events]
        named = list(dict.fromkeys(self._names_in(events)))
        sizes = [event for event in events if isinstance(event, Size)]
        self._first_ranks: dict[_Node, set[int]] = defaultdict(set)
        self._by_pid: dict[tuple[_Node, int], Who] = {}
        for node, who in named:
            if who.rank is not None and who.local is not None:
                self._first_ranks[node].add(who.rank - who.local)
            if who.pid is not None and (who.rank is not None or who.local is not None):
                self._by_pid[node, who.pid] = self._fuller(who, self._by_pid.get((node, who.pid)))
        workers = self._workers(events)
        per_node = max([0, *(size.per_node for size in sizes)])
        nodes = max([0, *(size.nodes for size in sizes)])
        stated = max([per_node * max(nodes, 1), *(size.ranks for size in sizes)])
        highest = max([stated - 1, *(who.rank for _, who in named if who.rank is not None)])
        self.tasks_are_ranks = self._are_tasks_ranks(events, named)
        fits_one_node = highest < max([_USUAL_PER_NODE, per_node, *workers.values()])
        self.has_one_node = nodes <= 1 and fits_one_node and not self._shows_other_nodes(events)
        counted = max((min(self._first_ranks.get(node) or {0}) + count for node, count in workers.items()), default=0)
        mentioned = {rank for node, who in named if (rank := self._rank(node, who)) is not None}
        self.world_size = min(max(stated, counted, max(mentioned, default=-1) + 1), _MOST_RANKS)
        self.is_size_stated = stated >= self.world_size > 0
        self.is_size_known = self.is_size_stated or counted >= self.world_size > 0
        self.shown = self._shown(events, mentioned, workers)

    def rank(self, at: Quote, who: Who | None = None) -> int | None:
        """Of the one who speaks, or of another that the line names."""
        who = who or at.speaker
        return self._rank(self._node(at, who), who)

    def rank_with_pid(self, pid: int) -> int | None:
        """For a tool that does not say on which node."""
        ranks = {self._rank(node, who) for (node, known), who in self._by_pid.items() if known == pid}
        return ranks.pop() if len(ranks) == 1 else None

    def _rank(self, node: _Node, who: Who) -> int | None:
        if who.rank is None and who.pid is not None:
            # Ray names a worker's host in some lines and not in others.
            who = self._by_pid.get((node, who.pid)) or self._by_pid.get(((node[0], None, ""), who.pid), who)
        if who.rank is not None:
            return who.rank
        if who.local is None:
            return who.task if self.tasks_are_ranks else None
        firsts = self._first_ranks.get(node) or ({0} if self.has_one_node else set())
        return min(firsts) + who.local if len(firsts) == 1 else None

    def _shown(self, events: list[Event], mentioned: set[int], workers: dict[_Node, int]) -> set[int]:
        """The ranks whose errors the logs would hold: all of a launcher's, unless it tags each and may filter them."""
        if any(event.at.speaker.local is not None for event in events):
            return {rank for event in events if (rank := self.rank(event.at)) is not None}
        firsts = {node: self._rank(node, Who(local=0)) for node in workers}
        return mentioned.union(
            *(range(first, first + workers[node]) for node, first in firsts.items() if first is not None)
        )

    def _node(self, at: Quote, who: Who) -> _Node:
        return self._place_of[at.file], who.task, who.origin

    def _names_in(self, events: list[Event]) -> Iterator[tuple[_Node, Who]]:
        for event in events:
            yield self._node(event.at, event.at.speaker), event.at.speaker
            if isinstance(event, Error | Exit | Introduction):
                yield self._node(event.at, event.who), event.who

    @staticmethod
    def _fuller(who: Who, known: Who | None) -> Who:
        return known if known and known.rank is not None else who

    def _workers(self, events: list[Event]) -> dict[_Node, int]:
        """A launcher names each of its workers as it ends: those that failed, and those that it stops."""
        pids: dict[_Node, set[int]] = defaultdict(set)
        for event in events:
            pid = (
                event.pid
                if isinstance(event, Stop)
                else event.who.pid
                if isinstance(event, Exit) and event.code
                else None
            )
            if pid is not None:
                pids[self._node(event.at, event.at.speaker)].add(pid)
        return {node: len(each) for node, each in pids.items()}

    def _shows_other_nodes(self, events: list[Event]) -> bool:
        exits = [event for event in events if isinstance(event, Exit)]
        launchers = {(self._node(each.at, each.who), each.launcher) for each in exits if each.launcher is not None}
        hosts = {each.host.partition(".")[0] for each in exits if each.host and each.who.pid is None}
        origins = {event.at.speaker.origin for event in events} - {""}
        is_offset = any(firsts != {0} for firsts in self._first_ranks.values())
        return is_offset or max(len(launchers), len(hosts), len(origins)) > 1

    @staticmethod
    def _are_tasks_ranks(events: list[Event], named: list[tuple[_Node, Who]]) -> bool:
        """Not if they run a launcher, and one task alone must have started the other ranks itself."""
        if any(isinstance(each, Start | GiveUp) or (isinstance(each, Stop) and each.pid) for each in events):
            return False
        tasks = [who for _, who in named if who.task is not None]
        agree = all(who.local is None and who.rank in (None, who.task) for who in tasks)
        return agree and any(who.task for who in tasks)
