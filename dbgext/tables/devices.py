"""What is known of the ranks' GPUs and of NCCL's launches, from sources that need no GIL."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from dbgext.protocol.messages.devices import DevicesReply, Gpu
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.tables.communicators import Identities
from dbgext.tables.look import Look


class GpuRow(NamedTuple):
    rank: int
    uuid: str = ""
    utilisation: int | None = None  # In percent. A kernel of NCCL's that waits for peers counts as work.
    throttles: tuple[str, ...] = ()
    ecc_errors: int = 0  # Uncorrected ones, since the driver was loaded.
    xids: tuple[int, ...] = ()  # Since the rank began to use it.
    is_lost: bool = False

    @property
    def has_errors(self) -> bool:
        return bool(self.ecc_errors or self.xids or self.is_lost)


class LaunchRow(NamedTuple):
    communicator: str
    rank: int
    launched: int  # Collectives, finished or not. It can be compared only within the communicator.


class TroubleRow(NamedTuple):
    rank: int
    trouble: str  # As NCCL sees it: unresponsive, dead or failed.


@dataclass(frozen=True)
class Devices:
    """Empty where nothing is known. All ranks are global ones."""

    gpus: tuple[GpuRow, ...] = ()
    launches: tuple[LaunchRow, ...] = ()
    troubles: tuple[TroubleRow, ...] = ()

    def levels(self) -> list[dict[int, list[int]]]:
        """For each communicator, its ranks by their number of launches, the lowest first."""
        found: dict[str, dict[int, list[int]]] = defaultdict(dict)
        for row in sorted(self.launches, key=lambda row: (row.launched, row.rank)):
            found[row.communicator].setdefault(row.launched, []).append(row.rank)
        return list(found.values())

    def behind(self) -> dict[int, list[int]]:
        """For each rank that has launched less than a peer of some communicator, the ranks that have launched more.

        The counts of a job that moves differ by chance. Ranks may share one list, so that large jobs stay cheap.
        """
        found: dict[int, list[int]] = {}
        for levels in self.levels():
            ahead: list[int] = []
            for ranks in reversed(levels.values()):
                for rank in ranks if ahead else ():
                    found[rank] = sorted({*found[rank], *ahead}) if rank in found else ahead
                ahead = sorted(ahead + ranks)
        return dict(sorted(found.items()))


def device_tables(replies: Replies[DevicesReply], look: Look) -> Devices:
    gpus = [_gpu_row(answer.rank, gpu) for answer in replies.answers if (gpu := answer.body.get("gpu"))]
    launches: list[LaunchRow] = []
    troubles: set[TroubleRow] = set()
    has_any = any(answer.body.get("communicators") for answer in replies.answers)  # They take a look at every rank.
    for number, (communicator, members) in enumerate(Identities(look, replies).communicators() if has_any else []):
        name = f"{one_line(communicator['hash'], 32)}/{number}"  # The parts of a split can have one hash.
        launches += [LaunchRow(name, each.rank, each.launched) for each in members if each.launched is not None]
        troubles |= {TroubleRow(each.rank, each.trouble) for each in members if each.trouble}
    return Devices(tuple(gpus), tuple(launches), tuple(sorted(troubles)))


def _gpu_row(rank: int, gpu: Gpu) -> GpuRow:
    return GpuRow(
        rank,
        uuid=one_line(gpu["uuid"], 80),
        utilisation=gpu.get("utilisation"),
        throttles=tuple(one_line(reason, 40) for reason in gpu.get("throttles", [])),
        ecc_errors=gpu.get("ecc_errors", 0),
        xids=tuple(gpu["xids"]),
        is_lost=gpu.get("lost", False),
    )
