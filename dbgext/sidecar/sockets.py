"""A process's TCP sockets, from /proc."""

import contextlib
import os
import socket
import struct

from dbgext.protocol import procfs
from dbgext.protocol.messages.network import TcpSocket

_STATES = {"01": "established", "02": "connecting", "0A": "listening"}


def tcp_sockets(pid: int) -> list[TcpSocket]:
    """The oldest first."""
    inodes = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                inodes.add(os.readlink(f"/proc/{pid}/fd/{descriptor}").removeprefix("socket:[").removesuffix("]"))
    lines = [line for name in ("tcp", "tcp6") for line in procfs.read_text(f"/proc/{pid}/net/{name}").splitlines()[1:]]
    own = [fields for fields in map(str.split, lines) if fields[9] in inodes and fields[3] in _STATES]
    return [
        {
            "state": _STATES[state],
            "local": _endpoint(local),
            "remote": _endpoint(remote),
            "unsent": int(queues.partition(":")[0], 16) if _STATES[state] == "established" else 0,
            "retries": int(retries, 16),
        }
        for _, local, remote, state, queues, _, retries, *_ in sorted(own, key=lambda fields: int(fields[9]))
    ]


def _endpoint(text: str) -> tuple[str, int]:
    digits, _, port = text.partition(":")
    packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    address = socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
    return address.removeprefix("::ffff:"), int(port, 16)
