"""The text in which RAS answers before NCCL 2.28.7. It is written for people, and names only ranks that stand out.

    #0-0 (27a079b828ff1a75) MISMATCH
      Communicator ranks have different AllReduce operation counts
      6 ranks have launched up to operation 50
      2 ranks have launched up to operation 49
      Rank 3 -- GPU 3 managed by process 4075 on node 10.0.0.1
      Rank 4 -- GPU 0 managed by process 3112 on node 10.0.0.2

Operations whose counts agree are left out, so the sums are good only for comparing the members of one communicator.
"""

import re
from dataclasses import dataclass, field

from dbgext.protocol.messages.devices import Communicator, Member

_GROUP = re.compile(r"^ *(\d+) +\d+ +\d+ +[\d-]+ +(\d+) +\d+ +[A-Z]+ ", re.MULTILINE)  # Its number, and ranks per comm.
_SECTION = re.compile(r"^#(\d+)-(\d+) \((\w+)\) (\w+)$", re.MULTILINE)
_COUNTS = re.compile(r"Communicator ranks have different \w+ operation counts")
_LAUNCHED = r"(?:launched up to operation (?P<launched>\d+)|not launched any operations)"
_SEVERAL = re.compile(rf"(?P<count>\d+) ranks have {_LAUNCHED}")
_ALONE = re.compile(rf"Rank \d+ has {_LAUNCHED}")
_PROCESS = re.compile(r"Rank (\d+) .* managed by process (\d+) on node (\S+)")
_TROUBLES = {"INCOMPLETE": "unresponsive", "ERROR": "failed"}


@dataclass
class _Level:
    """The members that have launched one operation equally often."""

    launched: int
    count: int
    named: set[int] = field(default_factory=set)


@dataclass
class _Account:
    """All that the sections say of one communicator, by the members' ranks in it."""

    hash: str
    size: int
    processes: dict[int, tuple[str, int]] = field(default_factory=dict)
    troubles: dict[int, str] = field(default_factory=dict)
    operations: list[list[_Level]] = field(default_factory=list)

    def read_troubles(self, text: str, trouble: str) -> None:
        for line in text.splitlines():
            if (rank := self._note_process(line)) is not None:
                self.troubles[rank] = trouble

    def read_counts(self, text: str) -> None:
        levels: list[_Level] = []
        for line in text.splitlines():
            if several := _SEVERAL.search(line):
                levels.append(_Level(int(several["launched"] or 0), int(several["count"])))
            elif alone := _ALONE.search(line):
                levels.append(_Level(int(alone["launched"] or 0), 1))
            if levels and (rank := self._note_process(line)) is not None:
                levels[-1].named.add(rank)
        self.operations.append(levels)

    def communicator(self) -> Communicator:
        members: list[Member] = [
            (rank, address, pid, self._launched(rank), self.troubles.get(rank, ""))
            for rank, (address, pid) in sorted(self.processes.items())
        ]
        return {"hash": self.hash, "size": self.size, "members": members, "others_launched": self._launched(None)}

    def _note_process(self, line: str) -> int | None:
        if not (found := _PROCESS.match(line.strip())):
            return None
        self.processes[int(found[1])] = found[3], int(found[2])
        return int(found[1])

    def _launched(self, rank: int | None) -> int | None:
        """None for `rank` stands for any member that is not named."""
        if not self.operations or (rank is not None and self.troubles.get(rank) == "unresponsive"):
            return None
        total = 0
        for levels in self.operations:
            level = next((each for each in levels if rank in each.named), None) or self._level_of_unnamed(levels)
            if level is None:
                return None
            total += level.launched
        return total

    def _level_of_unnamed(self, levels: list[_Level]) -> _Level | None:
        """Only if there is just one, and every member is accounted for."""
        silent = list(self.troubles.values()).count("unresponsive")
        unnamed = [level for level in levels if len(level.named) < level.count]
        is_everyone = sum(level.count for level in levels) + silent == self.size
        return unnamed[0] if len(unnamed) == 1 and is_everyone else None


def parse(answer: str) -> list[Communicator]:
    sizes = {group: int(size) for group, size in _GROUP.findall(answer)}
    accounts: dict[tuple[str, str], _Account] = {}
    headings = list(_SECTION.finditer(answer))
    ends = [heading.start() for heading in headings[1:]] + [len(answer)]
    for heading, end in zip(headings, ends, strict=False):
        group, number, digits, kind = heading.groups()
        account = accounts.setdefault((group, number), _Account(digits, sizes[group]))
        text = answer[heading.end() : end]
        if kind in _TROUBLES:
            account.read_troubles(text, _TROUBLES[kind])
        for counts in _COUNTS.split(text)[1:]:
            account.read_counts(counts)
    return [account.communicator() for account in accounts.values()]
