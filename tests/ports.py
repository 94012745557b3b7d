"""A port for a server that a test has yet to start."""

import socket


def reserve_port():
    """A socket that holds a port without listening. The kernel then gives that port to nobody who asks for any,
    and a server that names it with SO_REUSEADDR, as torch's do, still gets it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
