"""Which ranks of the job the members of NCCL's communicators are.

NCCL names a member by its place in the communicator, its host's address and its pid. A pid alone will not do: in
containers, every host has the same ones. A member that cannot be told for certain is left out.
"""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from dbgext.protocol.messages.devices import Communicator, DevicesReply
from dbgext.protocol.replies import Replies
from dbgext.tables.look import Look

_Process: TypeAlias = tuple[str, int]  # An address and a pid.
_UNKNOWN_PID = -1


class KnownMember(NamedTuple):
    rank: int
    launched: int | None
    trouble: str


class Identities:
    def __init__(self, look: Look, replies: Replies[DevicesReply]) -> None:
        self._look, self._replies = look, replies
        self._pid_of = look.pids | {answer.rank: answer.pid for answer in replies.answers if answer.pid is not None}
        self._knows_all_pids = len(self._pid_of) >= look.size
        self._ranks_with: dict[int, list[int]] = defaultdict(list)
        for rank, pid in self._pid_of.items():
            self._ranks_with[pid].append(rank)
        self._groups = {look.members_of(key) for key, group in look.group.items() if group.members_known}
        self._groups.add(tuple(range(look.size)))

    def communicators(self) -> list[tuple[Communicator, list[KnownMember]]]:
        """From the first answer that is of this job."""
        for answer in self._replies.answers:
            if self._is_of_this_job(listed := answer.body.get("communicators", [])):
                # Each later way of telling is surer than the one before.
                ranks = self._by_pid(listed) | self._by_place(listed) | self._by_address()
                return [(each, self._members(each, ranks)) for each in listed]
        return []

    def _is_of_this_job(self, listed: list[Communicator]) -> bool:
        pids = {pid for each in listed for _, pid in _processes(each).values()}
        ours = pids & self._ranks_with.keys()
        return bool(ours) and (ours == pids or not self._knows_all_pids)

    def _by_pid(self, listed: list[Communicator]) -> dict[_Process, int]:
        if not self._knows_all_pids:  # Another rank might have the same.
            return {}
        processes = {process for each in listed for process in _processes(each).values()}
        candidates = {process: self._ranks_with[process[1]] for process in processes}
        return {process: ranks[0] for process, ranks in candidates.items() if len(ranks) == 1}

    def _by_place(self, listed: list[Communicator]) -> dict[_Process, int]:
        """A communicator of the whole job has its ranks in order, unless the pids say otherwise."""
        found: dict[_Process, int] = {}
        for communicator in listed:
            if communicator["size"] != self._look.size:
                continue
            places = _processes(communicator).items()
            if all(place in self._look.hosts and self._pid_of.get(place, pid) == pid for place, (_, pid) in places):
                found = {process: place for place, process in places} | found
        return found

    def _by_address(self) -> dict[_Process, int]:
        """A rank that was not asked has the addresses of its host."""
        own = {answer.rank: answer.body.get("addresses", []) for answer in self._replies.answers}
        of_host = {answer.host: own[answer.rank] for answer in self._replies.answers}
        claims: dict[_Process, list[int]] = defaultdict(list)
        for rank, pid in self._pid_of.items():
            host = self._look.hosts.get(rank, "")
            for address in own.get(rank) or of_host.get(host, []):
                claims[address, pid].append(rank)
        return {process: ranks[0] for process, ranks in claims.items() if len(ranks) == 1}

    def _members(self, communicator: Communicator, ranks: dict[_Process, int]) -> list[KnownMember]:
        named = {
            place: KnownMember(ranks[address, pid], launched, trouble)
            for place, address, pid, launched, trouble in communicator["members"]
            if (address, pid) in ranks
        }
        members = list(named.values())
        if (launched := communicator["others_launched"]) is not None:
            listed = {member[0] for member in communicator["members"]}
            everyone = enumerate(self._group_of(communicator["size"], named))
            members += [KnownMember(rank, launched, "") for place, rank in everyone if place not in listed]
        if len({member.rank for member in members}) < len(members):  # A process with several GPUs has no one count.
            return []
        return sorted(members, key=lambda member: member.rank)

    def _group_of(self, size: int, named: dict[int, KnownMember]) -> tuple[int, ...]:
        """The members of the one group that has these ranks in these places, or none."""
        fitting = [
            members
            for members in self._groups
            if len(members) == size and all(members[place] == member.rank for place, member in named.items())
        ]
        return fitting[0] if named and len(fitting) == 1 else ()


def _processes(communicator: Communicator) -> dict[int, _Process]:
    """By their places in it."""
    return {place: (address, pid) for place, address, pid, *_ in communicator["members"] if pid != _UNKNOWN_PID}
