"""A rank's process, as the registry and the sidecars know it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import cast

from dbgext.protocol import procfs
from dbgext.protocol.addresses import is_loopback
from dbgext.protocol.messages.common import ProcessRecord
from dbgext.protocol.messages.looks import ExitNote
from dbgext.protocol.messages.network import Endpoint, NetworkView

_SIDECAR = "sidecar/__main__.py"


@dataclass(slots=True)
class Process:
    """A process is (job, attempt, host, pid). Its rank is only a claim."""

    job: str
    run: str  # The scheduler's or launcher's id for the whole run, if there is one.
    launch: str  # Shared by the processes that one command started on one host.
    attempt: str  # Counts the launcher's restarts.
    host: str
    pid: int
    rank: int
    world_size: int
    script: str = ""
    launcher_pid: int | None = None  # An ancestor that took itself for a rank.
    confirmed: bool = False  # It has entered init_process_group.
    started: float = 0.0
    start_ticks: int | None = None
    pid_namespace: str = ""
    net_namespace: str = ""
    addresses: list[str] = field(default_factory=list)
    port: int = 0
    master: Endpoint = ("", 0)  # The host and port of its store.
    trouble: NetworkView | None = None  # If it cannot reach the store. We may then not reach it either.
    exit: ExitNote | None = None
    reached_at: tuple[list[str], int] | None = None  # Where this client has found it, a tunnel perhaps.
    renews_note: bool = False  # Its sidecar notes it again every RENEW_S, so an old file means that it has gone.
    box_keeper: int | None = None  # Its sidecar's pid, if that keeps a black box. The lack of one then means something.

    def __post_init__(self) -> None:
        self.master = self.master[0], self.master[1]  # JSON makes a list of it.

    @property
    def address_label(self) -> str:
        return f"{self.host}/{self.pid}"

    @property
    def is_local(self) -> bool:
        return bool(self.pid_namespace) and self.pid_namespace == procfs.namespace("pid")

    @property
    def host_key(self) -> str:
        return f"{self.host} {self.net_namespace}"

    def is_on_host_of(self, other: "Process") -> bool:
        return self.host_key == other.host_key

    def has_vanished(self) -> bool:
        """Whether the process is known to be gone, though nobody noted its exit."""
        if self.exit is not None or not self.is_local:
            return False
        is_gone = procfs.start_ticks(self.pid) != self.start_ticks
        return is_gone or (bool(self.box_keeper) and procfs.is_dying(self.pid) and not self._has_box_keeper())

    def is_being_noted(self) -> bool:
        """Whether it has just gone, and its sidecar has yet to tell how."""
        return self.has_vanished() and self._has_box_keeper()

    def _has_box_keeper(self) -> bool:
        return _SIDECAR in " ".join(procfs.command(self.box_keeper or 0))

    def may_be_alive(self) -> bool:
        return self.exit is None and not self.has_vanished()

    def is_out_of_reach(self) -> bool:
        is_elsewhere = not self.reached_at and self.net_namespace != procfs.namespace("net")
        return is_elsewhere and bool(self.net_namespace) and all(map(is_loopback, self.addresses))

    def endpoint(self) -> tuple[list[str], int]:
        """The addresses to try from here, and the port."""
        if self.reached_at:
            return self.reached_at
        if len(self.addresses) < 2:
            return self.addresses, self.port
        loopback = list(filter(is_loopback, self.addresses))
        others = [address for address in self.addresses if address not in loopback]
        is_here = self.net_namespace == procfs.namespace("net")
        return (loopback or others) if is_here else (others or loopback), self.port


FIELDS = [each.name for each in fields(Process)]


def process_from(record: ProcessRecord) -> Process:
    """Fields that a later dbgext has added are passed over."""
    make = cast(Callable[..., Process], Process)
    return make(**{name: record[name] for name in FIELDS if name in record and name != "reached_at"})
