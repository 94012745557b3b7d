"""A read-only client of torch's TCPStore.

torch's own client can count as a worker and release rank 0 early, and blocks on a missing key or a stopped master.
"""

import contextlib
import os
import re
import socket
import struct
import time
from collections.abc import Iterable, Iterator

from dbgext.protocol.messages.network import StoreParams, StoreReply
from dbgext.protocol.redaction import redact

MAX_KEYS = 1_000_000
MAX_VALUES = 2000
_MAX_FIELD_BYTES = 64 * 1024 * 1024
_MAGIC = 0x3C85F7CE
_VALIDATE, _MULTI_GET, _PING, _LIST_KEYS = 0, 10, 13, 17
_JOIN_KEY = re.compile(r"default_pg/0/+cpu/+\d+/(\d{1,7})$")
_SHOWN_BYTES = 200


class StoreError(Exception):
    """`how` is refused, dropped, unreachable, silent, http or foreign."""

    def __init__(self, how: str) -> None:
        super().__init__(how)
        self.how = how


class Store:
    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection, self._deadline = connection, deadline

    def greet(self) -> None:
        nonce = os.urandom(4).replace(b"\n", b"x")
        self._connection.sendall(struct.pack("=BIB", _VALIDATE, _MAGIC, _PING) + nonce)
        if (echo := self._read(4)) != nonce:
            raise StoreError("http" if echo == b"HTTP" else "foreign")

    def keys(self) -> list[bytes]:
        self._connection.sendall(bytes([_LIST_KEYS]))
        return [self._field() for _ in range(self._number(MAX_KEYS))]

    def values(self, keys: list[bytes]) -> Iterator[bytes]:
        """A key that has gone meanwhile gives an empty value: only the store's WAIT blocks."""
        for start in range(0, len(keys), 256):
            batch = keys[start : start + 256]
            fields = b"".join(struct.pack("=Q", len(key)) + key for key in batch)
            self._connection.sendall(struct.pack("=BQ", _MULTI_GET, len(batch)) + fields)
            yield from (self._field() for _ in batch)

    def _number(self, most: int) -> int:
        if (number := int.from_bytes(self._read(8), "little")) > most:
            raise StoreError("foreign")
        return number

    def _field(self) -> bytes:
        return self._read(self._number(_MAX_FIELD_BYTES))

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            self._connection.settimeout(max(self._deadline - time.monotonic(), 0.001))
            if not (chunk := self._connection.recv(count - len(data))):
                raise StoreError("foreign")
            data += chunk
        return bytes(data)


@contextlib.contextmanager
def open_store(addresses: list[str], port: int, timeout: float) -> Iterator[Store]:
    deadline, how = time.monotonic() + timeout, "unreachable"
    for address in addresses:
        try:
            connection = socket.create_connection((address, port), timeout / len(addresses))
            break
        except OSError as error:
            how = {ConnectionRefusedError: "refused", TimeoutError: "dropped"}.get(type(error), how)
    else:
        raise StoreError(how)
    with connection:
        try:
            store = Store(connection, deadline)
            store.greet()
            yield store
        except OSError as error:
            raise StoreError("silent" if isinstance(error, TimeoutError) else "foreign") from None


def probe(addresses: list[str], port: int, timeout: float) -> str:
    """`ok`, or how the store cannot be reached."""
    try:
        with open_store(addresses, port, timeout):
            return "ok"
    except StoreError as error:
        return error.how if addresses else "unresolved"


def read_all(addresses: list[str], port: int, timeout: float, params: StoreParams) -> StoreReply:
    """The keys that contain some text, the first values, and the ranks that have left their address in the store."""
    containing, most = params.get("filter", ""), params.get("most", MAX_VALUES)
    with open_store(addresses, port, timeout) as store:
        names = {key: key.decode(errors="replace").removeprefix("/") for key in sorted(store.keys())}
        chosen = [key for key, name in names.items() if containing in name]
        values = zip(chosen[:most], store.values(chosen[:most]), strict=True)
        return {
            "items": [(names[key], _show(names[key], value), len(value)) for key, value in values],
            "count": len(chosen),
            "joined": joined_ranks(names.values()),
        }


def joined_ranks(keys: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for key in keys if (match := _JOIN_KEY.search(key))})


def _show(key: str, value: bytes) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if (text := value[:_SHOWN_BYTES].decode()).isprintable():
            return redact(key, text) + "…" * (len(value) > _SHOWN_BYTES)
    # Not the bytes: gloo's hold stray memory, and NCCL's id lets its holder join the job.
    return _gloo_address(value) or f"<{len(value)} bytes>"


def _gloo_address(value: bytes) -> str | None:
    """gloo writes its host's name and a sockaddr, each after its length."""
    length = int.from_bytes(value[:8], "little")
    host, sockaddr = value[8 : 8 + length], value[16 + length :]
    family = int.from_bytes(sockaddr[:2], "little")
    if not 0 < length < 256 or len(sockaddr) < 24 or family not in (2, 10):  # Linux's AF_INET and AF_INET6.
        return None
    address = socket.inet_ntoa(sockaddr[4:8]) if family == 2 else socket.inet_ntop(socket.AF_INET6, sockaddr[8:24])
    return f"{host.decode(errors='replace')} at {address} port {int.from_bytes(sockaddr[2:4], 'big')}"
