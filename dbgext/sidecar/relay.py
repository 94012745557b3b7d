"""Asking other ranks of this job on a client's behalf."""

from collections.abc import Callable

from dbgext.protocol import relaying
from dbgext.protocol.client import Client
from dbgext.protocol.errors import RefusedError
from dbgext.protocol.ranksets import unpack_members
from dbgext.protocol.registry import Process
from dbgext.protocol.replies import Json

FindPeers = Callable[[set[int], list[str] | None], list[Process]]


def relay(client: Client, find_peers: FindPeers, order: Json) -> Json:
    handler = order["handler"]
    if handler == "relay" or not handler.isidentifier():
        raise RefusedError(f"it does not relay {handler[:40]!r}")
    peers = [peer for peer in find_peers(set(unpack_members(order["ranks"])), order["hosts"]) if peer.may_be_alive()]
    # Asked for the whole job, it needs relays of its own.
    asker = relaying.Router(client) if order["hosts"] is None else client
    return relaying.pack(asker.ask(peers, handler, order["params"], order["each_timeout"]))
