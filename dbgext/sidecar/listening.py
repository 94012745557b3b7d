"""Where the sidecar listens, and at which addresses others can find it."""

import contextlib
import fcntl
import socket
import struct

from dbgext.protocol import procfs
from dbgext.protocol.addresses import PORTS
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.channel import SidecarOptions

_SIOCGIFADDR = 0x8915
_MAX_ADDRESSES = 6


def listen(setup: SidecarOptions, store_port: int) -> tuple[socket.socket, list[str]]:
    bind = setup["bind"] or ("" if not setup["one_host"] else _loopback())
    is_everywhere = bind in ("", "0.0.0.0", "::")
    first = setup["local_rank"] % len(PORTS)
    ports = [*PORTS[first:], *PORTS[:first], 0, 0]
    problem: OSError | None = None
    for port in ports:
        try:
            listener = _bind(bind, port)
        except OSError as error:
            problem = error
            continue
        if listener.getsockname()[1] == store_port:  # The job's store has yet to bind it.
            listener.close()
        elif is_everywhere:
            return listener, _own_addresses(listener.family == socket.AF_INET6)
        else:
            return listener, [listener.getsockname()[0]]
    raise DbgextError(f"Its sidecar cannot listen on {bind or 'any address'}: {problem}. Try another --bind.")


def _loopback() -> str:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "127.0.0.1"
    return "::1"


def _bind(address: str, port: int) -> socket.socket:
    if address in ("", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=512)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=512)


def interface_addresses() -> list[tuple[str, str]]:
    """Each interface's name and address, with no name look-up, which could block or mislead."""
    found = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found.append((name, socket.inet_ntoa(reply[20:24])))
    for line in procfs.read_text("/proc/net/if_inet6").splitlines():
        digits, *_, name = line.split()
        if not digits.startswith("fe80"):  # Link-local addresses mean nothing to another host.
            found.append((name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))))
    return found


def _own_addresses(with_ipv6: bool) -> list[str]:
    interfaces = [(name, address) for name, address in interface_addresses() if with_ipv6 or ":" not in address]
    # Every host has the same address on its container bridges.
    usable = [address for name, address in interfaces if not name.startswith(("lo", "docker", "virbr"))]
    return [*usable[:_MAX_ADDRESSES], _loopback()]
