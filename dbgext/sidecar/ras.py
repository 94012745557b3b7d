"""NCCL's RAS port, where a thread of NCCL's own tells how many collectives each rank of the job has launched."""

import contextlib
import json
import socket
import time
from typing import TypedDict

from dbgext.protocol.addresses import split_host_port
from dbgext.protocol.messages.devices import Communicator, Member
from dbgext.sidecar import ras_text

_LONGEST_S = 5.0
_PEER_TIMEOUT_S = 1  # How long NCCL waits for a silent process. It takes whole seconds, and 0 means for ever.
_MOST_BYTES = 16 << 20
_MOST_RANKS_IN_JSON = 1024  # It takes 500 bytes for each member of each communicator. Text has only the odd ones.
_TRIES = 3
_NO_ERROR = (0, 7)  # ncclSuccess and ncclInProgress.


class _Process(TypedDict):
    rank: int
    host: str
    pid: int
    status: dict[str, int]
    collective_counts: dict[str, int]  # A missing rank has none.


class _Communicator(TypedDict):
    hash: str
    size: int
    ranks: list[_Process]
    missing_ranks: list[_Process]


def read(address: str, pid: int, world_size: int) -> list[Communicator]:
    """Raises for whatever is not an answer of NCCL's. Text need not name our rank, so the client checks it."""
    # A user's jobs on one host share the port, and the kernel hands each connection to any one of their processes.
    for _ in range(_TRIES):
        answer = _ask(address, wants_json=world_size <= _MOST_RANKS_IN_JSON)
        if not answer.startswith("{"):
            return ras_text.parse(answer)
        communicators = parse_json(answer)
        if any(pid == member[2] for each in communicators for member in each["members"]):
            return communicators
    return []


def parse_json(answer: str) -> list[Communicator]:
    listed: list[_Communicator] = json.loads(answer)["communicators"]
    return [
        {
            "hash": str(each["hash"]).removeprefix("0x"),
            "size": int(each["size"]),
            "members": [*map(_present, each["ranks"]), *map(_missing, each["missing_ranks"])],
            "others_launched": None,
        }
        for each in listed
    ]


def _present(process: _Process) -> Member:
    status = process["status"]
    is_sound = status["init_state"] in _NO_ERROR and status["async_error"] in _NO_ERROR
    launched = sum(map(int, process["collective_counts"].values()))
    return _member(process, launched, "" if is_sound else "failed")


def _missing(process: _Process) -> Member:
    """One that is neither dead nor unresponsive has destroyed the communicator, or has yet to make it."""
    status = process["status"]
    if status["considered_dead"]:
        return _member(process, None, "dead")
    return _member(process, None, "unresponsive" if status["unresponsive"] else "")


def _member(process: _Process, launched: int | None, trouble: str) -> Member:
    return int(process["rank"]), str(process["host"]), int(process["pid"]), launched, trouble


def _ask(address: str, wants_json: bool) -> str:
    if not (endpoint := split_host_port(address)):
        raise ValueError(f"{address} is no address.")
    with contextlib.closing(_Conversation(endpoint)) as nccl:
        if not nccl.command("CLIENT PROTOCOL 2").startswith("SERVER PROTOCOL "):
            raise ValueError("Something else has the port.")
        nccl.command(f"TIMEOUT {_PEER_TIMEOUT_S}")
        if wants_json:
            nccl.command("SET FORMAT json")  # Before 2.28.7 this is an unknown command, and the answer is text.
        return nccl.last_command("VERBOSE STATUS")  # Verbose text names each minority of ranks.


class _Conversation:
    """It has one deadline and one limit of size for all that it reads."""

    def __init__(self, endpoint: tuple[str, int]) -> None:
        self._deadline = time.monotonic() + _LONGEST_S
        self._socket = socket.create_connection(endpoint, _LONGEST_S)
        self._unread = bytearray()

    def close(self) -> None:
        self._socket.close()

    def command(self, line: str) -> str:
        self._socket.sendall(f"{line}\n".encode())
        while b"\n" not in self._unread:
            if not self._receive():
                raise ConnectionError("It hung up.")
        reply, _, self._unread = self._unread.partition(b"\n")
        return reply.decode(errors="replace")

    def last_command(self, line: str) -> str:
        """NCCL ends its answer by hanging up."""
        self._socket.sendall(f"{line}\n".encode())
        while self._receive():
            pass
        return self._unread.decode(errors="replace").lstrip()

    def _receive(self) -> bool:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        if len(self._unread) > _MOST_BYTES:
            raise ValueError("The answer is too long.")
        self._socket.settimeout(left)
        chunk = self._socket.recv(1 << 20)
        self._unread += chunk
        return bool(chunk)
